"""Fitting with a kernel of the user's choice, in as many cells as the accuracy rule needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_median

from crmpp.fit.resolution import blurs, coarseness, inaccuracies
from crmpp.infer.chains import Gibbs, NoUTurn, Run, Settings, run_chains
from crmpp.infer.gibbs.scheme import Sizes
from crmpp.infer.independent import sample_prior
from crmpp.infer.target import Model
from crmpp.infer.workers import TRACING
from crmpp.measures.cells import cut
from crmpp.models.mixture import Chosen, Smooth
from crmpp.models.priors import MixturePrior, settle
from crmpp.numerics.arrays import Host, bucket, replaced
from crmpp.observations.checks import require_memory
from crmpp.results.fit import Fit
from crmpp.results.mixtures import MixtureDraws

_MOST_CELLS = 4096
_MOST_CLUSTERS = 1536
Result = TypeVar("Result", bound=Fit)


def _refined(mixture: Chosen, factors: Host) -> Chosen | None:
    """With enough cells to bring each axis's blur below 1, or None if that changes nothing or takes too many."""
    old = np.broadcast_to(mixture.num_cells, len(factors))
    new = [
        bucket(int(np.ceil(size * factor))) if factor > 1 else int(size)
        for size, factor in zip(old, factors, strict=True)
    ]
    return replaced(mixture, num_cells=tuple(new)) if (new > old).any() and np.prod(new) <= _MOST_CELLS else None


def _settled(mixture: Chosen, prior: Any) -> tuple[MixturePrior, Any, Any]:
    """The prior, kernel and base, with any parameters of theirs at their prior medians."""
    with TRACING, handlers.substitute(substitute_fn=init_to_median), handlers.seed(rng_seed=0):
        settled = settle(prior, MixturePrior)
        return settled, *mixture.parts(settled)


def _first_guess(mixture: Chosen, kernel: Any, base: Any) -> Chosen:
    if kernel.event_dim != base.event_dim or np.prod(base.event_shape) != len(mixture.box):
        raise ValueError(
            f"These data have {len(mixture.box)} axes, and the kernel and the base must have as many. "
            "For several, use kernels.Product with one kernel for each."
        )
    while True:
        cells = jax.jit(cut, static_argnums=1)(base, mixture.num_cells)
        finer = _refined(mixture, blurs(kernel, cells.locations, cells.widths, np.asarray(cells.probs), mixture.box))
        if finer is None:
            return mixture
        mixture = finer


def sample_exactly(model: Model, inputs: Any, settings: Settings, events: int, watch: Callable[[Any], Host]) -> Run:
    """By the Gibbs sampler, with more room for clusters whenever it runs out."""
    clusters = Sizes().max_clusters
    while True:
        require_memory(20 * events * (clusters + 1200), f"Allocating {events:,} events", 'Use method="auto".')
        sampler = Gibbs(model, 300, Sizes(clusters, max_events=bucket(events, least=32)))
        run = run_chains(sampler, inputs, settings, watch)
        if not run.stats.pop("overflow").any():
            return run._replace(notes=run.notes | {"method": "gibbs"})
        if clusters >= _MOST_CLUSTERS:
            raise RuntimeError(
                f'The events form over {clusters} clusters. Lower the mass or discount, or use method="auto".'
            )
        clusters *= 4


def sample_by(
    method: str, model: Model, inputs: Any, settings: Settings, events: int, watch: Callable[[Any], Host]
) -> Run:
    if method == "prior":
        return sample_prior(model, inputs, settings)
    if method == "gibbs":
        return sample_exactly(model, inputs, settings, events, watch)
    sampler = NoUTurn(model, 500, 0.9, not isinstance(inputs.mixture, Smooth))
    run = run_chains(sampler, (inputs, None), settings, watch)
    return run._replace(notes=run.notes | {"method": "nuts"})


def fit_chosen(
    model: Model,
    inputs: Any,
    method: str,
    settings: Settings,
    events: int,
    build: Callable[[Run], tuple[Result, list[MixtureDraws]]],
) -> Result:
    """`inputs` has a `mixture` and a `prior`. If the posterior's kernel is narrower than its prior's, fit again."""
    prior, kernel, base = _settled(inputs.mixture, inputs.prior)
    automatic = (
        prior.num_cells is None and prior.num_jumps is None and method != "gibbs" and not base.support.is_discrete
    )
    mixture = _first_guess(inputs.mixture, kernel, base) if automatic else inputs.mixture
    while True:
        require_memory(
            4 * events * np.prod(prior.num_cells or mixture.num_cells), "The matrix of kernels", "Leave kernel= out."
        )
        run = sample_by(
            method,
            model,
            replaced(inputs, mixture=mixture),
            settings,
            events,
            lambda sites: build(Run(sites, {}, {}))[0].monitored(),
        )
        fit, mixtures = build(run)
        worst = np.max([coarseness(each, mixture.box) for each in mixtures[:8]], 0) if automatic else np.zeros(1)
        if worst.max() <= 1.1 or (finer := _refined(mixture, 1.1 * worst)) is None:
            break
        mixture = finer
    if method != "gibbs":
        fit.notes["num_jumps" if prior.num_jumps else "num_cells"] = prior.num_jumps or mixtures[0].log_weights.shape[1]
        fit.notes["inaccuracies"] = inaccuracies(mixtures, mixture.box, events)
    return fit
