"""Tied atoms with different marks, when no subject's risk differs from another's.

Given their order, each atom's jump is that of Proposition 1, tilted by everyone who outlives it. Every order is equally
likely beforehand, and is weighted by its likelihood. For the beta process those weights are all the same.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from crmpp.levy import BetaProcess, Levy
from crmpp.levy.numeric import on_unit_interval
from crmpp.likelihoods.neutral.prior import HazardPrior
from crmpp.numerics.arrays import Numeric, real
from crmpp.observations.marks import MOST_ORDER_STATES, MarkedAtoms
from crmpp.observations.survival import SurvivalData


def _atoms(data: SurvivalData) -> MarkedAtoms:
    assert data.atoms is not None
    return jax.tree.map(jnp.asarray, data.atoms)


def _tilted(prior: HazardPrior, data: SurvivalData, event: Array, later: Numeric) -> Levy:
    times = jax.tree.map(lambda field: jnp.asarray(field)[event], data.deaths.times)
    return on_unit_interval(prior.local(times.time, times.stratum)).tilt(times.survivors + later)


def _order_matters(prior: HazardPrior, data: SurvivalData) -> bool:
    atoms = _atoms(data)
    if isinstance(_tilted(prior, data, atoms.event, 0.0), BetaProcess):
        return False
    if atoms.too_tangled:
        raise ValueError(
            f"The orders of tied events with different marks have over {MOST_ORDER_STATES:,} states. Use a beta, "
            "beta-Stacy or Dirichlet prior, for which the order drops out, or merge rare causes."
        )
    return True


def _edge_weights(prior: HazardPrior, data: SurvivalData) -> tuple[Array, Array]:
    """For each state and next class, the log weight of all orders that continue that way; and the sum by state."""
    atoms = _atoms(data)
    orders = atoms.orders
    assert orders is not None
    step = _tilted(prior, data, atoms.event[orders.atom], orders.after).log_moment(atoms.count[orders.atom])
    step = jnp.where(orders.choices > 0, step + jnp.log(jnp.maximum(orders.choices, 1)), -1e30)
    finished = orders.choices.sum(1) == 0

    def deepen(_: Array, value: Array) -> Array:
        return jnp.where(finished, 0.0, jax.nn.logsumexp(step + value[orders.child], 1))

    value = lax.fori_loop(0, orders.depth, deepen, jnp.zeros(len(finished)))
    return step + value[orders.child], value


def log_marked_integrals(prior: HazardPrior, data: SurvivalData) -> Array:
    atoms = _atoms(data)
    terms = _tilted(prior, data, atoms.event, atoms.later).log_moment(jnp.maximum(atoms.count, 1))
    terms = jnp.where(atoms.count > 0, terms, 0.0)
    if not _order_matters(prior, data) or atoms.orders is None:
        return terms.sum()
    tangled = _edge_weights(prior, data)[1][atoms.orders.root] - atoms.orders.log_orders
    return jnp.where(atoms.tangled, 0.0, terms).sum() + tangled.sum()


def _sample_later(key: Array, prior: HazardPrior, data: SurvivalData) -> Array:
    """How many tied deaths come after each atom."""
    atoms, (walk_key, shuffle_key) = _atoms(data), jax.random.split(key)
    later, orders = real(atoms.later), atoms.orders
    if orders is not None:
        weights = _edge_weights(prior, data)[0]

        def place(walk: tuple[Array, Array], step_key: Array) -> tuple[tuple[Array, Array], None]:
            state, later = walk
            choice = state, jax.random.categorical(step_key, weights[state])
            atom = jnp.where(orders.choices[choice] > 0, orders.atom[choice], len(later))
            return (orders.child[choice], later.at[atom].set(orders.after[choice], mode="drop")), None

        (_, later), _ = lax.scan(place, (orders.root, later), jax.random.split(walk_key, orders.depth))
    return later[jnp.lexsort((jax.random.uniform(shuffle_key, later.shape), atoms.kind))]


def sample_marked(key: Array, prior: HazardPrior, data: SurvivalData) -> Array:
    """Each atom's share of its time's total z, in proportion to the probability of dying with its mark."""
    atoms, (order_key, jump_key) = _atoms(data), jax.random.split(key)
    later = _sample_later(order_key, prior, data) if _order_matters(prior, data) else real(atoms.later)
    levy = _tilted(prior, data, atoms.event, later)
    z = levy.increment(levy.sample_fixed_jump(jump_key, jnp.maximum(atoms.count, 1), later.shape))
    z = jnp.where(atoms.count > 0, z, 0.0)
    order = jnp.lexsort((-later, jnp.where(atoms.count > 0, atoms.event, len(z))))
    # The last atom of a time can have a huge z, which must not swamp the sums for later strata.
    capped = jnp.minimum(z, 50.0)
    running = jnp.zeros_like(z).at[order].set(jnp.cumsum(capped[order]) - capped[order])
    before = running - jax.ops.segment_min(running, atoms.event, len(data.deaths.times.time))[atoms.event]
    return split_by_time(
        data, jax.ops.segment_sum(z, atoms.event, len(data.deaths.times.time)), jnp.exp(-before) * -jnp.expm1(-z)
    )


def split_by_time(data: SurvivalData, totals: Array, weights: Array) -> Array:
    """Share each time's total among its atoms, in proportion to `weights`."""
    atoms = _atoms(data)
    weights = jnp.where(atoms.count > 0, jnp.maximum(weights, 1e-30), 0.0)
    sums = jax.ops.segment_sum(weights, atoms.event, len(totals))
    return totals[atoms.event] * weights / jnp.maximum(sums[atoms.event], 1e-30)
