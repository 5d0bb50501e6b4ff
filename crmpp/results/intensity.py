"""The result of `fit_intensity`."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import shapely
import xarray as xr
from scipy.special import gammaln, logsumexp

from crmpp.frames.pattern import Pattern, Region, as_region, points_in
from crmpp.frames.values import match_levels
from crmpp.numerics.arrays import Host, positive
from crmpp.observations.checks import Problem, refuse, require_memory
from crmpp.observations.window import clipped_cells
from crmpp.results.fit import Fit, fingerprint
from crmpp.results.loo import Loo, Scoring, leave_one_out
from crmpp.results.mixtures import MixtureDraws
from crmpp.shrinkage import PoissonPredictive

_VALUES_AT_ONCE = 2**22


@dataclass(repr=False, eq=False)
class IntensityFit(Fit):
    """Draws of a Poisson intensity, per unit of exposure (and per day, for datetimes).

    With types, every quantity has the dimension `mark`. `mixtures` has one for each type, and
    `spacing` is a step, along each axis, that resolves their narrowest kernels.
    """

    pattern: Pattern
    mixtures: list[MixtureDraws]
    term_centre: Host
    spacing: Host
    _ratio_name = "intensity_ratio"

    def _by_type(self, name: str, values: Host, coords: dict[str, Any]) -> xr.DataArray:
        types = self.pattern.types
        return self._draws(name, values if types else values[:, 0], ({"mark": types} if types else {}) | coords)

    def _at(self, points: Host, code: int, draws: slice | Host = slice(None)) -> Host:
        """One type's intensity, shaped (draw, point)."""
        values = self.mixtures[code].subset(draws).values(points if points.shape[1] > 1 else points[:, 0])
        if self.pattern.covariates:
            coefficients = self.posterior["coefficients"].values.reshape(-1, len(self.term_centre), len(self.mixtures))
            values *= np.exp(coefficients[draws, :, code] @ (self.pattern.terms(points) - self.term_centre).T)
        return values

    def _all_types(self, points: Host, draws: slice | Host = slice(None)) -> Host:
        return np.stack([self._at(points, code, draws) for code in range(len(self.mixtures))], 1)

    def _read(self, points: Any) -> tuple[Host, Any]:
        values, table = points_in(points, self.pattern.region)
        outside = Problem(
            ~self.pattern.region.contains(values), "A point is missing or outside the window", "Leave it out."
        )
        refuse([outside], table.labels)
        return values, table

    def intensity(self, points: Any) -> xr.DataArray:
        """The intensity at points in the window."""
        values = self._read(points)[0]
        require_memory(
            2 * len(self.mixtures[0]) * len(self.mixtures) * len(values),
            "The draws of the intensity",
            "Ask for fewer points.",
        )
        labels = self.pattern.region.for_users(values) if values.shape[1] == 1 else np.arange(len(values))
        return self._by_type("intensity", self._all_types(values), {"point": labels})

    def _quadrature(self, region: Region, refinement: int = 1) -> tuple[Host, Host, Host]:
        """Nodes and volumes for the part of `region` that lies in the window, and the size of their cells."""
        window = self.pattern.region
        if len(region.bounds) != len(window.bounds):
            raise ValueError(f"region must have the window's {len(window.bounds)} axes.")
        low = np.maximum(region.bounds[:, 0], window.bounds[:, 0])
        high = np.minimum(region.bounds[:, 1], window.bounds[:, 1])
        if (low >= high).any():
            return np.zeros((0, len(low))), np.zeros(0), self.spacing
        polygons = [each.polygon for each in (region, window) if each.outline is not None]
        counts = (
            np.maximum(np.ceil((high - low) / self.spacing), round(1500 ** (1 / len(low)))).astype(int) * refinement
        )
        edges = [np.linspace(*ends, count + 1) for *ends, count in zip(low, high, counts, strict=True)]
        nodes, volumes = clipped_cells(edges, shapely.intersection_all(polygons) if polygons else None)
        return nodes[volumes > 0], volumes[volumes > 0], (high - low) / counts

    def _expected(self, region: Any) -> Host:
        totals = self.posterior["total"].values.reshape(-1, len(self.mixtures))
        if region is None:
            return totals
        nodes, volumes, _ = self._quadrature(as_region(region, self.pattern.region.kind, "region"))
        step, found = max(1, _VALUES_AT_ONCE // len(totals)), np.zeros_like(totals)
        for start in range(0, len(nodes), step):
            found += self._all_types(nodes[start : start + step]) @ volumes[start : start + step]
        return np.minimum(found, totals)

    def expected_count(self, region: Any = None) -> xr.DataArray:
        """The intensity's integral over the window, or over its part in `region`, which is given like a window."""
        return self._by_type("expected_count", self._expected(region), {})

    def predictive_counts(self, exposure: float = 1.0, region: Any = None, *, seed: int = 0) -> xr.DataArray:
        """Draws of the number of points in a further `exposure`."""
        counts = np.random.default_rng(seed).poisson(positive("exposure", exposure) * self._expected(region))
        return self._by_type("count", counts, {})

    def simulate(self, exposure: float = 1.0, size: int = 1, *, seed: int = 0) -> list[Any]:
        """Future patterns, each from a different draw: arrays of points, or pairs of those and their types."""
        rng = np.random.default_rng(seed)
        region = self.pattern.region
        totals = self._expected(None) * positive("exposure", exposure)
        require_memory(8 * size * totals.sum(1).mean(), f"{size} patterns", "Ask for fewer, or for less exposure.")
        nodes, volumes, width = self._quadrature(region, refinement=3 if len(region.bounds) < 3 else 1)
        corners, patterns = region.bounds[:, 0] + np.floor((nodes - region.bounds[:, 0]) / width) * width, []
        draws = rng.choice(len(totals), size, replace=size > len(totals))
        batches = (self._all_types(nodes, draws[start : start + 64]) * volumes for start in range(0, size, 64))
        for draw, shares in zip(draws, itertools.chain.from_iterable(batches), strict=True):
            codes = np.arange(len(shares)).repeat(counts := rng.poisson(totals[draw]))
            cells = np.concatenate(
                [rng.choice(len(nodes), n, p=p / p.sum()) for n, p in zip(counts, shares, strict=True)]
            )
            points, waiting = nodes[cells], np.arange(len(cells))
            # A point that never lands in its cell's part of the polygon stays at that part's centroid.
            for _ in range(200):
                tries = corners[cells[waiting]] + width * rng.random((len(waiting), len(width)))
                inside = region.contains(tries)
                points[waiting[inside]], waiting = tries[inside], waiting[~inside]
                if not len(waiting):
                    break
            types = self.pattern.types
            patterns.append(
                region.for_users(points)
                if types is None
                else (region.for_users(points), np.array(types, object)[codes])
            )
        return patterns

    def log_predictive(self, points: Any, exposure: float = 1.0, mark: Any = None) -> float:
        """The log density of a new pattern, E exp(Σ log (exposure · λ(x)) - exposure · ∫ λ), over the posterior.

        The counts are integrated exactly. The places are averaged over the draws, which errs low for a large pattern.
        """
        (values, table), exposure, types = self._read(points), positive("exposure", exposure), self.pattern.types
        if (mark is None) != (types is None):
            raise ValueError("Give mark= if and only if the fit has types.")
        codes = (
            np.zeros(len(values), int)
            if types is None
            else match_levels(table.column(mark, "mark"), types, table.labels)
        )
        totals, counts = self._expected(None), np.bincount(codes, minlength=len(self.mixtures))
        places, step = -np.log(totals) @ counts, max(1, _VALUES_AT_ONCE // len(totals))
        for code in range(len(counts)):
            own = values[codes == code]
            places += sum(
                np.log(self._at(own[start : start + step], code)).sum(1) for start in range(0, len(own), step)
            )
        with jax.enable_x64(True):
            log_counts = float(total_law(self.pattern, self.notes["total_shape"], exposure).log_prob(counts))
        return float(log_counts + gammaln(counts + 1).sum() + logsumexp(places) - np.log(len(places)))

    def _scoring(self) -> Scoring:
        pattern, totals = self.pattern, self._expected(None)
        size = max(1, _VALUES_AT_ONCE // 4 // len(totals))
        groups = np.split(np.arange(len(pattern.row)), pattern.counts.cumsum()[:-1])

        def score(rows: Host) -> Host:
            return np.log(self._at(pattern.points[rows], pattern.type[rows[0]]) / totals.sum(1, keepdims=True))

        batches = [rows[start : start + size] for rows in groups for start in range(0, len(rows), size)]
        return Scoring(
            "places",
            fingerprint(pattern.points, pattern.type, pattern.row),
            batches,
            score,
            pattern.row,
            np.ones(len(pattern.row)),
        )

    def loo(self) -> Loo:
        """Leave-one-out cross-validation of each point's place and type, given that it exists."""
        return leave_one_out(self._scoring())

    def to_arviz(self, log_likelihood: bool = False) -> Any:
        """The draws in ArviZ's container, with each point's log-likelihood, as `loo` defines it, on request."""
        return self._to_arviz(self._scoring() if log_likelihood else None)

    def quantities(self) -> xr.Dataset:
        points = self.pattern.points if len(self.pattern.points) else self._quadrature(self.pattern.region)[0]
        distinct = np.unique(points[np.linspace(0, len(points) - 1, 12).astype(int)[1:-1]], axis=0)
        return self.posterior.assign(intensity=self.intensity(self.pattern.region.for_users(distinct)))

    def _describe_data(self) -> str:
        dropped = f"; {self.pattern.dropped} invalid points dropped" if self.pattern.dropped else ""
        return f"{len(self.pattern.points):,} points in exposure {self.pattern.exposure:g}{dropped}"

    def _observed(self) -> xr.Dataset:
        order = np.argsort(self.pattern.row)
        columns = {"points": (("row", "axis"), self.pattern.points[order]), "type": ("row", self.pattern.type[order])}
        return xr.Dataset(columns, {"row": self.pattern.row[order]})

    def plot(self, kind: str = "mean", *, ax: Any = None, mark: Any = None, **options: Any) -> Any:
        """Draw the intensity, and return the axes.

        In one dimension it is a band, of probability `prob`, over a rug. In more it is a map of the "mean" or the "sd",
        averaged over any third axis. "forest" shows the coefficients. `mark` picks a type; by default they are summed.
        """
        from crmpp.results.maps import plot_intensity

        return plot_intensity(self, kind, ax, mark, **options)


def total_law(pattern: Pattern, total_shape: float, future_exposure: float = 1.0) -> PoissonPredictive:
    """The types' totals have Jeffreys shares, and the shrinkage prior with |α| - γ = `total_shape` on their sum."""
    return PoissonPredictive(
        pattern.counts, 0.5, len(pattern.counts) / 2 - total_shape, pattern.exposure, future_exposure
    )
