"""The jumps at the event times: their terms in the marginal likelihood, and their posterior draws."""

import jax
import jax.numpy as jnp
from jax import Array

from crmpp.levy import Levy
from crmpp.likelihoods.neutral.orders import log_marked_integrals, sample_marked, split_by_time
from crmpp.likelihoods.neutral.prior import HazardPrior, survivors_risk
from crmpp.likelihoods.neutral.ties import log_tied_integrals, sample_tied
from crmpp.numerics.arrays import Numeric, real
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.loops import open_uniform
from crmpp.observations.deaths import EventTimes
from crmpp.observations.survival import SurvivalData


def _tilted(prior: HazardPrior, times: EventTimes, at_risk: Array) -> Levy:
    """The intensity at each time, tilted by the risk of those who survive it."""
    return prior.local(times.time, times.stratum).tilt(survivors_risk(times, at_risk))


def _total(times: EventTimes, terms: Array) -> Array:
    return jnp.where(times.count > 0, terms, 0.0).sum()


def log_fixed_integrals(prior: HazardPrior, data: SurvivalData, at_risk: Array, log_risk: Array | None) -> Array:
    """Σ over event times of log ∫ Π (1 - e^(-w z)) e^(-R z) ρ(dz)."""
    deaths = data.deaths
    if log_risk is None and data.atoms is not None:
        return log_marked_integrals(prior, data)
    if log_risk is None and prior.local(1.0, 0).on_unit_interval:
        return _total(
            deaths.times, _tilted(prior, deaths.times, at_risk).log_moment(jnp.maximum(deaths.times.count, 1))
        )
    log_risk = jnp.zeros(len(data)) if log_risk is None else log_risk
    total = real(0.0) if deaths.tied is None else log_tied_integrals(prior, deaths.tied, at_risk, log_risk)
    for lone in filter(None, (deaths.lone, deaths.pooled_lone)):
        risk = jnp.exp(log_risk)[lone.row]
        if prior.is_relative:  # ∫ (1 - e^(-wz)) e^(-Rz) w / (e^(wz) - 1) dz is Cox's w / (R + w)
            integrals = risk / (survivors_risk(lone.times, at_risk) + risk)
        else:
            integrals = _tilted(prior, lone.times, at_risk).laplace_exponent(risk)
        total += _total(lone.times, jnp.log(integrals))
    return total


def _by_block(data: SurvivalData, times: EventTimes, values: Array) -> Array:
    values = jnp.where(times.count > 0, values, 0.0)
    return jax.ops.segment_sum(values.ravel(), times.block.ravel(), len(data.deaths.blocks))


def _sample_pooled(
    key: Array, prior: HazardPrior, data: SurvivalData, times: EventTimes, at_risk: Array, dying: Numeric
) -> Array:
    """Each block's total, as a gamma variable with its mean and variance. `dying` is the risk of each time's dead."""
    count, levy = jnp.maximum(times.count, 1), _tilted(prior, times, at_risk)
    form = levy.near_gamma
    if prior.is_relative:  # exact for a lone death, and for tied ones of equal risk to second order
        scale = 1 / (survivors_risk(times, at_risk) + dying * (count + 1) / (2 * count))
        mean, variance = count * scale, count * scale**2
    elif form is None:
        moments = [levy.log_moment(count + k) for k in range(3)]
        mean = jnp.exp(moments[1] - moments[0])
        relative_variance = jnp.expm1(moments[2] + moments[0] - 2 * moments[1])
        # From a moment of v to one of z, with 1 - e^(-wz) ≈ wz e^(-wz/2) for each death.
        mean = 1 / (1 / mean + dying / (2 * count) - levy.on_unit_interval)
        variance = mean**2 * relative_variance
    else:
        scale = 1 / (form.rate + dying / 2)
        mean = (count - form.discount) * scale
        variance = mean * scale
    mean, variance = _by_block(data, times, mean), _by_block(data, times, variance)
    scale = jnp.where(mean > 0, variance / mean, 1.0)
    return scale * jnp.exp(log_gamma(key, mean / scale))


def sample_fixed(key: Array, prior: HazardPrior, data: SurvivalData, at_risk: Array, log_risk: Array | None) -> Array:
    """Draws of z for each block of event times or, if the data are marked, for each atom."""
    deaths, keys = data.deaths, jax.random.split(key, 4)
    if log_risk is None and data.atoms is not None:
        return sample_marked(key, prior, data)
    if log_risk is None and prior.local(1.0, 0).on_unit_interval:
        levy, count = _tilted(prior, deaths.exact, at_risk), jnp.maximum(deaths.exact.count, 1)
        z = _by_block(data, deaths.exact, levy.increment(levy.sample_fixed_jump(keys[0], count, count.shape)))
        if deaths.pooled is None:
            return z
        return z + _sample_pooled(keys[1], prior, data, deaths.pooled, at_risk, deaths.pooled.count)
    log_risk = jnp.zeros(len(data)) if log_risk is None else log_risk
    risk, lone = jnp.exp(log_risk), deaths.lone
    if prior.is_relative:
        whole = survivors_risk(lone.times, at_risk) + risk[lone.row]
        z = -jnp.log(open_uniform(keys[0], whole.shape)) / whole
    else:
        z = _tilted(prior, lone.times, at_risk).sample_fatal_increment(keys[0], risk[lone.row])
    z = _by_block(data, lone.times, z)
    if deaths.pooled_lone is not None:
        z += _sample_pooled(keys[1], prior, data, deaths.pooled_lone.times, at_risk, risk[deaths.pooled_lone.row])
    if deaths.tied is not None:
        z += _by_block(data, deaths.tied.times, sample_tied(keys[2], prior, deaths.tied, at_risk, log_risk))
    if data.atoms is None:
        return z
    return split_by_time(data, z, jnp.exp(log_gamma(keys[3], jnp.maximum(data.atoms.count, 1))))
