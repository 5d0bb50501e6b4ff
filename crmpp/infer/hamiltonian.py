"""Hamiltonian Monte Carlo with a random path length. It skips NUTS's bookkeeping, and its chains vectorise well."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc_util import HMCAdaptState, IntegratorState, warmup_adapter

from crmpp.infer.target import Model, ModelKernel, Target
from crmpp.numerics.arrays import real

_DIVERGENCE = 1000.0


class Tuning(NamedTuple):
    """`path_length` is the mean integration time, in posterior standard deviations."""

    num_warmup: int
    path_length: float = 2.5
    max_steps: int = 256
    target_accept_prob: float = 0.9


class HamiltonianState(NamedTuple):
    z: Array
    i: Array
    adapt_state: HMCAdaptState
    energy: Array
    accept_prob: Array
    num_steps: Array
    diverging: Array
    rng_key: Array | None = None


def _adapter(tuning: Tuning) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return warmup_adapter(tuning.num_warmup, target_accept_prob=tuning.target_accept_prob)


def start_hamiltonian(z: Array, tuning: Tuning) -> HamiltonianState:
    adapt_state = _adapter(tuning)[0](IntegratorState(z), jax.random.PRNGKey(0), real(0.05))
    return HamiltonianState(z, jnp.int32(0), adapt_state, real(0), real(0), jnp.int32(0), jnp.asarray(False))


def hamiltonian_step(
    key: Array, state: HamiltonianState, potential: Callable[[Array], Array], tuning: Tuning
) -> HamiltonianState:
    """One transition. It stores no gradient, so the potential may change between calls, as in a Gibbs scheme."""
    adapt, warming = state.adapt_state, state.i < tuning.num_warmup
    noise = jax.random.normal(key, (len(state.z) + 2,))
    jitter, uniform = jax.scipy.special.ndtr(noise[:2])
    step = adapt.step_size * jnp.sqrt(adapt.inverse_mass_matrix)
    steps = jnp.ceil((0.5 + jitter) * jnp.minimum(tuning.path_length / adapt.step_size, tuning.max_steps / 1.5)).astype(
        jnp.int32
    )

    def leapfrog(index: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        # Pass 0 only evaluates the starting point, so that the gradient is compiled once.
        z, momentum, first, _ = carry
        z += (index > 0) * step * momentum
        value, gradient = jax.value_and_grad(potential)(z)
        kick = jnp.where((index == 0) | (index == steps), 0.5, 1.0)
        return z, momentum - kick * step * gradient, jnp.where(index == 0, value, first), value

    z, momentum, first, last = lax.fori_loop(0, steps + 1, leapfrog, (state.z, noise[2:], real(0), real(0)))
    before, after = first + (noise[2:] ** 2).sum() / 2, last + (momentum**2).sum() / 2
    error = jnp.nan_to_num(after - before, nan=jnp.inf)
    accept_prob = jnp.exp(-jnp.maximum(error, 0.0))
    moves = uniform < accept_prob
    z = jnp.where(moves, z, state.z)
    adapt = lax.cond(
        warming, lambda: _adapter(tuning)[1](state.i, accept_prob, IntegratorState(z), adapt), lambda: adapt
    )
    return HamiltonianState(
        z, state.i + 1, adapt, jnp.where(moves, after, before), accept_prob, steps, error > _DIVERGENCE
    )


class JitteredHMC(ModelKernel):
    """HMC whose integration time is uniform between half and one and a half times `path_length`.

    Step size and a diagonal mass matrix adapt as in NumPyro's NUTS. It is what `fit_hazard` and `fit_intensity` use.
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
        z = target.prior_median(start_key) if init_params is None else target.flatten(init_params)
        return start_hamiltonian(z, Tuning(num_warmup, *self._settings))._replace(rng_key=key)

    def advance(self, state: HamiltonianState, target: Target) -> HamiltonianState:
        key, step_key = jax.random.split(state.rng_key)
        return hamiltonian_step(step_key, state, target.potential, Tuning(self._num_warmup, *self._settings))._replace(
            rng_key=key
        )
