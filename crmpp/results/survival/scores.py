"""The log-likelihood of each row, for cross-validation."""

import numpy as np
from scipy.special import gammaln

from crmpp.frames.subjects import Subjects
from crmpp.numerics.arrays import Host
from crmpp.results.survival.baseline import Baseline, Classes
from crmpp.results.survival.smooth import MixtureBaseline


def default_edges(subjects: Subjects, bins: int | None) -> Host:
    """Quantiles of the event times. They depend on the data alone, so that all fits to it are scored alike."""
    times = subjects.time[subjects.event]
    bins = bins or int(np.clip(len(times) // 15, 2, 10))
    return np.quantile(times, np.arange(1, bins) / bins, method="lower") if len(times) else np.zeros(0)


def _log_share(values: Host, cause: Host) -> Host:
    own = np.take_along_axis(values, np.maximum(cause, 0)[None, :, None], -1)[..., 0]
    return np.log(np.maximum(own, 1e-300))


def log_likelihood(
    baseline: Baseline, classes: Classes | None, subjects: Subjects, rows: Host, risks: Host, edges: Host | None
) -> Host:
    """Shaped (draw, row), for rows of one stratum. With `edges`, an event is scored by the probability of its bin."""
    stratum = subjects.stratum[rows[0]]
    time = subjects.time[rows]
    start = subjects.start[rows]
    event = subjects.event[rows]

    def depth(times: Host) -> Host:
        distinct, which = np.unique(times, return_inverse=True)
        return risks * baseline.cumulative(distinct, stratum, classes)[:, which]

    passed = 0.0 if subjects.entry is None else depth(start).sum(-1)
    if subjects.count is not None:
        expected = depth(time).sum(-1) - passed
        return subjects.count[rows] * np.log(expected) - expected - gammaln(subjects.count[rows] + 1)
    low, high = time, time if subjects.upper is None else subjects.end[rows]
    if edges is not None:
        edges = np.concatenate([[-1.0], edges, [subjects.time.max()]])
        index = np.searchsorted(edges, time)
        lowest = edges[index - 1] if subjects.entry is None else np.maximum(edges[index - 1], start)
        low, high = np.where(event, lowest, time), np.where(event, edges[index], time)
    before = depth(low)
    scores = passed - before.sum(-1)
    if (within := event & (high > low)).any():
        rise = depth(np.where(within, high, high[within][0]))[:, within] - before[:, within]
        total = rise.sum(-1)
        scores[:, within] += np.log(-np.expm1(-total))
        if rise.shape[-1] > 1:
            scores[:, within] += _log_share(rise / total[..., None], subjects.cause[rows][within])
    if (exact := event & (high == low)).any():
        assert isinstance(baseline, MixtureBaseline)
        scores[:, exact] += _log_share(
            risks[:, exact] * baseline.rate(time[exact], stratum), subjects.cause[rows][exact]
        )
    return scores
