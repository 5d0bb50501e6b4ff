"""Prefix sums."""

import jax.numpy as jnp
from jax import Array, lax

from crmpp.numerics.arrays import Host, epsilon

_EXACT_PARTS = 2  # with the remainder, they span terms that differ by a factor of about e^90 in float64


def _in_sequence(values: Array, carried: Array | None) -> Array:
    def add(total: Array, term: tuple[Array, Array | None]) -> tuple[Array, Array]:
        value, keep = term
        total = value + (total if keep is None else total * keep)
        return total, total

    return lax.scan(add, jnp.zeros_like(values[0]), (values, carried))[1]


def _in_parallel(values: Array, carried: Array | None) -> Array:
    if carried is None:
        return jnp.cumsum(values, 0)

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] * right[1] + right[0], left[1] * right[1]

    return lax.associative_scan(join, (values, carried.reshape(-1, *(1,) * (values.ndim - 1))))[0]


def prefix_sum(values: Array, restarts: Host | None = None) -> Array:
    """Cumulative sums along the first axis, which begin anew wherever `restarts` is set."""
    carried = None if restarts is None else 1 - jnp.asarray(restarts, values.dtype)
    if values.dtype != jnp.float64:  # a running sum would drift in float32
        return _in_parallel(values, carried)
    # XLA's parallel scan is four times slower than a plain loop on a CPU.
    return lax.platform_dependent(values, carried, cpu=_in_sequence, default=_in_parallel)


def signed_prefix_sum(values: Array, restarts: Host | None = None) -> Array:
    """`prefix_sum` of a vector whose terms cancel, accurate relative to each sum rather than to the terms.

    The leading bits of every term lie on a grid coarse enough for their sums to be exact, and so do the next bits.
    """
    parts = []
    for _ in range(_EXACT_PARTS):
        resolution = 2 * epsilon() * jnp.abs(lax.stop_gradient(values)).sum()
        grid = jnp.ldexp(jnp.ones_like(resolution), jnp.frexp(resolution)[1])
        parts.append(lax.stop_gradient(jnp.round(values / grid) * grid))
        values -= parts[-1]
    sums = prefix_sum(jnp.stack([*parts, values], -1), restarts)
    return sum((sums[:, part] for part in range(1, _EXACT_PARTS + 1)), sums[:, 0])
