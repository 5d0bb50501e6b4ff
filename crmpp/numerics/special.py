"""Special functions in forms that neither cancel nor underflow, with finite gradients on every branch."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import softplus
from jax.scipy.special import gammaln

from crmpp.numerics.arrays import Numeric, epsilon, real

_NEGLIGIBLE = -40.0  # e^-40 is below the rounding error of 1
_SHIFT = 4  # recurrence steps before an asymptotic series is used
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # B_2k / 2k


def polynomial(coefficients: tuple[float, ...] | list[Numeric], x: Array) -> Array:
    """Σ coefficients[k] x^k."""
    total = real(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def exp_excess(x: Numeric) -> Array:
    """e^x - 1 - x."""
    x = real(x)
    near = jnp.abs(x) < 0.1
    small = jnp.where(near, x, 0.0)
    series = small**2 * polynomial(tuple(1 / math.factorial(k) for k in range(2, 11)), small)
    return jnp.where(near, series, jnp.expm1(x) - x)


def exprel(x: Numeric) -> Array:
    """(e^x - 1) / x."""
    x = real(x)
    near = jnp.abs(x) < 0.01
    small, large = jnp.where(near, x, 0.0), jnp.where(near, 1.0, x)
    return jnp.where(near, polynomial((1, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720), small), jnp.expm1(large) / large)


def log1prel(x: Numeric) -> Array:
    """log(1 + x) / x."""
    x = real(x)
    near = jnp.abs(x) < 0.01
    small, large = jnp.where(near, x, 0.0), jnp.where(near, 1.0, x)
    series = polynomial((1, -1 / 2, 1 / 3, -1 / 4, 1 / 5, -1 / 6, 1 / 7), small)
    return jnp.where(near, series, jnp.log1p(large) / large)


def decay_integral(rate: Numeric, length: Numeric) -> Array:
    """∫ e^(-rate t) dt from 0 to `length`."""
    return length * exprel(-real(rate) * length)


def log_one_minus_exp_exp(u: Numeric) -> Array:
    """log(1 - e^-z) at z = e^u."""
    u = real(u)
    return jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(u, _NEGLIGIBLE, 5.0)))) + jnp.minimum(u - _NEGLIGIBLE, 0.0)


def log_softplus(x: Numeric) -> Array:
    """log z, where z = -log(1 - v) and x = logit v."""
    x = real(x)
    return jnp.log(softplus(jnp.maximum(x, _NEGLIGIBLE))) + jnp.minimum(x - _NEGLIGIBLE, 0.0)


def inverse_log_softplus(u: Numeric) -> Array:
    return log_one_minus_exp_exp(u) + jnp.exp(real(u))


def stirling_error(a: Numeric) -> Array:
    """log Γ(a) - [(a - 1/2) log a - a + log(2π) / 2]."""
    a = real(a)
    near = a < 8
    small, large = jnp.where(near, a, 8.0), jnp.where(near, 8.0, a)
    direct = gammaln(small) - (small - 0.5) * jnp.log(small) + small - 0.5 * math.log(2 * math.pi)
    series = polynomial((1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360), large**-2) / large
    return jnp.where(near, direct, series)


def log_rising(a: Numeric, n: Numeric) -> Array:
    """log Γ(a + n) - log Γ(a)."""
    a, n = real(a), real(n)
    return (a - 0.5) * jnp.log1p(n / a) + n * (jnp.log(a + n) - 1) + stirling_error(a + n) - stirling_error(a)


def log_gamma_density(x: Numeric, shape: Numeric) -> Array:
    """The log density of log G at `x`, for G ~ Gamma(shape, 1)."""
    shape = real(shape)
    log_shape = jnp.log(shape)
    return -shape * exp_excess(x - log_shape) + 0.5 * (log_shape - math.log(2 * math.pi)) - stirling_error(shape)


def _large_digamma_difference(a: Array, w: Array) -> Array:
    """digamma(a + w) - digamma(a) for a ≥ `_SHIFT`, with w factored out of every term."""
    p, q = 1 / a, 1 / (a + w)
    # Synthetic division gives (P(p²) - P(q²)) / (p² - q²) for the series P without subtracting.
    value, slope = real(0.0), real(0.0)
    for coefficient in _DIGAMMA_SERIES[::-1]:
        value = value * p**2 + coefficient
        slope = slope * q**2 + value
    return jnp.log1p(w * p) + w * q * p * (0.5 + (p + q) * slope)


def digamma_difference(a: Numeric, w: Numeric) -> Array:
    """digamma(a + w) - digamma(a), to full relative precision however small w is."""
    a, w = real(a), real(w)
    return sum(w / ((a + k + w) * (a + k)) for k in range(_SHIFT)) + _large_digamma_difference(a + _SHIFT, w)


def mean_digamma_difference(a: Numeric, w: Numeric, span: Numeric) -> Array:
    """The mean of `digamma_difference(a + t, w)` over t in (0, span), for span ≤ 1."""
    a, w, span = real(a), real(w), real(span)
    steps = [w / (a + k + w + span) / (a + k) for k in range(_SHIFT)]
    nodes, weights = np.polynomial.legendre.leggauss(4 if epsilon() < 1e-10 else 2)
    return sum(step * log1prel(span * step) for step in steps) + sum(
        weight / 2 * _large_digamma_difference(a + _SHIFT + span * (node + 1) / 2, w)
        for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True)
    )
