"""`fit_survival`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers

from crmpp.fit.common import Layout, check_method, flat, read_settings
from crmpp.fit.effects import (
    sample_effects,
    starting_point,
    work_per_draw,
)
from crmpp.fit.neutral_inputs import neutral_inputs, num_measures
from crmpp.fit.priors import read_prior
from crmpp.frames.subjects import is_interval, read_subjects
from crmpp.infer.chains import Run, Settings
from crmpp.infer.independent import sample_prior
from crmpp.infer.workers import as_key, key_data
from crmpp.levy import BetaProcess
from crmpp.levy.beta import BetaFamily
from crmpp.levy.gamma import GammaFamily
from crmpp.likelihoods.neutral.continuous import HORIZON
from crmpp.likelihoods.neutral.law import HazardPath
from crmpp.models.neutral import NeutralInputs, neutral_model
from crmpp.models.priors import SurvivalPrior, is_program
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import require_memory
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.steps import StepBaseline, step_measures

_BASELINE_STREAM = 4
_SMALL_BASELINE = 4e7  # values; summaries leave a larger one out until it has been asked for


@dataclass(frozen=True)
class _DrawPath:
    num_jumps: int
    remainder: bool
    prior_only: bool

    def __call__(self, inputs: NeutralInputs, draw: tuple[Array, dict[str, Array]]) -> HazardPath:
        law, key = handlers.substitute(neutral_model, draw[1])(inputs), as_key(draw[0])
        return (
            law.sample_prior(key, self.num_jumps)
            if self.prior_only
            else law.sample_posterior(key, self.num_jumps, self.remainder)
        )


def _choose_path(inputs: NeutralInputs, prior_only: bool) -> _DrawPath:
    """A beta process's series converges so fast that a slightly longer one leaves no remainder worth drawing."""
    prior = inputs.prior
    if not is_program(prior) and prior.base is None and (prior.levy is None or isinstance(prior.levy, BetaProcess)):
        (scale, shape), sets = inputs.weibull, inputs.data.risk_sets
        if prior.levy is None:
            activity, scale = np.max(inputs.default.concentration), inputs.default.scale
        else:
            activity = np.max(prior.levy.mass * np.maximum(prior.levy.concentration, 1))
        needed = 5 * activity * (((sets.last / scale) ** shape - (sets.origin / scale) ** shape).max() + HORIZON)
        if needed <= 128:
            return _DrawPath(64 if needed <= 64 else 128, False, prior_only)
    return _DrawPath(64, True, prior_only)


class _Problem:
    def __init__(self, layout: Layout, prior: Any, settings: Settings, prior_only: bool) -> None:
        self.layout, self.settings, self.inputs = layout, settings, neutral_inputs(layout, prior)
        data = self.inputs.data
        self.draw_path = _choose_path(self.inputs, prior_only)
        self.keys = key_data(settings.seed, _BASELINE_STREAM, settings.chains * settings.draws)
        fixed = len(data.deaths.blocks if data.atoms is None else data.atoms.count)
        self.path_size = fixed + layout.num_groups * (3 * self.draw_path.num_jumps + 200 * self.draw_path.remainder)
        self.path_batch = settings.workers.batching(work_per_draw(self.inputs) + self.path_size, len(self.keys))
        self.is_small = self.path_size * len(self.keys) <= _SMALL_BASELINE

    @cached_property
    def shared(self) -> NeutralInputs:
        return self.settings.workers.share(self.inputs)

    @property
    def can_wait(self) -> bool:
        """Whether to draw the baseline only when it is first needed, which a refit for its coefficients never does.

        A prior that holds a function cannot wait, since what the function reads may change.
        """
        prior = self.inputs.prior
        if is_program(prior) or not isinstance(prior.levy, BetaFamily | GammaFamily | None):
            return False
        return not self.is_small or (self.layout.design is not None and self.settings.workers.mesh is None)

    def _offer(self, shared: NeutralInputs) -> None:
        """Take the first stage's inputs, and compile the second stage while the first runs."""
        self.shared, x = shared, self.inputs.regression.x
        if self.is_small and x is not None and not is_program(self.inputs.prior):
            example = self.keys, {"beta": np.zeros((1, self.layout.causes, x.shape[1]))}
            self.settings.workers.prepare(self.draw_path, shared, example, self.path_batch)

    def sample(self, method: str) -> Run:
        start = starting_point(self.inputs, self.settings)
        if not len(start) and self.inputs.regression.cluster is None:
            return Run({}, {}, {"method": "exact"})
        if self.draw_path.prior_only:
            return sample_prior(neutral_model, self.inputs, self.settings)
        return sample_effects(self.inputs, start, method, self.settings, self._offer)

    def baseline(self, sites: dict[str, Host]) -> StepBaseline:
        data, prior, strata = self.inputs.data, self.inputs.prior, self.layout.subjects.num_strata
        require_memory(
            2 * self.path_size * len(self.keys), "Draws of the baseline", "Ask for fewer draws, or merge strata."
        )
        workers, draws = self.settings.workers, (self.keys, sites)
        paths = workers.map(self.draw_path, self.shared, draws, self.path_batch, "drawing the baseline")
        if np.isnan(paths.fixed).any():  # the first stage's inputs may lack the quadrature for ties that a draw needs
            paths = workers.map(self.draw_path, workers.share(self.inputs), draws, self.path_batch)
        measures = step_measures(data, paths, is_program(prior) or prior.marks is not None)
        return StepBaseline([measures[stratum::strata] for stratum in range(strata)])


