"""Hazards of a mixed population. The frailest die first, so each member counts by its share of the survivors."""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp, softmax

from crmpp.numerics.arrays import Host
from crmpp.results.survival.baseline import Baseline, Classes
from crmpp.results.survival.evaluate import VALUES_AT_ONCE, over_draws
from crmpp.results.survival.functionals import mean_decay, weighted
from crmpp.results.survival.population import Effects, Members
from crmpp.results.survival.segments import Segments, Stretches
from crmpp.results.survival.smooth import MixtureBaseline

_MOST_CELLS = 256  # in which the strata's shares of the survivors are taken as steady


class _Stratum:
    """One curve's members in one stratum, each repeated for every node of the frailty."""

    def __init__(self, baseline: Baseline, effects: Effects, members: Members) -> None:
        frailty, frailty_weights = effects.frailty_nodes()
        risks = members.risks(effects.coefficients)[:, :, None] * frailty[:, None, :, None]
        self.risks = risks.reshape(len(risks), -1, risks.shape[-1])
        self.log_weights = np.log(np.outer(members.weight, frailty_weights)).reshape(-1, 1)
        self.baseline, self.stratum = baseline, members.stratum[0]

    def _log_alive(self, z: Host) -> Host:
        """Shaped (draw, member, point)."""
        return self.log_weights - weighted(self.risks, z)

    def _by_class(self, shares: Host, values: Host) -> Host:
        """Σ share · w · values over the members, shaped (draw, class, point)."""
        return (self.risks.transpose(0, 2, 1) @ shares) * values.transpose(0, 2, 1)

    def log_survival(self, times: Host) -> Host:
        return logsumexp(self._log_alive(self.baseline.cumulative(times, self.stratum)), 1)

    def hazard(self, times: Host) -> Host:
        assert isinstance(self.baseline, MixtureBaseline)
        shares = softmax(self._log_alive(self.baseline.cumulative(times, self.stratum)), 1)
        return self._by_class(shares, self.baseline.rate(times, self.stratum))

    def cumulative_hazard(self, times: Host, classes: Classes | None) -> Host:
        def term(each: Stretches) -> Host:
            each = each._replace(rise=np.maximum(each.rise, 0))  # rounding can leave an empty stretch below 0
            before, drop = self._log_alive(each.start), weighted(self.risks, each.rise)
            before -= logsumexp(before, 1, keepdims=True)
            leaving = self._by_class(np.exp(before) * mean_decay(drop), each.rise)
            left = leaving.sum(1)
            rise = -np.log1p(-np.minimum(left, 0.5))
            if (left > 0.5).any():
                rise = np.where(left > 0.5, -logsumexp(before - drop, 1), rise)
            # The part of a rise that comes in one jump counts as 1 - e^-rise.
            whole = np.maximum(each.rise.sum(-1), 1e-300)
            abrupt = np.clip(each.jump.sum(-1), 0, whole) / whole
            return leaving * (rise * mean_decay(abrupt * rise) / np.maximum(left, 1e-300))[:, None]

        return Segments(self.baseline, self.stratum, times, classes).total(term)


def _by_curve(
    baseline: Baseline,
    effects: Effects,
    members: Members,
    of: Callable[[list[_Stratum]], Host],
    shape: tuple[int, ...],
    points: int,
) -> Host:
    groups: list[list[Members]] = [[] for _ in range(members.curve[-1] + 1)]
    starts = np.flatnonzero(np.diff(members.curve) | np.diff(members.stratum)) + 1
    for index in np.split(np.arange(len(members)), starts):
        groups[members.curve[index[0]]].append(members.take(index))

    def fill(baseline: Baseline, effects: Effects, out: Host, first: int) -> None:
        for curve, strata in enumerate(groups):
            out[:, curve] = of([_Stratum(baseline, effects, each) for each in strata])

    widest = max(len(each) for strata in groups for each in strata) * len(effects.subset(slice(1)).frailty_nodes()[1])
    size = int(np.clip(4 * VALUES_AT_ONCE // (widest * points), 1, 512))
    return over_draws(baseline, effects, (len(groups), *shape), fill, size)


def _shares(strata: list[_Stratum], times: Host) -> Host:
    """Each stratum's share of the survivors, shaped (stratum, draw, 1, time)."""
    return softmax([each.log_survival(times) for each in strata], 0)[:, :, None]


def hazard(baseline: Baseline, effects: Effects, members: Members, times: Host, causes: int) -> Host:
    """Shaped (draw, curve, cause, time)."""

    def of(strata: list[_Stratum]) -> Host:
        rates = np.array([each.hazard(times) for each in strata])
        return rates[0] if len(strata) == 1 else (_shares(strata, times) * rates).sum(0)

    return _by_curve(baseline, effects, members, of, (causes, len(times)), len(times))


def cumulative_hazard(
    baseline: Baseline,
    effects: Effects,
    members: Members,
    times: Host,
    causes: int,
    classes: Classes | None,
    event_times: Host,
) -> Host:
    """∫ dF / S, shaped (draw, curve, cause, time). Strata are combined in cells that end at the `event_times`."""
    is_smooth, seen = isinstance(baseline, MixtureBaseline), np.unique(event_times[event_times < times.max()])
    even = np.linspace(0, min(times.max(), 1e12), _MOST_CELLS // 4)
    grid = np.unique(np.concatenate([times, even, seen[:: 1 + len(seen) // _MOST_CELLS]]))

    def of(strata: list[_Stratum]) -> Host:
        if is_smooth and causes == 1:
            return -logsumexp([each.log_survival(times) for each in strata], 0)[:, None]
        if len(strata) == 1:
            return strata[0].cumulative_hazard(times, classes)
        rises = np.diff([each.cumulative_hazard(grid, classes) for each in strata], prepend=0.0)
        at_start = _shares(strata, np.append(-1.0, grid[:-1]))
        before_end = _shares(strata, np.where(grid > 0, grid * (1 - 1e-7), -1.0))
        return (rises * (at_start + before_end) / 2).sum(0).cumsum(-1)[..., np.searchsorted(grid, times)]

    points = len(times) + (0 if is_smooth and causes == 1 else 1024)
    return _by_curve(baseline, effects, members, of, (causes, len(times)), points)
