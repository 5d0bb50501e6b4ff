"""The prior intensity ρ(dv | s) Λ₀(ds) of each stratum, and the risk that tilts it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from crmpp.levy import BetaStacyProcess, Levy, RelativeBetaProcess
from crmpp.levy.local import LocalLevy, levy_at
from crmpp.numerics import laws
from crmpp.numerics.arrays import Numeric, leading, pytree, real, replaced, static
from crmpp.numerics.prefix import prefix_sum, signed_prefix_sum
from crmpp.observations.deaths import EventTimes
from crmpp.observations.risk_sets import RiskSets

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)


@pytree
class HazardPrior:
    levy: LocalLevy | BetaStacyProcess
    base: dist.Distribution
    num_strata: int = static()

    @property
    def is_relative(self) -> bool:
        return isinstance(self.levy, RelativeBetaProcess)

    @property
    def at_events(self) -> "HazardPrior":
        """The prior as it stands at the event times."""
        return replaced(self, levy=RelativeBetaProcess()) if self.is_relative else self

    def _base(self, stratum: Numeric) -> dist.Distribution:
        return laws.take_batch(self.base, jnp.asarray(stratum), (self.num_strata,))

    def cumulative(self, times: Numeric, stratum: Numeric) -> Array:
        return laws.cumulative_hazard(self._base(stratum), times)

    def log_rate(self, times: Numeric, stratum: Numeric) -> Array:
        return laws.log_hazard(self._base(stratum), times)

    def time_at(self, levels: Array, stratum: Numeric) -> Array:
        return laws.inverse_cumulative_hazard(self._base(stratum), levels)

    def local(self, times: Numeric, stratum: Numeric) -> Levy:
        if isinstance(self.levy, BetaStacyProcess):
            return self.levy.at(real(times), self.cumulative(times, stratum))
        if callable(self.levy):
            return levy_at(self.levy, real(times))
        size = (self.num_strata,)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, size)[stratum] if jnp.ndim(leaf) else leaf, self.levy)

    def exposure(self, sets: RiskSets, risk: Array) -> Array:
        """∫ ψ(R(s)) Λ₀(ds), given R at each knot."""
        time, stratum = real(sets.knot_time), sets.knot_stratum
        origin, cumulative = real(sets.origin), self.cumulative(time, stratum)
        at_origin = self.cumulative(origin, jnp.arange(self.num_strata))[stratum]
        mass = cumulative - jnp.where(sets.knot_is_lowest, at_origin, jnp.roll(cumulative, -1))
        if isinstance(self.levy, Levy):
            return jnp.dot(self.local(time, stratum).laplace_exponent(risk), mass, precision="highest")
        low = jnp.where(sets.knot_is_lowest, origin[stratum], jnp.roll(time, -1))
        # Nodes crowd towards the lower end, where a Weibull hazard can be singular.
        shares = leading((_NODES + 1) / 2, 1)
        nodes = jnp.where(time > low, low + (time - low) * shares**2, 1.0)
        log_weights = jnp.maximum(self.log_rate(nodes, stratum), -1e30) + jnp.log(shares * leading(_WEIGHTS, 1))
        return (mass * jax.nn.softmax(log_weights, 0) * self.local(nodes, stratum).laplace_exponent(risk)).sum()


def risk_sums(sets: RiskSets, risk: Array | None) -> Array:
    """The total risk of the risk set after each change."""
    changes = real(sets.change) if risk is None else sets.change * risk[sets.row]
    if sets.cancels:
        return jnp.maximum(signed_prefix_sum(changes, sets.restarts), 0.0)
    return prefix_sum(changes, sets.restarts)


def survivors_risk(times: EventTimes, at_risk: Array) -> Array:
    """The total risk of those who survive each event time, and 1 for padding."""
    risk = at_risk[times.position]
    if times.rivals is not None:
        risk = times.rivals.share * risk + (1 - times.rivals.share) * at_risk[times.rivals.position]
    return jnp.where(times.count > 0, risk, 1.0)


class RiskPath(NamedTuple):
    """At each knot, the total risk that tilts the prior, in a `unit` of risk if the prior is relative."""

    total: Array
    unit: Array | None

    @classmethod
    def of(cls, prior: HazardPrior, sets: RiskSets, at_risk: Array, has_risks: bool) -> "RiskPath":
        total = at_risk[sets.knot_position]
        if not (prior.is_relative and has_risks):
            return cls(total, None)
        return cls(real(sets.knot_count), (total / jnp.maximum(sets.knot_count, 1))[sets.knot_recent])

    def at(self, sets: RiskSets, times: Array, stratum: Numeric) -> tuple[Array, Numeric]:
        """The total and the unit at any times. Past follow-up the total is 0, and the last unit holds."""
        first, end = (jnp.asarray(bound)[stratum] for bound in (sets.first_knot[:-1], sets.first_knot[1:]))
        knot_time, steps = real(sets.knot_time), len(sets.knot_time).bit_length()

        def advance(step: Array, knot: Array) -> Array:
            further = knot + (1 << (steps - 1 - step)).astype(knot.dtype)
            return jnp.where((further < end) & (knot_time.at[further].get(mode="clip") >= times), further, knot)

        knot = lax.fori_loop(0, steps, advance, jnp.broadcast_to(first - 1, times.shape))
        unit = 1.0 if self.unit is None else self.unit.at[jnp.maximum(knot, first)].get(mode="clip")
        return jnp.where(knot >= first, self.total[knot], 0.0), unit
