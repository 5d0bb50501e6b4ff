"""Kernels that are smooth in the location, so that a cell can stand at its centre."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from crmpp.kernels.base import Kernel
from crmpp.numerics.arrays import Numeric, non_negative, positive, pytree, real, static, tiny
from crmpp.numerics.panels import gauss_legendre

_CUSTOM_PANELS = 24


def _normal_density(z: Array) -> Array:
    return jnp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)


def _normal_mass(low: Array, high: Array) -> Array:
    """Φ(high) - Φ(low), taken in whichever tail keeps its digits."""
    scale = jnp.where(low > 0, 1.0, -1.0) / math.sqrt(2)
    return jnp.sign(scale) * (lax.erfc(scale * low) - lax.erfc(scale * high)) / 2


def finite(t: Numeric) -> Array:
    """Infinite limits would give NaN gradients."""
    return jnp.clip(real(t), -1e18, 1e18)


@pytree
class Gaussian(Kernel):
    """The Normal(y, width) density."""

    width: Numeric

    def __init__(self, width: Numeric) -> None:
        self.width = positive("width", width)

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _normal_density((finite(t) - y) / self.width) / self.width

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _normal_mass((finite(low) - y) / self.width, (finite(high) - y) / self.width)

    def base(self, low: Numeric, high: Numeric) -> dist.Distribution:
        return dist.Uniform(low - 2 * self.width, high + 2 * self.width)


@pytree
class LogNormal(Kernel):
    """The density of t when log(t + shift) is Normal(log(y + shift), width). Its bumps widen with time."""

    width: Numeric
    shift: Numeric

    def __init__(self, width: Numeric, shift: Numeric = 0.0) -> None:
        self.width, self.shift = positive("width", width), non_negative("shift", shift)

    def _score(self, t: Numeric, y: Numeric) -> Array:
        return (
            jnp.log(jnp.maximum(finite(t) + self.shift, tiny() ** 0.5)) - jnp.log(real(y) + self.shift)
        ) / self.width

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        score = self._score(t, y)
        return jnp.exp(-score * (score / 2 + self.width)) / (math.sqrt(2 * math.pi) * self.width * (y + self.shift))

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return _normal_mass(self._score(low, y), self._score(high, y))

    def base(self, low: Numeric, high: Numeric) -> dist.Distribution:
        return dist.LogUniform(high / 1000, high * jnp.exp(2 * real(self.width)))


@pytree
class Exponential(Kernel):
    """The exponential density with mean scale · y. Its mixtures fall, ever more slowly."""

    final_trend = -1
    scale: Numeric

    def __init__(self, scale: Numeric = 1.0) -> None:
        self.scale = positive("scale", scale)

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        mean = self.scale * real(y)
        return jnp.exp(-finite(t) / mean) / mean

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        mean, low = self.scale * real(y), jnp.maximum(finite(low), 0.0)
        return jnp.exp(-low / mean) * -jnp.expm1((low - finite(high)) / mean)

    def base(self, low: Numeric, high: Numeric) -> dist.Distribution:
        return dist.LogUniform(high / (1000 * self.scale), 30 * high / self.scale)


@pytree
class Custom(Kernel):
    """Your own kernel: `function(t, y, *params)`, elementwise in JAX.

    Give `antiderivative(t, y, *params)` if you can. Otherwise each integral takes 192 evaluations on equal panels,
    which resolves features down to a fiftieth of the range integrated over.
    """

    params: tuple[Numeric, ...]
    function: Callable[..., Array] = static()
    antiderivative: Callable[..., Array] | None = static()

    def __init__(
        self,
        function: Callable[..., Array],
        antiderivative: Callable[..., Array] | None = None,
        params: tuple[Numeric, ...] = (),
    ) -> None:
        # Compiled code is cached by these wrappers' identity, so a function whose globals have changed is traced anew.
        self.function, self.antiderivative = partial(function), antiderivative and partial(antiderivative)
        self.params = tuple(params)

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return real(self.function(real(t), y, *self.params))

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        low, high = finite(low), finite(high)
        if self.antiderivative is not None:
            return self.antiderivative(high, y, *self.params) - self.antiderivative(low, y, *self.params)
        shape = jax.eval_shape(lambda: self(low + high, y)).shape
        step = jnp.broadcast_to((high - low) / _CUSTOM_PANELS, shape)

        @jax.checkpoint
        def add_panel(total: Array, panel: Array) -> tuple[Array, None]:
            nodes, weights = gauss_legendre(low + panel * step, low + (panel + 1) * step)
            return total + (weights * self(nodes, y)).sum(0), None

        return lax.scan(add_panel, jnp.zeros(shape), real(np.arange(_CUSTOM_PANELS)))[0]
