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
COSTLY_VALUES = 40_000  # in one evaluation; from here on, a Laplace fit that is accurate enough is used as it is
_TRIAL_DRAWS = 256
_MOST_LAPLACE_ERROR = 0.03  # in posterior s.d., which leaves a margin under the accuracy rule


@dataclass(frozen=True)
class _Evaluate:
    model: Model

    def __call__(self, inputs: Any, z: Array) -> tuple[Array, dict[str, Array]]:
        target = Target(self.model, (inputs,))
        return -target.potential(z), target.constrain(z)


@dataclass(frozen=True)
class _Constrain:
    model: Model

    def __call__(self, inputs: Any, z: Array) -> dict[str, Array]:
        return Target(self.model, (inputs,)).constrain(z)


@dataclass(frozen=True)
class _FromPrior:
    model: Model

    def __call__(self, inputs: Any, key: Array) -> dict[str, Array]:
        trace = handlers.trace(handlers.seed(self.model, as_key(key))).get_trace(inputs)
        return {
            name: site["value"] for name, site in trace.items() if is_latent(site) or site["type"] == "deterministic"
        }


def _by_chain(sites: dict[str, Host], chains: int) -> dict[str, Host]:
    return dict(jax.tree.map(lambda leaf: leaf.reshape(chains, len(leaf) // chains, *leaf.shape[1:]), sites))


def _propose(frame: Laplace, key: Array) -> tuple[Array, Array, Array]:
    return propose(as_key(key), frame)


class BatchedMetropolis:
    """`LaplaceMetropolis`, with every proposal drawn and evaluated before any is accepted."""

    def __init__(self, model: Model, inputs: Any, settings: Settings, values_each: float) -> None:
        self.model, self.inputs, self.settings = model, inputs, settings
        self.total = settings.chains * (settings.draws + _BURN_IN)
        self.batching = settings.workers.batching(values_each, self.total)
        self.is_costly = values_each >= COSTLY_VALUES

    def _evaluate(self, points: Host, description: str = "") -> Any:
        return self.settings.workers.map(_Evaluate(self.model), self.inputs, points, self.batching, description)

    def approximate(self, start: Host) -> Laplace:
        workers, whole = self.settings.workers, self.settings.workers.whole(self.total)
        workers.prepare(_propose, workers.share(Laplace(start, np.eye(len(start)))), key_data(0, 0, 1), whole)
        return fit_laplace(lambda points: self._evaluate(points)[0], start, 1.0)

    def _as_normal(self, frame: Laplace) -> Run | None:
        """Draws from the Laplace fit itself, if that is accurate enough.

        By the Cauchy-Schwarz inequality, the s.d. of the importance weights bounds the error of any posterior mean.
        """
        chains, draws, seed, workers = self.settings
        size = _TRIAL_DRAWS + chains * draws, len(frame.mode)
        white = np.random.default_rng([seed, _PROPOSAL_STREAM]).standard_normal(size)
        trials, points = np.split(frame.mode + white @ frame.factor.T, [_TRIAL_DRAWS])
        log_weights = self._evaluate(trials)[0] + (white[:_TRIAL_DRAWS] ** 2).sum(1) / 2
        if not np.isfinite(log_weights).all() or (error := float(log_weights.std())) > _MOST_LAPLACE_ERROR:
            return None
        sites = workers.map(_Constrain(self.model), self.inputs, points, workers.whole(len(points)))
        return Run(_by_chain(sites, chains), {}, {"method": "laplace", "laplace_error": error})

    def run(self, frame: Laplace, strict: bool) -> Run | None:
        """The draws, or None if the proposal fits too poorly. If `strict`, a density of 0 is an error."""
        if self.is_costly and (run := self._as_normal(frame)):
            return run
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
    return Run(_by_chain(sites, chains), {}, {"method": "exact", "prior_only": True})
