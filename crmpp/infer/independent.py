"""Samplers for the one-call fits whose draws need no chain, or whose chain can be evaluated all at once."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers

from crmpp.infer.chains import Run, Settings
from crmpp.infer.diagnostics import has_converged
from crmpp.infer.laplace import Laplace, fit_laplace
from crmpp.infer.metropolis import propose, select_states, weights_are_good
from crmpp.infer.target import Model, Target, is_latent
from crmpp.infer.workers import as_key, key_data
from crmpp.numerics.arrays import Host

_PROPOSAL_STREAM, _PRIOR_STREAM = 2, 3
_BURN_IN = 24


@dataclass(frozen=True)
class _Evaluate:
    model: Model

    def __call__(self, inputs: Any, z: Array) -> tuple[Array, dict[str, Array]]:
        target = Target(self.model, (inputs,))
        return -target.potential(z), target.constrain(z)


@dataclass(frozen=True)
class _FromPrior:
    model: Model

    def __call__(self, inputs: Any, key: Array) -> dict[str, Array]:
        trace = handlers.trace(handlers.seed(self.model, as_key(key))).get_trace(inputs)
        return {
            name: site["value"] for name, site in trace.items() if is_latent(site) or site["type"] == "deterministic"
        }


def _propose(frame: Laplace, key: Array) -> tuple[Array, Array, Array]:
    return propose(as_key(key), frame)


class BatchedMetropolis:
    """`LaplaceMetropolis`, with every proposal drawn and evaluated before any is accepted."""

    def __init__(self, model: Model, inputs: Any, settings: Settings, values_each: float) -> None:
        self.model, self.inputs, self.settings = model, inputs, settings
        self.total = settings.chains * (settings.draws + _BURN_IN)
        self.batching = settings.workers.batching(values_each, self.total)

    def _evaluate(self, points: Host, description: str = "") -> Any:
        return self.settings.workers.map(_Evaluate(self.model), self.inputs, points, self.batching, description)

    def approximate(self, start: Host) -> Laplace:
        workers, whole = self.settings.workers, self.settings.workers.whole(self.total)
        workers.prepare(_propose, workers.share(Laplace(start, np.eye(len(start)))), key_data(0, 0, 1), whole)
        return fit_laplace(lambda points: self._evaluate(points)[0], start, 1.0)

    def run(self, frame: Laplace, strict: bool) -> Run | None:
        """The draws, or None if the proposal fits too poorly. If `strict`, a density of 0 is an error."""
        (chains, _, seed, workers), total = self.settings, self.total
        keys = key_data(seed, _PROPOSAL_STREAM, total)
        points, log_proposal, log_uniform = workers.map(_propose, workers.share(frame), keys, workers.whole(total))
        log_density, sites = self._evaluate(points, "sampling")
        log_weights = log_density - log_proposal
        if strict and not np.isfinite(log_density).all():
            raise FloatingPointError("Some proposals could not be evaluated.")
        if not weights_are_good(log_weights):
            return None
        by_chain = log_weights.reshape(chains, -1), log_uniform.reshape(chains, -1)
        states = workers.map(select_states, None, by_chain, workers.whole(chains))
        kept = (states + np.arange(chains)[:, None] * states.shape[1])[:, _BURN_IN:]
        if not has_converged(points[kept]):
            return None
        stats = {"accepted": (states == np.arange(states.shape[1]))[:, _BURN_IN:], "lp": log_density[kept]}
        return Run(jax.tree.map(lambda leaf: leaf[kept], sites), stats, {"method": "metropolis"})


def sample_prior(model: Model, inputs: Any, settings: Settings) -> Run:
    chains, draws, seed, workers = settings
    keys = key_data(seed, _PRIOR_STREAM, chains * draws)
    sites = workers.map(_FromPrior(model), workers.share(inputs), keys, workers.batching(1000, len(keys)))
    return Run(
        jax.tree.map(lambda leaf: leaf.reshape(chains, draws, *leaf.shape[1:]), sites),
        {},
        {"method": "exact", "prior_only": True},
    )
