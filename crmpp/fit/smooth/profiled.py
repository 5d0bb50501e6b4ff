"""The effects of the default hazard, for exact and right-censored times.

The prior describes the hazard of those at risk, so that it cannot pull on the effects. These then have Cox's
likelihood, as in `fit_survival`. The curve is sampled once, with the risks at their posterior mean, and each draw of it
is divided by the factor by which that draw's effects change the total risk at each time.
"""

from functools import partial
from typing import Any

import numpy as np

from crmpp.fit.effects import sample_effects, starting_point
from crmpp.fit.hazard_problem import HazardProblem
from crmpp.fit.neutral_inputs import neutral_inputs
from crmpp.fit.priors import read_prior
from crmpp.infer.chains import Run
from crmpp.models.mixture import HazardRows
from crmpp.models.priors import MixturePrior, SurvivalPrior, is_program, settle
from crmpp.numerics.arrays import Host
from crmpp.results.survival.at_risk import depths_of_periods
from crmpp.results.survival.risk_totals import Spans, fill_empty, total_risks
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline


def _prior_of_effects(given: Any) -> SurvivalPrior:
    prior = settle(given() if is_program(given) else given, MixturePrior)
    return SurvivalPrior(coefficient_scale=prior.coefficient_scale, frailty_scale=prior.frailty_scale)


def sample_by_risk_sets(problem: HazardProblem, method: str) -> Run:
    """The coefficients, the frailties and any hyperparameters of theirs."""
    given, settings = problem.prior, problem.settings
    prior = (
        read_prior(partial(_prior_of_effects, given), SurvivalPrior) if is_program(given) else _prior_of_effects(given)
    )
    inputs = neutral_inputs(problem.layout, prior)
    return sample_effects(inputs, starting_point(inputs, settings), "nuts" if method == "nuts" else "auto", settings)


def _share_exposed(depth: Host) -> Host:
    """The share of its period over which a death there must count as at risk, for the hazard to follow the effects.

    It is minus the slope of u / (e^u - 1), the death's score in the log hazard.
    """
    depth = np.clip(depth, 1e-4, 300)
    return (depth / -np.expm1(-depth) - 1) / np.expm1(depth)


def log_risk_changes(
    problem: HazardProblem, sample: Sample, rows: HazardRows, baseline: MixtureBaseline, edges: Host
) -> Host:
    """The log of each draw's total risk between the `edges`, over that at the mean, shaped (draw, group, cell)."""
    subjects, causes = problem.subjects, problem.layout.causes
    lower, upper = (times.reshape(causes, -1) for times in (rows.time, rows.time if rows.upper is None else rows.upper))
    changes = []
    for cause in range(causes):
        for own in sample.rows_by_stratum:
            ends = lower[cause, own]
            if (within := upper[cause, own] > ends).any():
                low, high = ends[within], upper[cause, own[within]]
                depth = depths_of_periods(sample, baseline, own[within], low, high)[:, cause]
                ends[within] += _share_exposed(depth) * (high - low)
            spans = Spans.in_time(subjects.start[own], ends, subjects.weights[own], edges)
            at_mean = spans.totals(np.exp(sample.mean_log_risks(own)[:, cause]))
            ratios = total_risks(sample, own, spans, cause) / np.maximum(at_mean, 1e-300)
            changes.append(np.log(fill_empty(ratios, at_mean == 0)) if at_mean.any() else np.zeros(ratios.shape))
    return np.stack(changes, 1)


def joined(effects: Run, curve: Run) -> Run:
    """The two stages as one run."""
    stats, notes = dict(curve.stats), curve.notes | {"effects_method": effects.notes["method"]}
    if "diverging" in effects.stats:
        stats["diverging"] = stats["diverging"] | effects.stats["diverging"]
    notes["divergences"] += effects.notes.get("divergences", 0)
    notes["converged"] = notes["converged"] and effects.notes.get("converged", True)
    if "log_density_error" in effects.notes:
        notes["log_density_error"] = effects.notes["log_density_error"]
    return Run(effects.sites | curve.sites, stats, notes)
