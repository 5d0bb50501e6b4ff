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
from crmpp.infer.surrogate import interpolate
from crmpp.infer.target import Model, Target, is_latent
from crmpp.infer.workers import as_key, key_data
from crmpp.numerics.arrays import Host

_PROPOSAL_STREAM, _PRIOR_STREAM = 2, 3
_BURN_IN = 24
_COSTLY_VALUES = 40_000  # in one evaluation
# Errors in the log density, which bound those of a mean in posterior s.d.s. The accuracy rule allows 0.05.
_TOLERANCE, _TOLERANCE_IF_COSTLY = 0.005, 0.03


@dataclass(frozen=True)
class _LogDensity:
    model: Model

    def __call__(self, inputs: Any, z: Array) -> Array:
        return Target(self.model, (inputs,)).log_density(z)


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


def _nan_as_impossible(log_density: Host) -> Host:
    return np.where(np.isnan(log_density), -np.inf, log_density)


def _propose(frame: Laplace, key: Array) -> tuple[Array, Array, Array]:
    return propose(as_key(key), frame)


class BatchedMetropolis:
    """`LaplaceMetropolis`, with every proposal drawn and evaluated before any is accepted."""

    def __init__(self, model: Model, inputs: Any, settings: Settings, values_each: float) -> None:
        self.model, self.inputs, self.settings = model, inputs, settings
        self.total = settings.chains * (settings.draws + _BURN_IN)
        self.batching = settings.workers.batching(values_each, self.total)
        self.tolerance = _TOLERANCE if values_each < _COSTLY_VALUES else _TOLERANCE_IF_COSTLY

    def _evaluate(self, points: Host, description: str = "") -> Host:
        return self.settings.workers.map(_LogDensity(self.model), self.inputs, points, self.batching, description)

    def approximate(self, start: Host) -> Laplace:
        (chains, draws, _, workers), total = self.settings, self.total
        frame = workers.share(Laplace(start, np.eye(len(start))))
        workers.prepare(_propose, frame, key_data(0, 0, 1), workers.whole(total))
        workers.prepare(select_states, None, (np.zeros((1, total // chains)),) * 2, workers.whole(chains))
        workers.prepare(_Constrain(self.model), self.inputs, start[None], workers.whole(chains * draws))
        return fit_laplace(lambda points: _nan_as_impossible(self._evaluate(points)), start, 1.0)

    def run(self, frame: Laplace, strict: bool) -> Run | None:
        """The draws, or None if the proposal fits too poorly. If `strict`, a density of 0 is an error."""
        (chains, draws, seed, workers), total = self.settings, self.total
        keys = key_data(seed, _PROPOSAL_STREAM, total)
        points, log_proposal, log_uniform = workers.map(_propose, workers.share(frame), keys, workers.whole(total))
        log_density, error = interpolate(lambda some: self._evaluate(some, "sampling"), frame, points, self.tolerance)
        log_weights = _nan_as_impossible(log_density) - log_proposal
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
        stats["diverging"] = np.isnan(log_density).reshape(chains, -1)[:, _BURN_IN:]
        notes = {"method": "metropolis", "log_density_error": error, "divergences": int(stats["diverging"].sum())}
        sites = workers.map(_Constrain(self.model), self.inputs, points[kept.ravel()], workers.whole(chains * draws))
        return Run(_by_chain(sites, chains), stats, notes)


def sample_prior(model: Model, inputs: Any, settings: Settings) -> Run:
    chains, draws, seed, workers = settings
    keys = key_data(seed, _PRIOR_STREAM, chains * draws)
    sites = workers.map(_FromPrior(model), workers.share(inputs), keys, workers.batching(1000, len(keys)))
    return Run(_by_chain(sites, chains), {}, {"method": "exact", "prior_only": True})
