"""Draws of a kernel-mixture baseline."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.kernels import Product
from crmpp.likelihoods.mixture_hazard import sample_marks
from crmpp.numerics.arrays import Host
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.survival.baseline import Baseline, Classes, Polyline

_MARK_CELLS = 1024
_FAR = np.append(np.geomspace(1, 1e4, 130), np.geomspace(1e4, 1e12, 25))  # multiples of follow-up
# The s.d. and bound of the tail's power. At ten times follow-up, 95% of hazards are within a factor of 3 of the last.
_TAIL_SPREAD, _STEEPEST_TAIL = 0.25, 0.75


def _follow_up_nodes(event_times: Host, start: float, end: float) -> Host:
    """Times dense enough that a smooth cumulative hazard is linear between them, running far past follow-up."""
    shares = np.linspace(0, 1, 257)
    busy = np.quantile(event_times[:: 1 + len(event_times) // 50_000], shares[::2]) if len(event_times) else []
    spread = start + (end - start) * np.concatenate([shares, np.geomspace(1e-5, 0.02, 40), _FAR])
    return np.unique(np.concatenate([spread, busy]))


@dataclass
class MixtureBaseline(Baseline):
    """`measures[stratum]` has a mixture for each cause, in time since `offset`. Hazards are 0 before `origins`.

    With continuous marks, `mark_range` spans those that were seen, shaped (axes, 2). With `tail_powers`, shaped
    (draw, stratum, cause), the hazard past `end` is that at `end`, times this power of the time since the origin.
    """

    measures: list[list[MixtureDraws]]
    origins: Host
    offset: float
    grid: Host
    mark_range: Host | None = None
    end: float | None = None
    tail_powers: Host | None = None

    @classmethod
    def for_subjects(cls, measures: list[list[MixtureDraws]], subjects: Subjects, offset: float = 0.0) -> Self:
        grid = _follow_up_nodes(subjects.event_times[subjects.event], *subjects.box[0])
        return cls(measures, subjects.origins, offset, grid, None if subjects.mark is None else subjects.box[1:])

    def with_tail(self, end: float, rng: np.random.Generator) -> Self:
        """Carry the hazard on from `end`, with a random trend that a monotone kernel must allow."""
        first = self.measures[0][0]
        powers = rng.normal(0, _TAIL_SPREAD, (len(first), len(self.measures), len(self.measures[0])))
        trend = (first.kernel.factors[0] if isinstance(first.kernel, Product) else first.kernel).final_trend
        powers = np.clip(trend * np.abs(powers) if trend else powers, -_STEEPEST_TAIL, _STEEPEST_TAIL)
        return replace(self, end=end, tail_powers=powers)

    def subset(self, draws: slice) -> Self:
        measures = [[mixture.subset(draws) for mixture in causes] for causes in self.measures]
        return replace(self, measures=measures, tail_powers=None if self.end is None else self._powers[draws])

    @property
    def _powers(self) -> Host:
        assert self.tail_powers is not None
        return self.tail_powers

    def _followed(self, times: Host) -> Host:
        """The mixtures' own times, which stop where the tail begins."""
        return (times if self.end is None else np.minimum(times, self.end)) - self.offset

    def _tail(self, times: Host, stratum: int) -> tuple[Host, Host]:
        """The tail's hazard and its integral, each over the hazard at `end`."""
        assert self.end is not None
        origin, power = self.origins[stratum], self._powers[:, None, stratum]
        log_ratio = np.log((np.maximum(times, self.end) - origin) / (self.end - origin))[:, None]
        return np.exp(power * log_ratio), (self.end - origin) * np.expm1((power + 1) * log_ratio) / (power + 1)

    def _class_shares(self, mixture: MixtureDraws, classes: Classes) -> Host:
        """Each piece's share in every class, from its mark kernels' mass on a grid of cells."""
        assert isinstance(mixture.kernel, Product) and self.mark_range is not None
        steps = np.linspace(-1, 1, round(_MARK_CELLS ** (1 / len(self.mark_range))) + 1)
        edges = self.mark_range.mean(1)[:, None] + np.diff(self.mark_range) * np.sinh(2 * steps) / 2
        centres = np.stack(np.meshgrid(*(edges[:, 1:] + edges[:, :-1]) / 2, indexing="ij"), -1)
        edges[:, 0], edges[:, -1] = -np.inf, np.inf
        shares = classes(centres)[None, None]
        for axis, kernel in enumerate(mixture.kernel.factors[1:], 1):
            with jax.enable_x64(True):
                lined_up = jax.tree.map(lambda leaf: np.array(leaf).reshape(len(leaf), -1, 1), kernel)
                places = (np.array(part[..., axis, None]) for part in (mixture.locations, mixture.widths))
                mass = np.asarray(lined_up.integral(edges[axis - 1, :-1], edges[axis - 1, 1:], *places))
            shares = np.einsum("dpc,dpc...->dp...", mass, shares)
        return shares

    def _in_time(self, stratum: int, classes: Classes | None) -> list[tuple[Host | float, MixtureDraws]]:
        """For each class, a mixture over time alone and the factors that its weights take."""
        if self.mark_range is None:
            return [(1.0, mixture) for mixture in self.measures[stratum]]
        (mixture,) = self.measures[stratum]
        assert isinstance(mixture.kernel, Product)
        plain = MixtureDraws(
            mixture.kernel.factors[0], mixture.locations[..., 0], mixture.widths[..., 0], mixture.log_weights
        )
        return (
            [(1.0, plain)]
            if classes is None
            else [(share, plain) for share in np.moveaxis(self._class_shares(mixture, classes), -1, 0)]
        )

    def cumulative(self, times: Host, stratum: int, classes: Classes | None = None) -> Host:
        low = self.origins[stratum] - self.offset
        high, parts = np.maximum(self._followed(times), low), self._in_time(stratum, classes)
        values = np.stack([mixture.integrals(low, high, share) for share, mixture in parts], -1)
        if self.end is not None and (beyond := times > self.end).any():
            last = np.stack([mixture.values(high[beyond][:1], share) for share, mixture in parts], -1)
            values[:, beyond] += last * self._tail(times[beyond], stratum)[1]
        return values

    def rate(self, times: Host, stratum: int) -> Host:
        """The hazard, shaped (draw, time, cause)."""
        values = np.stack([mixture.values(self._followed(times)) for _, mixture in self._in_time(stratum, None)], -1)
        if self.end is not None and (beyond := times > self.end).any():
            values[:, beyond] *= self._tail(times[beyond], stratum)[0]
        return values * (times >= self.origins[stratum])[:, None]

    def nodes(self, stratum: int) -> Host:
        return np.append(self.grid, self.origins[stratum])[None]

    def polyline(self, nodes: Host, stratum: int, classes: Classes | None = None) -> Polyline:
        return Polyline(nodes, self.cumulative(nodes[0], stratum, classes))

    def sample_marks(self, rng: np.random.Generator, times: Host, stratum: int) -> Host:
        (mixture,) = self.measures[stratum]
        drawn = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(times), *leaf.shape[1:])), mixture.drawn())
        with jax.enable_x64(True):
            keys = jax.random.split(jax.random.key(rng.integers(2**31)), len(times))
            return np.asarray(_sample_marks(keys, *drawn, np.nan_to_num(self._followed(times))))


_sample_marks = jax.jit(jax.vmap(sample_marks))
