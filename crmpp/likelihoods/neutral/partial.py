"""Cox's partial likelihood, which no number of strata can bias."""

import jax
import jax.numpy as jnp
from jax import Array

from crmpp.likelihoods.neutral.prior import risk_sums, survivors_risk
from crmpp.likelihoods.neutral.ties import sum_by_time
from crmpp.numerics.arrays import real
from crmpp.numerics.special import log_rising
from crmpp.observations.survival import SurvivalData


def log_partial_likelihood(data: SurvivalData, log_risk: Array) -> Array:
    """By Efron's rule, d tied deaths of total risk D, survived by S, divide by Π (S + k D / d) for k = 1 to d."""
    deaths, risk, total = data.deaths, jnp.exp(log_risk), real(0.0)
    at_risk = risk_sums(data.risk_sets, risk)
    for times, row in filter(None, (deaths.lone, deaths.pooled_lone)):
        total += (times.count * (log_risk[row] - jnp.log(survivors_risk(times, at_risk) + risk[row]))).sum()
    if (tied := deaths.tied) is None:
        return total
    count = tied.times.count
    dying = jax.vmap(sum_by_time, (0, 0, None))(tied.weight * risk[tied.row], tied.slot, count.shape[1])
    mean = jnp.where(count > 0, dying / jnp.maximum(count, 1), 1.0)
    divisors = count * jnp.log(mean) + log_rising(survivors_risk(tied.times, at_risk) / mean + 1, count)
    return total + (tied.weight * log_risk[tied.row]).sum() - divisors.sum()
