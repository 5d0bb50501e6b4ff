"""The log-likelihood of each subject, for cross-validation."""

import numpy as np
from scipy.special import gammaln

from crmpp.frames.subjects import Subjects
from crmpp.numerics.arrays import Host
from crmpp.results.fit import fingerprint
from crmpp.results.loo import Scoring
from crmpp.results.survival.baseline import Baseline
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline

_SCORES_AT_ONCE = 2**20


def event_quantiles(subjects: Subjects, levels: Host) -> Host:
    """The times by which these shares of the events have come."""
    events = subjects.event
    return np.quantile(subjects.event_times[events], levels, weights=subjects.num_events[events], method="inverted_cdf")


def default_edges(subjects: Subjects, bins: int | None) -> Host:
    """Quantiles of the event times. They depend on the data alone, so that all fits to it are scored alike."""
    bins = bins or int(np.clip(subjects.num_events.sum() // 15, 2, 10))
    return event_quantiles(subjects, np.arange(1, bins) / bins) if subjects.event.any() else np.zeros(0)


def _log_own(values: Host, cause: Host) -> Host:
    own = np.take_along_axis(values, np.maximum(cause, 0)[None, :, None], -1)[..., 0]
    return np.log(np.maximum(own, 1e-300))


class _Scorer:
    """A spell is a subject's run of rows up to an event, or to its end. Each row is survived up to `low`, and its
    stretch from there to `high` is part of the interval in which the spell's event is known to lie.
    """

    def __init__(self, sample: Sample, baseline: Baseline, edges: Host | None) -> None:
        subjects, self.sample, self.baseline = sample.subjects, sample, baseline
        self.classes = sample.cause_classes(baseline)
        subject = np.arange(len(subjects)) if subjects.subject is None else subjects.subject
        self.order = order = np.lexsort((subjects.time, subjects.start, subject))
        self.first = np.append(np.flatnonzero(np.diff(subject[order], prepend=-1)), len(order))
        continues = np.append(
            (np.diff(subject[order]) == 0) & (subjects.time[order[:-1]] <= subjects.start[order[1:]]), False
        )
        self.ends_spell = np.empty(len(order), bool)
        self.ends_spell[order] = subjects.event[order] | ~continues
        self.low, self.high = subjects.time, subjects.end
        if edges is not None:
            ends = np.flatnonzero(self.ends_spell[order])
            last = np.empty(len(order), int)
            last[order] = order[ends.repeat(np.diff(ends, prepend=-1))]
            edges = np.concatenate([[-1.0], edges, [subjects.time.max()]])
            index, start = (
                np.searchsorted(edges, subjects.time[last]),
                -1.0 if subjects.entry is None else subjects.start,
            )
            self.low = np.where(subjects.event[last], np.clip(edges[index - 1], start, subjects.time), subjects.time)
            self.high = np.where(subjects.event, edges[index], subjects.time)

    def _in_stratum(self, rows: Host) -> tuple[Host, Host]:
        """The rows' own terms, shaped (draw, row), and their hazards from `low` to `high`, by cause as well."""
        subjects, baseline, risks = self.sample.subjects, self.baseline, self.sample.fitted_risks(rows)
        stratum, low, high = subjects.stratum[rows[0]], self.low[rows], self.high[rows]

        def depth(times: Host, some: Host | slice = slice(None)) -> Host:
            distinct, which = np.unique(times[some], return_inverse=True)
            return risks[:, some] * baseline.cumulative(distinct, stratum, self.classes)[:, which]

        before = depth(low)
        scores, rise = -before.sum(-1), np.zeros(before.shape)
        if subjects.entry is not None:
            scores += depth(subjects.start[rows]).sum(-1)
        if subjects.count is not None:
            return subjects.count[rows] * np.log(-scores) + scores - gammaln(subjects.count[rows] + 1), rise
        if (within := high > low).any():
            rise[:, within] = depth(high, within) - before[:, within]
        if (exact := subjects.event[rows] & ~within).any():
            assert isinstance(baseline, MixtureBaseline)
            rates = risks[:, exact] * baseline.rate(low[exact], stratum)
            scores[:, exact] += _log_own(rates, subjects.cause[rows][exact])
        return scores, rise

    def __call__(self, some: Host) -> Host:
        """Shaped (draw, subject), for a run of consecutive subjects."""
        subjects, rows = self.sample.subjects, self.order[self.first[some[0]] : self.first[some[-1] + 1]]
        strata = [np.flatnonzero(subjects.stratum[rows] == each) for each in np.unique(subjects.stratum[rows])]
        found, places = [self._in_stratum(rows[own]) for own in strata], np.argsort(np.concatenate(strata))
        scores, rise = (
            found[0] if len(found) == 1 else (np.concatenate(part, 1)[:, places] for part in zip(*found, strict=True))
        )
        ends = np.flatnonzero(self.ends_spell[rows])
        if len(ends) < len(rows):
            rise = np.add.reduceat(rise, np.append(0, ends[:-1] + 1), 1)
        bracketed = (self.high > self.low)[rows[ends]]
        rise, ends = rise[:, bracketed], ends[bracketed]
        total = rise.sum(-1)
        scores[:, ends] += np.log(-np.expm1(-total))
        if rise.shape[-1] > 1:
            scores[:, ends] += _log_own(rise / total[..., None], subjects.cause[rows[ends]])
        return scores if len(some) == len(rows) else np.add.reduceat(scores, self.first[some] - self.first[some[0]], 1)


def scoring(sample: Sample, baseline: Baseline, name: str, edges: Host | None) -> Scoring:
    """With `edges`, an event is scored by the probability of its bin. A subject is labelled by its earliest row."""
    subjects, scorer = sample.subjects, _Scorer(sample, baseline, edges)
    first, size = scorer.order[scorer.first[:-1]], max(1, _SCORES_AT_ONCE // len(sample.effects))
    batches = np.split(np.arange(len(first)), np.flatnonzero(np.diff(scorer.first[:-1] // size)) + 1)
    order, owner = np.argsort(subjects.row), np.empty(len(subjects), int)
    owner[scorer.order] = subjects.row[first].repeat(np.diff(scorer.first))
    columns = subjects.time, subjects.cause, subjects.start, subjects.upper, subjects.count, subjects.weights, owner
    identity = fingerprint(edges, *(None if column is None else column[order] for column in columns))
    return Scoring(name, identity, batches, scorer, subjects.row[first], subjects.weights[first])
