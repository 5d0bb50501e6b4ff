"""Bounded loops over whole arrays. An element whose loop reaches its bound comes back as NaN."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from crmpp.numerics.arrays import Numeric, Shape, epsilon, real

_NEWTON_STEPS = 60
_ATTEMPTS = 200  # for each draw; the least acceptance rate here is about 1/4
_DRAWS_PER_LANE = 16


@jax.custom_batching.custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any flag is set, across `vmap` too, so that a `lax.cond` on it still skips the unused branch."""
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def newton(step: Callable[[Array], Array], start: Array, low: Numeric = -jnp.inf, high: Numeric = jnp.inf) -> Array:
    """Iterate x + step(x) within (low, high) until it settles. An infinite or NaN start is returned as it is."""
    tolerance = 0.3 * epsilon() ** 0.5  # convergence is quadratic, so the error after such a step is near rounding

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, moving, count = state
        new = jnp.where(moving, jnp.clip(x + step(x), low, high), x)
        return new, jnp.abs(new - x) > tolerance * jnp.maximum(1.0, jnp.abs(new)), count + 1

    state = start, jnp.isfinite(start), jnp.asarray(0)
    x, moving, _ = lax.while_loop(lambda s: anywhere(s[1]) & (s[2] < _NEWTON_STEPS), advance, state)
    return jnp.where(moving, jnp.nan, x)


def bisect(is_beyond: Callable[[Array], Array], low: Numeric, high: Numeric, shape: Shape, steps: int) -> Array:
    """Where `is_beyond` turns true between `low` and `high`. The result has no gradient."""

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        beyond = is_beyond(middle)
        return jnp.where(beyond, bracket[0], middle), jnp.where(beyond, middle, bracket[1])

    bracket = tuple(jnp.broadcast_to(lax.stop_gradient(real(end)), shape) for end in (low, high))
    low, high = lax.fori_loop(0, steps, halve, bracket)
    return (real(low) + high) / 2


def implicit(residual: Callable[[Array], Array], solve: Callable[[], Array], shape: Shape) -> Array:
    """The elementwise root of `residual` that `solve` finds, differentiated by the implicit function theorem."""
    return lax.custom_root(
        residual, jnp.zeros(shape), lambda *_: solve(), lambda linear, tangent: tangent / linear(jnp.ones(shape))
    )


def open_uniform(key: Array, shape: Shape) -> Array:
    """Uniform draws that are never 0 or 1."""
    return jax.random.uniform(key, shape) + epsilon() / 2


def rejection_sample(
    key: Array, attempt: Callable[..., tuple[Array, Array]], uniforms: int, parameters: tuple[Array, ...], shape: Shape
) -> Array:
    """Draws from `attempt(uniforms, *parameters) -> (value, rejected)`.

    Retrying a whole array until its last element succeeds would waste most of the work. Each lane instead works
    through its own short queue of draws, so lanes finish at nearly the same time.
    """
    size = math.prod(shape)
    if size == 0:
        return jnp.zeros(shape)
    depth = min(_DRAWS_PER_LANE, -(-size // 8))
    lanes = -(-size // depth)
    flat = [p.reshape(()) if p.size == 1 else jnp.broadcast_to(p, shape).ravel() for p in parameters]

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        draws, position, count = state
        current = (p.at[position].get(mode="clip") if p.ndim else p for p in flat)
        value, rejected = attempt(open_uniform(jax.random.fold_in(key, count), (uniforms, lanes)), *current)
        draws = draws.at[position].set(jnp.where(rejected, jnp.nan, value), mode="drop", unique_indices=True)
        return draws, jnp.where(rejected | (position >= size), position, position + lanes), count + 1

    state = jnp.full(size, jnp.nan, real(0).dtype), jnp.arange(lanes, dtype=jnp.int32), jnp.uint32(0)
    draws, _, _ = lax.while_loop(lambda s: anywhere(s[1] < size) & (s[2] < _ATTEMPTS * depth), advance, state)
    return draws.reshape(shape)
