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
from crmpp.models.priors import MixturePrior, SurvivalPrior, is_program, settle
from crmpp.numerics.arrays import Host
from crmpp.results.survival.at_risk import HazardClock
from crmpp.results.survival.risk_totals import fill_empty, total_risks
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


def log_risk_changes(sample: Sample, baseline: MixtureBaseline, edges: Host) -> Host:
    """The log of each draw's total risk between `edges`, over that at the mean, by (draw, cause, stratum, cell)."""
    subjects, clock = sample.subjects, HazardClock(sample, baseline, _share_exposed)
    changes = np.zeros((len(sample.effects), len(baseline.measures[0]), subjects.num_strata, len(edges) - 1))
    for stratum, rows in enumerate(sample.rows_by_stratum):
        spans = clock.spans(stratum, edges)
        for cause, at_mean in enumerate(spans.totals(np.exp(sample.mean_log_risks(rows))).T):
            if at_mean.any():
                ratios = total_risks(sample, rows, spans, cause) / np.maximum(at_mean, 1e-300)
                changes[:, cause, stratum] = np.log(fill_empty(ratios, at_mean == 0))
    return changes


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
