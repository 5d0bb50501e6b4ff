"""Hamiltonian Monte Carlo with a random path length. It skips NUTS's bookkeeping, and its chains vectorise well."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc_util import HMCAdaptState, IntegratorState, build_adaptation_schedule, warmup_adapter

from crmpp.infer.target import Model, ModelKernel, Target
from crmpp.numerics.arrays import real
from crmpp.numerics.loops import anywhere

_DIVERGENCE = 1000.0


class Tuning(NamedTuple):
    """`path_length` is the mean integration time, in posterior standard deviations.

    `is_standard` says that the target is nearly standard normal. That part of the motion is then exact, so a step or
    two make a path, and no metric is learnt.
    """

    num_warmup: int
    path_length: float = 2.5
    max_steps: int = 256
    target_accept_prob: float = 0.9
    is_standard: bool = False


class HamiltonianState(NamedTuple):
    z: Array
    i: Array
    adapt_state: HMCAdaptState
    potential: Array
    energy: Array
    accept_prob: Array
    num_steps: Array
    diverging: Array
    rng_key: Array | None = None

    @property
    def noise_size(self) -> int:
        """How many standard normals a transition takes: the momentum, the path's length and the decision."""
        return len(self.z) + 2


def as_uniform(normals: Array) -> Array:
    """One draw of normals can serve a whole transition, and each further draw would take long to compile."""
    return lax.erfc(normals / math.sqrt(2)) / 2


def _adapter(tuning: Tuning) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return warmup_adapter(
        tuning.num_warmup, adapt_mass_matrix=not tuning.is_standard, target_accept_prob=tuning.target_accept_prob
    )


def start_hamiltonian(z: Array, tuning: Tuning) -> HamiltonianState:
    adapt_state = _adapter(tuning)[0](IntegratorState(z), jax.random.PRNGKey(0), real(0.05))._replace(rng_key=None)
    if tuning.is_standard:  # with no metric to renew, the step size adapts in one long window
        adapt_state = adapt_state._replace(
            window_idx=jnp.asarray(len(build_adaptation_schedule(tuning.num_warmup)) - 1)
        )
    return HamiltonianState(z, jnp.int32(0), adapt_state, real(0), real(0), real(0), jnp.int32(0), jnp.asarray(False))


def hamiltonian_step(
    noise: Array, state: HamiltonianState, potential: Callable[[Array], Array], tuning: Tuning
) -> HamiltonianState:
    """One transition, from `state.noise_size` standard normals.

    It stores no gradient, so the potential may change between calls, as in a Gibbs scheme.
    """
    adapt, (jitter, uniform) = state.adapt_state, as_uniform(noise[:2])
    length = (0.5 + jitter) * jnp.minimum(tuning.path_length, adapt.step_size * tuning.max_steps / 1.5)
    steps = jnp.ceil(length / adapt.step_size).astype(jnp.int32)
    step_size = length / steps

    def leapfrog(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # Pass 0 only evaluates the starting point, so that the gradient is compiled once.
        (z, momentum, first, last), time = carry, (index > 0) * step_size
        if tuning.is_standard:
            z, momentum = jnp.cos(time) * z + jnp.sin(time) * momentum, jnp.cos(time) * momentum - jnp.sin(time) * z
        else:
            z += time * adapt.inverse_mass_matrix * momentum
        value, gradient = jax.value_and_grad(potential)(z)
        share = jnp.where((index == 0) | (index == steps), 0.5, 1.0)
        momentum -= share * step_size * (gradient - z if tuning.is_standard else gradient)
        # A path that has crossed a point without a density diverges, even if it comes out on the other side.
        crossed = (index > 1) & ~jnp.isfinite(last)
        return z, momentum, jnp.where(index == 0, value, first), jnp.where(crossed, jnp.inf, value)

    start = state.z, adapt.mass_matrix_sqrt * noise[2:], real(0), real(0)
    z, momentum, first, last = lax.fori_loop(0, steps + 1, leapfrog, start)
    before, after = first + (noise[2:] ** 2).sum() / 2, last + (adapt.inverse_mass_matrix * momentum**2).sum() / 2
    error = jnp.nan_to_num(after - before, nan=jnp.inf)
    accept_prob = jnp.exp(-jnp.maximum(error, 0.0))
    z, value, energy = map(partial(jnp.where, uniform < accept_prob), (z, last, after), (state.z, first, before))
    adapt = lax.cond(
        anywhere(state.i < tuning.num_warmup),
        lambda: _adapter(tuning)[1](state.i, accept_prob, IntegratorState(z), adapt),
        lambda: adapt,
    )
    adapt = adapt._replace(step_size=jnp.clip(adapt.step_size, 1e-12, tuning.path_length / 2))
    return HamiltonianState(z, state.i + 1, adapt, value, energy, accept_prob, steps, error > _DIVERGENCE)


class JitteredHMC(ModelKernel):
    """HMC whose integration time is uniform between half and one and a half times `path_length`.

    Step size and a diagonal mass matrix adapt as in NumPyro's NUTS. The one-call functions use it too.
    """

    def __init__(
        self, model: Model, path_length: float = 2.5, max_steps: int = 256, target_accept_prob: float = 0.9
    ) -> None:
        super().__init__(model)
        self._settings = path_length, max_steps, target_accept_prob

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "diverging"

    def start(self, key: Array, num_warmup: int, init_params: Any, target: Target) -> HamiltonianState:
        key, start_key = jax.random.split(key)
        z = target.feasible_start(start_key, init_params)
        return start_hamiltonian(z, Tuning(num_warmup, *self._settings))._replace(rng_key=key)

    def advance(self, state: HamiltonianState, target: Target) -> HamiltonianState:
        key, step_key = jax.random.split(state.rng_key)
        noise = jax.random.normal(step_key, (state.noise_size,))
        return hamiltonian_step(noise, state, target.potential, Tuning(self._num_warmup, *self._settings))._replace(
            rng_key=key
        )
