"""The fitted subjects with their risk scores, and the populations that `new=`, `over=` and `by=` describe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from crmpp.frames.design import Columns, Design
from crmpp.frames.subjects import Subjects
from crmpp.frames.table import Table
from crmpp.frames.values import Categories
from crmpp.models.regression import LARGEST_LOG_RISK
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing
from crmpp.results.survival.baseline import Baseline, Classes
from crmpp.results.survival.evaluate import sample_events
from crmpp.results.survival.population import Effects, Members, averages, individuals
from crmpp.results.survival.steps import StepBaseline

_MOST_BY_VALUES = 12


@dataclass
class Sample:
    """Row i's log risk is `x[i] @ effects.coefficients`. Only a fit made from a formula has a `design`."""

    subjects: Subjects
    effects: Effects
    design: Design | None = None
    factors: Host | None = None

    @property
    def x(self) -> Host:
        if self.design is not None:
            return self.design.matrix
        return np.zeros((len(self.subjects), 0)) if self.factors is None else self.factors

    def subset(self, draws: slice) -> Self:
        return replace(self, effects=self.effects.subset(draws))

    @cached_property
    def rows_by_stratum(self) -> list[Host]:
        stratum = self.subjects.stratum
        return np.split(np.argsort(stratum, kind="stable"), np.bincount(stratum).cumsum()[:-1])

    @property
    def has_effects(self) -> bool:
        return bool(self.x.shape[1]) or self.effects.log_frailty is not None

    @property
    def has_entry(self) -> bool:
        """Whether rows have entry times of their own, and not just a common `origin`."""
        subjects = self.subjects
        return subjects.entry is not None and bool((subjects.entry != subjects.origin).any())

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether the data show that a subject stays at risk after an event."""
        subjects = self.subjects
        if subjects.subject is None or not self.has_entry:
            return subjects.count is not None
        last_start = np.zeros(subjects.subject.max() + 1)
        np.maximum.at(last_start, subjects.subject, subjects.start)
        return subjects.count is not None or bool((subjects.end <= last_start[subjects.subject])[subjects.event].any())

    @cached_property
    def _first_weights(self) -> Host:
        """Each subject's weight, on the row with which it starts. Rows that start together share it."""
        subjects = self.subjects
        if subjects.subject is None:
            return subjects.weights
        earliest = np.full(subjects.subject.max() + 1, np.inf)
        np.minimum.at(earliest, subjects.subject, subjects.start)
        is_first = subjects.start == earliest[subjects.subject]
        return subjects.weights * is_first / np.bincount(subjects.subject, is_first)[subjects.subject]

    @cached_property
    def _by_stratum(self) -> Members:
        """Without entry times, every row is one with which its subject starts."""
        stratum, weights = self.subjects.stratum, self._first_weights
        return averages([(self.x[rows], stratum[rows], weights[rows]) for rows in self.rows_by_stratum], self.effects)

    def _read(self, frame: Any, argument: str, skip: str | None = None) -> tuple[Columns, Host, Host]:
        """The covariates, strata and labels of a frame's rows, without the column `skip`."""
        table, subjects = Table(frame, argument), self.subjects
        if not table.rows:
            raise ValueError(f"{argument} has no rows.")
        design, stratum = self.design, np.zeros(table.rows, int)
        columns = (
            {}
            if design is None
            else {
                name: design.read_column(table.column(name, "The formula"), table.labels)
                for name in design.columns
                if name != skip
            }
        )
        if self.factors is not None:
            raise ValueError(
                f"A fit from your own program has no formula with which to read {argument}. Pass the "
                "rows' scores instead, as log_risk=draws shaped (chain, draw, row)."
            )
        if subjects.stratification is not None:
            stratum = subjects.stratification.read(table, skip)
        return columns, stratum, table.labels

    def _encode(self, columns: Columns, rows: int) -> Host:
        return np.zeros((rows, 0)) if self.design is None else self.design.encode(columns)

    def _by_values(self, by: Any) -> tuple[str, list[Any]]:
        subjects = self.subjects
        known = dict(self.design.columns) if self.design is not None else {}
        known |= {} if subjects.stratification is None else subjects.stratification.variables
        name, values = next(iter(by.items())) if isinstance(by, Mapping) and len(by) == 1 else (by, None)
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"by must name one covariate or the strata ({listing(list(known))}), but got {by!r}.")
        column = known[name]
        if values is None:
            values = column.levels if isinstance(column, Categories) else np.unique(column).tolist()
            if len(values) > _MOST_BY_VALUES and not isinstance(column, Categories):
                raise ValueError(f"{name} has {len(values)} values. Choose some, as in by={{{name!r}: [...]}}.")
        return name, list(values)

    @property
    def strata_coords(self) -> dict[str, Any]:
        return {} if self.subjects.strata is None else {self.subjects.strata_column: self.subjects.strata}

    def select(self, new: Any = None, over: Any = None, by: Any = None) -> tuple[Members, dict[str, Any]]:
        """The members of each wanted curve, and the dimension that runs over the curves, if any."""
        subjects = self.subjects
        if new is not None:
            if over is not None or by is not None:
                raise ValueError("new gives a curve for each row, so it cannot be combined with over or by.")
            columns, stratum, labels = self._read(new, "new")
            return individuals(self._encode(columns, len(stratum)), stratum), {"row": labels}
        if over is None and by is None:
            return self._by_stratum, self.strata_coords
        name, values = (None, [None]) if by is None else self._by_values(by)
        if over is None:
            rows = np.flatnonzero(self._first_weights)
            columns = (
                {}
                if self.design is None
                else {
                    key: Categories(c.codes[rows], c.levels) if isinstance(c, Categories) else c[rows]
                    for key, c in self.design.columns.items()
                }
            )
            stratum, weights = subjects.stratum[rows], self._first_weights[rows]
        else:
            columns, stratum, _ = self._read(over, "over", name)
            weights = np.ones(len(stratum))
        populations = []
        for value in values:
            series, labels = pd.Series([value], name=name), np.zeros(1, int)
            strata, moved = subjects.stratification, stratum
            if strata is not None and name in strata.variables:
                moved = strata.with_level(stratum, str(name), value)
            if self.design is not None and name in self.design.columns:
                one = self.design.read_column(series, labels)
                columns[name] = (
                    one._replace(codes=one.codes.repeat(len(weights)))
                    if isinstance(one, Categories)
                    else one.repeat(len(weights))
                )
            x = self.x[self._first_weights > 0] if self.factors is not None else self._encode(columns, len(weights))
            populations.append((x, moved, weights))
        return averages(populations, self.effects), {} if name is None else {name: values}

    @staticmethod
    def check_arguments(who: dict[str, Any]) -> None:
        if unknown := set(who) - {"new", "over", "by", "log_risk", "stratum"}:
            raise TypeError(f"Unknown argument {listing(sorted(unknown))}. Curves take new=, over=, by= or log_risk=.")

    def resolve(self, log_risk: Any = None, **who: Any) -> tuple[Effects, Members, dict[str, Any]]:
        """`select`, or else a curve for each of the scores in `log_risk`, with the effects that its members need."""
        stratum, strata = who.pop("stratum", None), self.subjects.num_strata
        if log_risk is None:
            if stratum is not None:
                raise ValueError("stratum= goes with log_risk=. Otherwise, pick the stratum from the result with .sel.")
            return self.effects, *self.select(**who)
        stratum = np.asarray(0 if stratum is None and strata == 1 else stratum)
        if stratum.dtype.kind not in "iu" or not np.isin(stratum, np.arange(strata)).all():
            raise ValueError(
                f"With log_risk=, give stratum= as the strata's places in sorted order, 0 to {strata - 1}."
            )
        scores = np.asarray(log_risk, float)
        if (
            who
            or scores.ndim not in (1, 3, 4)
            or (scores.ndim > 1 and scores.shape[0] * scores.shape[1] != len(self.effects))
        ):
            raise ValueError(
                "log_risk stands alone, and is shaped (row,), (chain, draw, row) or (chain, draw, row, cause)."
            )
        scores = scores[None, :, None] if scores.ndim == 1 else scores.reshape(len(self.effects), scores.shape[2], -1)
        effects = replace(self.effects, coefficients=np.broadcast_to(scores, (len(self.effects), *scores.shape[1:])))
        rows = np.arange(scores.shape[1])
        return effects, individuals(rows, np.broadcast_to(stratum, rows.shape)), {"row": rows}

    def follow_up(self, members: Members) -> Host:
        """For each curve, the last time at which all of its strata have data."""
        last, limit = np.zeros(self.subjects.num_strata), np.full(members.curve[-1] + 1, np.inf)
        np.maximum.at(last, self.subjects.stratum, self.subjects.end)
        np.minimum.at(limit, members.curve, last[members.stratum])
        return limit

    def cause_classes(self, baseline: Baseline) -> Classes | None:
        """How to split a baseline by cause, if it carries the causes as marks."""
        causes = self.subjects.causes
        if causes is None or not isinstance(baseline, StepBaseline) or baseline.measures[0][0].event_mark is None:
            return None
        return lambda marks: (marks == np.arange(len(causes))).astype(float)

    def fitted_risks(self, rows: Host) -> Host:
        """Shaped (draw, row, cause), with each row's own frailty."""
        risks, frailty = individuals(self.x[rows], rows).risks(self.effects.coefficients), self.effects.log_frailty
        return (
            risks
            if frailty is None or self.subjects.cluster is None
            else risks * np.exp(frailty[:, self.subjects.cluster[rows], None])
        )

    @cached_property
    def _mean_log_risks(self) -> Host:
        scores, frailty = self.x @ self.effects.coefficients.mean(0), self.effects.log_frailty
        if frailty is not None:
            scores = scores + np.log(np.exp(frailty).mean(0))[self.subjects.cluster, None]
        return np.clip(scores, -LARGEST_LOG_RISK, LARGEST_LOG_RISK)

    def mean_log_risks(self, rows: Host | slice = slice(None)) -> Host:
        """At the posterior mean of the effects, shaped (row, cause)."""
        return self._mean_log_risks[rows].copy()

    def simulate_fitted(self, baseline: Baseline, rows: Host, seed: int) -> Host:
        subjects, effects = self.subjects, self.effects
        frailty = (
            None
            if effects.log_frailty is None or subjects.cluster is None
            else effects.log_frailty[:, subjects.cluster[rows]]
        )
        members = individuals(self.x[rows], subjects.stratum[rows])
        return sample_events(baseline, effects, members, subjects.start[rows], frailty, self._mark_axes(baseline), seed)

    def _mark_axes(self, baseline: Baseline) -> int:
        return (
            int(self.cause_classes(baseline) is not None) if self.subjects.mark is None else self.subjects.mark.shape[1]
        )

    def simulate(self, baseline: Baseline, new: Any, seed: int) -> tuple[Host, Host]:
        """What `sample_events` returns, and the rows' labels. Each new row gets a frailty of its own."""
        if new is None:
            rows = np.argsort(self.subjects.row)
            return self.simulate_fitted(baseline, rows, seed), self.subjects.row[rows]
        (members, coords), variance, frailty = self.select(new), self.effects.frailty_variance, None
        if variance is not None:
            draws = np.random.default_rng(seed).gamma(
                1 / variance[:, None], variance[:, None], (len(variance), len(members))
            )
            frailty = np.log(np.maximum(draws, 1e-300))
        return sample_events(
            baseline, self.effects, members, np.zeros(len(members)), frailty, self._mark_axes(baseline), seed
        ), coords["row"]
