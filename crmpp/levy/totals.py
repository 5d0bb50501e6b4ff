"""The law of the sum of all jumps, for intensities where it has no closed form."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crmpp.levy.base import Levy
from crmpp.numerics.arrays import epsilon, real
from crmpp.numerics.loops import bisect
from crmpp.numerics.panels import gauss_legendre
from crmpp.numerics.prefix import prefix_sum

_TERMS, _AVERAGED = 96, 16


def series_log_total(levy: Levy, gaps: Array, noise: Array, increments: bool) -> Array:
    """The log total from its largest jumps, and a log-normal with the mean and variance of the rest.

    `gaps` holds unit exponentials along its first axis, one for each jump, and `noise` is standard normal. The total
    has the right mean and variance however few the jumps are.
    """
    x = levy.inverse_log_tail(jnp.log(prefix_sum(gaps)))
    log_mean, log_variance = levy.log_moments_below(x[-1], increments=increments)
    spread = jax.nn.softplus(log_variance - 2 * log_mean)
    rest = log_mean - spread / 2 + jnp.sqrt(spread + epsilon()) * noise
    return jnp.logaddexp(jax.nn.logsumexp(levy.log_increment(x) if increments else levy.log_jump(x), 0), rest)


def _euler_weights(terms: int) -> Array:
    """Weights that average the last partial sums of an alternating series binomially."""
    binomial = np.array([math.comb(_AVERAGED, k) for k in range(_AVERAGED + 1)]) / 2**_AVERAGED
    weights = np.zeros(_TERMS)
    weights[: terms - _AVERAGED] = 1.0
    weights[terms - _AVERAGED - 1 : terms] = np.cumsum(binomial[::-1])[::-1]
    weights[0] = 0.5
    return real(weights)


def _discretise(levy: Levy, log_total: Array, log_edges: Array) -> tuple[Array, Array, Array, Array]:
    """Increments in units of the total, their log intensities, and the two moments of those that are smaller still."""
    nodes, weights = (part.ravel() for part in gauss_legendre(log_edges[:-1], log_edges[1:]))
    log_weights = levy.log_increment_density(log_total + nodes) + jnp.log(weights)
    log_mean, log_variance = levy.log_moments_below(levy.from_log_increment(log_total + log_edges[0]), increments=True)
    return jnp.exp(nodes), log_weights, jnp.exp(log_mean - log_total), jnp.exp(log_variance - 2 * log_total)


def _contour(levy: Levy, log_total: Array) -> tuple[Array, Array]:
    """The tilt that makes the total typical, and the half period of the Fourier series, in units of the total."""
    log_edges = jnp.log(real(np.concatenate([np.geomspace(1e-14, 0.1, 24), np.linspace(0.2, 2, 10)])))
    z, log_weights, small_mean, _ = _discretise(levy, log_total, log_edges)

    def moment(tilt: Array, order: int) -> Array:
        return jnp.exp(log_weights - tilt * z) @ z**order

    saddle = jnp.sinh(bisect(lambda s: moment(jnp.sinh(s), 1) + small_mean < 1, -16.0, 30.0, (), 40))
    # A steeper tilt than the density's own slope would only favour jumps that exceed the total.
    slope = jax.grad(levy.log_increment_density)(log_total) - 1
    tilt = jnp.maximum(saddle, slope)
    return tilt, jnp.where(tilt > saddle, 1.0, jnp.minimum(1.0, 12 * jnp.sqrt(moment(tilt, 2))))


def _invert(levy: Levy, log_total: Array) -> Array:
    tilt, half_period = _contour(*lax.stop_gradient((levy, log_total)))
    tilt += (16.0 if epsilon() < 1e-10 else 8.0) / (2 * half_period)  # damps the other periods
    # Jumps above the total cannot be part of it, so they enter only by the probability that there are none.
    least = 1e-5 / jnp.maximum(1 / half_period, jnp.abs(tilt))
    fine = jnp.linspace(jnp.log(least), jnp.log(half_period / 48), 16, endpoint=False)
    log_edges = jnp.concatenate([fine, jnp.log(half_period * real(np.arange(1, 97) / 48))])
    z, log_weights, small_mean, small_variance = _discretise(levy, log_total, log_edges)
    larger = jnp.exp(levy.log_tail(levy.from_log_increment(log_total + log_edges[-1])))
    tilted = jnp.exp(log_weights - tilt * z)
    lost = jnp.where(
        tilt * z > -1, jnp.exp(log_weights) * -jnp.expm1(-jnp.maximum(tilt * z, -1)), jnp.exp(log_weights) - tilted
    )
    exponent = larger + lost.sum() + tilt * (small_mean - tilt * small_variance / 2)

    frequency = jnp.pi / half_period * real(np.arange(_TERMS))
    angle = frequency[:, None] * z
    log_modulus = -2 * jnp.sin(angle / 2) ** 2 @ tilted - frequency**2 * small_variance / 2
    phase = -jnp.sin(angle) @ tilted - frequency * (small_mean - tilt * small_variance)
    # Over a full period the constant 1 sums to nothing, and leaving it out keeps the digits of a small density.
    less_one = jnp.expm1(log_modulus) * jnp.cos(phase) - 2 * jnp.sin(phase / 2) ** 2
    signs = real((-1.0) ** np.arange(_TERMS))
    terms = jnp.where(half_period == 1, signs * less_one, jnp.exp(log_modulus) * jnp.cos(phase + frequency))
    series, shorter = terms @ _euler_weights(_TERMS), terms @ _euler_weights(_TERMS - 8)
    settled = jnp.abs(series - shorter) < max(1e-4, 1e5 * epsilon()) * series
    return jnp.where(settled, tilt - exponent + jnp.log(series / half_period), jnp.nan)


@jax.jit
def inverted_log_density(levy: Levy, log_total: Array) -> Array:
    """The log density of the log of the sum of increments, by inverting its Laplace transform.

    It sums a Fourier series along a line through the saddle point, so it keeps relative accuracy in both tails. The
    result is NaN if the series has not settled.
    """
    shape = jnp.broadcast_shapes(levy.batch_shape, jnp.shape(log_total))
    flat = jax.tree.map(lambda leaf: jnp.broadcast_to(real(leaf), shape).ravel(), (levy, log_total))
    return lax.map(jax.checkpoint(lambda pair: _invert(*pair)), flat, batch_size=8).reshape(shape)
