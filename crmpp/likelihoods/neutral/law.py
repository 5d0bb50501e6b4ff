"""The law of a censored, marked sample, with the random measure integrated out."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from crmpp.levy import BetaStacyProcess, Levy
from crmpp.levy.local import LocalLevy, as_pytree
from crmpp.likelihoods.neutral.continuous import FreePart, sample_free_part
from crmpp.likelihoods.neutral.fixed import log_fixed_integrals, sample_fixed
from crmpp.likelihoods.neutral.prior import HazardPrior, RiskPath, risk_sums
from crmpp.numerics.arrays import Numeric, Shape, counted, is_traced, real, replaced
from crmpp.numerics.distribution import WholeSampleLaw
from crmpp.observations.survival import SurvivalData

_PREDICTIVE_JUMPS = 256


class HazardPath(NamedTuple):
    """One draw of Z: the increments at the data's event times, the free part, and the marks of its atoms."""

    fixed: Array
    free: FreePart
    marks: Array | None


class NeutralToTheRight(WholeSampleLaw):
    """Survival S(t) = exp(-w Z(t)) for each row, where w = exp(log_risk) and Z is a completely random measure.

    Z has intensity levy(dv) Λ₀(ds) marks(dx), with Λ₀ the cumulative hazard of `base`. It is integrated out, so
    `log_prob` is one term for the whole sample. With R(s) the sum of w at risk and R⁺ that without a time's deaths,

        log L = -∫ ψ(R(s)) Λ₀(ds) + Σ_times [log λ₀(t) + log ∫ Π_deaths (1 - e^(-wz)) e^(-R⁺z) ρ(dz)].

    The value is `data.values`: a row of time, event and mark for each subject. Other concrete values are sorted anew.
    Traced ones cannot be, and give NaN unless they equal the data. `sample` draws uncensored rows from the prior.

    Args:
        levy: An intensity (batched over strata, if you like), a function of time that returns one, or a
            `BetaStacyProcess`. One on (0, ∞) gives the jumps of Z, and one on (0, 1) those of the cumulative hazard.
            With `log_risk`, prefer `RelativeBetaProcess()`: any other is worth some subjects of log risk 0, and so
            pulls on the coefficients once those at risk are unlike them.
        base: The distribution of survival times on which the prior is centred, or a batch of them over strata.
        data: The sample.
        log_risk: One value for each row, from centred covariates.
        marks: The prior law of marks. By default each distinct mark in the data is equally likely.
    """

    pytree_data_fields = ("prior", "data", "log_risk", "marks")
    support = constraints.independent(constraints.real, 2)
    row_advice = "To leave rows out or to repeat them, give SurvivalData weights."

    def __init__(
        self,
        levy: LocalLevy | BetaStacyProcess,
        base: dist.Distribution,
        data: SurvivalData,
        log_risk: Numeric | None = None,
        marks: dist.Distribution | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(data, SurvivalData):
            raise TypeError("data must be a crmpp.SurvivalData, built once outside the model.")
        if not (isinstance(levy, Levy | BetaStacyProcess) or callable(levy)) or not isinstance(base, dist.Distribution):
            raise TypeError("NeutralToTheRight takes an intensity from crmpp.levy, then a NumPyro distribution.")
        for name, shape in ("levy", getattr(levy, "batch_shape", ())), ("base", base.shape()):
            if shape not in ((), (1,), (data.num_strata,)):
                raise ValueError(f"{name} must be one law, or one for each of {data.num_strata} strata, not {shape}.")
        if log_risk is not None and jnp.shape(log_risk) not in ((), (len(data),)):
            raise ValueError(
                f"log_risk must have one value for each of {len(data)} rows, but has shape {jnp.shape(log_risk)}. "
                "For effects that differ by cause, give each data.for_cause(k) a site of its own."
            )
        if marks is not None and marks.shape() != data.mark_shape:
            raise ValueError(
                f"marks draws values of shape {marks.shape()}, but the data's have shape {data.mark_shape}."
            )
        self.prior, self.data, self.marks = HazardPrior(as_pytree(levy), base, data.num_strata), data, marks
        self.log_risk = None if log_risk is None else jnp.broadcast_to(real(log_risk), (len(data),))
        super().__init__((), data.values.shape, validate_args=validate_args)

    def log_prob(self, value: Any) -> Array:
        if value is self.data.values:
            return _log_marginal(self, self.data)
        if is_traced(value, self.data):
            same = jnp.all(real(value) == real(self.data.values), (-2, -1))
            return jnp.where(same, _log_marginal(self, self.data), jnp.nan)
        samples = np.asarray(value).reshape(-1, *self.event_shape)
        data = [
            self.data if np.array_equal(s, self.data.values.astype(s.dtype)) else self.data.with_values(s)
            for s in samples
        ]
        return jnp.stack([_log_marginal(self, each) for each in data]).reshape(np.shape(value)[:-2])

    def posterior_moments(self, times: Numeric, log_risk: float = 0.0, stratum: int = 0) -> tuple[Array, Array]:
        """The posterior mean and variance of S(t), in closed form, for a new subject. The data must be concrete.

        E S(t)^k is the marginal likelihood with k more such subjects censored at t, over that without them.
        """
        risks = (
            None
            if self.log_risk is None and log_risk == 0
            else jnp.append(jnp.zeros(len(self.data)) if self.log_risk is None else self.log_risk, log_risk)
        )
        law = replaced(self, log_risk=risks)
        path = self._risks()[1] if self.prior.is_relative else None

        def log_marginal(time: float, count: int) -> Array:
            data = self.data.with_survivors(time, count, stratum)
            if path is None or risks is None:
                return _log_marginal(law, data)
            # The new subjects must not change the prior's unit of risk.
            sets = data.risk_sets
            unit = path.at(self.data.risk_sets, real(sets.knot_time), sets.knot_stratum)[1]
            return _log_marginal(law, data, risk_sums(sets, jnp.exp(risks))[sets.knot_position] / unit)

        log_marginals = [[log_marginal(t, k) for t in np.ravel(times)] for k in range(3)]
        none, one, two = (jnp.stack(row).reshape(np.shape(times)) for row in log_marginals)
        return jnp.exp(one - none), jnp.exp(2 * (one - none)) * jnp.expm1(two + none - 2 * one)

    def _risks(self) -> tuple[Array, RiskPath]:
        """The prefix sums of the risks, and what they come to at each knot."""
        sets = self.data.risk_sets
        at_risk = risk_sums(sets, None if self.log_risk is None else jnp.exp(self.log_risk))
        return at_risk, RiskPath.of(self.prior, sets, at_risk, self.log_risk is not None)

    def sample_marks(self, key: Array, shape: Shape) -> Array | None:
        if self.data.atoms is None:
            return None
        if self.marks is None:
            return real(self.data.atoms.distinct)[jax.random.randint(key, shape, 0, self.data.atoms.num_distinct)]
        return real(self.marks.sample(key, shape)).reshape(*shape, -1)

    def sample_posterior(self, key: Array, num_jumps: int = 64, remainder: bool = True) -> HazardPath:
        """One draw of the measure given the data, by Proposition 1. `fit_from_mcmc` turns such draws into curves."""
        fixed_key, free_key, mark_key = jax.random.split(key, 3)
        sets, (at_risk, path) = self.data.risk_sets, self._risks()
        free = sample_free_part(free_key, self.prior, sets, path, counted("num_jumps", num_jumps), remainder)
        fixed = sample_fixed(fixed_key, self.prior.at_events, self.data, at_risk, self.log_risk)
        return HazardPath(fixed, free, self.sample_marks(mark_key, free.times.shape))

    def sample_prior(self, key: Array, num_jumps: int = 64) -> HazardPath:
        """One draw of the measure from its prior, which has no jumps at the data's event times."""
        (free_key, mark_key), sets = jax.random.split(key), self.data.risk_sets
        unobserved = self._risks()[1]._replace(total=jnp.zeros(len(sets.knot_time)))
        free = sample_free_part(free_key, self.prior, sets, unobserved, num_jumps, True)
        fixed = jnp.zeros(len(self.data.deaths.blocks if self.data.atoms is None else self.data.atoms.count))
        return HazardPath(fixed, free, self.sample_marks(mark_key, free.times.shape))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return _sample_rows(self, jax.random.split(key, math.prod(sample_shape))).reshape(self.shape(sample_shape))


@jax.jit
def _log_marginal(law: NeutralToTheRight, data: SurvivalData, knot_risk: Array | None = None) -> Array:
    prior, log_risk, times, atoms = law.prior, law.log_risk, data.deaths.times, data.atoms
    if prior.is_relative and log_risk is not None:  # only ratios count, and uncentred risks would overflow float32
        log_risk -= jax.lax.stop_gradient(jnp.where(data.event, log_risk, 0.0).sum() / jnp.maximum(data.event.sum(), 1))
    at_risk = risk_sums(data.risk_sets, None if log_risk is None else jnp.exp(log_risk))
    # An event at time 0 is an atom that the base did not have to place.
    placed = (times.count > 0) & (times.time > 0)
    log_rates = jnp.where(placed, prior.log_rate(jnp.where(placed, times.time, 1.0), times.stratum), 0.0)
    if atoms is not None and log_risk is None:
        log_rates = jnp.where(atoms.count > 0, log_rates[atoms.event], 0.0)
    if knot_risk is None:
        knot_risk = RiskPath.of(prior, data.risk_sets, at_risk, log_risk is not None).total
    exposure = prior.exposure(data.risk_sets, knot_risk)
    total = log_rates.sum() + log_fixed_integrals(prior.at_events, data, at_risk, log_risk) - exposure
    if atoms is None or law.marks is None:
        return total
    marks = jnp.where(atoms.count[:, None] > 0, atoms.mark, atoms.distinct[0]).reshape(-1, *law.marks.shape())
    marks = marks.astype(int) if law.marks.support.is_discrete else marks
    return total + jnp.where(atoms.count > 0, law.marks.log_prob(marks), 0.0).sum()


def _first_passage(free: FreePart, entry: Array, level: Array) -> tuple[Array, Array]:
    """When one stratum's Z has risen by `level` since `entry`, and which atom took it there (-1 for the drift)."""
    order = jnp.argsort(free.times)
    times, steps = free.times[order], jnp.minimum(free.increments[order], 1e4)
    jumped = jnp.concatenate([jnp.zeros(1), jnp.cumsum(steps)])
    target = level + jnp.interp(entry, free.grid, free.drift) + jumped[jnp.searchsorted(times, entry, "right")]
    after = jumped[1:] + jnp.interp(times, free.grid, free.drift)
    index = jnp.searchsorted(after, target)
    in_jump = (index < len(times)) & ((after - steps).at[index].get(mode="clip") < target)
    drifted = jnp.interp(target - jumped[index], free.drift, free.grid)
    return jnp.where(in_jump, times.at[index].get(mode="clip"), drifted), jnp.where(
        in_jump, order.at[index].get(mode="clip"), -1
    )


@jax.jit
def _sample_rows(law: NeutralToTheRight, keys: Array) -> Array:
    data, rows = law.data, len(law.data)

    def one(key: Array) -> Array:
        path_key, level_key, drift_key = jax.random.split(key, 3)
        _, free, atom_marks = law.sample_prior(path_key, _PREDICTIVE_JUMPS)
        level = jax.random.exponential(level_key, (rows,)) * (1.0 if law.log_risk is None else jnp.exp(-law.log_risk))
        passages = jax.vmap(_first_passage, (0, None, None))(free, real(data.entry), level)
        time, atom = (part[data.strata, jnp.arange(rows)] for part in passages)
        columns = [time[:, None], time[:, None] < free.grid[data.strata, -1:]]
        if atom_marks is not None:
            columns.append(
                jnp.where(atom[:, None] >= 0, atom_marks[data.strata, atom], law.sample_marks(drift_key, (rows,)))
            )
        return jnp.concatenate(columns, 1)

    return jax.lax.map(one, keys, batch_size=max(1, 2**14 // (data.num_strata * (rows + _PREDICTIVE_JUMPS))))
