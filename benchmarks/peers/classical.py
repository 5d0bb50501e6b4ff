"""Maximum likelihood for proportional hazards, written apart from crmpp. Each gives estimates and standard errors."""

import numpy as np


def _maximise(derivatives, size):
    """Newton's method with halved steps. `derivatives` gives the value, the gradient and the information."""
    point = np.zeros(size)
    value, gradient, information = derivatives(point)
    for _ in range(200):
        step = np.linalg.solve(information, gradient)
        if step @ gradient < 1e-8:
            break
        with np.errstate(all="ignore"):
            while not (trial := derivatives(point + step))[0] >= value - 1e-9:
                step /= 2
        point, (value, gradient, information) = point + step, trial
    return point, np.linalg.inv(information)


def _orthonormal(x):
    q, r = np.linalg.qr(x - x.mean(0))
    return q * len(x) ** 0.5, np.linalg.inv(r) * len(x) ** 0.5


def cox(x, time, event, entry=None, stratum=None):
    """By the partial likelihood, with Efron's rule for ties."""
    (z, back), size = _orthonormal(np.asarray(x, float).reshape(len(time), -1)), np.size(x) // len(time)
    time, event = np.asarray(time), np.asarray(event, bool)
    entry = np.full(len(time), -1.0) if entry is None else np.asarray(entry)
    stratum = np.zeros(len(time), int) if stratum is None else np.asarray(stratum)
    dead = np.flatnonzero(event)
    dead = dead[np.lexsort((time[dead], stratum[dead]))]
    _, first, tie = np.unique(np.column_stack([stratum, time])[dead], axis=0, return_index=True, return_inverse=True)
    at, where = time[dead[first], None], stratum[dead[first], None]
    at_risk = ((stratum == where) & (entry < at) & (time >= at)).astype(float)
    gone = (np.arange(len(dead)) - first[tie]) / np.bincount(tie)[tie]
    powers = np.column_stack([np.ones(len(z)), z, (z[:, :, None] * z[:, None]).reshape(len(z), -1)])

    def derivatives(b):
        terms = np.exp(z @ b)[:, None] * powers
        sums = (at_risk @ terms)[tie] - gone[:, None] * np.add.reduceat(terms[dead], first)[tie]
        mean, square = np.split(sums[:, 1:] / sums[:, :1], [size], 1)
        value = (z[dead] @ b).sum() - np.log(sums[:, 0]).sum()
        return value, (z[dead] - mean).sum(0), square.sum(0).reshape(size, size) - mean.T @ mean

    b, covariance = _maximise(derivatives, size)
    return back @ b, np.sqrt(np.diag(back @ covariance @ back.T))


def grouped(x, time, cause, entry=None, stratum=None):
    """For whole periods: the complementary log-log model, in which causes 1, 2, ... share each period's deaths.

    The results are shaped (term, cause).
    """
    (z, back), time, cause = (
        _orthonormal(np.asarray(x, float).reshape(len(time), -1)),
        np.asarray(time),
        np.asarray(cause),
    )
    periods, causes = np.unique(time[cause > 0]), cause.max()
    entry = np.zeros(len(time)) if entry is None else np.asarray(entry)
    row, period = np.nonzero((entry[:, None] < periods) & (periods <= time[:, None]))
    outcome = np.where(periods[period] == time[row], cause[row], 0)[:, None] == np.arange(1, causes + 1)
    cell = np.unique(period + (0 if stratum is None else len(periods) * np.asarray(stratum)[row]), return_inverse=True)[
        1
    ]
    design, died = np.column_stack([z[row], np.eye(cell.max() + 1)[cell]]), outcome.any(1, keepdims=True)
    # A faint ridge keeps the levels finite in periods where nobody dies, or everybody does.
    ridge = np.tile(1e-4 * (np.arange(design.shape[1]) >= z.shape[1]), causes)

    def derivatives(b):
        log_hazards = design @ b.reshape(causes, -1).T
        hazards = np.exp(log_hazards)
        total = hazards.sum(1, keepdims=True)
        share, dying = hazards / total, -np.expm1(-total)
        value = log_hazards[outcome].sum() + np.where(died, np.log(dying / total), -total).sum()
        odds = total * np.exp(-total) / dying
        slope, bend = np.where(died, odds - 1, -total), died * (1 - odds * total / dying)
        blocks = [
            [
                (design.T * -(share[:, j] * (slope[:, 0] * (j == k) + bend[:, 0] * share[:, k]))) @ design
                for k in range(causes)
            ]
            for j in range(causes)
        ]
        gradient = ((outcome + slope * share).T @ design).ravel()
        return value - ridge @ b**2 / 2, gradient - ridge * b, np.block(blocks) + np.diag(ridge)

    b, covariance = _maximise(derivatives, len(ridge))
    own = np.arange(z.shape[1]) + design.shape[1] * np.arange(causes)[:, None]
    errors = [np.sqrt(np.diag(back @ covariance[np.ix_(index, index)] @ back.T)) for index in own]
    return back @ b[own].T, np.transpose(errors)
