"""The Weibull on which `fit_survival` centres its prior, and that prior's weight."""

import numpy as np

from crmpp.models.neutral import DefaultPrior
from crmpp.numerics.arrays import Host
from crmpp.observations.survival import SurvivalData

_LOG_SHAPE_RANGE = (-2.5, 3.0)
_FEW_EVENTS, _RARE_SHARE = 10, 1 / 3
# Found by simulating Poisson counts with means from 1 to 15: they keep the coverage of intervals near 95%.
_EXTRA_EVENTS, _PRIOR_EVENTS = 2.0, 1.5


def _fit_cause(
    time: Host, entry: Host | None, events: Host, weights: Host, stratum: Host, strata: int
) -> tuple[Host, float]:
    unit = time.max() or 1.0
    with np.errstate(divide="ignore"):
        log_time, log_entry = np.log(time / unit), None if entry is None else np.log(entry / unit)
    timed = (events > 0) & (time > 0)
    sum_log_time, counted = events[timed] @ log_time[timed], np.bincount(stratum[timed], events[timed], strata)

    def exposure(shape: float) -> Host:
        powers = np.exp(shape * log_time) - (0.0 if log_entry is None else np.exp(shape * log_entry))
        totals = np.bincount(stratum, weights * powers, strata)
        return np.where(totals > 0, totals, 1.0)

    def objective(log_shape: float) -> float:
        shape = np.exp(log_shape)
        return float(
            counted.sum() * log_shape + shape * sum_log_time - counted @ np.log(exposure(shape)) - log_shape**2 / 2
        )

    centre, step = 0.0, 1.0
    for _ in range(12):  # Newton's method on a parabola through three points
        left, middle, right = (objective(centre + offset) for offset in (-0.01, 0.0, 0.01))
        step = np.clip(0.005 * (right - left) / max(2 * middle - left - right, 1e-4), -1, 1)
        centre = float(np.clip(centre + step, *_LOG_SHAPE_RANGE))
        if abs(step) < 0.02:
            break
    shape = np.exp(centre)
    return unit * (exposure(shape) / np.maximum(np.bincount(stratum, events, strata), 0.5)) ** (1 / shape), shape


def fit_weibull(time: Host, entry: Host | None, events: Host, weights: Host, stratum: Host) -> tuple[Host, Host]:
    """Scales and shapes, for each cause (a row of `events`) and stratum. A cause's strata share their shape.

    The log shape is penalised by Normal(0, 1), events at time 0 do not inform it, and each stratum counts at least half
    an event, so that the fit always exists and follows the unit of time.
    """
    strata = int(stratum.max()) + 1
    scales, shapes = zip(*(_fit_cause(time, entry, each, weights, stratum, strata) for each in events), strict=True)
    return np.concatenate(scales), np.repeat(shapes, strata)


def default_prior(data: SurvivalData, scale: Host, shape: Host) -> DefaultPrior:
    """A prior worth one subject is worth almost no events where those are rare, and intervals would then close up on
    a count of 0 or 1. So as they become both few and rare, the base expects a few more, and the prior gains weight.
    """
    times, sets = data.deaths.times, data.risk_sets
    events, subjects = np.bincount(times.stratum, times.count, data.num_strata), np.ones(data.num_strata)
    np.maximum.at(subjects, sets.knot_stratum, sets.knot_count)
    scarcity = np.maximum(1 - events / subjects / _RARE_SHARE, 0) / (1 + (events / _FEW_EVENTS) ** 2)
    expected = np.maximum(events + _EXTRA_EVENTS * scarcity, 0.5)
    concentration = 1 + _PRIOR_EVENTS * scarcity * (subjects - 1) / expected
    return DefaultPrior(concentration, scale * (np.maximum(events, 0.5) / expected) ** (1 / shape))
