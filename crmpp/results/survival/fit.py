"""The result of `fit_survival` and `fit_hazard`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from crmpp.frames.values import from_days, read_query
from crmpp.numerics.arrays import Host
from crmpp.results.fit import Fit, fingerprint
from crmpp.results.loo import Loo, Scoring, leave_one_out
from crmpp.results.summaries import contrast
from crmpp.results.survival import empirical, evaluate, functionals, proportionality, scores
from crmpp.results.survival.baseline import Baseline
from crmpp.results.survival.functionals import Curves
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline

_SCORES_AT_ONCE = 2**20


@dataclass(repr=False, eq=False)
class SurvivalFit(Fit):
    """Draws of a survival model. Every quantity is an `xarray.DataArray` whose first dimensions are chain and draw.

    By default a curve is the average over the fitted subjects, for each stratum. Each also takes one of

    - `new=frame`: a curve for each row, along the dimension `row`;
    - `over=frame`: the average over those rows;
    - `by="treat"` or `by={"age": [50, 70]}`: the average over the subjects, or `over`, with that column set to each
      value;
    - `log_risk=scores`, with `stratum=` if there are strata: a curve for each score, for fits from your own program.
    """

    sample: Sample
    baseline: Baseline

    def __getattr__(self, name: str) -> Any:
        # A deferred baseline is drawn only when something first needs it.
        if name == "baseline" and "_draw_baseline" in vars(self):
            self.baseline = self._draw_baseline()
            del self._draw_baseline
        return object.__getattribute__(self, name)

    def defer_baseline(self, draw: Callable[[], Baseline], is_small: bool) -> None:
        del self.baseline
        self._draw_baseline, self._summarises_baseline = draw, is_small

    def __getstate__(self) -> dict[str, Any]:
        return {"baseline": self.baseline} | vars(self)

    @property
    def frailty_variance(self) -> xr.DataArray:
        return self._parameter("frailty_variance", "Give it frailty=.")

    def _times(self, times: Any, argument: str = "times") -> Host:
        values = read_query(times, self.sample.subjects.time_kind, argument)
        if (values < 0).any():
            raise ValueError(f"{argument} cannot be negative.")
        return np.minimum(values, 1e100)

    def _as_times(self, values: Host) -> Host:
        return from_days(values, self.sample.subjects.time_kind)

    def _curves(
        self, name: str, functional: Callable[..., Curves], times: Host, who: dict[str, Any], marks: Any = None
    ) -> xr.DataArray:
        effects, members, coords = self.sample.resolve(**who)
        tail = ({} if marks is None else {"mark": marks}) | {"time": self._as_times(times)}
        size = 1024 if functional in (functionals.survival, functionals.hazard) and len(times) <= 16 else 128
        shape = tuple(map(len, tail.values()))
        values = evaluate.average_curves(self.baseline, effects, members, partial(functional, times=times), shape, size)
        return self._draws(name, values if coords else values[:, 0], coords | tail)

    def _by_cause(
        self, name: str, functional: Callable[..., Curves], times: Any, who: dict[str, Any], by_mark: bool
    ) -> xr.DataArray:
        causes = self.sample.subjects.causes
        if by_mark and causes is None:
            raise ValueError(
                "This fit has no causes. Give it mark=; for continuous marks, use probability or mark_mean."
            )
        draws = self._curves(name, functional, self._times(times), who, causes or [0])
        return draws if by_mark else draws.sum("mark", skipna=False) if causes else draws.isel(mark=0, drop=True)

    def survival(self, times: Any, *, given: Any = None, **who: Any) -> xr.DataArray:
        """P(T > t), or with `given` P(T > t | T > given). It is right-continuous."""
        asked = self._times(times)
        if given is None:
            return self._curves("survival", functionals.survival, asked, who)
        start = self._times(given, "given").item()
        both = self._curves("survival", functionals.survival, np.append(np.maximum(asked, start), start), who)
        return (both[..., :-1] / both[..., -1].drop_vars("time")).assign_coords(time=self._as_times(asked))

    def cumulative_hazard(self, times: Any, *, by_mark: bool = False, **who: Any) -> xr.DataArray:
        """Λ(t), which Nelson-Aalen estimates. With recurrent events it is the mean count. For Z, take -log survival."""
        functional = partial(functionals.cumulative_hazard, classes=self.sample.cause_classes(self.baseline))
        return self._by_cause("cumulative_hazard", functional, times, who, by_mark)

    def hazard(self, times: Any, *, by_mark: bool = False, **who: Any) -> xr.DataArray:
        """The hazard rate of a kernel mixture; per day, if times are timedeltas."""
        if not isinstance(self.baseline, MixtureBaseline):
            raise ValueError(
                "A neutral-to-the-right posterior is discrete, so it has no hazard rate. Use "
                "cumulative_hazard, or fit with fit_hazard."
            )
        return self._by_cause("hazard", functionals.hazard, times, who, by_mark)

    def hazard_ratio(self, times: Any, reference: Any = None, **who: Any) -> xr.DataArray:
        """Each stratum's hazard over that of `reference`, the first by default, at equal covariates."""
        if self.sample.subjects.strata is None:
            raise ValueError("A hazard ratio over time compares strata, so give the fit strata=.")
        column = self.sample.subjects.strata_column
        return contrast(self.hazard(times, by=column, **who), column, reference)["ratio"].rename("hazard_ratio")

    def incidence(self, times: Any, **who: Any) -> xr.DataArray:
        """The cumulative incidence of each cause. With survival, they sum to one in every draw."""
        functional = partial(functionals.incidence, classes=self.sample.cause_classes(self.baseline))
        return self._by_cause("incidence", functional, times, who, True)

    def _expectation(
        self, function: Callable[[Host], Any], times: Host, who: dict[str, Any]
    ) -> tuple[xr.DataArray, xr.DataArray]:
        """E[function(mark); T ≤ t] and P(T ≤ t)."""
        subjects = self.sample.subjects
        if subjects.causes is not None:
            parts = self.incidence(self._as_times(times), **who)
            weights = xr.DataArray(np.asarray(function(np.array(subjects.causes)), float), dims="mark")
            return (parts * weights).sum("mark", skipna=False), parts.sum("mark", skipna=False)
        if subjects.mark is None:
            raise ValueError("This fit has no marks. Give it mark=.")

        def classes(marks: Host) -> Host:
            flat = marks.reshape(-1, marks.shape[-1])
            values = np.asarray(function(flat[:, 0] if flat.shape[1] == 1 else flat), float).reshape(marks.shape[:-1])
            return np.stack([values, 1 - values], -1)

        parts = self._curves("incidence", partial(functionals.incidence, classes=classes), times, who, [0, 1])
        return parts.isel(mark=0, drop=True), parts.sum("mark", skipna=False)

    def probability(self, start: Any, stop: Any, marks: Callable[[Host], Any], **who: Any) -> xr.DataArray:
        """P(start < T ≤ stop, and the mark is in a set), where `marks` says which of an array of marks are in it."""
        limits = np.array([self._times(start, "start").item(), self._times(stop, "stop").item()])
        if limits[0] > limits[1]:
            raise ValueError("start must not be after stop.")
        return self._expectation(marks, limits, who)[0].diff("time").squeeze("time", drop=True).rename("probability")

    def mark_mean(self, horizon: Any, function: Callable[[Host], Any] = np.asarray, **who: Any) -> xr.DataArray:
        """The mean of `function(mark)` among those whose event comes by `horizon`."""
        part, whole = self._expectation(function, self._times(horizon, "horizon")[:1], who)
        return (part / whole).squeeze("time", drop=True).rename("mark_mean")

    def rmst(self, horizon: Any, **who: Any) -> xr.DataArray:
        """The restricted mean survival time: the area under the curve from `origin`, or 0, to `horizon`."""
        times, origin = self._times(horizon, "horizon"), self.sample.subjects.origin or 0.0
        if (times < origin).any() or times.max() >= 1e100:
            raise ValueError("horizon must be finite, and not before the origin.")
        areas = self._curves("rmst", functionals.restricted_mean, times, who)
        areas = areas.copy(data=self._as_times(areas.values - origin))
        return areas if np.ndim(horizon) else areas.squeeze("time", drop=True)

    def quantile(self, p: Any, **who: Any) -> xr.DataArray:
        """The first time at which survival falls to 1 - p.

        It is inf (or NaT) where that is not reached in follow-up.
        """
        levels = np.atleast_1d(np.asarray(p, float))
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"p must lie between 0 and 1, but got {p}.")
        effects, members, coords = self.sample.resolve(**who)
        values = evaluate.quantiles(self.baseline, effects, members, levels)
        if not self.notes.get("prior_only"):
            values[values > self.sample.follow_up(members)[:, None] * (1 + 1e-9)] = np.inf
        draws = self._draws("quantile", self._as_times(values if coords else values[:, 0]), coords | {"p": levels})
        return draws if np.ndim(p) else draws.squeeze("p", drop=True)

    def predict(self, new: Any = None, *, seed: int = 0) -> xr.Dataset:
        """An uncensored `time`, and `mark` if there are marks, for each draw and each fitted or `new` row."""
        outcomes, labels = self.sample.simulate(self.baseline, new, seed)
        parts = {"time": self._draws("time", self._as_times(outcomes[..., 0]), {"row": labels})}
        subjects, never = self.sample.subjects, np.isinf(outcomes[..., 0])
        if subjects.causes is not None:
            code = outcomes[..., -1].astype(int)
            parts["mark"] = self._draws(
                "mark", np.where(never, None, np.array(subjects.causes, object)[code]), {"row": labels}
            )
        elif subjects.mark is not None:
            marks = self._draws(
                "mark",
                np.where(never[..., None], np.nan, outcomes[..., 2:]),
                {"row": labels, "axis": np.arange(subjects.mark.shape[1])},
            )
            parts["mark"] = marks.squeeze("axis", drop=True) if subjects.mark.shape[1] == 1 else marks
        return xr.Dataset(parts)

    def predictive_check(self, times: Any = None, *, replicates: int = 200, seed: int = 0) -> xr.Dataset:
        """Kaplan-Meier curves of the data (`observed`) and of data simulated and censored like it (`replicated`).

        `p_value` is the share of replicates that stray further from the replicates' mean than the data do.
        """
        at = (
            np.linspace(self.sample.subjects.origins.min(), self.sample.subjects.time.max(), 200)
            if times is None
            else self._times(times)
        )
        observed, replicated = self.sample.replicate_curves(self.baseline, at, replicates, seed)
        distances = np.abs(np.vstack([observed, replicated]) - replicated.mean(0)).max(1)
        parts = {
            "observed": ("time", observed),
            "replicated": (("replicate", "time"), replicated),
            "p_value": np.mean(distances[1:] >= distances[0]),
        }
        return xr.Dataset(parts, {"time": self._as_times(at)})

    def check_proportional_hazards(self) -> pd.DataFrame:
        """For each term, a score test of a trend in its effect over time.

        A small `p` speaks against proportionality.
        """
        return proportionality.check_proportional_hazards(self.sample)

    def _scoring(self, bins: Any) -> Scoring:
        subjects, baseline = self.sample.subjects, self.baseline
        name, edges = "counts" if subjects.count is not None else "intervals", None
        if subjects.count is not None or subjects.upper is not None:
            if bins is not None:
                empirical.require_exact_times(subjects, "bins")
        elif bins is False:
            if not isinstance(baseline, MixtureBaseline):
                raise ValueError("A neutral-to-the-right posterior has no density, so it must be scored on bins.")
            name = "densities"
        else:
            edges = (
                scores.default_edges(subjects, bins)
                if bins is None or isinstance(bins, int)
                else self._times(bins, "bins")
            )
            edges = np.unique(edges[edges < subjects.time.max()])
            name = f"{len(edges) + 1} bins"
        classes, size = self.sample.cause_classes(baseline), max(1, _SCORES_AT_ONCE // len(self.sample.effects))
        strata = np.split(np.argsort(subjects.stratum, kind="stable"), np.bincount(subjects.stratum).cumsum()[:-1])
        order = np.argsort(subjects.row)
        outcomes = (
            None if a is None else a[order]
            for a in (
                subjects.time,
                subjects.cause,
                subjects.start,
                subjects.upper,
                subjects.count,
                subjects.weights,
                subjects.row,
            )
        )

        def score(rows: Host) -> Host:
            return scores.log_likelihood(baseline, classes, subjects, rows, self.sample.fitted_risks(rows), edges)

        batches = [rows[start : start + size] for rows in strata for start in range(0, len(rows), size)]
        return Scoring(name, fingerprint(edges, *outcomes), batches, score, subjects.row, subjects.weights)

    def loo(self, bins: Any = None) -> Loo:
        """Leave-one-out cross-validation, in which an event is scored by the probability of its cause and bin of time.

        `bins` is a number of bins or their inner edges; `False` scores a mixture's density instead.
        """
        return leave_one_out(self._scoring(bins))

    def to_arviz(self, log_likelihood: bool = False, bins: Any = None) -> Any:
        """The draws in ArviZ's container, with each subject's log-likelihood, as `loo` defines it, on request."""
        if log_likelihood and bins is not None:
            warnings.warn(
                "ArviZ cannot tell these scores from those of other bins. Give every fit the same bins, or "
                "use crmpp.compare, which checks.",
                stacklevel=2,
            )
        return self._to_arviz(self._scoring(bins) if log_likelihood else None)

    def quantities(self) -> xr.Dataset:
        subjects = self.sample.subjects
        parts = {str(name): draws for name, draws in self.posterior.items() if name != "log_frailty"}
        if ("baseline" in vars(self) or self._summarises_baseline) and subjects.num_strata <= 20:
            times = subjects.event_times[subjects.event] if subjects.event.any() else subjects.end
            at = self._as_times(np.unique(np.quantile(times, [0.1, 0.3, 0.5, 0.7, 0.9], method="lower")))
            parts["survival"] = self.survival(at)
            if isinstance(self.baseline, MixtureBaseline):
                parts["hazard"] = self.hazard(at, by_mark=subjects.causes is not None)
        elif isinstance(vars(self).get("baseline"), MixtureBaseline) or not parts:
            parts["survival"] = self.survival(self._as_times(np.median(subjects.end, keepdims=True)))
        return xr.Dataset(parts)

    def _describe_data(self) -> str:
        subjects = self.sample.subjects
        dropped = f"; {subjects.dropped} invalid rows dropped" if subjects.dropped else ""
        ends = np.maximum.reduceat(
            subjects.end[np.argsort(subjects.stratum, kind="stable")],
            np.append(0, np.bincount(subjects.stratum).cumsum()[:-1]),
        )
        limit = self._as_times(ends.min(keepdims=True))[0]
        shown = f"{limit:g}" if subjects.time_kind == "number" else str(pd.Timedelta(limit))
        where = " in one stratum" if len(ends) > 1 else ""
        size = f"{len(subjects):,} rows, {subjects.num_events.sum():,.0f} events"
        return f"{size}{dropped}; past time {shown}{where} only the prior speaks"

    def _observed(self) -> xr.Dataset:
        subjects = self.sample.subjects
        order = np.argsort(subjects.row)
        columns = {name: getattr(subjects, name) for name in ("time", "event", "entry", "upper", "count", "weights")}
        columns["cause"] = None if subjects.causes is None else subjects.cause
        return xr.Dataset(
            {name: ("row", a[order]) for name, a in columns.items() if a is not None}, {"row": subjects.row[order]}
        )

    def plot(self, kind: str | None = None, *, ax: Any = None, **options: Any) -> Any:
        """Draw "survival", "cumulative_hazard", "hazard", "incidence", "forest" or "check", and return the axes.

        Curves take `prob`, `simultaneous`, `times` and `new`, `over` or `by`; survival also takes `kaplan_meier` and
        `at_risk`, which are on where they apply.
        """
        from crmpp.results.survival.plots import plot_fit

        return plot_fit(self, kind, ax, **options)
