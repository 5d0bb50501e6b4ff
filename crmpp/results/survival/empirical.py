"""Classical estimates, to lay beside a fit and to check it."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from crmpp.frames.design import Design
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


def proportional_hazards_test(subjects: Subjects, design: Design, log_risk: Host, event: Host) -> pd.DataFrame:
    """A score test of each effect's trend in the rank of time, from the Schoenfeld residuals."""
    x, risk = design.matrix, subjects.weights * np.exp(log_risk)
    trend = np.zeros(len(x))
    trend[event] = pd.Series(subjects.time[event]).rank(pct=True) - 0.5
    score, information = np.zeros((2, x.shape[1])), np.zeros((3, x.shape[1], x.shape[1]))
    for stratum in np.unique(subjects.stratum[event]):
        rows = np.flatnonzero(subjects.stratum == stratum)
        dead, entry = rows[event[rows]], None if subjects.entry is None else subjects.entry[rows]
        dead = dead[np.argsort(subjects.time[dead])]
        times = subjects.time[dead]
        sums = sum_at_risk(
            risk[rows, None] * np.column_stack([np.ones(len(rows)), x[rows]]), entry, subjects.time[rows], times
        )
        means = sums[:, 1:] / sums[:, :1]
        for power in range(3):
            weight = subjects.weights[dead] * trend[dead] ** power
            running = np.append(0.0, np.cumsum(weight / sums[:, 0]))
            passed = 0.0 if entry is None else running[np.searchsorted(times, entry, "right")]
            expected = risk[rows] * (running[np.searchsorted(times, subjects.time[rows], "right")] - passed)
            information[power] += (x[rows].T * expected) @ x[rows] - (means.T * weight) @ means
            if power < 2:
                score[power] += weight @ (x[dead] - means)
    adjustment = information[1] @ np.linalg.pinv(information[0], hermitian=True)
    score, variance = score[1] - adjustment @ score[0], information[2] - adjustment @ information[1]
    chi2 = np.append(score**2 / np.diag(variance), score @ np.linalg.pinv(variance, hermitian=True) @ score)
    freedom = np.append(np.ones(len(score), int), len(score))
    return pd.DataFrame(
        {"chi2": chi2, "df": freedom, "p": chdtrc(freedom, chi2)}, pd.Index([*design.terms, "global"], name="term")
    )
