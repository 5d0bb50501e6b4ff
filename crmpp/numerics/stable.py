"""The positive stable law and its exponentially tilted form, in logs.

A tilted stable variable has Laplace transform exp(-γ [(1 + u)^σ - 1]) and mean γσ, its `shape`; σ → 0 gives
Gamma(shape). By Kanter's representation, with κ = (1-σ)/σ, it is shape · ζ(u) e^(-κw), where (u, w) has density

    γ (1-σ) ζ(u) exp(w - γ [ζ(u) - 1] - ζ(u) Φ(w)) / π    on (0, π) × R.

Here ζ is Zolotarev's function, scaled to start at 1, and Φ(w) = γ [(1-σ) e^w + σ e^(-κw) - 1] is convex.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid

from crmpp.numerics.arrays import Numeric, Shape, real
from crmpp.numerics.loops import bisect, open_uniform, rejection_sample
from crmpp.numerics.panels import Panels, knots_around_peak
from crmpp.numerics.special import exp_excess, polynomial

LEAST_DISCOUNT = 1e-15  # stands for 0, from which no draw can tell it apart
_LOG_SINC_SERIES = (1 / 6, 1 / 180, 1 / 2835, 1 / 37800, 1 / 467775)


def log_zolotarev(discount: Array, share: Array, rest: Array) -> Array:
    """log ζ(π share), to full relative precision. `rest` is 1 - share, given separately so that it keeps its digits."""
    s = jnp.minimum(discount, 1 - discount)
    near = share < 0.1
    squared = (jnp.pi * jnp.where(near, share, 0.0)) ** 2
    factors = [-jnp.expm1((2 * k + 3) * jnp.log1p(-s)) - s ** (2 * k + 3) for k in range(5)]
    series = squared * polynomial([c * f for c, f in zip(_LOG_SINC_SERIES, factors, strict=True)], squared)
    share, rest = jnp.where(near, 0.5, share), jnp.where(near, 0.5, rest)
    sine, cosine, small = jnp.sin(jnp.pi * jnp.minimum(share, rest)), jnp.cos(jnp.pi * share), s * jnp.pi * share
    larger = jnp.log1p(-2 * jnp.sin(small / 2) ** 2 - cosine * jnp.sin(small) / sine) - jnp.log1p(-s)
    return jnp.where(near, series, (1 - s) * larger + s * jnp.log(jnp.sin(small) / (s * sine)))


def _convex_part(w: Array, discount: Array, shape: Array) -> Array:
    """Φ(w)."""
    kappa = (1 - discount) / discount
    return shape * (kappa * exp_excess(w) + exp_excess(-kappa * w))


def _kanter(discount: Array, log_zeta: Array, log_exponential: Array) -> Array:
    """The log of the stable variable with Laplace transform exp(-u^σ / σ)."""
    return (log_zeta + (1 - discount) * (jnp.log((1 - discount) / discount) - log_exponential)) / discount


def log_stable(key: Array, discount: Numeric, size: Shape) -> Array:
    """log X, where X has Laplace transform exp(-u^σ / σ). It is differentiable in σ."""
    share, uniform = open_uniform(key, (2, *size))
    discount = real(discount)
    return _kanter(discount, log_zolotarev(discount, share, 1 - share), jnp.log(-jnp.log(uniform)))


def _tangent_envelope(discount: Array, shape: Array) -> tuple[Array, Array, Array, Array]:
    """Two tangents to the concave w - Φ(w), where it has fallen by 1: their meeting point, height and slopes."""
    kappa = (1 - discount) / discount
    centre = jnp.log1p(discount / (kappa * shape))
    sides = jnp.array([-1.0, 1.0]).reshape((2,) + (1,) * centre.ndim)

    def height(w: Array) -> Array:
        return w - _convex_part(w, discount, shape)

    def has_fallen(log_distance: Array) -> Array:
        return ~(height(centre + sides * jnp.exp(log_distance)) > height(centre) - 1)

    w = centre + sides * jnp.exp(bisect(has_fallen, -55.0, 5.0, (2, *centre.shape), 14))
    slope, value = 1 - shape * kappa * (jnp.expm1(w) - jnp.expm1(-kappa * w)), height(w)
    meeting = w[0] + (value[1] - value[0] - slope[1] * (w[1] - w[0])) / (slope[0] - slope[1])
    return meeting, value[0] + slope[0] * (meeting - w[0]), slope[0], -slope[1]


def _attempt(uniforms: Array, discount: Array, shape: Array, *envelope: Array) -> tuple[Array, Array]:
    """One proposal: from the untilted law if γ ≤ 1, and otherwise from a product of envelopes for u and w."""
    meeting, peak, rise, fall = envelope
    gamma = shape / discount
    # ζ e^(-γ(ζ-1)) ≤ exp(-(spread · share)²), because log ζ ≥ σ(1-σ) u² / 2.
    spread = jnp.pi * jnp.sqrt(jnp.maximum(gamma - 1, 0.0) * discount * (1 - discount) / 2)
    spread = jnp.where(spread < 0.05, 0.0, spread)
    share = jnp.where(spread > 0, lax.erf_inv(uniforms[0] * lax.erf(spread)) / spread, uniforms[0])
    log_zeta = log_zolotarev(discount, share, 1 - share)

    left = fall / (rise + fall)
    on_left = uniforms[1] < left
    drop = jnp.log(jnp.where(on_left, uniforms[1] / left, (1 - uniforms[1]) / (1 - left)))
    w = meeting + jnp.where(on_left, drop / rise, -drop / fall)
    log_density = log_zeta + w - gamma * jnp.expm1(log_zeta) - jnp.exp(log_zeta) * _convex_part(w, discount, shape)
    tilted = jnp.log(shape) + log_zeta - w * (1 - discount) / discount

    untilted = jnp.log(shape) / discount + _kanter(discount, log_zeta, jnp.log(-jnp.log(uniforms[1])))
    log_accept = jnp.where(gamma > 1, log_density + (spread * share) ** 2 - peak - drop, -jnp.exp(untilted))
    return jnp.where(gamma > 1, tilted, untilted), ~(jnp.log(uniforms[2]) < log_accept)


@partial(jax.jit, static_argnames="size")
def log_tilted_stable(key: Array, discount: Numeric, shape: Numeric, size: Shape | None = None) -> Array:
    """Exact draws of log X by one rejection step, at a cost that is bounded in both parameters. No gradient."""
    discount, shape = lax.stop_gradient((real(discount), real(shape)))
    size = jnp.broadcast_shapes(discount.shape, shape.shape) if size is None else size
    valid = (discount >= 0) & (discount < 1)
    regular = valid & (shape > 0) & (shape < math.inf)
    parameters = jnp.where(regular, jnp.maximum(discount, LEAST_DISCOUNT), 0.5), jnp.where(regular, shape, 1.0)
    draws = rejection_sample(key, _attempt, 3, (*parameters, *_tangent_envelope(*parameters)), size)
    return jnp.where(regular, draws, jnp.where(valid, jnp.log(shape), jnp.nan))


def _log_angle_integral(discount: Array, log_scale: Array) -> Array:
    """log of the mean over u of E exp(E₀ - E), where E = E₀ ζ(u)^(1/(1-σ)) and E₀ = e^log_scale."""
    discount, log_scale = jnp.broadcast_arrays(discount, log_scale)

    def growth(logit: Array) -> Array:
        # Past 60 the angle is π to working precision, and log ζ goes on rising with slope 1.
        inside = jnp.clip(logit, -60.0, 60.0)
        log_zeta = log_zolotarev(discount, sigmoid(inside), sigmoid(-inside)) + jnp.maximum(logit - 60.0, 0.0)
        return log_zeta / (1 - discount)

    def log_integrand(logit: Array) -> Array:
        t = growth(logit)
        excess = jnp.exp(jnp.minimum(log_scale + t, 75.0)) * -jnp.expm1(-t)
        return t - excess + log_sigmoid(logit) + log_sigmoid(-logit)

    target = jax.nn.softplus(-log_scale)
    turn = jnp.sinh(bisect(lambda s: growth(jnp.sinh(s)) > target, -5.0, 12.0, log_scale.shape, 20))
    # The integrand ends near `turn`, and before that follows the logistic weight, whose own peak is at 0.
    start = jnp.where(log_integrand(turn) > log_integrand(jnp.minimum(turn, 0.0)), turn, jnp.minimum(turn, 0.0))
    cliff = turn + jnp.array([-3, -2, -1, -0.5, 0, 0.5, 1, 1.5, 2.5]).reshape((-1,) + (1,) * turn.ndim)
    knots = jnp.sort(jnp.concatenate([knots_around_peak(log_integrand, start), cliff]), 0)
    return log_scale + Panels(log_integrand, knots).log_total


def log_stable_density(x: Array, discount: Array, shape: Array, tilted: Array) -> Array:
    """The log density of `log_tilted_stable` draws or, where not `tilted`, of those for exp(-shape u^σ / σ)."""
    discount = jnp.where(discount < LEAST_DISCOUNT, LEAST_DISCOUNT, discount)
    kappa = (1 - discount) / discount
    w = (jnp.log(shape) - x) / kappa
    log_scale = jnp.log(shape * kappa) + w
    exponent = jnp.where(tilted, _convex_part(jnp.where(tilted, w, 0.0), discount, shape), jnp.exp(log_scale))
    return _log_angle_integral(discount, log_scale) - exponent - jnp.log(kappa)
