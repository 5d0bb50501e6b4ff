"""The test of proportional hazards (Grambsch and Therneau, 1994).

It is the score test of θ = 0 in β(t) = β + θ g(t), at the β that maximises the partial likelihood, where g is one minus
the Kaplan-Meier curve just before t. Without ties, that is the test of R's `cox.zph`.

Tied events are taken to have happened in an unknown order (Kalbfleisch and Prentice, 1973). If R is the total risk of
those who outlast a time, the events i at that time have the likelihood

    ∫ exp(-u) Π (1 - exp(-u wᵢ / R)) du.

For one event this is Cox's w / (w + R). A frequency weight is a power of its row's factor, so no row is repeated.
Efron's approximation would not do: its bias varies with the share who fail, which a large sample shows as a trend.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, exprel

from crmpp.frames.design import Design
from crmpp.frames.subjects import Subjects
from crmpp.numerics.arrays import Host
from crmpp.results.survival.empirical import require_exact_times, sum_at_risk
from crmpp.results.survival.selection import Sample

_NODES = np.linspace(-3.6, 2.4, 41)  # log u is its mode plus sinh(node) s.d.; the left tail is the long one
_MOST_STEPS = 40
_SETTLED = 1e-10  # of a Newton step's gain in log likelihood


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


class _RiskSets:
    """The event times of each stratum, in order. Row i outlasts those from `first[i]` up to, but not, `last[i]`."""

    def __init__(self, subjects: Subjects, event: Host) -> None:
        times = np.unique(subjects.time[event])
        # A last slot in each stratum holds those who outlast all of its events.
        width, offset = len(times) + 1, subjects.stratum * (len(times) + 1)
        ends = offset + np.searchsorted(times, subjects.time, "right") - event
        slots = np.union1d(ends[event], offset + width - 1)
        self.stratum, self.time = slots // width, np.append(times, np.inf)[slots % width]
        self.last = np.searchsorted(slots, ends)
        starts = 0 if subjects.entry is None else np.searchsorted(times, subjects.entry, "right")
        self.first = np.searchsorted(slots, offset + starts)
        self.has_survivors = self.over_survivors(np.ones((len(event), 1)))[:, 0] > 0

    def _running(self, values: Host, stratum: Host) -> Host:
        """Sums over the earlier slots of the same stratum."""
        by_stratum = pd.DataFrame(values).groupby(stratum)
        return by_stratum.shift(fill_value=0.0).groupby(stratum).cumsum().to_numpy()

    def over_survivors(self, values: Host) -> Host:
        """For each time, the sums of the columns over the rows that outlast it."""
        size, is_at_risk = len(self.time), self.last > self.first
        change = _sums(values[is_at_risk], self.last[is_at_risk], size)
        change -= _sums(values[is_at_risk], self.first[is_at_risk], size)
        return self._running(change[::-1], self.stratum[::-1])[::-1]

    def over_outlasted(self, values: Host) -> Host:
        """For each row, the sum of `values` over the times that it outlasts."""
        running = self._running(values, self.stratum)[:, 0]
        return running[self.last] - running[self.first]


def _sums(values: Host, group: Host, groups: int) -> Host:
    return np.column_stack([np.bincount(group, column, groups) for column in values.T]).astype(float)


def _factor(hazard: Host) -> tuple[Host, Host, Host]:
    """log(1 - exp(-hazard)), and its first two derivatives in log hazard."""
    hazard = np.clip(hazard, 1e-300, 700)
    slope = 1 / exprel(hazard)
    return np.log(-np.expm1(-hazard)), slope, slope * (1 - slope - hazard)


def _quadrature(share: Host, weights: Host, tie: Host) -> tuple[Host, Host]:
    """For each tie, nodes in u and the logs of their weights under exp(-u) du, placed around the integrand's mode."""
    # The integrand is log-concave in log u, and its slope 1 - u + Σ weight × slope changes sign between these bounds.
    low, high = np.zeros(tie.max() + 1), np.log1p(np.bincount(tie, weights))
    for _ in range(_MOST_STEPS):
        mode = (low + high) / 2
        _, slope, curvature = _factor(share * np.exp(mode)[tie])
        is_rising = 1 + np.bincount(tie, weights * slope) > np.exp(mode)
        low, high = np.where(is_rising, mode, low), np.where(is_rising, high, mode)
    spread = (np.exp(mode) - np.bincount(tie, weights * curvature)) ** -0.5
    log_u = mode + spread * np.sinh(_NODES)[:, None]
    widths = spread * np.cosh(_NODES)[:, None] * (_NODES[1] - _NODES[0])
    return np.exp(log_u), np.log(widths) + log_u - np.exp(log_u)


