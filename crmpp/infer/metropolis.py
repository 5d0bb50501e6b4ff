"""Independence Metropolis from the Laplace approximation. Its proposals can all be evaluated at once."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crmpp.infer.laplace import MOST_DIMENSIONS, Laplace, fit_laplace
from crmpp.infer.target import NO_START, ModelKernel, Target
from crmpp.numerics.arrays import Host, is_traced, real
from crmpp.numerics.forks import refuse_if_forked
from crmpp.numerics.loops import open_uniform

_HEAVY_SHARE = 0.05


def propose(key: Array, frame: Laplace) -> tuple[Array, Array, Array]:
    """A proposal, its log density up to a constant, and the log uniform that will decide on it.

    One in twenty comes from a t law with four degrees of freedom, which keeps the importance weights bounded.
    """
    size = len(frame.mode)
    uniforms = open_uniform(key, (size + 4,))
    normal = math.sqrt(2) * lax.erf_inv(2 * uniforms[4:] - 1)
    stretch = lax.rsqrt(-jnp.log(uniforms[2] * uniforms[3]) / 2)
    white = jnp.where(uniforms[1] < _HEAVY_SHARE, stretch, 1.0) * normal
    squared = (white**2).sum()
    log_heavy = math.lgamma(2 + size / 2) - size / 2 * math.log(2) - (2 + size / 2) * jnp.log1p(squared / 4)
    log_density = jnp.logaddexp(math.log1p(-_HEAVY_SHARE) - squared / 2, math.log(_HEAVY_SHARE) + log_heavy)
    return frame.mode + (frame.factor * white).sum(1), log_density, jnp.log(uniforms[0])


def accepts(log_weight: Array, current: Array, log_uniform: Array) -> Array:
    return log_uniform + current < log_weight


def select_states(_: None, chain: tuple[Array, Array]) -> Array:
    """The index of the chain's state after each of its proposals, given their log weights and log uniforms."""

    def step(state: tuple[Array, Array], proposal: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        index, log_weight, log_uniform = proposal
        moves = accepts(log_weight, state[1], log_uniform)
        state = jnp.where(moves, index, state[0]), jnp.where(moves, log_weight, state[1])
        return state, state[0]

    return lax.scan(step, (jnp.asarray(0), real(-jnp.inf)), (jnp.arange(len(chain[0])), *chain))[1]


def weights_are_good(log_weights: Host) -> bool:
    """Whether the chain will neither reject much nor stick for long."""
    weights = np.exp(log_weights - log_weights.max())
    return bool(weights.mean() ** 2 > 0.5 * (weights**2).mean() and weights.mean() > 1 / 25)


class MetropolisState(NamedTuple):
    z: Array
    i: Array
    log_weight: Array
    accepted: Array
    diverging: Array
    frame: Laplace
    rng_key: Array


class LaplaceMetropolis(ModelKernel):
    """Independence Metropolis for a posterior that is nearly normal, such as that of a few Cox coefficients.

    It needs no warm-up and no gradients. If the `accepted` field is set less than half the time, use NUTS instead.
    A proposal at which the density is NaN is rejected, and sets `diverging`.
    """

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "accepted", "diverging"

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any = None, model_args: Any = (), model_kwargs: Any = None
    ) -> Any:
        refuse_if_forked()
        if is_traced(model_args, model_kwargs):
            raise ValueError("LaplaceMetropolis finds the mode before sampling, so run its MCMC outside jit.")
        target = Target(self.model, model_args, model_kwargs)
        if not 0 < target.size <= MOST_DIMENSIONS:
            raise ValueError(f"LaplaceMetropolis takes 1 to {MOST_DIMENSIONS} parameters, not {target.size}. Use NUTS.")
        # A thread of its own is outside any trace that MCMC has opened for parallel chains.
        with ThreadPoolExecutor(1) as outside:
            self._frame = outside.submit(_approximate, target, real(0).dtype == np.float64).result()
        return super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)

    def start(self, key: Array, num_warmup: int, init_params: Any, target: Target) -> MetropolisState:
        frame, no = jax.tree.map(real, self._frame), jnp.asarray(False)
        return MetropolisState(frame.mode, jnp.int32(0), real(-jnp.inf), no, no, frame, key)

    def advance(self, state: MetropolisState, target: Target) -> MetropolisState:
        key, proposal_key = jax.random.split(state.rng_key)
        z, log_density, log_uniform = propose(proposal_key, state.frame)
        log_weight = target.log_density(z) - log_density
        moves = accepts(log_weight, state.log_weight, log_uniform)
        z, kept_weight = jnp.where(moves, z, state.z), jnp.where(moves, log_weight, state.log_weight)
        return MetropolisState(z, state.i + 1, kept_weight, moves, jnp.isnan(log_weight), state.frame, key)


def _approximate(target: Target, float64: bool) -> Laplace:
    with jax.enable_x64(float64):
        potential = jax.jit(target.potential)
        start = np.asarray(jax.jit(target.prior_median)(jax.random.key(0)), float)
        if np.isinf(potential(start)):  # the search is compiled only if it is needed
            start = np.asarray(jax.jit(target.feasible_start)(jax.random.key(0)), float)
        if np.isnan(start).any():
            raise ValueError(NO_START)
        return fit_laplace(lambda points: -np.array([potential(point) for point in points], float), start, 0.1)
