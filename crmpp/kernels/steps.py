"""Kernels with a step at the location. Each is averaged over the cell, so hazards from cells are continuous."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from crmpp.kernels.base import Kernel
from crmpp.kernels.smooth import finite
from crmpp.numerics.arrays import Numeric, non_negative, positive, pytree, real
from crmpp.numerics.special import exprel


def _step(lag: Array, spread: Numeric) -> Array:
    """The share of a cell that lies at or before t, at lag = t - y."""
    is_cell = real(spread) > 0
    return jnp.where(is_cell, jnp.clip(lag / jnp.where(is_cell, spread, 1.0) + 0.5, 0.0, 1.0), lag >= 0)


def _ramp(lag: Array, spread: Numeric) -> Array:
    """The integral of `_step`."""
    return jnp.maximum(lag - spread / 2, 0.0) + spread * _step(lag, spread) ** 2 / 2


@pytree
class DykstraLaud(Kernel):
    """1(y ≤ t): rising hazards."""

    final_trend = 1
    is_smooth = False

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _step(real(t) - y, spread)

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _ramp(finite(high) - y, spread) - _ramp(finite(low) - y, spread)


@pytree
class Falling(Kernel):
    """1(t ≤ y): falling hazards."""

    final_trend = -1
    is_smooth = False

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _step(y - real(t), spread)

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _ramp(y - finite(low), spread) - _ramp(y - finite(high), spread)


@pytree
class Bathtub(Kernel):
    """1(y lies between t and `minimum`): hazards that fall until `minimum` and rise after it, each side freely.

    The hazard at the minimum is the measure of y < 0, so a base that starts below 0 gives the tub a floor.
    """

    final_trend = 1
    minimum: Numeric
    is_smooth = False

    def __init__(self, minimum: Numeric) -> None:
        self.minimum = non_negative("minimum", minimum)

    def _reach(self, t: Array, y: Numeric, spread: Numeric) -> Array:
        return jnp.abs(_step(t - y, spread) - _step(self.minimum - real(y), spread))

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return self._reach(finite(t), y, spread) + _step(-real(y), spread)

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        turn = self.minimum - real(y)

        def from_minimum(t: Array) -> Array:
            area = _ramp(t - y, spread) - _ramp(turn, spread) - (t - self.minimum) * _step(turn, spread)
            return jnp.sign(t - self.minimum) * area + t * _step(-real(y), spread)

        return from_minimum(finite(high)) - from_minimum(finite(low))


@pytree
class Rectangular(Kernel):
    """1(|t - y| ≤ width) / (2 width)."""

    width: Numeric
    is_smooth = False

    def __init__(self, width: Numeric) -> None:
        self.width = positive("width", width)

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        lag = real(t) - y
        return (_step(lag + self.width, spread) + _step(self.width - lag, spread) - 1) / (2 * self.width)

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        def area(t: Numeric) -> Array:
            lag = jnp.minimum(finite(t) - y, self.width + spread)
            return _ramp(lag + self.width, spread) - _ramp(lag - self.width, spread)

        return (area(high) - area(low)) / (2 * self.width)

    def base(self, low: Numeric, high: Numeric) -> dist.Distribution:
        return dist.Uniform(low - self.width, high + self.width)


@pytree
class OrnsteinUhlenbeck(Kernel):
    """rate · e^(-rate (t - y)) 1(y ≤ t): shocks that decay."""

    rate: Numeric
    is_smooth = False

    def __init__(self, rate: Numeric) -> None:
        self.rate = positive("rate", rate)

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        lag = finite(t) - y
        share, since = _step(lag, spread), jnp.maximum(lag - spread / 2, 0.0)
        return self.rate * share * jnp.exp(-self.rate * since) * exprel(-self.rate * share * spread)

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        arrived = _step(finite(high) - y, spread) - _step(finite(low) - y, spread)
        return jnp.maximum(arrived + (self(low, y, spread) - self(high, y, spread)) / self.rate, 0.0)

    def base(self, low: Numeric, high: Numeric) -> dist.Distribution:
        return dist.Uniform(low - jnp.minimum(2 / self.rate, high - low), high)
