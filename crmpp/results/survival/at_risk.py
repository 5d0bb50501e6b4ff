"""The baseline of those at risk: each rise of Z, times the mean risk of the rows that were at risk for it.

Its curves are what Kaplan-Meier's and Nelson-Aalen's estimates see in rows with delayed entry or changing covariates.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from crmpp.frames.ties import event_bounds
from crmpp.numerics.arrays import Host
from crmpp.results.survival.baseline import Baseline, Classes, pick, running_total
from crmpp.results.survival.risk_totals import Spans, fill_empty, total_risks
from crmpp.results.survival.smooth import MixtureBaseline
from crmpp.results.survival.steps import StepBaseline, StepMeasure

if TYPE_CHECKING:
    from crmpp.results.survival.selection import Sample

_CELLS_BY_EVENTS, _CELLS_BY_TIME = 64, 16


def _share_survived(depth: Host) -> Host:
    """The mean share of a period lived by one who dies in it, when the hazard over the whole period is `depth`."""
    depth = np.clip(depth, 1e-6, None)
    return 1 / depth - 1 / np.expm1(np.minimum(depth, 500))


def _cell(edges: Host, times: Host) -> Host:
    return np.clip(np.searchsorted(edges, times) - 1, 0, len(edges) - 2)


def _edges(sample: "Sample", rows: Host) -> Host:
    """Cells that follow the events and the clock, and so do not depend on where rows are split."""
    subjects = sample.subjects
    even = np.linspace(subjects.start[rows].min(), subjects.end[rows].max(), _CELLS_BY_TIME + 1)
    times, events = subjects.event_times[rows], subjects.num_events[rows]
    if not events.any():
        return even
    return np.union1d(
        even, np.quantile(times, np.linspace(0, 1, _CELLS_BY_EVENTS + 1), weights=events, method="inverted_cdf")
    )


def _mean_risks(sample: "Sample", rows: Host, spans: Spans, cause: int) -> Host:
    """Of the time lived in each cell, shaped (draw, cell). Where nobody is at risk, the last mean holds."""
    lived = spans.totals(np.ones(len(rows)))
    return fill_empty(total_risks(sample, rows, spans, cause) / np.maximum(lived, 1e-300), lived == 0)


@dataclass
class _AtRiskMixture(MixtureBaseline):
    """By stratum, `mean_risks` is shaped (draw, cell, cause), for the cells between `edges`."""

    edges: list[Host] = field(default_factory=list)
    mean_risks: list[Host] = field(default_factory=list)

    def subset(self, draws: slice) -> Self:
        return replace(super().subset(draws), mean_risks=[each[draws] for each in self.mean_risks])

    def cumulative(self, times: Host, stratum: int, classes: Classes | None = None) -> Host:
        edges, risks, cell = self.edges[stratum], self.mean_risks[stratum], _cell(self.edges[stratum], times)
        at_edges, at_times = np.split(super().cumulative(np.append(edges, times), stratum, classes), [len(edges)], 1)
        at_edges[:, 0] = 0  # the first cell reaches back to the origin
        totals = running_total(risks * np.diff(at_edges, axis=1))
        return totals[:, cell] + risks[:, cell] * (at_times - at_edges[:, cell])

    def rate(self, times: Host, stratum: int) -> Host:
        return super().rate(times, stratum) * self.mean_risks[stratum][:, _cell(self.edges[stratum], times)]

    def nodes(self, stratum: int) -> Host:
        return np.append(super().nodes(stratum), self.edges[stratum])[None]


class HazardClock:
    """Time as a typical draw's cumulative hazard, so that exposure counts most where the hazard is highest.

    A row whose event lies in a period lives a `share` of it, which is a function of its hazard over that period.
    """

    def __init__(self, sample: "Sample", baseline: MixtureBaseline, share: Callable[[Host], Host]) -> None:
        self.sample, self.share, self.bounds = sample, share, event_bounds(sample.subjects)
        self.baseline = baseline.subset(slice(0, None, max(1, len(sample.effects) // 32)))

    def spans(self, stratum: int, edges: Host) -> Spans:
        """Of the stratum's rows, over the cells between these times."""
        subjects, rows = self.sample.subjects, self.sample.rows_by_stratum[stratum]
        lower, upper = (bound[rows] for bound in self.bounds)
        within, nodes = upper > lower, np.union1d(self.baseline.nodes(stratum), edges)
        nodes = nodes[: np.searchsorted(nodes, max(edges[-1], upper.max())) + 1]
        by_cause = np.maximum.accumulate(self.baseline.cumulative(nodes, stratum).mean(0))
        start, end, at_edges = (np.interp(t, nodes, by_cause.sum(1)) for t in (subjects.start[rows], lower, edges))
        rises = np.column_stack(
            [np.interp(upper[within], nodes, z) - np.interp(lower[within], nodes, z) for z in by_cause.T]
        )
        depth = (np.exp(self.sample.mean_log_risks(rows[within])) * rises).sum(1)
        end[within] += self.share(depth) * rises.sum(1)
        return Spans.in_time(start, end, subjects.weights[rows], at_edges)


