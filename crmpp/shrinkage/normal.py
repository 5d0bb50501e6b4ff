"""Predicting y ~ Normal(μ, τ² I) from x ~ Normal(μ, σ² I), under the flat prior or Stein's ‖μ‖^(2-d)."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy.special import roots_genlaguerre

from crmpp.numerics.arrays import Numeric, Shape, checked, positive, real
from crmpp.numerics.distribution import WholeSampleLaw
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.panels import Panels, knots_around_peak


def _shrinkage_law(energy: Array, dimension: int, power: int = 0) -> Panels:
    """The shrinkage factor b has density ∝ b^(d/2 - 2) e^(-energy · b) on (0, 1). This integrates it in logit b."""

    def log_function(x: Array) -> Array:
        return (dimension / 2 - 1 + power) * jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x) - energy * jax.nn.sigmoid(x)

    return Panels(log_function, knots_around_peak(log_function, jnp.log(dimension / 2) - jnp.log1p(energy)))


def _log_marginal(squared: Array, variance: Numeric, dimension: int) -> Array:
    """The log density, up to a constant, of an observation at that squared distance from 0, under Stein's prior."""
    return _shrinkage_law(squared / (2 * variance), dimension).log_total - (dimension / 2 - 1) * jnp.log(real(variance))


def _check_prior(prior: str, dimension: int, choices: tuple[str, ...]) -> None:
    if prior not in choices:
        raise ValueError(f"prior must be one of {', '.join(map(repr, choices))}, but got {prior!r}.")
    if prior == "stein" and dimension < 3:
        raise ValueError(f"Stein's prior needs at least 3 dimensions, but there are {dimension}.")


class NormalPredictive(WholeSampleLaw):
    """The law of y given `observed` x, where `scale` is σ and `future_scale` τ.

    Stein's prior dominates the flat one.
    """

    pytree_data_fields = ("observed", "scale", "future_scale")
    pytree_aux_fields = ("prior",)
    support = constraints.real_vector

    def __init__(
        self,
        observed: Numeric,
        scale: Numeric = 1.0,
        future_scale: Numeric = 1.0,
        prior: Literal["flat", "stein"] = "stein",
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.observed = checked("observed", observed, lambda x: x == x, "real")
        if np.ndim(self.observed) == 0:
            raise ValueError("observed needs a last axis, with one value for each mean.")
        _check_prior(prior, np.shape(self.observed)[-1], ("flat", "stein"))
        self.scale = positive("scale", scale)
        self.future_scale = positive("future_scale", future_scale)
        self.prior = prior
        super().__init__(self.batch_shape, np.shape(self.observed)[-1:], validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(jnp.shape(self.observed)[:-1], jnp.shape(self.scale), jnp.shape(self.future_scale))

    @property
    def has_rsample(self) -> bool:
        return True

    def _shrinkage(self, power: int = 0) -> Panels:
        energy = (real(self.observed) ** 2).sum(-1) / (2 * real(self.scale) ** 2)
        return _shrinkage_law(jnp.broadcast_to(energy, self.batch_shape), self.event_shape[0], power)

    @property
    def mean(self) -> Array:
        """It is also the posterior mean of μ."""
        if self.prior == "flat":
            return jnp.broadcast_to(real(self.observed), self.shape())
        return -jnp.expm1(self._shrinkage(1).log_total - self._shrinkage().log_total)[..., None] * self.observed

    posterior_mean = mean

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        (level_key, noise_key), shape, kept = jax.random.split(key), self.shape(sample_shape), real(1.0)
        if self.prior == "stein":
            kept = jax.nn.sigmoid(-self._shrinkage().upper_quantile(jnp.log(open_uniform(level_key, shape[:-1]))))
        spread = jnp.sqrt(kept * self.scale**2 + self.future_scale**2)
        return kept[..., None] * self.observed + spread[..., None] * jax.random.normal(noise_key, shape)

    def log_prob(self, value: Array) -> Array:
        x = real(self.observed)
        before = real(self.scale) ** 2
        after = real(self.future_scale) ** 2
        dimension = self.event_shape[0]
        flat = -((value - x) ** 2).sum(-1) / (2 * (before + after)) - dimension / 2 * jnp.log(
            2 * math.pi * (before + after)
        )
        if self.prior == "flat":
            return flat
        pooled = x + (before / (before + after))[..., None] * (value - x)
        later = _log_marginal((pooled**2).sum(-1), before * after / (before + after), dimension)
        return flat + later - _log_marginal((x**2).sum(-1), before, dimension)


def _over_observations(function: Callable[[Array], Array], squared: Array, dimension: int) -> Array:
    """E function(‖x‖² / 2) for x ~ Normal(m, I), where ‖m‖² is `squared`: along m, and across it."""
    along, along_weights = np.polynomial.hermite_e.hermegauss(48)
    across, across_weights = roots_genlaguerre(32, (dimension - 3) / 2)
    energy = (jnp.sqrt(squared)[..., None, None] + along[:, None]) ** 2 / 2 + across
    return (jax.jit(function)(energy) @ (across_weights / across_weights.sum())) @ (along_weights / along_weights.sum())


def normal_risk(
    mean: Numeric,
    scale: float = 1.0,
    future_scale: float = 1.0,
    prior: Literal["flat", "stein"] = "stein",
    plug_in: bool = False,
) -> Array:
    """The Kullback-Leibler risk of `NormalPredictive` when the true mean lies along the last axis of `mean`.

    With `plug_in`, it is the risk of Normal(posterior mean, τ² I).
    """
    dimension, squared = jnp.shape(mean)[-1], (real(mean) ** 2).sum(-1)
    before, after = positive("scale", scale) ** 2, positive("future_scale", future_scale) ** 2
    _check_prior(prior, dimension, ("flat", "stein"))
    flat = jnp.full(squared.shape, dimension / 2 * (before / after if plug_in else math.log1p(before / after)))
    if prior == "flat":
        return flat

    if plug_in:
        # Stein's identity, with the marginal's Laplacian written in the moments of the shrinkage factor.
        def saving(energy: Array) -> Array:
            total, first, second = (_shrinkage_law(energy, dimension, power).log_total for power in range(3))
            first, second = jnp.exp(first - total), jnp.exp(second - total)
            return dimension * first - energy * (2 * second - first**2)

        return flat - before / after * _over_observations(saving, squared / before, dimension)

    def expected_log_marginal(variance: float) -> Array:
        return _over_observations(
            lambda energy: _log_marginal(2 * variance * energy, variance, dimension), squared / variance, dimension
        )

    return flat - expected_log_marginal(before * after / (before + after)) + expected_log_marginal(before)
