"""The part of the measure that has no fixed location: intensity e^(-R(s) z) ρ(dv | s) Λ₀(ds).

A Ferguson-Klass series gives its larger jumps exactly. What the series leaves out of each cell of time becomes one more
atom and a drift, which between them have the right mean and variance at every time and for every set of marks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crmpp.likelihoods.neutral.prior import HazardPrior, RiskPath
from crmpp.numerics.arrays import real
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.prefix import prefix_sum
from crmpp.observations.risk_sets import RiskSets

# How far the prior's cumulative hazard runs past follow-up: at random up to the horizon, then at its mean rate.
HORIZON = 7.0
_BEFORE_HORIZON = HORIZON * np.linspace(0, 1, 13)[1:] ** 2
_PAST_HORIZON = HORIZON + np.concatenate([[0.0], 2.0 ** np.arange(-1, 11)])


class FreePart(NamedTuple):
    """Atoms, and the cumulative drift of Z at the times in `grid`. The first axis runs over the strata."""

    times: Array
    increments: Array
    grid: Array
    drift: Array


def _remainder(
    key: Array, prior: HazardPrior, sets: RiskSets, risk: RiskPath, levels: Array, log_xi: Array
) -> FreePart:
    """The jumps beyond the arrival time e^log_xi, in the cells between `levels` of Λ₀."""
    stratum, (gamma_key, place_key) = jnp.arange(prior.num_strata)[:, None], jax.random.split(key)
    mass = jnp.diff(levels)
    middle = prior.time_at(levels[:, :-1] + mass / 2, stratum)
    at_risk, unit = risk.at(sets, middle, stratum)
    levy = prior.local(middle, stratum).tilt(at_risk)
    smallest = levy.from_log_increment(levy.propose_increment(jnp.broadcast_to(log_xi, mass.shape))[0])
    log_mean, log_variance = levy.log_moments_below(smallest, increments=True)
    shape = mass * jnp.exp(2 * log_mean - log_variance)
    total = jnp.where(log_variance > -1e29, jnp.exp(log_gamma(gamma_key, shape) + log_variance - log_mean), 0.0)
    total /= unit
    atom = total / jnp.sqrt(1 + jnp.nan_to_num(shape))
    times = prior.time_at(levels[:, :-1] + mass * open_uniform(place_key, mass.shape), stratum)
    drift = jnp.cumsum(jnp.pad(total - atom, ((0, 0), (1, 0))), 1)
    return FreePart(times, atom, prior.time_at(levels, stratum), drift)


def sample_free_part(
    key: Array, prior: HazardPrior, sets: RiskSets, risk: RiskPath, num_jumps: int, remainder: bool
) -> FreePart:
    stratum, (series_key, remainder_key) = jnp.arange(prior.num_strata)[:, None], jax.random.split(key)
    followed = prior.cumulative(sets.grid, stratum)
    start, last = followed[:, :1], followed[:, -1:]
    span = last + HORIZON - start
    gaps, place, thinning = open_uniform(series_key, (3, prior.num_strata, num_jumps))
    log_xi = jnp.log(prefix_sum(-jnp.log(gaps).T).T / span)
    times = prior.time_at(start + span * place, stratum)
    at_risk, unit = risk.at(sets, times, stratum)
    log_z, log_keep = prior.local(times, stratum).tilt(at_risk).propose_increment(log_xi)
    increments = jnp.where(jnp.log(thinning) >= log_keep, 0.0, jnp.exp(log_z) / unit)

    grid = prior.time_at(last + real(_PAST_HORIZON), stratum)
    rate = prior.local(grid[:, :-1], stratum).laplace_exponent(jnp.ones_like(grid[:, 1:]))
    if risk.unit is not None:
        rate /= risk.unit.at[sets.first_knot[:-1, None]].get(mode="clip")
    drift = jnp.cumsum(jnp.pad(rate * np.diff(_PAST_HORIZON), ((0, 0), (1, 0))), 1)
    if not remainder:
        return FreePart(times, increments, grid, drift)
    levels = jnp.concatenate([followed, last + real(_BEFORE_HORIZON)], 1)
    rest = _remainder(remainder_key, prior, sets, risk, levels, log_xi[:, -1:])
    far = FreePart(times, increments, grid[:, 1:], drift[:, 1:] + rest.drift[:, -1:])
    return FreePart(*(jnp.concatenate(pair, 1) for pair in zip(rest, far, strict=True)))
