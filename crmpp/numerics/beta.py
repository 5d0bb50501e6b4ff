"""The beta and Student cdfs with gradients in their shapes, which JAX's incomplete beta function lacks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy import special

from crmpp.numerics.arrays import real

_TERMS = 100  # the fraction needs about the square root of the larger shape


def _by_fraction(a: Array, b: Array, x: Array) -> Array:
    """I_x(a, b) by its continued fraction, on whichever side of the mean that converges."""
    flipped = x > (a + 1) / (a + b + 2)
    a, b, x = jnp.where(flipped, b, a), jnp.where(flipped, a, b), jnp.where(flipped, 1 - x, x)

    def prepend(rest: Array, m: Array) -> tuple[Array, None]:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        return 1 + odd / (1 + even / rest), None

    fraction = lax.scan(prepend, jnp.ones_like(x), real(jnp.arange(_TERMS)), reverse=True)[0]
    log_beta = special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)
    part = jnp.exp(a * jnp.log(x) + b * jnp.log1p(-x) - log_beta) / (a * fraction)
    return jnp.where(flipped, 1 - part, part)


@jax.custom_jvp
def _betainc(a: Array, b: Array, x: Array) -> Array:
    return special.betainc(a, b, x)


@_betainc.defjvp
def _betainc_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    a, b, x = jnp.broadcast_arrays(*primals)
    inside = (x > 0) & (x < 1)
    slopes = jax.grad(lambda *parts: _by_fraction(*parts).sum(), (0, 1, 2))(a, b, jnp.where(inside, x, 0.5))
    change = sum(jnp.where(inside, slope, 0.0) * tangent for slope, tangent in zip(slopes, tangents, strict=True))
    return _betainc(*primals), change


class _Beta(dist.Beta):
    def cdf(self, value: Any) -> Array:
        return _betainc(real(self.concentration1), real(self.concentration0), real(value))


class _StudentT(dist.StudentT):
    def cdf(self, value: Any) -> Array:
        z, df = (real(value) - self.loc) / self.scale, real(self.df)
        beyond = _betainc(df / 2, real(0.5), df / (df + z**2)) / 2
        # Near the centre that argument rounds to 1, and the cdf is a straight line.
        central = jnp.abs(z) < 1e-2 if z.dtype == jnp.float32 else jnp.abs(z) < 1e-5
        line = 0.5 + z * jnp.exp(dist.StudentT(df, validate_args=False).log_prob(0.0))
        return jnp.where(central, line, jnp.where(z < 0, beyond, 1 - beyond))


def with_shape_gradients(law: dist.Distribution) -> dist.Distribution:
    """`law`, with the cdfs above for any beta or Student law that it is, or that it transforms, truncates or mixes."""

    def swapped(node: Any) -> Any:
        if not isinstance(node, dist.Beta | dist.StudentT):
            return node
        copy = object.__new__(_Beta if isinstance(node, dist.Beta) else _StudentT)
        vars(copy).update(vars(node))
        return copy

    return jax.tree.map(swapped, law, is_leaf=lambda node: isinstance(node, dist.Beta | dist.StudentT))
