"""Prefix sums."""

import jax.numpy as jnp
from jax import Array, lax

from crmpp.numerics.arrays import epsilon


def _running_sum(values: Array) -> Array:
    return lax.scan(lambda total, value: (total + value,) * 2, jnp.zeros_like(values[0]), values)[1]


def prefix_sum(values: Array) -> Array:
    """Cumulative sums along the first axis."""
    if values.dtype != jnp.float64:  # a running sum would drift in float32
        return jnp.cumsum(values, 0)
    # XLA's parallel scan is four times slower than a plain loop on a CPU.
    return lax.platform_dependent(values, cpu=_running_sum, default=lambda v: jnp.cumsum(v, 0))


def signed_prefix_sum(values: Array) -> Array:
    """Cumulative sums of a vector whose terms cancel, accurate relative to each sum rather than to the terms.

    The leading bits of every term lie on a grid coarse enough for their sums to be exact.
    """
    resolution = 2 * epsilon() * jnp.abs(lax.stop_gradient(values)).sum()
    grid = jnp.ldexp(jnp.ones_like(resolution), jnp.frexp(resolution)[1])
    coarse = lax.stop_gradient(jnp.round(values / grid) * grid)
    return prefix_sum(jnp.stack([coarse, values - coarse], -1)).sum(-1)
