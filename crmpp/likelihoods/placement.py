"""Drawing points from kernels, and the support of arrays that NaN pads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from crmpp.kernels import Kernel
from crmpp.numerics.arrays import Numeric, real
from crmpp.numerics.loops import bisect, open_uniform


class _Anything(constraints.ParameterFreeConstraint):
    def __call__(self, x: Any) -> Array:
        return jnp.ones(jnp.shape(x), bool)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.full_like(real(prototype), jnp.nan)  # no points at all, which is what a mask should score


def padded_points(event_dim: int) -> constraints.Constraint:
    return constraints.independent(_Anything(), event_dim)


def place_in_kernel(
    key: Array, kernel: Kernel, locations: Array, spread: Array, chosen: Array, low: Numeric, high: Numeric
) -> Array:
    """A draw from the kernel of each `chosen` piece, restricted to (low, high). Pieces lie along the last axis."""

    def take(array: Numeric) -> Array:
        if not jnp.ndim(array):
            return real(array)
        full = jnp.broadcast_to(array, (*chosen.shape, locations.shape[-1]))
        return jnp.take_along_axis(full, chosen[..., None], -1)[..., 0]

    kernel, y, spread = jax.tree.map(take, (kernel, locations, spread))
    target = open_uniform(key, chosen.shape) * kernel.integral(low, high, y, spread)

    def point(u: Array) -> Array:
        return jnp.clip(y + 1e-12 * jnp.sinh(u), low, high)

    return point(bisect(lambda u: kernel.integral(low, point(u), y, spread) >= target, -70.0, 70.0, chosen.shape, 48))
