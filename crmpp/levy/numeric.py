"""Everything about an intensity, found by quadrature from its density alone."""

from abc import abstractmethod
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crmpp.levy.base import Levy
from crmpp.levy.totals import inverted_log_density, series_log_total
from crmpp.numerics.arrays import Numeric, Shape, leading, non_negative, pytree, real, replaced
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.panels import Panels, gauss_legendre, knots_around_peak
from crmpp.numerics.special import log_one_minus_exp_exp

_SERIES_JUMPS = 64
_KNOTS = np.concatenate([np.arange(-100, -30, 2.5), np.arange(-30, 30, 0.25), np.arange(30, 100.1, 2.5)])
_TOWARDS_ONE = np.geomspace(130, 1e9, 60)  # there x is about z, whose density can decay very slowly


class NumericLevy(Levy):
    tilting: Numeric

    @abstractmethod
    def _log_shape(self, x: Array) -> Array:
        """The log density before the mass and the tilt are applied."""

    def log_density(self, x: Numeric) -> Array:
        x = real(x)
        z = jnp.exp(jnp.minimum(self.log_increment(x), np.log(jnp.finfo(x.dtype).max) - 1))
        return jnp.log(real(self.mass)) + self._log_shape(x) - self.tilting * z

    def tilt(self, u: Numeric) -> Self:
        return replaced(self, tilting=real(self.tilting) + non_negative("u", u))

    def _knots(self) -> Array:
        return real(np.concatenate([_KNOTS, _TOWARDS_ONE]) if self.on_unit_interval else _KNOTS)

    def _panels(self) -> Panels:
        return Panels(self.log_density, leading(self._knots(), len(self.batch_shape)))

    def _weighted_panels(self, count: Numeric) -> Panels:
        """For v^count ρ(v), whose peak is narrow if the count is large."""
        shape = jnp.broadcast_shapes(self.batch_shape, jnp.shape(count))

        def log_function(x: Array) -> Array:
            return self.log_density(x) + count * self.log_jump(x)

        coarse = self._knots()[::4]
        grid = jnp.broadcast_to(leading(coarse, len(shape)), (len(coarse), *shape))
        peak = jnp.nan_to_num(knots_around_peak(log_function, coarse[jnp.argmax(log_function(grid), 0)]))
        return Panels(log_function, jnp.sort(jnp.concatenate([grid, peak]), 0))

    @jax.jit
    def log_tail(self, x: Numeric) -> Array:
        return jnp.where(jnp.isinf(real(x)), -real(x), self._panels().log_above(x))

    def _solve_tail(self, log_xi: Array) -> Array:
        return self._panels().solve_above(log_xi)

    def laplace_exponent(self, u: Numeric) -> Array:
        return self.exponent(u, increments=True)

    @partial(jax.jit, static_argnames="increments")
    def exponent(self, u: Numeric, increments: bool) -> Array:
        u, knots = real(u), self._knots()[::4]
        ndim = max(u.ndim, len(self.batch_shape))
        nodes, weights = (leading(part.ravel(), ndim) for part in gauss_legendre(knots[:-1], knots[1:]))
        log_u = jnp.log(jnp.where(u == 0, 1.0, u))
        hit = log_one_minus_exp_exp(log_u + (self.log_increment(nodes) if increments else self.log_jump(nodes)))
        inside = (weights * jnp.exp(self.log_density(nodes) + hit)).sum(0)
        below = jnp.exp(log_u + self.log_moments_below(knots[0])[0])
        return jnp.where(u == 0, 0.0, inside + below + jnp.exp(self.log_tail(knots[-1])))

    @jax.jit
    def log_moment(self, n: Numeric) -> Array:
        return self._weighted_panels(real(n)).log_total

    @partial(jax.jit, static_argnames="shape")
    def sample_fixed_jump(self, key: Array, count: Numeric, shape: Shape) -> Array:
        return self._weighted_panels(real(count)).upper_quantile(jnp.log(open_uniform(key, shape)))

    def sample_fatal_increment(self, key: Array, risk: Array) -> Array:
        def log_function(log_z: Array) -> Array:
            return self.log_increment_density(log_z) + log_one_minus_exp_exp(log_z + jnp.log(risk))

        panels = Panels(log_function, knots_around_peak(log_function, -jnp.log1p(self.tilting + risk)))
        return jnp.exp(panels.solve_above(panels.log_total + jnp.log(open_uniform(key, risk.shape))))

    @property
    def has_differentiable_total(self) -> bool:
        return True

    def sample_log_total(self, key: Array, shape: Shape) -> Array:
        gap_key, noise_key = jax.random.split(key)
        gaps = -jnp.log(open_uniform(gap_key, (_SERIES_JUMPS, *shape)))
        return series_log_total(self, gaps, jax.random.normal(noise_key, shape), increments=True)

    def log_total_density(self, log_total: Array) -> Array:
        return inverted_log_density(self, log_total)


@pytree
class _Damped(NumericLevy):
    inner: Levy
    damping: Numeric
    mass: Numeric = 1.0
    tilting: Numeric = 0.0
    on_unit_interval = True

    def _log_shape(self, x: Array) -> Array:
        return self.inner.log_density(x) - self.damping * self.inner.jump(x)


@pytree
class _OnUnitInterval(NumericLevy):
    inner: Levy
    mass: Numeric = 1.0
    tilting: Numeric = 0.0
    on_unit_interval = True

    def _log_shape(self, x: Array) -> Array:
        log_z = self.log_increment(x)
        return self.inner.log_density(log_z) + self.log_jump(x) - log_z


def on_unit_interval(levy: Levy) -> Levy:
    """The intensity on (0, 1) that has the same increments z, so that v = 1 - e^-z."""
    return levy if levy.on_unit_interval else _OnUnitInterval(levy)


def damp(levy: Levy, u: Numeric) -> Levy:
    """The intensity e^(-uv) ρ(dv) of Proposition 2. On (0, ∞) it is `levy.tilt(u)`."""
    return _Damped(levy, u) if levy.on_unit_interval else levy.tilt(u)


def size_exponent(levy: Levy, u: Numeric) -> Array:
    """∫ (1 - e^(-uv)) ρ(dv). On (0, ∞) it is `levy.laplace_exponent(u)`."""
    return _Damped(levy, 0.0).exponent(u, increments=False) if levy.on_unit_interval else levy.laplace_exponent(u)
