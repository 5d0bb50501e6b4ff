"""Hamiltonian Monte Carlo with a random path length. It skips NUTS's bookkeeping, and its chains vectorise well."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc_util import HMCAdaptState, IntegratorState, build_adaptation_schedule, warmup_adapter

from crmpp.infer.target import Model, ModelKernel, Target
from crmpp.kernels.base import matmul
from crmpp.numerics.arrays import real
from crmpp.numerics.loops import anywhere

_DIVERGENCE = 1000.0
_MOST_DENSE = 512
_LEAST_CURVATURE = 0.5  # about that of a standardised prior


class Tuning(NamedTuple):
    """`path_length` is the mean integration time, in posterior standard deviations.

    With `dense`, a model of up to 512 parameters, each with a prior s.d. near 1 or more, gets a dense metric.
    """

    num_warmup: int
    path_length: float = 2.5
    max_steps: int = 256
    target_accept_prob: float = 0.9
    dense: bool = False


class _Metric(NamedTuple):
    """The mass matrix is the covariance of the gradient, which equals the mean curvature.

    Data pin a few combinations of overlapping kernels very tightly. The gradient swings along just those within one
    trajectory, whereas the covariance of the draws would take many trajectories to learn.
    """

    root: Array
    inverse: Array
    moments: Array  # sums of products of (gradient, 1) in this window


class HamiltonianState(NamedTuple):
    z: Array
    i: Array
    adapt_state: HMCAdaptState
    metric: _Metric | None
    energy: Array
    accept_prob: Array
    num_steps: Array
    diverging: Array
    rng_key: Array | None = None


def _adapter(tuning: Tuning, is_dense: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return warmup_adapter(
        tuning.num_warmup, adapt_mass_matrix=not is_dense, target_accept_prob=tuning.target_accept_prob
    )


def start_hamiltonian(z: Array, tuning: Tuning) -> HamiltonianState:
    is_dense = tuning.dense and len(z) <= _MOST_DENSE
    adapt_state = _adapter(tuning, is_dense)[0](IntegratorState(z), jax.random.PRNGKey(0), real(0.05))
    metric = _Metric(jnp.eye(len(z)), jnp.eye(len(z)), jnp.zeros((len(z) + 1,) * 2)) if is_dense else None
    return HamiltonianState(z, jnp.int32(0), adapt_state, metric, real(0), real(0), jnp.int32(0), jnp.asarray(False))


def _learn(metric: _Metric, gradients: Array, iteration: Array, num_warmup: int) -> _Metric:
    """Add a trajectory's gradients, and renew the metric whenever the step size's adaptation restarts."""
    ends = [window.end for window in build_adaptation_schedule(num_warmup)]
    moments = metric.moments + matmul(gradients.T, gradients) * (iteration > ends[0] * 2 // 3)

    def renewed() -> _Metric:
        count, eye = jnp.maximum(moments[-1, -1], 1), jnp.eye(len(metric.root))
        mean = moments[-1, :-1] / count
        mass = moments[:-1, :-1] / count - jnp.outer(mean, mean) + _LEAST_CURVATURE * eye
        root = jnp.linalg.cholesky(mass)
        root = jnp.where(jnp.isfinite(root).all(), root, metric.root)
        return _Metric(root, jax.scipy.linalg.cho_solve((root, True), eye), jnp.zeros_like(moments))

    return lax.cond(
        anywhere(iteration == jnp.array([-1, *ends[:-1]])), renewed, lambda: metric._replace(moments=moments)
    )


def hamiltonian_step(
    key: Array, state: HamiltonianState, potential: Callable[[Array], Array], tuning: Tuning
) -> HamiltonianState:
    """One transition. It stores no gradient, so the potential may change between calls, as in a Gibbs scheme."""
    adapt, metric = state.adapt_state, state.metric
    noise = jax.random.normal(key, (len(state.z) + 2,))
    jitter, uniform = jax.scipy.special.ndtr(noise[:2])
    mean_steps = jnp.minimum(tuning.path_length / adapt.step_size, tuning.max_steps / 1.5)
    steps = jnp.ceil((0.5 + jitter) * mean_steps).astype(jnp.int32)

    def velocity(momentum: Array) -> Array:
        return adapt.inverse_mass_matrix * momentum if metric is None else matmul(momentum, metric.inverse)

    def leapfrog(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # Pass 0 only evaluates the starting point, so that the gradient is compiled once.
        z, momentum, first, _, seen = carry
        z += (index > 0) * adapt.step_size * velocity(momentum)
        value, gradient = jax.value_and_grad(potential)(z)
        momentum -= jnp.where((index == 0) | (index == steps), 0.5, 1.0) * adapt.step_size * gradient
        seen = seen if metric is None else seen.at[index % len(seen)].set(jnp.append(gradient, 1.0))
        return z, momentum, jnp.where(index == 0, value, first), value, seen

    momentum = adapt.mass_matrix_sqrt * noise[2:] if metric is None else matmul(metric.root, noise[2:])
    start = state.z, momentum, real(0), real(0), jnp.zeros((0 if metric is None else 32, len(state.z) + 1))
    z, momentum, first, last, seen = lax.fori_loop(0, steps + 1, leapfrog, start)
    before, after = first + (noise[2:] ** 2).sum() / 2, last + (momentum * velocity(momentum)).sum() / 2
    error = jnp.nan_to_num(after - before, nan=jnp.inf)
    accept_prob = jnp.exp(-jnp.maximum(error, 0.0))
    moves = uniform < accept_prob
    z, energy = jnp.where(moves, z, state.z), jnp.where(moves, after, before)

    def adapted() -> tuple[HMCAdaptState, _Metric | None]:
        learnt = metric and _learn(metric, jnp.where(moves, seen, 0.0), state.i, tuning.num_warmup)
        return _adapter(tuning, metric is not None)[1](state.i, accept_prob, IntegratorState(z), adapt), learnt

    adapt, metric = lax.cond(anywhere(state.i < tuning.num_warmup), adapted, lambda: (adapt, metric))
    return HamiltonianState(z, state.i + 1, adapt, metric, energy, accept_prob, steps, error > _DIVERGENCE)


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
