"""Evaluating a costly smooth function at very many points, through a table that checks itself."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from crmpp.numerics.arrays import epsilon, leading
from crmpp.numerics.loops import anywhere

_PANELS = 768
WORTH_A_TABLE = 8 * _PANELS


def tabulated(function: Callable[[Array], Array], slope: Callable[[Array, Array], Array], points: Array) -> Array:
    """`function(points)` by cubic Hermite interpolation, or directly if that would err by more than 5e-9.

    `points` has shape (n, *batch), with one function for each batch element, and `slope(point, value)` is the
    derivative. The error is measured midway between nodes, where it peaks.
    """
    low = points.min(0)
    width = (points.max(0) - low) / _PANELS + epsilon()
    nodes = low + width / 2 * leading(jnp.arange(2 * _PANELS + 1), low.ndim)
    exact = function(nodes)
    value, tangent = exact[::2], width * slope(nodes[::2], exact[::2])
    rise = jnp.diff(value, axis=0)
    cubic = value[:-1], tangent[:-1], 3 * rise - 2 * tangent[:-1] - tangent[1:], tangent[:-1] + tangent[1:] - 2 * rise

    def evaluate(coefficients: tuple[Array, ...], t: Array | float) -> Array:
        return coefficients[0] + t * (coefficients[1] + t * (coefficients[2] + t * coefficients[3]))

    def interpolate() -> Array:
        position = (points - low) * (1 / width)
        panel = jnp.minimum(position.astype(jnp.int32), _PANELS - 1)
        return evaluate(
            tuple(jnp.take_along_axis(c, panel, 0, mode="promise_in_bounds") for c in cubic), position - panel
        )

    error = jnp.abs(evaluate(cubic, 0.5) - exact[1::2]) / jnp.maximum(1.0, jnp.abs(exact[1::2]))
    return lax.cond(anywhere(~(error < max(5e-9, 200 * epsilon()))), lambda: function(points), interpolate)
