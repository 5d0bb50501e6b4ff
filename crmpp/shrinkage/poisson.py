"""Independent Poisson counts under the improper prior Π λ^(α-1) / |λ|^γ, where |·| is the sum."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlogy
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from crmpp.numerics.arrays import Numeric, Shape, checked, is_traced, leading, non_negative, positive, real
from crmpp.numerics.distribution import Law, WholeSampleLaw
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.special import log_gamma_density, log_rising

_SUMMED_COUNTS = 400  # above this many, a Poisson expectation is summed over every few counts
_TAIL_SDS = 12


def total_shape(total_alpha: Numeric, gamma: Numeric, count: Numeric = 0.0) -> Any:
    """|α| - γ + N, the shape of the total's gamma posterior, which is proper only if that is positive."""
    requirement = "positive, or the posterior is improper. Lower gamma; the admissible range is |α| - 1 ≤ γ < |α|"
    return checked("|α| - γ + the number of events", total_alpha - gamma + count, lambda shape: shape > 0, requirement)


def _sum(values: Numeric) -> Numeric:
    """Concrete values stay concrete under `jit`, so that they can still be checked."""
    return jnp.sum(real(values), -1) if is_traced(values) else np.sum(values, -1)


def log_total_probability(total: Array, shape: Numeric, rate: Numeric, exposure: Numeric) -> Array:
    """log [N! P(N)] for a Poisson count whose rate is Gamma(shape, rate): a negative binomial."""
    odds = real(exposure) / rate
    return log_rising(shape, total) + total * jnp.log(odds) - (shape + total) * jnp.log1p(odds)


class PoissonPredictive(WholeSampleLaw):
    """Future counts in `future_exposure`, given `counts` in `exposure`, under the prior Π λ^(α-1) / |λ|^γ.

    The total |λ| is Gamma(|α| - γ + N, exposure), independent of the shares λ / |λ| ~ Dirichlet(α + counts). The
    predictive is admissible if |α| - 1 ≤ γ < |α|.
    """

    pytree_data_fields = ("concentration", "total_shape", "exposure", "future_exposure")
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        counts: Numeric,
        alpha: Numeric,
        gamma: Numeric,
        exposure: Numeric = 1.0,
        future_exposure: Numeric = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        counts = checked("counts", counts, lambda c: (c >= 0) & (c % 1 == 0), "whole numbers of at least 0")
        self.concentration = counts + positive("alpha", alpha)
        if np.ndim(self.concentration) == 0:
            raise ValueError("counts needs a last axis, with one count for each rate.")
        self.total_shape = total_shape(_sum(self.concentration), gamma)
        self.exposure = positive("exposure", exposure)
        self.future_exposure = positive("future_exposure", future_exposure)
        super().__init__(self.batch_shape, np.shape(self.concentration)[-1:], validate_args=validate_args)

    @classmethod
    def jeffreys(cls, counts: Numeric, exposure: Numeric = 1.0, future_exposure: Numeric = 1.0) -> Self:
        """α = 1/2 and γ = 0."""
        return cls(counts, 0.5, 0.0, exposure, future_exposure)

    @classmethod
    def shrinkage(cls, counts: Numeric, exposure: Numeric = 1.0, future_exposure: Numeric = 1.0) -> Self:
        """α = 1/2 and γ = d/2 - 1, which dominates `jeffreys` for d ≥ 3 counts."""
        return cls(counts, 0.5, np.shape(counts)[-1] / 2 - 1, exposure, future_exposure)

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(*map(jnp.shape, (self.total_shape, self.exposure, self.future_exposure)))

    @property
    def posterior_mean(self) -> Array:
        """The posterior mean of the rates λ."""
        return real(self.total_shape / self.exposure / _sum(self.concentration))[..., None] * self.concentration

    @property
    def mean(self) -> Array:
        return real(self.future_exposure)[..., None] * self.posterior_mean

    def sample_rates(self, key: Array, sample_shape: Shape = ()) -> Array:
        """Posterior draws of λ."""
        (total_key, share_key), shape = jax.random.split(key), self.shape(sample_shape)
        log_total = log_gamma(total_key, self.total_shape, shape[:-1]) - jnp.log(real(self.exposure))
        return jnp.exp(log_total[..., None] + jax.nn.log_softmax(log_gamma(share_key, self.concentration, shape)))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        rate_key, count_key = jax.random.split(key)
        return jax.random.poisson(
            count_key, real(self.future_exposure)[..., None] * self.sample_rates(rate_key, sample_shape)
        )

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        value = real(value)
        total = value.sum(-1)
        shares = (log_rising(self.concentration, value) - gammaln(value + 1)).sum(-1) - log_rising(
            _sum(self.concentration), total
        )
        return shares + log_total_probability(total, self.total_shape, self.exposure, self.future_exposure)


