"""Tied deaths with unequal risks w, whose jump z has density ∝ Π (1 - e^(-w z)) e^(-R z) ρ(dz).

Writing 1 - e^(-wz) = wz e^(-wz/2) sinh(wz/2) / (wz/2) makes this a gamma density times a factor that is near 1 unless
the deaths use up much of the risk set. A cumulant series in that factor costs almost nothing and estimates its own
error. Quadrature takes over for the chunks of times where that error is too large.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from crmpp.levy.base import NearGamma
from crmpp.likelihoods.neutral.prior import HazardPrior, survivors_risk
from crmpp.numerics.arrays import real, replaced
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.loops import anywhere, open_uniform
from crmpp.numerics.panels import Panels, knots_around_peak
from crmpp.numerics.special import log_one_minus_exp_exp
from crmpp.observations.deaths import TiedDeaths

_LOG_SINHC = (1 / 24, -1 / 2880, 1 / 181440)  # coefficients of z², z⁴ and z⁶ in log [sinh(z/2) / (z/2)]
_LAST_TERM = 2e-6  # the first term left out is then below 1e-7
_NARROW = 64
_KNOTS = (-20, -9, -4, -1.5, 0.75, 2.5, 4.5, 10)  # few, because two or more deaths make the left tail fall fast


class _Series(NamedTuple):
    log_integral: Array
    shape: Array
    rate: Array
    curvature: Array
    accurate: Array


def sum_by_time(values: Array, slot: Array, size: int) -> Array:
    """Sum a chunk's deaths, along the last axis, into its times."""
    return jnp.moveaxis(jax.ops.segment_sum(jnp.moveaxis(values, -1, 0), slot, size), 0, -1)


def _series(form: NearGamma, ties: TiedDeaths, survivors: Array, log_risk: Array) -> _Series:
    count = real(ties.times.count)
    risk = jnp.exp(log_risk)
    terms = ties.weight[:, None] * jnp.stack([log_risk, risk, risk**2, risk**4, risk**6], 1)
    sums = jax.vmap(sum_by_time, (0, 0, None), 1)(terms, ties.slot, count.shape[1])
    shape, rate = jnp.maximum(count, 2) - form.discount, survivors + sums[1] / 2 + form.rate
    positive = rate > 1e-3
    rate = jnp.where(positive, rate, 1.0)
    m2 = shape * (shape + 1) / rate**2
    m4 = m2 * (shape + 2) * (shape + 3) / rate**2
    m6 = m4 * (shape + 4) * (shape + 5) / rate**2

    def third(k1: Array, k2: Array, k3: Array) -> Array:
        mixed = k1 * k2 * m4 * (8 * shape + 20) / rate**2
        return k3 * m6 + mixed + (k1 / rate**2) ** 2 * k1 * m2 * (20 * shape**2 + 68 * shape + 60) / 3

    k1, k2, k3 = (c * (s - form.bend) for c, s in zip(_LOG_SINHC, sums[2:], strict=True))
    correction = k1 * m2 + k2 * m4 + k1**2 * m2 * (2 * shape + 3) / rate**2 + third(k1, k2, k3)
    bound = third(*(abs(c) * (s + form.bend) for c, s in zip(_LOG_SINHC, sums[2:], strict=True)))
    accurate = (positive & (bound < _LAST_TERM * jnp.sqrt(shape))) | (count == 0)
    log_integral = form.log_scale + sums[0] + gammaln(shape) - shape * jnp.log(rate) + correction
    return _Series(log_integral, shape, rate, k1, accurate)


