"""Kaplan-Meier curves of data simulated from a fit, and censored and rounded as the real data were."""

import numpy as np

from crmpp.frames.ties import tied_periods
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import require_memory
from crmpp.results.survival import empirical
from crmpp.results.survival.baseline import Baseline
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline


def _recorded(sample: Sample, baseline: Baseline, times: Host) -> Host:
    """A smooth hazard's event in the period of some tied events is recorded when those were."""
    recorded, lower, upper = tied_periods(sample.subjects)
    if not isinstance(baseline, MixtureBaseline) or not len(recorded):
        return times
    period = np.minimum(np.searchsorted(recorded, times), len(recorded) - 1)
    return np.where((lower[period] < times) & (times <= upper[period]), recorded[period], times)


def _by_subject(sample: Sample, baseline: Baseline, at: Host, seed: int) -> Host:
    subjects = sample.subjects
    require_memory(6 * len(sample.effects) * subjects.weights.sum(), "The replicates", "Ask for fewer replicates.")
    rows = np.arange(len(subjects)).repeat(subjects.weights.astype(int))
    events = _recorded(sample, baseline, sample.simulate_fitted(baseline, rows, seed)[..., 0])
    censoring = empirical.sample_censoring(np.random.default_rng(seed), subjects, rows, len(events))
    entry, ones = None if subjects.entry is None else subjects.entry[rows], np.ones(len(rows))
    return np.array(
        [
            empirical.kaplan_meier(np.minimum(t, c), t <= c, entry, ones, at)
            for t, c in zip(events, censoring, strict=True)
        ]
    )


def _by_count(sample: Sample, baseline: Baseline, at: Host, grid: Host, seed: int) -> Host:
    """The same law, from each row's binomial losses between the times of `grid`, in which nobody enters or leaves."""
    subjects, rng = sample.subjects, np.random.default_rng(seed)
    risks = sample.fitted_risks(np.arange(len(subjects)))
    paths = np.stack([baseline.cumulative(grid, stratum) for stratum in range(subjects.num_strata)], 1)
    uncensored = empirical.kaplan_meier(subjects.time, ~subjects.event, subjects.entry, subjects.weights, grid)
    staying = uncensored / np.maximum(np.append(1.0, uncensored[:-1]), 1e-300)
    counts, (recorded, lower, _) = subjects.weights.astype(np.int64), tied_periods(subjects)
    alive = np.broadcast_to(counts * (subjects.entry is None), risks.shape[:2])
    surviving = np.ones((len(risks), len(grid)))
    for step, (time, rise) in enumerate(zip(grid, np.moveaxis(np.diff(paths, axis=2, prepend=0.0), 2, 0), strict=True)):
        dying = rng.binomial(alive, -np.expm1(-(risks * np.maximum(rise[:, subjects.stratum], 0)).sum(-1)))
        surviving[:, step] = 1 - dying.sum(1) / np.maximum(alive.sum(1), 1)
        # Censored rows leave when they did. The others may leave once they outlive their own events.
        stays = np.where(time < subjects.time, 1.0, staying[step] * subjects.event)
        alive = rng.binomial(alive - dying, stays) + (
            0 if subjects.entry is None else counts * (subjects.entry == time)
        )
    asked = at
    if isinstance(baseline, MixtureBaseline) and len(recorded):
        period = np.minimum(np.searchsorted(recorded, at), len(recorded) - 1)
        asked = np.where((lower[period] < at) & (at < recorded[period]), lower[period], at)
    return surviving.cumprod(1)[:, np.searchsorted(grid, asked, "right") - 1]


def replicate_curves(sample: Sample, baseline: Baseline, at: Host, replicates: int, seed: int) -> Host:
    """Shaped (replicate, time)."""
    subjects, draws = sample.subjects, slice(0, None, max(1, len(sample.effects) // replicates))
    some, baseline = sample.subset(draws), baseline.subset(draws)
    grid = np.unique(np.concatenate([[0.0], at, subjects.start, subjects.time, tied_periods(subjects)[1]]))
    if len(grid) * len(subjects) < 4 * subjects.weights.sum():
        return _by_count(some, baseline, at, grid, seed)
    return _by_subject(some, baseline, at, seed)