class ShrinkagePrior(Law):
    """The improper prior Π λ^(α-1) / |λ|^γ on rates, for a NumPyro program. It needs γ < |α|.

    An improper law cannot be drawn from. So that MCMC can start and ArviZ can trace the program, `sample` gives the
    proper law whose total is Gamma(|α| - γ, 1); do not use it for prior predictive checks.
    """

    pytree_data_fields = ("alpha", "total_shape")
    support = constraints.independent(constraints.positive, 1)

    def __init__(self, alpha: Numeric, gamma: Numeric, *, validate_args: bool | None = None) -> None:
        self.alpha = positive("alpha", alpha)
        if np.ndim(self.alpha) == 0:
            raise ValueError("alpha needs a last axis, with one value for each rate.")
        self.total_shape = total_shape(_sum(self.alpha), gamma)
        super().__init__(self.batch_shape, np.shape(self.alpha)[-1:], validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        return jnp.shape(self.total_shape)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        stand_in = PoissonPredictive(0.0, self.alpha, _sum(self.alpha) - self.total_shape)
        return jnp.maximum(stand_in.sample_rates(key, sample_shape), jnp.finfo(real(0).dtype).tiny)

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return ((self.alpha - 1) * jnp.log(value)).sum(-1) + (self.total_shape - _sum(self.alpha)) * jnp.log(
            value.sum(-1)
        )


def poisson_expectation(function: Callable[[Array], Array], mean: Numeric) -> Array:
    """E function(N) for N ~ Poisson(mean), to rounding error if the function is smooth."""
    mean = real(mean)
    reach = _TAIL_SDS * (jnp.sqrt(mean) + 2)
    first = jnp.maximum(jnp.floor(mean - reach), 0)
    counts = first + jnp.ceil((mean + reach - first) / _SUMMED_COUNTS) * leading(np.arange(_SUMMED_COUNTS), mean.ndim)
    log_weights = log_gamma_density(jnp.log(jnp.maximum(mean, 1e-30)), counts + 1)
    return (jax.nn.softmax(log_weights, 0) * function(counts)).sum(0)


def poisson_risk_reduction(
    total_rate: Numeric, total_alpha: Numeric, gamma: Numeric, exposure: Numeric = 1.0, future_exposure: Numeric = 1.0
) -> Array:
    """How much lower the predictive's Kullback-Leibler risk is with this γ than with γ = 0.

    It depends only on the totals |λ| and |α|, and holds for Poisson processes and kernel mixtures too.
    """
    parts = (
        non_negative("total_rate", total_rate),
        total_shape(total_alpha, gamma),
        gamma,
        positive("exposure", exposure),
        positive("future_exposure", future_exposure),
    )
    rate, shape, gamma, before, after = jnp.broadcast_arrays(*map(real, parts))
    earlier, later = (
        poisson_expectation(lambda n: -log_rising(n + shape, gamma), s * rate) for s in (before, before + after)
    )
    return gamma * jnp.log1p(after / before) + later - earlier


def poisson_risk(
    rates: Numeric,
    alpha: Numeric,
    gamma: Numeric,
    exposure: float = 1.0,
    future_exposure: float = 1.0,
    plug_in: bool = False,
) -> Array:
    """The Kullback-Leibler risk of `PoissonPredictive` when the true rates lie along the last axis of `rates`.

    With `plug_in`, it is the risk of Poisson counts at the posterior mean.
    """
    rates, alpha = jnp.broadcast_arrays(real(non_negative("rates", rates)), real(positive("alpha", alpha)))
    s = positive("exposure", exposure)
    t = positive("future_exposure", future_exposure)
    total = rates.sum(-1)
    total_alpha = alpha.sum(-1)
    shape, entropy = total_shape(total_alpha, gamma), t * (xlogy(rates, rates) - rates).sum(-1)
    if plug_in:
        # The estimate is (x + α) / s · (N + shape) / (N + |α|), and its sum is (N + shape) / s.
        own = (rates * poisson_expectation(lambda x: jnp.log((x + alpha) / s), s * rates)).sum(-1)
        shrunk = total * poisson_expectation(lambda n: jnp.log((n + shape) / (n + total_alpha)), s * total)
        return entropy + t * (total + shape / s - own - shrunk)
    earlier, later = (poisson_expectation(lambda x: log_rising(alpha, x), time * rates).sum(-1) for time in (s, s + t))
    flat = entropy + (s * total + total_alpha) * jnp.log1p(t / s) + t * total * jnp.log(s + t) - later + earlier
    return flat - poisson_risk_reduction(total, total_alpha, gamma, s, t)