class _Events(NamedTuple):
    """The log likelihood, and its derivatives in each event's log share of risk.

    `scatter`, shaped (node, tie, term), is a root of the information lost with the order at the `tied` times.
    """

    value: float
    slope: Host
    curvature: Host
    tied: Host
    scatter: Host


def _events(share: Host, z: Host, weights: Host, slot: Host) -> _Events:
    """`share` is each event's risk over that of the survivors, and `z` its terms less their mean."""
    is_tied = np.bincount(slot, weights)[slot] > 1
    value, slope = -np.log1p(1 / share[~is_tied]).sum(), 1 / (1 + share)
    curvature = -slope * (1 - slope)
    tied, tie = np.unique(slot[is_tied], return_inverse=True)
    if not len(tied):
        return _Events(value, slope, curvature, tied, np.zeros((1, 0, z.shape[1])))
    share, z, weights = share[is_tied], z[is_tied], weights[is_tied]
    nodes, log_mass = _quadrature(share, weights, tie)
    log_mass = log_mass + [np.bincount(tie, weights * _factor(share * u[tie])[0]) for u in nodes]
    peak = log_mass.max(0)
    mass = np.exp(log_mass - peak)
    value, mass = value + (peak + np.log(mass.sum(0))).sum(), mass / mass.sum(0)
    means, scores = np.zeros((2, len(tie))), []
    for u, chance in zip(nodes, mass, strict=True):
        derivatives = np.array(_factor(share * u[tie])[1:])
        means += chance[tie] * derivatives
        scores.append(_sums((weights * derivatives[0])[:, None] * z, tie, len(tied)))
    slope[is_tied], curvature[is_tied] = means
    deviations = np.array(scores) - np.einsum("nt,ntp->tp", mass, scores)
    return _Events(value, slope, curvature, tied, np.sqrt(mass)[..., None] * deviations)


class _Likelihood:
    """The partial likelihood at given log risks. Its derivatives are sums over times, which `trend` weights."""

    def __init__(self, sets: _RiskSets, x: Host, weights: Host, event: Host, log_risk: Host) -> None:
        self.sets, self.x, relative = sets, x, np.exp(np.maximum(log_risk - log_risk.max(), -300))
        self.risk = weights * relative
        sums = sets.over_survivors(self.risk[:, None] * np.column_stack([np.ones(len(x)), x]))
        # A time that nobody outlasts says nothing of the order of failure.
        self.total = np.where(sets.has_survivors & (sums[:, 0] > 0), sums[:, 0], np.inf)
        self.means = sums[:, 1:] / self.total[:, None]
        dead = np.flatnonzero(event & np.isfinite(self.total[sets.last]))
        self.slot, self.weights = sets.last[dead], weights[dead]
        self.z = x[dead] - self.means[self.slot]
        self.events = _events(relative[dead] / self.total[self.slot], self.z, self.weights, self.slot)

    def score(self, trend: Host) -> Host:
        return (trend[self.slot] * self.weights * self.events.slope) @ self.z

    def information(self, trend: Host) -> Host:
        events, x, z = self.events, self.x, self.z
        by_time = trend * np.bincount(self.slot, self.weights * events.slope, len(trend))
        by_row = self.risk * self.sets.over_outlasted(by_time / self.total)
        among_survivors = (x.T * by_row) @ x - (self.means.T * by_time) @ self.means
        among_events = (z.T * (trend[self.slot] * self.weights * -events.curvature)) @ z
        lost = np.tensordot(trend[events.tied, None] * events.scatter, events.scatter, ([0, 1], [0, 1]))
        return among_survivors + among_events - lost


