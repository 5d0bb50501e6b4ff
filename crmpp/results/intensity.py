"""The result of `fit_intensity`."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray as xr
from scipy.special import gammaln, logsumexp

from crmpp.frames.pattern import Pattern, points_in
from crmpp.frames.values import match_levels
from crmpp.numerics.arrays import Host, counted, positive
from crmpp.observations.checks import Problem, refuse, require_memory
from crmpp.observations.window import clipped_cells
from crmpp.results.fit import Fit, fingerprint
from crmpp.results.loo import Loo, Scoring, leave_one_out
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.regions import VALUES_AT_ONCE, grid_edges, integrate, scatter
from crmpp.shrinkage import PoissonPredictive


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

    def _coefficient_draws(self) -> Host:
        """Shaped (draw, type, term)."""
        values = vars(self)["posterior"]["coefficients"].values  # read often, so not copied
        return values.reshape(-1, len(self.term_centre), len(self.mixtures)).swapaxes(1, 2)

    def _mixture_at(self, points: Host, code: int, draws: slice | Host = slice(None)) -> Host:
        """One type's intensity where the covariates are at their centre, shaped (draw, point)."""
        return self.mixtures[code].subset(draws).values(points if points.shape[1] > 1 else points[:, 0])

    def _risk(self, terms: Host, code: int, draws: slice | Host = slice(None)) -> Host:
        return np.exp(self._coefficient_draws()[draws, code] @ (terms - self.term_centre).T)

    def _at(self, points: Host, code: int, draws: slice | Host = slice(None)) -> Host:
        """One type's intensity, shaped (draw, point)."""
        values = self._mixture_at(points, code, draws)
        if self.pattern.covariates:
            values *= self._risk(self.pattern.terms(points), code, draws)
        return values

    def _read(self, points: Any, mark: Any = None) -> tuple[Host, Any]:
        values, table = points_in(points, self.pattern.region, mark)
        fix = "The fit says nothing of other places. Check the units and the order of the columns."
        outside = Problem(~self.pattern.region.contains(values), "A point is missing or outside the window", fix)
        refuse([outside], table.labels)
        return values, table

    def intensity(self, points: Any) -> xr.DataArray:
        """The intensity at points in the window.

        Args:
            points: Given like the fitted points. A frame's columns are matched by name.

        Returns:
            Draws along `point`. In one dimension its labels are the points, and dates are on the points' own clock.

        Example:
            `fit.intensity([1860, 1920]).mean(("chain", "draw"))`
        """
        return self._intensity(self._read(points)[0])

    def _intensity(self, points: Host) -> xr.DataArray:
        require_memory(
            2 * len(self.mixtures[0]) * len(self.mixtures) * len(points),
            "The draws of the intensity",
            "Ask for fewer points.",
        )
        labels = self.pattern.region.labels(points) if points.shape[1] == 1 else np.arange(len(points))
        values = np.stack([self._at(points, code) for code in range(len(self.mixtures))], 1)
        return self._by_type("intensity", values, {"point": labels})

    def _expected(self, region: Any) -> Host:
        totals = self.posterior["total"].values.reshape(-1, len(self.mixtures))
        if region is None:
            return totals
        part = self.pattern.region.part(region)
        return np.zeros_like(totals) if part is None else np.minimum(integrate(self, part), totals)

    def expected_count(self, region: Any = None) -> xr.DataArray:
        """The intensity's integral: the expected number of points in one unit of exposure.

        Args:
            region: Given like a window. Only its part in the window counts. By default, the whole window.

        Returns:
            One value for each draw.

        Example:
            `fit.expected_count((1851, 1890))`
        """
        return self._by_type("expected_count", self._expected(region), {})

    def predictive_counts(self, exposure: float = 1.0, region: Any = None, *, seed: int = 0) -> xr.DataArray:
        """The number of points in a further period of observation.

        Args:
            exposure: That period's length, in the unit of the fit's `exposure`.
            region: As for `expected_count`.
            seed: For the Poisson draws.

        Returns:
            One count for each draw.

        Example:
            `fit.predictive_counts(0.5).quantile([0.025, 0.975])`
        """
        counts = np.random.default_rng(seed).poisson(positive("exposure", exposure) * self._expected(region))
        return self._by_type("count", counts, {})

    def simulate(self, exposure: float = 1.0, size: int = 1, *, seed: int = 0) -> list[Any]:
        """Future patterns, each from a different draw.

        Args:
            exposure: How long each is observed for.
            size: How many patterns.
            seed: For the choice of draws, and the points.

        Returns:
            Arrays of points or, with types, pairs of those and their types. Dates keep the points' time zone.

        Example:
            `[len(pattern) for pattern in fit.simulate(size=10)]`
        """
        rng, region, types = np.random.default_rng(seed), self.pattern.region, self.pattern.types
        size, totals = counted("size", size), self._expected(None) * positive("exposure", exposure)
        require_memory(8 * size * totals.sum(1).mean(), f"{size} patterns", "Ask for fewer, or for less exposure.")
        draws = rng.choice(len(totals), size, replace=size > len(totals))
        patterns = scatter(self, draws, totals[draws], rng)
        if types is None:
            return [region.for_users(points) for points, _ in patterns]
        return [(region.for_users(points), np.array(types, object)[codes]) for points, codes in patterns]

    def log_predictive(self, points: Any, exposure: float = 1.0, mark: Any = None) -> float:
        """The log density of a new pattern, E exp(Σ log (exposure · λ(x)) - exposure · ∫ λ), over the posterior.

        The counts are integrated exactly. The places are averaged over the draws, which errs low for a large pattern.

        Args:
            points: The whole of a new pattern in the window, given like the fitted points.
            exposure: How long it was observed for.
            mark: Each point's type, as an array or a column of `points`, if the fit has types.

        Example:
            `fit.log_predictive([1860.5, 1890.2], exposure=0.01)`
        """
        values, table = self._read(points, mark)
        exposure, types = positive("exposure", exposure), self.pattern.types
        if (mark is None) != (types is None):
            raise ValueError("Give mark= if and only if the fit has types.")
        codes = (
            np.zeros(len(values), int)
            if types is None
            else match_levels(table.column(mark, "mark"), types, table.labels)
        )
        totals, counts = self._expected(None), np.bincount(codes, minlength=len(self.mixtures))
        places, step = -np.log(totals) @ counts, max(1, VALUES_AT_ONCE // len(totals))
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
        size = max(1, VALUES_AT_ONCE // 4 // len(totals))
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
        points = self.pattern.points
        if not len(points):
            centres, volumes = clipped_cells(grid_edges(self, self.pattern.region), self.pattern.region.polygon)
            points = centres[volumes > 0]
        distinct = np.unique(points[np.linspace(0, len(points) - 1, 12).astype(int)[1:-1]], axis=0)
        return self.posterior.assign(intensity=self._intensity(distinct))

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
        averaged over any third axis. "forest" shows the coefficients.

        Args:
            kind: "mean", "sd" or "forest".
            ax: The matplotlib axes to draw on; new ones by default.
            mark: The type to draw. By default the types are summed.
            **options: For `plot_bands` in one dimension, or for the forest plot.

        Example:
            `fit.plot(prob=0.9)`
        """
        from crmpp.results.maps import plot_intensity

        return plot_intensity(self, kind, ax, mark, **options)


def total_law(pattern: Pattern, total_shape: float, future_exposure: float = 1.0) -> PoissonPredictive:
    """The types' totals have Jeffreys shares, and the shrinkage prior with |α| - γ = `total_shape` on their sum."""
    return PoissonPredictive(
        pattern.counts, 0.5, len(pattern.counts) / 2 - total_shape, pattern.exposure, future_exposure
    )
