"""The result of `fit_survival` and `fit_hazard`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from crmpp.frames.values import from_days, read_query
from crmpp.numerics.arrays import Host
from crmpp.results.fit import Fit
from crmpp.results.loo import Loo, Scoring, leave_one_out
from crmpp.results.summaries import contrast
from crmpp.results.survival import empirical, evaluate, functionals, proportionality, scores, survivors
from crmpp.results.survival.at_risk import at_risk_baseline
from crmpp.results.survival.baseline import Baseline
from crmpp.results.survival.functionals import Curves
from crmpp.results.survival.people import Population, describe
from crmpp.results.survival.population import Effects, individuals
from crmpp.results.survival.replicates import replicate_curves
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline


@dataclass(repr=False, eq=False)
class SurvivalFit(Fit):
    """Draws of a survival model. Every quantity is an `xarray.DataArray` whose first dimensions are chain and draw.

    By default there is a curve for each stratum: the average over its subjects or, if the fit had `entry=`, the curve
    of those at risk, as in Kaplan-Meier's estimate. `attrs["population"]` says which. Each also takes one of

    - `new=frame`: a curve for each row, along the dimension `row`;
    - `over=frame`: the average over those rows;
    - `by="treat"` or `by={"age": [50, 70]}`: the average over the subjects' first rows, or `over`, with that column
      set to each value;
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
        return {"baseline": self.baseline} | {name: part for name, part in vars(self).items() if name != "_at_risk"}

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

    @cached_property
    def _at_risk(self) -> Baseline:
        return at_risk_baseline(self.sample, self.baseline) if self.sample.has_effects else self.baseline

    def _population(self, who: dict[str, Any]) -> Population:
        sample = self.sample
        sample.check_arguments(who)
        if not sample.has_entry or any(value is not None for value in who.values()):
            label = describe(who, sample.effects.frailty_variance is not None)
            return Population(self.baseline, *sample.resolve(**who), label)
        strata, no_effects = np.arange(sample.subjects.num_strata), Effects(sample.effects.coefficients[:, :0])
        members = individuals(np.zeros((len(strata), 0)), strata)
        return Population(self._at_risk, no_effects, members, sample.strata_coords, "those at risk")

    def _labelled(self, name: str, values: Host, people: Population, tail: dict[str, Any]) -> xr.DataArray:
        """From values shaped (draw, curve, ...)."""
        draws = self._draws(name, values if people.coords else values[:, 0], people.coords | tail)
        return draws.assign_attrs(population=people.label)

    def _average(self, people: Population, functional: Callable[..., Curves], times: Host, *classes: int) -> Host:
        size = 1024 if functional in (functionals.survival, functionals.hazard) and len(times) <= 16 else 128
        shape = (*classes, len(times))
        return evaluate.average_curves(*people[:3], partial(functional, times=times), shape, size)

    def _curves(
        self, name: str, functional: Callable[..., Curves], times: Host, who: dict[str, Any], marks: Any = None
    ) -> xr.DataArray:
        people, tail = self._population(who), {} if marks is None else {"mark": marks}
        values = self._average(people, functional, times, *map(len, tail.values()))
        return self._labelled(name, values, people, tail | {"time": self._as_times(times)})

    def _by_cause(self, name: str, times: Any, who: dict[str, Any], by_mark: bool) -> xr.DataArray:
        subjects, classes = self.sample.subjects, self.sample.cause_classes(self.baseline)
        if by_mark and subjects.causes is None:
            raise ValueError(
                "This fit has no causes. Give it mark=; for continuous marks, use probability or mark_mean."
            )
        times, people, causes = self._times(times), self._population(who), len(subjects.causes or [0])
        # After a recurrent event the subject is still there, so nobody drops out of the average.
        among_survivors = people.is_mixed and not self.sample.is_recurrent
        if name == "hazard" and among_survivors:
            values = survivors.hazard(*people[:3], times, causes)
        elif name == "cumulative_hazard" and among_survivors:
            values = survivors.cumulative_hazard(*people[:3], times, causes, classes, subjects.time[subjects.event])
        elif name in ("hazard", "hazard_ratio"):
            values = self._average(people, functionals.hazard, times, causes)
        else:
            functional = functionals.incidence if name == "incidence" else functionals.cumulative_hazard
            values = self._average(people, partial(functional, classes=classes), times, causes)
        tail = ({"mark": subjects.causes} if by_mark else {}) | {"time": self._as_times(times)}
        return self._labelled(name, values if by_mark else values.sum(2), people, tail)

    def survival(self, times: Any, *, given: Any = None, **who: Any) -> xr.DataArray:
        """P(T > t), or with `given` P(T > t | T > given). It is right-continuous."""
        asked = self._times(times)
        if given is None:
            return self._curves("survival", functionals.survival, asked, who)
        start = self._times(given, "given").item()
        both = self._curves("survival", functionals.survival, np.append(np.maximum(asked, start), start), who)
        return (
            both[..., :-1]
            .copy(data=both.values[..., :-1] / both.values[..., -1:])
            .assign_coords(time=self._as_times(asked))
        )

    def cumulative_hazard(self, times: Any, *, by_mark: bool = False, **who: Any) -> xr.DataArray:
        """Λ(t) of the people whose curve `survival` gives, which Nelson-Aalen estimates. For Z, take -log survival.

        If `id=` or `count=` shows that events recur, it is `mean_count`.
        """
        return self._by_cause("cumulative_hazard", times, who, by_mark)

    def mean_count(self, times: Any, *, by_mark: bool = False, **who: Any) -> xr.DataArray:
        """The mean number of events by each time, among people who stay at risk after each.

        Args:
            times: A number or a list, in the data's units.
            by_mark: Whether to count each cause apart, along the dimension `mark`.
            who: `new=`, `over=` or `by=`, as for every curve.

        Returns:
            Draws with the further dimension `time`.

        Example:
            ```python
            fit.mean_count([100, 300], by="treat")
            ```
        """
        return self._by_cause("mean_count", times, who, by_mark)

    def _require_rate(self) -> None:
        if not isinstance(self.baseline, MixtureBaseline):
            raise ValueError(
                "A neutral-to-the-right posterior is discrete, so it has no hazard rate. Use "
                "cumulative_hazard, or fit with fit_hazard."
            )

    def hazard(self, times: Any, *, by_mark: bool = False, **who: Any) -> xr.DataArray:
        """The slope of `cumulative_hazard`, for a kernel mixture; per day, if times are timedeltas."""
        self._require_rate()
        return self._by_cause("hazard", times, who, by_mark)

    def hazard_ratio(self, times: Any, reference: Any = None, **who: Any) -> xr.DataArray:
        """Each stratum's hazard over that of `reference`, the first by default, at equal covariates."""
        self._require_rate()
        if self.sample.subjects.strata is None:
            raise ValueError("A hazard ratio over time compares strata, so give the fit strata=.")
        column = self.sample.subjects.strata_column
        ratio = contrast(self._by_cause("hazard_ratio", times, who | {"by": column}, False), column, reference)["ratio"]
        return ratio.rename("hazard_ratio").assign_attrs(population="people with equal covariates")

    def incidence(self, times: Any, **who: Any) -> xr.DataArray:
        """The cumulative incidence of each cause. With survival, they sum to one in every draw."""
        return self._by_cause("incidence", times, who, True)

    def _expectation(
        self, function: Callable[[Host], Any], times: Host, who: dict[str, Any]
    ) -> tuple[xr.DataArray, xr.DataArray]:
        """E[function(mark); T ≤ t] and P(T ≤ t)."""
        subjects = self.sample.subjects
        if subjects.causes is not None:
            parts = self.incidence(self._as_times(times), **who)
            weights = xr.DataArray(np.asarray(function(np.array(subjects.causes)), float), dims="mark")
            return (parts * weights).sum("mark", skipna=False).assign_attrs(parts.attrs), parts.sum(
                "mark", skipna=False
            )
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
        by_then = self._expectation(marks, limits, who)[0]
        return by_then.diff("time").squeeze("time", drop=True).rename("probability").assign_attrs(by_then.attrs)

    def mark_mean(self, horizon: Any, function: Callable[[Host], Any] = np.asarray, **who: Any) -> xr.DataArray:
        """The mean of `function(mark)` among those whose event comes by `horizon`."""
        part, whole = self._expectation(function, self._times(horizon, "horizon")[:1], who)
        return (part / whole).squeeze("time", drop=True).rename("mark_mean").assign_attrs(part.attrs)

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
        people = self._population(who)
        values = evaluate.quantiles(*people[:3], levels)
        if not self.notes.get("prior_only"):
            values[values > self.sample.follow_up(people.members)[:, None] * (1 + 1e-9)] = np.inf
        draws = self._labelled("quantile", self._as_times(values), people, {"p": levels})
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
        subjects = self.sample.subjects
        empirical.require_exact_times(subjects, "The predictive check")
        at = np.linspace(subjects.origins.min(), subjects.time.max(), 200) if times is None else self._times(times)
        observed = empirical.kaplan_meier(subjects.time, subjects.event, subjects.entry, subjects.weights, at)
        replicated = replicate_curves(self.sample, self.baseline, at, replicates, seed)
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
        return scores.scoring(self.sample, baseline, name, edges)

    def loo(self, bins: Any = None) -> Loo:
        """Leave-one-out cross-validation, in which an event is scored by the probability of its cause and bin of time.

        A subject is left out whole, with all of its rows if the fit had `id=`. `bins` is a number of bins or their
        inner edges; `False` scores a mixture's density instead.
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

    def _typical_times(self, levels: Host) -> Host:
        subjects = self.sample.subjects
        if subjects.event.any():
            return scores.event_quantiles(subjects, levels)
        return np.quantile(subjects.end, levels, weights=subjects.weights, method="inverted_cdf")

    def quantities(self) -> xr.Dataset:
        subjects = self.sample.subjects
        parts = {str(name): draws for name, draws in self.posterior.items() if name != "log_frailty"}
        if ("baseline" in vars(self) or self._summarises_baseline) and subjects.num_strata <= 20:
            at = self._as_times(np.unique(self._typical_times(np.array([0.1, 0.3, 0.5, 0.7, 0.9]))))
            parts["survival"] = self.survival(at)
            if isinstance(self.baseline, MixtureBaseline):
                parts["hazard"] = self.hazard(at, by_mark=subjects.causes is not None)
        elif isinstance(vars(self).get("baseline"), MixtureBaseline) or not parts:
            parts["survival"] = self.survival(self._as_times(self._typical_times(np.array([0.5]))))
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
