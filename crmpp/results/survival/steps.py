"""Draws of a neutral-to-the-right baseline: jumps at the event times, atoms elsewhere, and a drift."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from crmpp.likelihoods.neutral.law import HazardPath
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import TIE_TOLERANCE
from crmpp.observations.survival import SurvivalData
from crmpp.results.mixtures import shared_if_equal
from crmpp.results.survival.baseline import Baseline, Classes, Polyline, count_below, pick, running_total

_DRIFT_MARKS = 16_384


@dataclass
class StepMeasure:
    """One measure. The event times of a block share its total, `fixed`: by each, the part `reached` of it has come."""

    event_time: Host
    event_block: Host
    reached: Host
    fixed: Host
    atom_time: Host
    atom_size: Host
    grid: Host
    drift: Host
    event_mark: Host | None = None
    atom_mark: Host | None = None
    drift_marks: Host | None = None

    def subset(self, draws: slice) -> Self:
        drawn = {
            name: getattr(self, name) for name in ("fixed", "atom_time", "atom_size", "grid", "drift", "atom_mark")
        }
        return replace(self, **{name: a[draws] for name, a in drawn.items() if a is not None and len(a) > 1})

    def _totals(self, classes: Classes | None) -> tuple[Host, Host, Host]:
        """Running totals of the fixed jumps and of the atoms, and the drift's shares, by class."""
        if classes is None:
            if "_plain_totals" not in vars(self):
                self._plain_totals = (
                    running_total(self.fixed[..., None]),
                    running_total(self.atom_size[..., None]),
                    np.ones(1),
                )
            return self._plain_totals
        assert self.event_mark is not None and self.atom_mark is not None and self.drift_marks is not None
        fixed = self.fixed[..., None] * classes(self.event_mark)
        atoms = self.atom_size[..., None] * classes(self.atom_mark)
        return running_total(fixed), running_total(atoms), classes(self.drift_marks).mean(0)

    def cumulative(self, times: Host, classes: Classes | None, inclusive: bool = True) -> Host:
        fixed, atoms, shares = self._totals(classes)
        events = count_below(self.event_time[None], times, inclusive)
        block, reached = np.pad(self.event_block, (1, 0))[events], np.append(0.0, self.reached)[events][..., None]
        total = pick(fixed, np.minimum(block + 1, fixed.shape[1] - 1)) * reached
        if (reached < 1).any():
            total += pick(fixed, block) * (1 - reached)
        cell = np.clip(count_below(self.grid, times) - 1, 0, self.grid.shape[1] - 2)
        (low, high), (start, end) = ((pick(a, cell), pick(a, cell + 1)) for a in (self.grid, self.drift))
        progress = np.clip((times - low) / np.maximum(high - low, 1e-200), 0, 1)
        drift = (start + (end - start) * progress)[..., None] * shares
        return total + pick(atoms, count_below(self.atom_time, times, inclusive)) + drift

    def block_ends(self) -> Host:
        """The first and last time of each block."""
        edge = np.diff(self.event_block, prepend=-1, append=-1) != 0
        return np.unique(self.event_time[edge[:-1] | edge[1:]])


@dataclass
class StepBaseline(Baseline):
    """`measures[stratum]` has one measure for each cause, or a single one that carries the marks."""

    measures: list[list[StepMeasure]]

    def subset(self, draws: slice) -> Self:
        return replace(self, measures=[[measure.subset(draws) for measure in causes] for causes in self.measures])

    def _at(self, times: Host, stratum: int, classes: Classes | None, inclusive: bool) -> Host:
        return np.concatenate([m.cumulative(times, classes, inclusive) for m in self.measures[stratum]], -1)

    def cumulative(self, times: Host, stratum: int, classes: Classes | None = None) -> Host:
        return self._at(np.clip(times[None], -1e100, 1e100) * (1 + TIE_TOLERANCE), stratum, classes, True)

    def nodes(self, stratum: int) -> Host:
        parts = [part for m in self.measures[stratum] for part in (m.block_ends()[None], m.atom_time, m.grid)]
        return np.concatenate([np.broadcast_to(part, (len(parts[1]), part.shape[1])) for part in parts], 1)

    def polyline(self, nodes: Host, stratum: int, classes: Classes | None = None) -> Polyline:
        before, after = (self._at(nodes, stratum, classes, inclusive) for inclusive in (False, True))
        repeated = np.diff(nodes, prepend=-np.inf) == 0
        values = np.stack([np.where(repeated[..., None], after, before), after], 2)
        return Polyline(nodes.repeat(2, 1), values.reshape(len(values), -1, values.shape[-1]))

    def sample_marks(self, rng: np.random.Generator, times: Host, stratum: int) -> Host:
        (measure,) = self.measures[stratum]
        assert measure.event_mark is not None and measure.atom_mark is not None and measure.drift_marks is not None
        marks = rng.choice(measure.drift_marks, times.shape)
        atom = np.maximum(count_below(measure.atom_time, times) - 1, 0)
        marks = np.where((pick(measure.atom_time, atom) == times)[..., None], pick(measure.atom_mark, atom), marks)
        if not len(measure.event_time):
            return marks
        first, end = (np.searchsorted(measure.event_time, times, side) for side in ("left", "right"))
        totals = running_total(measure.fixed)
        level = pick(totals, first) + rng.random(times.shape) * (pick(totals, end) - pick(totals, first))
        event = np.clip(count_below(totals, level) - 1, first, end - 1)
        return np.where((end > first)[..., None], measure.event_mark[event], marks)


def step_measures(data: SurvivalData, paths: HazardPath, has_mark_law: bool) -> list[StepMeasure]:
    """One measure for each of the data's strata. A prior law of marks is represented by the marks drawn from it."""
    times, atoms = data.deaths.times, data.atoms
    if atoms is None:
        events = np.flatnonzero(times.count)
        block, hazard = times.block[events], (times.count / (times.count + times.survivors))[events]
    else:
        events = atoms.event[atoms.count > 0]
        block, hazard = np.arange(len(events)), np.ones(len(events))
    totals = np.bincount(block, hazard)
    alone = np.bincount(block)[block] == 1
    reached = np.where(
        alone, 1.0, np.minimum((hazard.cumsum() - (totals.cumsum() - totals)[block]) / totals[block], 1.0)
    )
    bounds, measures = np.searchsorted(times.stratum[events], np.arange(data.num_strata + 1)), []
    for stratum in range(data.num_strata):
        own = slice(*bounds[stratum : stratum + 2])
        first, end = (block[own][0], block[own][-1] + 1) if len(block[own]) else (0, 0)
        atom_time, atom_size, grid, drift = (np.asarray(part[:, stratum], float) for part in paths.free)
        order = np.argsort(atom_time)
        measure = StepMeasure(
            times.time[events[own]], block[own] - first, reached[own], np.asarray(paths.fixed[:, first:end], float),
            pick(atom_time, order), pick(atom_size, order), shared_if_equal(grid), shared_if_equal(drift),
        )  # fmt: skip
        if atoms is not None and paths.marks is not None:
            measure.event_mark = atoms.mark[own]
            measure.atom_mark = pick(np.asarray(paths.marks[:, stratum], float), order)
            drawn = measure.atom_mark.swapaxes(0, 1).reshape(-1, atoms.mark.shape[1])[:_DRIFT_MARKS]
            measure.drift_marks = drawn if has_mark_law else atoms.distinct[: atoms.num_distinct]
        if not all(np.isfinite(part).all() for part in (measure.fixed, atom_size, drift)):
            raise FloatingPointError("Some draws of the baseline are not finite. Check the prior's parameters.")
        measures.append(measure)
    return measures
