"""Integrals and quantiles of a positive function on the real line, given by its logarithm.

The line is cut into panels at given knots, with a Gauss-Legendre rule on each. Beyond the end knots the function is
taken to be exponential. Nodes lie along leading axes, so a batch of functions broadcasts from the right.
"""

from collections.abc import Callable
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from crmpp.numerics.arrays import Numeric, leading, real, tiny
from crmpp.numerics.loops import anywhere, implicit, newton
from crmpp.numerics.special import exprel, log1prel

LogFunction = Callable[[Array], Array]

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_ZERO = -1e30  # stands for log 0, and keeps gradients finite
_PROBE = 16.0  # how far apart the slope beyond an end is measured
_AROUND_PEAK = (-32, -20, -12, -8, -5.5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5.25, 6.5, 8, 12, 24)
_PEAK_STEPS = 60


def gauss_legendre(low: Array, high: Array) -> tuple[Array, Array]:
    """Nodes and weights between `low` and `high`, along a new first axis."""
    half = (high - low) / 2
    return low + half * leading(_NODES + 1, half.ndim), half * leading(_WEIGHTS, half.ndim)


def knots_around_peak(log_function: LogFunction, start: Array, steps: tuple[float, ...] = _AROUND_PEAK) -> Array:
    """Knots for a function with one peak, centred on it and scaled by its curvature."""
    offsets = leading(np.array([-0.5, 0.0, 0.5]), start.ndim)

    def climb(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        centre, scale, _, count = state
        left, middle, right = jnp.maximum(lax.stop_gradient(log_function(centre + scale * offsets)), _ZERO)
        curvature = jnp.maximum(4 * (2 * middle - left - right) / scale**2, 1e-6)
        reach = 2 * 0.9**count  # shrinks, so that overshooting cannot cycle
        step = jnp.clip((right - left) / scale / curvature, -reach, reach)
        new_scale = jnp.clip(lax.rsqrt(curvature), scale / 8, 1.0)
        moving = (jnp.abs(step) > 0.3 * new_scale) | (new_scale < 0.7 * scale)
        return centre + step, new_scale, moving, count + 1

    start = lax.stop_gradient(start)
    state = start, jnp.full_like(start, 0.5), jnp.ones(start.shape, bool), real(0)
    centre, scale, moving, _ = lax.while_loop(lambda s: anywhere(s[2]) & (s[3] < _PEAK_STEPS), climb, state)
    return jnp.where(moving, jnp.nan, centre) + scale * leading(np.array(steps), start.ndim)


def _log_decay_integral(rate: Array, length: Array) -> Array:
    """log ∫ e^(-rate t) dt from 0 to `length`."""
    exponent = rate * length
    return jnp.log(length * exprel(-jnp.abs(exponent)) + tiny()) + jnp.maximum(-exponent, 0.0)


def _log_running_sum(logs: Array, reverse: bool = False) -> Array:
    """Along the first axis. On a CPU, `lax.cumlogsumexp` takes time quadratic in its length."""
    start = jnp.full_like(logs[0], 2 * _ZERO)
    return lax.scan(lambda total, log: (jnp.logaddexp(total, log),) * 2, start, logs, reverse=reverse)[1]


class Panels:
    """`knots` has shape (panels + 1, *batch) and increases along its first axis."""

    def __init__(self, log_function: LogFunction, knots: Array) -> None:
        self.log_function = lambda x: jnp.maximum(log_function(x), _ZERO)
        self.knots = lax.stop_gradient(knots)

    def _log_between(self, low: Array, high: Array) -> Array:
        nodes, weights = gauss_legendre(low, high)
        return logsumexp(self.log_function(nodes) + jnp.log(jnp.maximum(weights, tiny())), 0)

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        """The log function at the two end knots, and its rates of decay going outwards."""
        ends = jnp.stack([self.knots[0], self.knots[-1]])
        probe = _PROBE + jnp.abs(ends) / 8
        outwards = probe * leading(np.array([-1.0, 1.0]), ends.ndim - 1)
        at_end, beyond = self.log_function(jnp.stack([ends, ends + outwards]))
        return at_end, jnp.where(beyond <= _ZERO, -_ZERO, (at_end - beyond) / probe)

    @cached_property
    def _pieces(self) -> Array:
        """Log integrals over the left ray, each panel and the right ray. A ray that does not decay is infinite."""
        at_end, decay = self._ends
        rays = jnp.where(decay > 0, at_end - jnp.log(jnp.where(decay > 0, decay, 1.0)), -_ZERO)
        return jnp.concatenate([rays[:1], self._log_between(self.knots[:-1], self.knots[1:]), rays[1:]])

    @cached_property
    def _above(self) -> Array:
        return _log_running_sum(self._pieces[1:], reverse=True)

    @property
    def log_total(self) -> Array:
        total = logsumexp(self._pieces, 0)
        return jnp.where(total >= -_ZERO, jnp.inf, total)

    def _row(self, table: Array, index: Array) -> Array:
        table = leading(table, index.ndim)
        return jnp.take_along_axis(table, jnp.clip(index, 0, len(table) - 1)[None], 0)[0]

    def _broadcast(self, values: Numeric) -> Array:
        values = real(values)
        return jnp.broadcast_to(values, jnp.broadcast_shapes(values.shape, self._pieces.shape[1:]))

    def _log_outwards(self, x: Numeric, table: Array, side: int) -> Array:
        """The log integral from `x` to the left end (side 0) or right end (side 1), given it at each knot."""
        x, (at_end, decay) = jnp.clip(self._broadcast(x), _ZERO, -_ZERO), self._ends
        first, last = self.knots[0], self.knots[-1]
        inside = jnp.where(x < first, first, jnp.where(x > last, last, x))
        index = (leading(self.knots[1:-1], x.ndim) <= inside).sum(0) + side
        knot = self._row(self.knots, index)
        within = self._log_between(*((inside, knot) if side else (knot, inside)))
        total = jnp.logaddexp(self._row(table, index), within)
        past = jnp.where(x < first, first - x, 0.0), jnp.where(x > last, x - last, 0.0)
        far = 1 - side
        extra = at_end[far] + _log_decay_integral(decay[far], jnp.where(past[far] > 0, past[far], 1.0))
        total = jnp.where(past[far] > 0, jnp.logaddexp(total, extra), total)
        total = jnp.where(past[side] > 0, table[-side] - decay[side] * past[side], total)
        return jnp.where(total >= -_ZERO / 1e3, jnp.inf, total)

    def log_above(self, x: Numeric) -> Array:
        return self._log_outwards(x, self._above, 1)

    def log_below(self, x: Numeric) -> Array:
        return self._log_outwards(x, _log_running_sum(self._pieces[:-1]), 0)

    def solve_above(self, log_mass: Numeric) -> Array:
        """The x with `log_above(x) = log_mass`, or -inf if there is not that much. It has no usable gradient."""
        log_mass, above, (at_end, decay) = self._broadcast(log_mass), self._above, self._ends
        index = (leading(above[1:-1], log_mass.ndim) >= log_mass).sum(0)
        low, high = self._row(self.knots, index), self._row(self.knots, index + 1)
        at_low, at_high = self._row(above, index), self._row(above, index + 1)
        start = low + (high - low) * jnp.clip((at_low - log_mass) / (at_low - at_high + tiny()), 0.0, 1.0)
        inside = (log_mass <= above[0]) & (log_mass >= above[-1])

        def step(x: Array) -> Array:
            log_above = jnp.logaddexp(at_high, self._log_between(x, high))
            gap = log_above - log_mass
            settled = jnp.abs(gap) <= 4 * jnp.finfo(x.dtype).eps * jnp.maximum(1.0, jnp.abs(log_mass))
            return jnp.where(settled, 0.0, gap * jnp.exp(log_above - self.log_function(x)))

        root = newton(step, jnp.where(inside, start, jnp.nan), low, high)
        excess = jnp.exp(log_mass - at_end[0]) * -jnp.expm1(above[0] - log_mass)
        exhausted = (decay[0] * excess >= 1) | (excess == jnp.inf)
        left = self.knots[0] - jnp.where(exhausted, jnp.inf, excess * log1prel(-decay[0] * excess))
        right = self.knots[-1] + (above[-1] - log_mass) / decay[1]
        return jnp.where(log_mass > above[0], left, jnp.where(log_mass < above[-1], right, root))

    def upper_quantile(self, log_probability: Array) -> Array:
        """The x above which lies the given share of the integral, differentiable in the function's parameters."""
        log_mass = self._broadcast(self.log_total + log_probability)
        _ = self._above  # cached here, outside the traces that follow
        return implicit(lambda x: self.log_above(x) - log_mass, lambda: self.solve_above(log_mass), log_mass.shape)
