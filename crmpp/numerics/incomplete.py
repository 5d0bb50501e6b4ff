"""The tail integral that the generalized gamma and stable-beta families share.

JAX's incomplete gamma and beta functions reject the negative shape, -σ, that a Lévy tail has. With q = 1/b,

    ∫_v^1 t^(-1-σ) (1-t)^(b-1) dt = v^(-σ) G(y),    y = b v,

and q = 0 gives G(y) = y^σ Γ(-σ, y), the generalized gamma tail. G comes from a continued fraction for large y. For
small y a power series is integrated down from the switch point, which avoids the poles of Γ(-σ) at 0 and 1.
"""

import jax.numpy as jnp
from jax import Array, lax

from crmpp.numerics.arrays import Numeric, epsilon, real
from crmpp.numerics.special import decay_integral


def switch_point(q: Numeric) -> Array:
    """The y at which the series and the continued fraction converge about equally fast."""
    return 2 / (1 + 5 * real(q))


def _terms() -> int:
    return 24 if epsilon() < 1e-10 else 12


def continued_fraction(discount: Array, q: Numeric, inverse_odds: Array) -> Array:
    """F in G = (1-v)^b F / y, at inverse_odds = (1-v) / y: Gauss's fraction for 2F1(1+σ, 1; b+1; -(1-v)/v)."""

    def prepend(rest: Array, n: Array) -> tuple[Array, None]:
        odd = (1 + discount + n) * (1 + n * q) / ((1 + 2 * n * q) * (1 + (2 * n + 1) * q))
        even = (n + 1) * (1 + (n - discount) * q) / ((1 + (2 * n + 1) * q) * (1 + (2 * n + 2) * q))
        return 1 + odd * inverse_odds * rest / (rest + even * inverse_odds), None

    start = jnp.ones(jnp.broadcast_shapes(discount.shape, jnp.shape(q), inverse_odds.shape))
    return 1 / lax.scan(prepend, start, real(jnp.arange(_terms())), reverse=True, unroll=4)[0]


def series_from_switch(discount: Array, q: Numeric, at_switch: Array, depth: Array) -> Array:
    """G at y = switch_point(q) e^-depth, given G at the switch point."""
    y0, ratio, power = switch_point(q), jnp.exp(-depth), jnp.exp(-discount * depth)

    def prepend(sums: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        factor, term = (k * q - 1) * y0 / k, 1 / (k - discount)
        return (factor * (term + sums[0]), factor * ratio * (term + sums[1])), None

    shape = jnp.broadcast_shapes(discount.shape, jnp.shape(q))
    start = jnp.zeros(shape), jnp.zeros(jnp.broadcast_shapes(shape, depth.shape))
    (at_one, at_ratio), _ = lax.scan(prepend, start, real(jnp.arange(2, _terms() + 2)), reverse=True, unroll=4)
    higher = power * (decay_integral(1 - discount, depth) + at_one) - ratio * at_ratio
    return power * at_switch + decay_integral(discount, depth) + (q - 1) * y0 * higher
