"""Classical estimates, to lay beside a fit and to check it."""

import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.numerics.arrays import Host


def sum_at_risk(values: Host, entry: Host | None, end: Host, times: Host) -> Host:
    """Σ values over the rows with entry < t ≤ end."""

    def from_(edge: Host) -> Host:
        order = np.argsort(edge)
        totals = np.concatenate([values[order][::-1].cumsum(0)[::-1], np.zeros((1, *values.shape[1:]))])
        return totals[np.searchsorted(edge[order], times)]

    return from_(end) if entry is None else from_(end) - from_(entry)


def kaplan_meier(time: Host, event: Host, entry: Host | None, weights: Host, at: Host) -> Host:
    times, which = np.unique(time[event], return_inverse=True)
    steps = 1 - np.bincount(which, weights[event]) / np.maximum(sum_at_risk(weights, entry, time, times), 1)
    return np.append(1.0, steps.cumprod())[np.searchsorted(times, at, "right")]


def require_exact_times(subjects: Subjects, what: str) -> None:
    if subjects.upper is not None or subjects.count is not None:
        raise ValueError(f"{what} needs exact or right-censored times, not intervals or counts.")


def sample_censoring(rng: np.random.Generator, subjects: Subjects, rows: Host, draws: int) -> Host:
    """Censoring times: as seen for censored rows, and from the reverse Kaplan-Meier curve, given survival, for
    others.
    """
    grid = np.unique(subjects.time)
    remaining = kaplan_meier(subjects.time, ~subjects.event, subjects.entry, subjects.weights, grid)
    reached = np.append(1.0, remaining)[np.searchsorted(grid, subjects.time[rows])]
    drawn = np.append(grid, grid[-1])[np.searchsorted(-remaining, -reached * rng.random((draws, len(rows))))]
    return np.where(subjects.event[rows], np.maximum(drawn, subjects.time[rows]), subjects.time[rows])
