"""Exact gamma and beta draws, in logs, by the method of Marsaglia and Tsang."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma

from crmpp.numerics.arrays import Numeric, Shape, real
from crmpp.numerics.loops import rejection_sample
from crmpp.numerics.special import exprel, polynomial


def attempt_log_gamma(uniforms: Array, shape: Array) -> tuple[Array, Array]:
    """One proposal from two uniforms, and whether it is rejected."""
    boosted = shape < 1
    d = shape + jnp.where(boosted, 2 / 3, -1 / 3)
    t = lax.erf_inv(2 * uniforms[0] - 1) * lax.rsqrt(4.5 * d)
    log_root = jnp.log1p(t)
    series = -(t**4) * polynomial((1 / 4, -1 / 5, 1 / 6, -1 / 7, 1 / 8, -1 / 9), t)
    log_accept = 3 * d * jnp.where(jnp.abs(t) < 0.02, series, log_root - t + t**2 / 2 - t**3 / 3)
    # Given acceptance, the slack is the log of a fresh uniform: just what G(a) = G(a + 1) U^(1/a) needs.
    slack = jnp.log(uniforms[1]) - log_accept
    return jnp.log(d) + 3 * log_root + jnp.where(boosted, slack / shape, 0.0), (t <= -1) | (slack > 0)


def _sensitivity(x: Array, shape: Array) -> Array:
    """d log G / d shape at a fixed quantile."""
    underflows, large = x < -30, shape > 1e4
    plain = ~(underflows | large) & jnp.isfinite(x)
    value = jnp.exp(jnp.where(plain, x, 0.0))
    exact = lax.random_gamma_grad(jnp.where(plain, shape, 1.0), value) / value
    asymptotic = (1 + 1 / (6 * shape)) / (shape * exprel(x - jnp.log(shape)))
    return jnp.where(plain, exact, jnp.where(large, asymptotic, (digamma(shape + 1) - x) / shape))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _log_gamma(key: Array, shape: Array, size: Shape) -> Array:
    regular = (shape > 0) & (shape < math.inf)
    draws = rejection_sample(key, attempt_log_gamma, 2, (jnp.where(regular, shape, 1.0),), size)
    return jnp.where(regular, draws, jnp.log(shape))


@_log_gamma.defjvp
def _log_gamma_jvp(size: Shape, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x = _log_gamma(*primals, size)
    return x, _sensitivity(x, jnp.broadcast_to(primals[1], size)) * tangents[1]


@partial(jax.jit, static_argnames="size")
def log_gamma(key: Array, shape: Numeric, size: Shape | None = None) -> Array:
    """log G for G ~ Gamma(shape, 1), differentiable in `shape`. Shape 0 gives -inf and a negative one NaN."""
    shape = real(shape)
    return _log_gamma(key, shape, shape.shape if size is None else size)


@partial(jax.jit, static_argnames="size")
def logit_beta(key: Array, a: Numeric, b: Numeric, size: Shape | None = None) -> Array:
    """logit B for B ~ Beta(a, b), differentiable in both shapes."""
    size = jnp.broadcast_shapes(jnp.shape(a), jnp.shape(b)) if size is None else size
    pair = log_gamma(key, jnp.stack([jnp.broadcast_to(real(a), size), jnp.broadcast_to(real(b), size)]))
    return pair[0] - pair[1]
