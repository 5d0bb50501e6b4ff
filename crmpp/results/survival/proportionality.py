"""The test of proportional hazards."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from crmpp.frames.design import Design
from crmpp.frames.subjects import Subjects
from crmpp.numerics.arrays import Host
from crmpp.results.survival.empirical import require_exact_times, sum_at_risk
from crmpp.results.survival.selection import Sample


def check_proportional_hazards(sample: Sample) -> pd.DataFrame:
    """A table of tests, for each cause if the causes have their own coefficients."""
    subjects, design = sample.subjects, sample.design
    require_exact_times(subjects, "The check of proportional hazards")
    if design is None:
        raise ValueError("The check of proportional hazards needs a fit with covariates=.")
    scores = sample.mean_log_risks()
    if scores.shape[1] == 1:
        return proportional_hazards_test(subjects, design, scores[:, 0], subjects.event)
    tables = [
        proportional_hazards_test(subjects, design, score, subjects.cause == k) for k, score in enumerate(scores.T)
    ]
    return pd.concat(tables, keys=subjects.causes, names=["mark"])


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
