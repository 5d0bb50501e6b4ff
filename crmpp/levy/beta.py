"""The stable-beta family: mass · Γ(1+c) / [Γ(1-σ) Γ(c+σ)] · v^(-1-σ) (1-v)^(c+σ-1) on (0, 1)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import log_sigmoid, softplus
from jax.scipy.special import gammaln

from crmpp.levy.base import Levy, NearGamma, checked_discount, invert_envelope
from crmpp.levy.gamma import mixed_rate
from crmpp.levy.totals import inverted_log_density
from crmpp.numerics import incomplete, special
from crmpp.numerics.arrays import (
    Numeric,
    Shape,
    is_static_zero,
    leading,
    non_negative,
    positive,
    pytree,
    real,
    replaced,
)
from crmpp.numerics.gamma import attempt_log_gamma, log_gamma, logit_beta
from crmpp.numerics.loops import anywhere, open_uniform, rejection_sample
from crmpp.numerics.stable import log_tilted_stable

_LEFT_KNOTS = np.array([-37.0, -27, -18, -11, -6, -3, -1.25])
_MOST_EXTRA_JUMPS = 200


def _fatal_by_inversion(uniforms: Array, b: Array, w: Array) -> Array:
    """Expanding 1 / (1 - e^-z) makes z = Exponential(b + k) + Exponential(b + k + w), for a random k = 0, 1, ...

    P(K ≥ k) is ∝ digamma(b + k + w) - digamma(b + k), whose logarithmic bounds leave only two candidates for k.
    """
    level = uniforms[0] * special.digamma_difference(b, w)
    k = jnp.maximum(jnp.floor(w / jnp.expm1(level) + 0.5 - b), 0.0)
    rate = b + jnp.where((k == 0) | (special.digamma_difference(b + k, w) >= level), k, k - 1)
    return -jnp.log(uniforms[1]) / rate - jnp.log(uniforms[2]) / (rate + w)


def _attempt_fatal(uniforms: Array, b: Array, w: Array, discount: Array) -> tuple[Array, Array]:
    """One proposal from the envelope (1 - e^-z)^(-1-σ) ≤ 2^σ (z^(-1-σ) + 1)."""
    log_value, failed = attempt_log_gamma(uniforms[4:], 1 - discount)
    power_mass = jnp.exp(gammaln(1 - discount)) * b**discount * special.decay_integral(-discount, jnp.log1p(w / b))
    from_power = uniforms[0] * (power_mass + w / (b * (b + w))) < power_mass
    flat = -jnp.log(uniforms[3]) / b - jnp.log(uniforms[1]) / (b + w)
    z = jnp.where(from_power, jnp.exp(log_value) / mixed_rate(uniforms[1], discount, b, w), flat)
    envelope = 2**discount * (special.exprel(-z) ** (1 + discount) + (-jnp.expm1(-z)) ** (1 + discount))
    return z, failed | (uniforms[2] * envelope > 1)


class BetaFamily(Levy):
    on_unit_interval = True
    discount: Numeric
    concentration: Numeric

    @property
    def _decay(self) -> Array:
        """b = c + σ, the rate at which the density of z decays."""
        return real(self.concentration) + self.discount

    @property
    def _log_scale_per_decay(self) -> Array:
        """log [mass · Γ(1+c) / (Γ(1-σ) Γ(1+c+σ))], whose terms stay small however small c is."""
        log_mass, discount = jnp.log(real(self.mass)), self.discount
        if is_static_zero(discount):
            return log_mass
        return log_mass - gammaln(1 - real(discount)) - special.log_rising(1 + real(self.concentration), discount)

    @property
    def _log_scale(self) -> Array:
        return self._log_scale_per_decay + jnp.log(self._decay)

    @property
    def near_gamma(self) -> NearGamma:
        return NearGamma(self._log_scale, self.discount, self._decay - (1 + self.discount) / 2, 1 + self.discount)

    def log_density(self, x: Numeric) -> Array:
        x = real(x)
        power = 0.0 if is_static_zero(self.discount) else self.discount * log_sigmoid(x)
        return self._log_scale - power - self._decay * softplus(x)

    @jax.jit
    def log_tail(self, x: Numeric) -> Array:
        x, discount, b = real(x), real(self.discount), self._decay
        switch = jnp.log(2 / (b + 3))  # the logit of switch_point(1 / b) / b
        small = x < switch
        at = jnp.where(small, switch, x)
        fraction = incomplete.continued_fraction(discount, 1 / b, jnp.exp(-at) / b)
        # The integrals are taken times b, since log b and log 1/b would cancel.
        log_upper = jnp.log(fraction) - b * softplus(at) - log_sigmoid(at)
        depth = jnp.where(small, log_sigmoid(switch) - log_sigmoid(x), 0.0)
        lower = b * incomplete.series_from_switch(discount, 1 / b, jnp.where(small, jnp.exp(log_upper) / b, 1.0), depth)
        log_tail = self._log_scale_per_decay - discount * log_sigmoid(x) + jnp.where(small, jnp.log(lower), log_upper)
        return jnp.where(jnp.isinf(x), -x, log_tail)

    def propose_increment(self, log_xi: Array) -> tuple[Array, Array]:
        log_b, power = jnp.log(self._decay), 1 + self.discount
        log_y = invert_envelope(log_xi - self._log_scale - power * jnp.maximum(log_b, 0.0) + log_b, self.discount)
        # Far down the series the ratio has reached its limit, and subtracting two huge logs would lose it.
        near = jnp.maximum(log_y, jnp.minimum(log_b, 0.0) - 40)
        ratio = special.log_one_minus_exp_exp(near) - special.log_one_minus_exp_exp(near - log_b)
        return log_y - log_b, power * (ratio - jnp.maximum(log_b, 0.0))

    def _log_growth(self, u: Numeric) -> Array:
        """log [Γ(c+σ+u) Γ(c) / (Γ(c+u) Γ(c+σ))] / σ."""
        if is_static_zero(self.discount):
            return special.digamma_difference(self.concentration, u)
        return special.mean_digamma_difference(self.concentration, u, self.discount)

    def laplace_exponent(self, u: Numeric) -> Array:
        growth = self._log_growth(u)
        if not is_static_zero(self.discount):
            growth = special.decay_integral(-real(self.discount), growth)
        return self.mass * self.concentration * growth

    def log_moment(self, n: Numeric) -> Array:
        shape = real(n) - self.discount
        return self._log_scale + jnp.where(shape <= 0, jnp.inf, gammaln(shape) - special.log_rising(self._decay, shape))

    def tilt(self, u: Numeric) -> "BetaFamily":
        u, c = non_negative("u", u), real(self.concentration)
        growth = 1.0 if is_static_zero(self.discount) else jnp.exp(self.discount * self._log_growth(u))
        return replaced(self, mass=self.mass * c / (c + u) * growth, concentration=c + u)

    def sample_fixed_jump(self, key: Array, count: Numeric, shape: Shape) -> Array:
        draws = logit_beta(key, real(count) - self.discount, self._decay, shape)
        return jnp.where(jnp.isnan(real(self.mass)), jnp.nan, draws)

    def sample_fatal_increment(self, key: Array, risk: Array) -> Array:
        if is_static_zero(self.discount):
            return _fatal_by_inversion(open_uniform(key, (3, *risk.shape)), self._decay, risk)
        return rejection_sample(key, _attempt_fatal, 6, (self._decay, risk, real(self.discount)), risk.shape)

    def sample_log_total(self, key: Array, shape: Shape) -> Array:
        """The increments are those of a generalized gamma process of rate b, plus finitely many more."""
        levy, (main_key, extra_key) = lax.stop_gradient(self), jax.random.split(key)
        discount, log_b = real(levy.discount), jnp.log(levy._decay)
        main_shape = jnp.exp(levy._log_scale + gammaln(1 - discount) + discount * log_b)
        if is_static_zero(self.discount):
            log_main = log_gamma(main_key, main_shape, shape)
        else:
            log_main = log_tilted_stable(main_key, discount, main_shape, shape)
        return jnp.logaddexp(log_main, levy._sample_log_extra(extra_key, main_shape, shape)) - log_b

    def _sample_log_extra(self, key: Array, main_shape: Array, shape: Shape) -> Array:
        """The log of b times the sum of the further increments, thinned from Gamma(1-σ, c) proposals.

        Where more than `_MOST_EXTRA_JUMPS` are expected, their sum is a gamma variable with its mean and variance.
        """
        discount, c, b = real(self.discount), real(self.concentration), self._decay
        expected = (1 + discount) * jnp.exp(self._log_scale + gammaln(1 - discount) + (discount - 1) * jnp.log(c))
        few = expected <= _MOST_EXTRA_JUMPS

        def add_jump(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, arrival, count = state
            size_key, uniform_key = jax.random.split(jax.random.fold_in(key, count))
            z = jnp.exp(log_gamma(size_key, 1 - discount, shape)) / c
            gap, thinning = open_uniform(uniform_key, (2, *shape))
            log_ratio = -jnp.log(special.exprel(-z))  # log [z / (1 - e^-z)]
            excess = jnp.expm1((1 + discount) * log_ratio) / z
            keep = jnp.where(z > 1e-4, excess / (1 + discount), 0.5) * jnp.exp(-discount * z)
            total += jnp.where((arrival < expected) & (thinning < keep), z, 0.0)
            return total, arrival - jnp.log(gap), count + 1

        def matched_gamma() -> Array:
            log_mean, log_variance = self.log_moments_below(jnp.inf, increments=True)
            mean = jnp.exp(log_mean) * b - main_shape
            variance = jnp.exp(log_variance) * b**2 - main_shape * (1 - discount)
            variance = jnp.maximum(variance, mean * (1 - discount))  # its limit for large c, where the rest is rounding
            return log_gamma(jax.random.fold_in(key, 1), mean**2 / variance, shape) + jnp.log(variance / mean)

        first = jnp.where(few, jax.random.exponential(jax.random.fold_in(key, 0), shape), jnp.inf)
        start = jnp.zeros(shape), first, jnp.uint32(2)
        total, _, _ = lax.while_loop(
            lambda s: anywhere(s[1] < expected) & (s[2] < 3 * _MOST_EXTRA_JUMPS), add_jump, start
        )
        return jnp.where(few, jnp.log(total * b), lax.cond(anywhere(~few), matched_gamma, lambda: jnp.zeros(shape)))

    def log_total_density(self, log_total: Array) -> Array:
        return inverted_log_density(self, log_total)

    def _knots(self) -> Array:
        """Even in log z across both bends of the density, at z = 1 and z = 1/b."""
        log_b = jnp.log(self._decay)
        low, high = jnp.minimum(-log_b, 0.0) - 2, 4.5 - log_b
        steps = leading(np.linspace(0, 1, 22), log_b.ndim)
        return self.from_log_increment(
            jnp.concatenate([low + leading(_LEFT_KNOTS, log_b.ndim), low + (high - low) * steps])
        )


@pytree
class BetaProcess(BetaFamily):
    """mass · c v⁻¹ (1-v)^(c-1), with concentration c. The sum of its jumps has mean `mass`."""

    mass: Numeric
    concentration: Numeric
    discount = 0.0

    def __init__(self, mass: Numeric, concentration: Numeric) -> None:
        self.mass, self.concentration = positive("mass", mass), positive("concentration", concentration)


@pytree
class RelativeBetaProcess(BetaProcess):
    """`BetaProcess(1, 1)` as a survival prior that is worth one subject like those in the data, whatever their risk.

    At an event time that subject has the risk of one of the dead or, with probability 1/3, their mean risk. At other
    times it has the mean risk of those at risk. So the prior does not pull on the coefficients, whose likelihood is
    Cox's, and under ties that of grouped times. Its base describes the whole sample, not a subject whose log risk is 0.

    Args:
        concentration: How many subjects the prior is worth between the event times. Above 1, it keeps intervals open
            where rare events have not yet been seen.

    Example:
        ```python
        NeutralToTheRight(levy.RelativeBetaProcess(), dist.Exponential(crude_rate), data, log_risk=X @ beta)
        ```
    """

    def __init__(self, concentration: Numeric = 1.0) -> None:
        super().__init__(1.0, concentration)


@pytree
class StableBetaProcess(BetaFamily):
    """mass · Γ(1+c) / [Γ(1-σ) Γ(c+σ)] · v^(-1-σ) (1-v)^(c+σ-1), with discount σ in [0, 1) and concentration c > 0."""

    mass: Numeric
    discount: Numeric
    concentration: Numeric

    def __init__(self, mass: Numeric, discount: Numeric, concentration: Numeric) -> None:
        self.mass, self.discount = positive("mass", mass), checked_discount(discount)
        self.concentration = positive("concentration", concentration)
