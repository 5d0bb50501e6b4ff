"""NumPyro's NUTS as two pure functions, for use inside other samplers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from crmpp.numerics.arrays import real

Potential = Callable[[Array], Array]


def _kernel(potential: Potential, z: Array, num_warmup: int, accept_prob: float) -> tuple[HMCState, Callable[..., Any]]:
    init, sample = hmc(potential)
    point = ParamInfo(z, real(0), jnp.zeros_like(z))
    options = {"step_size": 0.3, "target_accept_prob": accept_prob, "trajectory_length": None}
    return init(point, num_warmup, rng_key=jax.random.PRNGKey(0), **options), sample


def start_nuts(z: Array, num_warmup: int) -> HMCState:
    return _kernel(lambda z: real(0), z, num_warmup, 0.8)[0]._replace(rng_key=None)


def nuts_step(key: Array, state: HMCState, potential: Potential, num_warmup: int, accept_prob: float) -> HMCState:
    """One transition. The gradient is taken afresh, so the potential may change between calls."""
    energy, gradient = jax.value_and_grad(potential)(state.z)
    sample = _kernel(potential, state.z, num_warmup, accept_prob)[1]
    return sample(state._replace(potential_energy=energy, z_grad=gradient, rng_key=key))._replace(rng_key=None)