def _inverse(information: Host) -> Host:
    return np.linalg.pinv(information, 1e-12, hermitian=True)


def _maximise(sets: _RiskSets, x: Host, weights: Host, event: Host, log_risk: Host) -> _Likelihood:
    """Newton's method from `log_risk`. An effect that the data leave infinite stops where it no longer matters."""
    level, best, step = np.ones(len(sets.time)), _Likelihood(sets, x, weights, event, log_risk), 1.0
    for _ in range(_MOST_STEPS):
        score = best.score(level)
        direction = _inverse(best.information(level)) @ score
        if score @ direction < _SETTLED:
            break
        moved = log_risk + step * x @ direction
        trial = _Likelihood(sets, x, weights, event, moved)
        # Very large weights put more rounding error in the value than a last step gains.
        if trial.events.value >= best.events.value * (1 + 1e-12):
            best, log_risk, step = trial, moved, 1.0
        else:
            step /= 4
    return best


def _failed_before(subjects: Subjects, event: Host, at: Host) -> Host:
    """One minus the Kaplan-Meier curve of all strata together, just before `at`."""
    times, which = np.unique(subjects.time[event], return_inverse=True)
    deaths = np.bincount(which, subjects.weights[event])
    at_risk = sum_at_risk(subjects.weights, subjects.entry, subjects.time, times)
    # With delayed entry all at risk can fail early, and a curve at 0 would hide every later trend.
    steps = 1 - deaths / (at_risk + (at_risk == deaths))
    return 1 - np.append(1.0, steps.cumprod())[np.searchsorted(times, at)]


def proportional_hazards_test(subjects: Subjects, design: Design, log_risk: Host, event: Host) -> pd.DataFrame:
    """The test of each term, and of all together. `log_risk` holds any frailties, and the search for β starts there.

    A term whose trend the data cannot show has NaN.
    """
    sets, x = _RiskSets(subjects, event), design.matrix / design.matrix.std(0)
    # Orthogonal columns keep the search and the sums accurate for such terms as a year and its square.
    basis, to_terms = np.linalg.qr(x)
    likelihood = _maximise(sets, basis, subjects.weights, event, log_risk)
    trend = _failed_before(subjects, event, sets.time)
    trend -= trend[sets.last[event]].mean() if event.any() else 0.0
    information = [likelihood.information(trend**power) for power in range(3)]
    adjustment = information[1] @ _inverse(information[0])
    score = likelihood.score(trend) - adjustment @ likelihood.score(trend**0)
    variance = information[2] - adjustment @ information[1]

    # A variance this far below that of one typical event is rounding error, or belongs to an infinite effect.
    least = 1e-8 / len(x)
    spreads, directions = np.linalg.eigh(variance)
    is_informed = spreads > least
    overall = ((score @ directions[:, is_informed]) ** 2 / spreads[is_informed]).sum() if is_informed.any() else np.nan
    term_variance = np.diag(to_terms.T @ variance @ to_terms)
    by_term = (score @ to_terms) ** 2 / np.where(term_variance > least * len(x), term_variance, np.nan)
    chi2, freedom = np.append(by_term, overall), np.append(np.ones(len(by_term), int), is_informed.sum())
    return pd.DataFrame(
        {"chi2": chi2, "df": freedom, "p": chdtrc(freedom, chi2)}, pd.Index([*design.terms, "global"], name="term")
    )