def fit_survival(
    data: Any = None,
    *,
    time: Any,
    event: Any = None,
    covariates: str | Sequence[str] | None = None,
    entry: Any = None,
    id: Any = None,
    mark: Any = None,
    strata: Any = None,
    frailty: Any = None,
    weights: Any = None,
    origin: Any = None,
    on_invalid: str = "raise",
    prior: Any = None,
    prior_only: bool = False,
    method: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
    devices: Sequence[Any] | None = None,
) -> SurvivalFit:
    """Fit a spatial neutral-to-the-right model: the Bayesian counterpart of Kaplan-Meier, Aalen-Johansen and Cox.

    A column argument is a name in `data` or an array.

    Args:
        data: A pandas or polars frame, or a dict of arrays.
        time: When each row ends, as numbers or timedeltas.
        event: Whether it ends in an event: bool, 0/1 or yes/no. `True` says that all do.
        covariates: A formula such as `"age + C(sex)"`, or a list of columns, for proportional hazards.
        entry: When each row starts to be at risk, for delayed entry and start/stop rows.
        id: Which rows belong to one subject. Without it, every row is a subject.
        mark: What is seen at an event: a cause, a number, or a list of columns of numbers.
        strata: Groups that each have their own baseline. A list of columns gives a group for each combination.
        frailty: Groups that each share a gamma frailty.
        weights: How many subjects each row stands for.
        origin: Condition on survival to this time.
        on_invalid: `"drop"` leaves out rows with missing or impossible values, in place of an error.
        prior: A `SurvivalPrior`, an intensity, or a function that samples hyperparameters and returns either.
        prior_only: Draw from the prior, with its defaults set from the data.
        method: `"auto"` takes the fastest valid sampler, and `"nuts"` NumPyro's NUTS.
        draws: Draws for each chain.
        devices: JAX devices over which to spread the chains and draws.
    """
    arguments, settings = locals(), read_settings(chains, draws, seed, progress, devices)
    check_method(method, ("auto", "nuts"))
    if is_interval(time):
        raise ValueError("fit_survival needs exact or right-censored times. For time=(lower, upper), use fit_hazard.")
    subjects, design = read_subjects(data, arguments)
    with jax.enable_x64(True):
        prior = read_prior(prior, SurvivalPrior)
        layout = Layout(subjects, design, num_measures(subjects, design, prior))
        problem = _Problem(layout, prior, settings, prior_only)
        try:
            run = problem.sample(method)
        finally:
            settings.workers.finish_tracing()
    sites = flat(run.sites)
    effects, pooled = layout.effects(sites, chains * draws), problem.inputs.data.deaths
    run.notes.update(prior_only=prior_only, num_jumps=problem.draw_path.num_jumps)
    if pooled.pooled is not None:
        run.notes["exact_at_times"] = int(pooled.times.block.max()) + 1
    fit = SurvivalFit(*layout.label(run, settings, effects), Sample(subjects, effects, design), StepBaseline([]))
    if problem.can_wait:
        fit.defer_baseline(lambda: problem.baseline(sites), problem.is_small)
    else:
        fit.baseline = problem.baseline(sites)
    fit.warn_of_problems()
    return fit
