"""Tied deaths with unequal risks w, whose jump z has density ∝ Π (1 - e^(-w z)) e^(-R z) ρ(dz).

Writing 1 - e^(-wz) = wz e^(-wz/2) sinh(wz/2) / (wz/2) makes this a gamma density times a factor that is near 1 unless
the deaths use up much of the risk set. A cumulant series in that factor costs almost nothing and estimates its own
error. Quadrature takes over for the chunks of times where that error is too large.

Under the relative prior, ρ(dz) mixes the intensities w / (e^(wz) - 1) of each of the d dead, and of their mean risk.
By parts, the former sum to R ∫ Π (1 - e^(-w z)) e^(-R z) dz, the exact marginal likelihood of Kalbfleisch and Prentice.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from crmpp.kernels.base import matmul
from crmpp.levy.base import NearGamma
from crmpp.likelihoods.neutral.prior import HazardPrior, survivors_risk
from crmpp.numerics.arrays import Numeric, real, replaced, tiny
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.loops import anywhere, open_uniform
from crmpp.numerics.panels import Panels, knots_around_peak
from crmpp.numerics.special import log_one_minus_exp_exp
from crmpp.observations.deaths import TiedDeaths

_LOG_SINHC = (1 / 24, -1 / 2880, 1 / 181440)  # coefficients of z², z⁴ and z⁶ in log [sinh(z/2) / (z/2)]
_LAST_TERM = 2e-6  # the first term left out is then below 1e-7
_NARROW = 64
_FEW_TIMES = 32  # in a chunk, for a product with indicators to beat a scatter
_LARGEST_LOG = 70.0
# Under heavy ties in small strata, the dead's own risks bias effects away from 0, and their mean towards it.
_MEAN_SHARE = 1 / 3
_KNOTS = (-20, -9, -4, -1.5, 0.75, 2.5, 4.5, 10)  # few, because two or more deaths make the left tail fall fast


class _Series(NamedTuple):
    log_integral: Array
    shape: Array
    rate: Array
    curvature: Array
    accurate: Array


def sum_by_time(values: Array, slot: Array, size: int) -> Array:
    """Sum a chunk's deaths, along the last axis, into its times."""
    if size <= _FEW_TIMES:
        return matmul(values, real(slot[:, None] == jnp.arange(size)))
    return jnp.moveaxis(jax.ops.segment_sum(jnp.moveaxis(values, -1, 0), slot, size), 0, -1)


def _series(form: NearGamma | None, ties: TiedDeaths, survivors: Array, log_risk: Array) -> _Series:
    count = real(ties.times.count)
    if form is None:
        ones = jnp.ones_like(survivors)
        return _Series(ones, ones, ones, ones, count == 0)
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
    if prior.is_relative:
        return _relative_panels(chunk, survivors, log_risk)
    levy, count = prior.local(chunk.times.time, chunk.times.stratum), chunk.times.count

    def log_function(log_z: Array) -> Array:
        deaths = chunk.weight * log_one_minus_exp_exp(log_z[..., chunk.slot] + log_risk)
        filler = jnp.where(count == 0, 2 * log_z, 0.0)
        tilt = survivors * jnp.exp(jnp.minimum(log_z, _LARGEST_LOG))
        return levy.log_increment_density(log_z) - tilt + sum_by_time(deaths, chunk.slot, len(count)) + filler

    dying = sum_by_time(chunk.weight * jnp.exp(log_risk), chunk.slot, len(count))
    start = jnp.log((count + 1) / (survivors + dying / 2 + 1))
    return Panels(log_function, knots_around_peak(log_function, start, _KNOTS))