def _mixture_at_risk(sample: "Sample", baseline: MixtureBaseline) -> _AtRiskMixture:
    clock, result = HazardClock(sample, baseline, _share_survived), _AtRiskMixture(**vars(baseline))
    for stratum, rows in enumerate(sample.rows_by_stratum):
        result.edges.append(_edges(sample, rows))
        spans, causes = clock.spans(stratum, result.edges[-1]), range(len(baseline.measures[stratum]))
        result.mean_risks.append(np.stack([_mean_risks(sample, rows, spans, cause) for cause in causes], -1))
    return result


def _jump_risks(sample: "Sample", rows: Host, measure: StepMeasure, cause: int, has_rivals: bool) -> Host:
    """The mean risk that meets each of a measure's fixed jumps, shaped like them."""
    subjects, weights = sample.subjects, sample.subjects.weights[rows]
    times, first, of_atom = np.unique(measure.event_time, return_index=True, return_inverse=True)
    _, block = np.unique(measure.event_block[first], return_inverse=True)
    entered, left = (np.searchsorted(times, edge[rows], "right") for edge in (subjects.start, subjects.time))
    last = np.maximum(left - 1, 0)
    ends_there = subjects.event[rows] & (times[last] == subjects.time[rows])
    is_own = ends_there & ((subjects.cause[rows] == cause) | (not has_rivals))
    own, ending = (np.bincount(last, weights * flag, len(times)) for flag in (is_own, ends_there))

    risks = np.exp(sample.mean_log_risks(rows)[:, cause])
    number, total = Spans(entered, left, weights, len(times)).totals(np.column_stack([np.ones(len(rows)), risks])).T
    # Within a block of pooled times, each counts by its part of the block's jump.
    expected = own / total
    part = expected / np.bincount(block, expected)[block]
    # A stored jump is a block of times or, if the measure carries marks, one of a time's atoms.
    of_jump = block[of_atom][np.unique(measure.event_block, return_index=True)[1]]
    jump = np.bincount(of_jump, measure.fixed.mean(0))
    clock = np.append(0.0, part.cumsum())
    clock[np.flatnonzero(np.diff(block, prepend=-1, append=-1))] = np.arange(block[-1] + 2)

    # Of several who die at one time, only the last is at risk for the whole jump.
    def unlived(depth: Host) -> Host:
        return ends_there * (1 - is_own / own[last]) * (1 - _share_survived(depth)) * part[last]

    crude = np.log1p(own / (number - ending + 0.5))
    start, end, blocks = clock[entered], clock[left], block[-1] + 1
    lived = Spans(start, end - unlived(crude[last]), weights, blocks).totals(np.ones(len(rows)))
    spans = Spans(start, end - unlived(risks * (jump[block] * part)[last]), weights, blocks)
    return (total_risks(sample, rows, spans, cause) / lived)[:, of_jump]


def _measure_at_risk(sample: "Sample", rows: Host, measure: StepMeasure, cause: int, has_rivals: bool) -> StepMeasure:
    subjects, edges = sample.subjects, _edges(sample, rows)
    spans = Spans.in_time(subjects.start[rows], subjects.time[rows], subjects.weights[rows], edges)
    risks = _mean_risks(sample, rows, spans, cause)
    middles = (measure.grid[:, 1:] + measure.grid[:, :-1]) / 2
    return replace(
        measure,
        fixed=measure.fixed * (_jump_risks(sample, rows, measure, cause, has_rivals) if measure.fixed.size else 1),
        atom_size=measure.atom_size * pick(risks, _cell(edges, measure.atom_time)),
        drift=running_total(np.diff(measure.drift) * pick(risks, _cell(edges, middles))),
    )


def at_risk_baseline(sample: "Sample", baseline: Baseline) -> Baseline:
    """One whose subject of risk 1 has the hazard of the sample's rows at risk, frailties included."""
    if isinstance(baseline, MixtureBaseline):
        return _mixture_at_risk(sample, baseline)
    assert isinstance(baseline, StepBaseline)
    return StepBaseline(
        [
            [_measure_at_risk(sample, rows, each, cause, len(causes) > 1) for cause, each in enumerate(causes)]
            for rows, causes in zip(sample.rows_by_stratum, baseline.measures, strict=True)
        ]
    )
