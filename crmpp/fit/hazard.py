"""`fit_hazard`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from crmpp.fit.chosen import fit_chosen
from crmpp.fit.common import check_method, flat, read_settings
from crmpp.fit.hazard_problem import HazardProblem
from crmpp.fit.hazard_rows import hazard_rows, one_row_each
from crmpp.fit.priors import needs_kernel, read_kernel, read_prior
from crmpp.fit.smooth.default import fit_smooth
from crmpp.frames.subjects import read_subjects
from crmpp.infer.chains import Run
from crmpp.models.mixture import Chosen, HazardInputs, hazard_model
from crmpp.models.priors import MixturePrior
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.survival.fit import SurvivalFit

_WIDE_SHARE = 0.02  # of follow-up; the middle of a shorter period of tied events stands for it


def _fit_with_kernel(problem: HazardProblem, kernel: Any, method: str) -> SurvivalFit:
    box, layout = problem.subjects.box, problem.layout
    rows, regression = hazard_rows(
        layout, layout.regression(), lambda lower, upper: upper - lower > _WIDE_SHARE * np.ptp(box[0])
    )
    volume = np.ptp(box[0]) * np.divide(*problem.totals(rows))
    if method == "gibbs":
        rows, regression = one_row_each(rows, regression)

    def build(run: Run) -> tuple[SurvivalFit, list[MixtureDraws]]:
        baseline = problem.baseline(*flat(run.sites["_mixture"]))
        return problem.result(run, baseline), [each for causes in baseline.measures for each in causes]

    inputs = HazardInputs(rows, regression, problem.prior, Chosen(kernel, box, volume, 8, problem.groups))
    return fit_chosen(hazard_model, inputs, method, problem.settings, problem.events, build)


def fit_hazard(
    data: Any = None,
    *,
    time: Any,
    event: Any = None,
    covariates: str | Sequence[str] | None = None,
    entry: Any = None,
    id: Any = None,
    count: Any = None,
    mark: Any = None,
    strata: Any = None,
    frailty: Any = None,
    weights: Any = None,
    origin: Any = None,
    on_invalid: str = "raise",
    kernel: Any = None,
    prior: Any = None,
    prior_only: bool = False,
    method: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
    devices: Sequence[Any] | None = None,
) -> SurvivalFit:
    """Fit a smooth hazard, as a mixture of kernels over a completely random measure.

    The arguments are those of `fit_survival`, and these.

    Args:
        time: Also a pair `(lower, upper)`, for an event in (lower, upper]. A missing or infinite upper bound is right
            censoring, a missing or zero lower bound left censoring, and equal bounds an exact time.
        count: The number of events in (entry, time], for panel counts.
        kernel: One from `crmpp.kernels`, or a function that samples its parameters and returns one. By default, narrow
            bumps follow a random curve, so that the smoothness adapts.
        prior: A `MixturePrior`, an intensity, or a function that samples hyperparameters and returns either.
        method: `"auto"` takes the fastest valid sampler, `"nuts"` NumPyro's NUTS, and `"gibbs"` Proposition 2.
    """
    arguments, settings = locals(), read_settings(chains, draws, seed, progress, devices)
    check_method(method, ("auto", "nuts", "gibbs"))
    subjects, design = read_subjects(data, arguments)
    if not subjects.end.any():
        raise ValueError("Every time is 0, so there is no follow-up over which to estimate a hazard. Check the times.")
    with jax.enable_x64(True):
        prior, kernel = read_prior(prior, MixturePrior), read_kernel(kernel)
        problem, method = HazardProblem(subjects, design, prior, settings), "prior" if prior_only else method
        is_smooth = kernel is None and subjects.mark is None and not needs_kernel(prior)
        try:
            fit = fit_smooth(problem, method) if is_smooth else _fit_with_kernel(problem, kernel, method)
        finally:
            settings.workers.finish_tracing()
    if not prior_only:
        fit.warn_of_problems()
    return fit