def _relative_panels(chunk: TiedDeaths, survivors: Array, log_risk: Array) -> Panels:
    """`_panels` under the relative prior, for risks whose mean at each time is 1."""
    count, is_dead, risk = real(chunk.times.count), chunk.weight > 0, jnp.exp(log_risk)
    # The least risk sets how fast the density decays. Taking that out of the mixture keeps it from underflowing.
    least = jax.ops.segment_min(jnp.where(is_dead, risk, 1.0), chunk.slot, len(count))
    least = lax.stop_gradient(jnp.minimum(least, 1.0))
    excess = jnp.where(is_dead, risk - least[chunk.slot], 0.0)

    def total(terms: Array) -> Array:
        return sum_by_time(chunk.weight * terms, chunk.slot, len(count))

    def log_function(log_z: Array) -> Array:
        log_z = jnp.minimum(log_z, _LARGEST_LOG)
        z = jnp.exp(log_z)
        depth = jnp.maximum(z[..., chunk.slot] * risk, tiny() ** 0.5)
        dying = -jnp.expm1(-depth)
        of_each = total(depth / dying * jnp.exp(-excess * z[..., chunk.slot])) / jnp.maximum(count, 1)
        of_mean = jnp.exp(log_z - log_one_minus_exp_exp(log_z) - (1 - least) * z)
        intensity = (1 - _MEAN_SHARE) * of_each + _MEAN_SHARE * of_mean
        filler = jnp.where(count == 0, 2 * log_z, 0.0)
        return total(jnp.log(dying)) + jnp.log(intensity) - (survivors + least) * z + filler

    start = -jnp.log(survivors / jnp.maximum(count, 1) + least)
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


def _risks(prior: HazardPrior, ties: TiedDeaths, at_risk: Array, log_risk: Array) -> tuple[Array, Array, Numeric]:
    """The survivors' risk and each death's log risk in a unit, and that unit: for a relative prior, the dead's mean."""
    survivors, own = survivors_risk(ties.times, at_risk), jnp.where(ties.weight > 0, log_risk[ties.row], 0.0)
    if not prior.is_relative:
        return survivors, own, 1.0
    unit = _mean_by_time(ties, jnp.exp(own))
    relative = own - jnp.take_along_axis(jnp.log(unit), jnp.asarray(ties.slot), 1)
    return survivors / unit, jnp.where(ties.weight > 0, relative, 0.0), unit


def _mean_by_time(ties: TiedDeaths, values: Array) -> Array:
    count = ties.times.count
    sums = jax.vmap(sum_by_time, (0, 0, None))(ties.weight * values, ties.slot, count.shape[1])
    return jnp.where(count > 0, sums / jnp.maximum(count, 1), 1.0)


def log_tied_integrals(prior: HazardPrior, ties: TiedDeaths, at_risk: Array, log_risk: Array) -> Array:
    """The sum over tied times of the log of the density's integral."""
    (survivors, own, _), times = _risks(prior, ties, at_risk, log_risk), ties.times
    series = _series(prior.local(times.time, times.stratum).near_gamma, ties, survivors, own)
    values, accurate = series.log_integral, series.accurate
    if prior.is_relative:
        log_scale = jnp.log(jnp.maximum(survivors, tiny()) * (1 - _MEAN_SHARE)) - jnp.log(jnp.maximum(times.count, 1))
        marginal = _series(NearGamma(log_scale, -1.0, real(0.0), 0.0), ties, survivors, own)
        values = jnp.logaddexp(values + math.log(_MEAN_SHARE), marginal.log_integral)
        accurate &= marginal.accurate
    values = _mend(values, accurate, lambda *chunk: _panels(prior, *chunk).log_total, ties, survivors, own)
    return jnp.where(times.count > 0, values, 0.0).sum()


def sample_tied(key: Array, prior: HazardPrior, ties: TiedDeaths, at_risk: Array, log_risk: Array) -> Array:
    """Draws of z for each tied time."""
    survivors, own, unit = _risks(prior, ties, at_risk, log_risk)
    form = prior.local(ties.times.time, ties.times.stratum).near_gamma
    if form is not None and prior.is_relative:  # this matches the mixture to second order in z
        variance = _mean_by_time(ties, jnp.exp(2 * own)) - 1
        form = form._replace(bend=1 - 2 * (1 - _MEAN_SHARE) * variance)
    series = _series(form, ties, survivors, own)
    gamma_key, level_key = jax.random.split(key)
    z = jnp.exp(log_gamma(gamma_key, series.shape)) / series.rate
    # This map carries the gamma quantiles to those of the density times exp(curvature z²), to first order.
    z *= 1 + series.curvature * (z + (series.shape + 1) / series.rate) / series.rate

    def invert(chunk: TiedDeaths, survivors: Array, log_risk: Array, level: Array) -> Array:
        panels = _panels(prior, chunk, survivors, log_risk)
        return jnp.exp(panels.solve_above(panels.log_total + jnp.log(level)))

    return _mend(z, series.accurate, invert, ties, survivors, own, open_uniform(level_key, z.shape)) / unit