def _panels(prior: HazardPrior, chunk: TiedDeaths, survivors: Array, log_risk: Array) -> Panels:
    """Quadrature in log z for the times of one chunk."""
    levy, count = prior.local(chunk.times.time, chunk.times.stratum), chunk.times.count

    def log_function(log_z: Array) -> Array:
        deaths = chunk.weight * log_one_minus_exp_exp(log_z[..., chunk.slot] + log_risk)
        filler = jnp.where(count == 0, 2 * log_z, 0.0)
        tilt = survivors * jnp.exp(jnp.minimum(log_z, 70.0))
        return levy.log_increment_density(log_z) - tilt + sum_by_time(deaths, chunk.slot, len(count)) + filler

    dying = sum_by_time(chunk.weight * jnp.exp(log_risk), chunk.slot, len(count))
    start = jnp.log((count + 1) / (survivors + dying / 2 + 1))
    return Panels(log_function, knots_around_peak(log_function, start, _KNOTS))


def _mend(series: Array, accurate: Array, exact: Callable[..., Array], ties: TiedDeaths, *inputs: Array) -> Array:
    """Replace each chunk of `series` that is not accurate by `exact` of that chunk."""
    if ties.series_only:
        return jnp.where(accurate, series, jnp.nan)
    needed = ~accurate.all(1)

    def trimmed(chunk: TiedDeaths, survivors: Array, log_risk: Array, *rest: Array) -> Array:
        """Chunks are as wide as the largest tie, but those that need quadrature are mostly padding."""
        if len(log_risk) <= 4 * _NARROW:
            return exact(chunk, survivors, log_risk, *rest)
        front = replaced(chunk, row=chunk.row[:_NARROW], weight=chunk.weight[:_NARROW], slot=chunk.slot[:_NARROW])
        return lax.cond(
            anywhere(chunk.weight[_NARROW] > 0),
            lambda: exact(chunk, survivors, log_risk, *rest),
            lambda: exact(front, survivors, log_risk[:_NARROW], *rest),
        )

    def one(arguments: tuple[Any, ...]) -> Array:
        values, flag, *rest = arguments
        return lax.cond(anywhere(flag), lambda: jax.checkpoint(trimmed)(*rest), lambda: values)

    return lax.cond(anywhere(needed), lambda: lax.map(one, (series, needed, ties, *inputs)), lambda: series)


def _inputs(prior: HazardPrior, ties: TiedDeaths, at_risk: Array, log_risk: Array) -> tuple[_Series, Array, Array]:
    survivors, own = survivors_risk(ties.times, at_risk), jnp.where(ties.weight > 0, log_risk[ties.row], 0.0)
    form = prior.local(ties.times.time, ties.times.stratum).near_gamma
    if form is None:
        ones = jnp.ones_like(survivors)
        return _Series(ones, ones, ones, ones, jnp.asarray(ties.times.count == 0)), survivors, own
    return _series(form, ties, survivors, own), survivors, own


def log_tied_integrals(prior: HazardPrior, ties: TiedDeaths, at_risk: Array, log_risk: Array) -> Array:
    """The sum over tied times of the log of the density's integral."""
    series, *inputs = _inputs(prior, ties, at_risk, log_risk)
    values = _mend(series.log_integral, series.accurate, lambda *chunk: _panels(prior, *chunk).log_total, ties, *inputs)
    return jnp.where(ties.times.count > 0, values, 0.0).sum()


def sample_tied(key: Array, prior: HazardPrior, ties: TiedDeaths, at_risk: Array, log_risk: Array) -> Array:
    """Draws of z for each tied time."""
    series, *inputs = _inputs(prior, ties, at_risk, log_risk)
    gamma_key, level_key = jax.random.split(key)
    z = jnp.exp(log_gamma(gamma_key, series.shape)) / series.rate
    # This map carries the gamma quantiles to those of the density times exp(curvature z²), to first order.
    z *= 1 + series.curvature * (z + (series.shape + 1) / series.rate) / series.rate

    def invert(chunk: TiedDeaths, survivors: Array, log_risk: Array, level: Array) -> Array:
        panels = _panels(prior, chunk, survivors, log_risk)
        return jnp.exp(panels.solve_above(panels.log_total + jnp.log(level)))

    return _mend(z, series.accurate, invert, ties, *inputs, open_uniform(level_key, z.shape))
