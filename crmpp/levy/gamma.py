"""The generalized gamma family: mass · v^(-1-σ) e^(-rate v) / Γ(1-σ) on (0, ∞)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from crmpp.levy.base import Levy, NearGamma, checked_discount, invert_envelope
from crmpp.numerics import incomplete, stable
from crmpp.numerics.arrays import (
    Numeric,
    Shape,
    checked,
    is_static_zero,
    is_traced,
    leading,
    non_negative,
    positive,
    pytree,
    real,
    replaced,
)
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.special import decay_integral, log1prel, log_gamma_density, log_one_minus_exp_exp

_LOG_ZERO = -1e30
_KNOTS = np.array([-40, -30, -21, -14, -9, -6, -4, -2.5, -1.25, 0, 0.75, 1.5, 2, 2.5, 3, 3.5, 4, 4.5])


def mixed_rate(uniform: Array, discount: Numeric, rate: Array, risk: Array) -> Array:
    """A quantile of the r in (rate, rate + risk) with density ∝ r^(σ-1).

    A Gamma(1-σ, r) variable then has density ∝ (1 - e^(-risk z)) z^(-1-σ) e^(-rate z).
    """
    reach = uniform * decay_integral(discount, jnp.minimum(jnp.log1p(risk / rate), -_LOG_ZERO))
    return (rate + risk) * jnp.exp(-reach * log1prel(-discount * reach))


class GammaFamily(Levy):
    on_unit_interval = False
    discount: Numeric
    rate: Numeric

    @property
    def _log_scale(self) -> Array:
        log_mass = jnp.log(real(self.mass))
        return log_mass if is_static_zero(self.discount) else log_mass - gammaln(1 - real(self.discount))

    @property
    def _untilted(self) -> Array:
        return real(self.rate) == 0

    @property
    def _log_rate(self) -> Array:
        """The log rate, or 0 for a stable process, where it is only a place holder."""
        return jnp.log(jnp.where(self._untilted, 1.0, real(self.rate)))

    def _log_scaled(self, x: Numeric) -> Array:
        """log(rate · v)."""
        return jnp.where(self._untilted, _LOG_ZERO, x + self._log_rate)

    @property
    def near_gamma(self) -> NearGamma:
        return NearGamma(self._log_scale, self.discount, real(self.rate), 0.0)

    def log_density(self, x: Numeric) -> Array:
        x = real(x)
        power = 0.0 if is_static_zero(self.discount) else self.discount * x
        return self._log_scale - power - jnp.exp(self._log_scaled(x))

    @jax.jit
    def log_tail(self, x: Numeric) -> Array:
        x, discount = real(x), real(self.discount)
        log_y, log_switch = self._log_scaled(x), jnp.log(incomplete.switch_point(0.0))
        small = log_y < log_switch
        at = jnp.where(small, log_switch, log_y)
        log_upper = jnp.log(incomplete.continued_fraction(discount, 0.0, jnp.exp(-at))) - jnp.exp(at) - at
        depth = jnp.where(small, log_switch - log_y, 0.0)
        lower = incomplete.series_from_switch(discount, 0.0, jnp.where(small, jnp.exp(log_upper), 1.0), depth)
        log_tail = self._log_scale - discount * x + jnp.where(small, jnp.log(lower), log_upper)
        return jnp.where(jnp.isinf(x), -x, log_tail)

    def propose_increment(self, log_xi: Array) -> tuple[Array, Array]:
        discount, log_ratio = self.discount, log_xi - self._log_scale
        log_y = invert_envelope(log_ratio - discount * self._log_rate, discount)
        log_keep = (1 + discount) * (log_one_minus_exp_exp(log_y) - log_y)
        exact = -(log_ratio + jnp.log(real(discount))) / discount
        return jnp.where(self._untilted, exact, log_y - self._log_rate), jnp.where(self._untilted, 0.0, log_keep)

    def laplace_exponent(self, u: Numeric) -> Array:
        u = real(u)
        growth = jnp.where(self._untilted, -_LOG_ZERO, jnp.log1p(u * jnp.exp(-self._log_rate)))
        if is_static_zero(self.discount):
            return self.mass * growth
        tilted = self.rate + u
        power = jnp.where(tilted == 0, 1.0, tilted) ** self.discount * (tilted != 0)
        return self.mass * power * decay_integral(self.discount, growth)

    def log_moment(self, n: Numeric) -> Array:
        shape = real(n) - self.discount
        diverges = (shape <= 0) | self._untilted
        return self._log_scale + jnp.where(diverges, jnp.inf, gammaln(shape) - shape * self._log_rate)

    def tilt(self, u: Numeric) -> "GammaFamily":
        return replaced(self, rate=real(self.rate) + non_negative("u", u))

    def sample_fixed_jump(self, key: Array, count: Numeric, shape: Shape) -> Array:
        draws = log_gamma(key, real(count) - self.discount, shape) - self._log_rate
        return jnp.where(self._untilted | jnp.isnan(real(self.mass)), jnp.nan, draws)

    def sample_fatal_increment(self, key: Array, risk: Array) -> Array:
        rate_key, gamma_key = jax.random.split(key)
        rate = mixed_rate(open_uniform(rate_key, risk.shape), real(self.discount), real(self.rate), risk)
        return jnp.exp(log_gamma(gamma_key, 1 - real(self.discount), risk.shape)) / rate

    @property
    def total_shape(self) -> Array:
        """mass · rate^σ: the mean of rate × total, which for the gamma process is the total's shape parameter."""
        return self.mass * jnp.exp(self.discount * self._log_rate)

    @property
    def has_differentiable_total(self) -> bool:
        return is_static_zero(self.discount) or isinstance(self, StableProcess)

    def sample_log_total(self, key: Array, shape: Shape) -> Array:
        if is_static_zero(self.discount):
            return log_gamma(key, self.mass, shape) - self._log_rate
        untilted = stable.log_stable(key, self.discount, shape) + jnp.log(real(self.mass)) / self.discount
        if isinstance(self, StableProcess):
            return untilted
        tilted = stable.log_tilted_stable(key, self.discount, self.total_shape, shape) - self._log_rate
        return jnp.where(self._untilted, untilted, tilted)

    @jax.jit
    def log_total_density(self, log_total: Array) -> Array:
        if is_static_zero(self.discount):
            return log_gamma_density(log_total + self._log_rate, self.mass)
        return stable.log_stable_density(
            log_total + self._log_rate, real(self.discount), self.total_shape, ~self._untilted
        )

    def _knots(self) -> Array:
        return leading(_KNOTS, jnp.ndim(self.rate)) - self._log_rate


@pytree
class GammaProcess(GammaFamily):
    """mass · v⁻¹ e^(-rate v). The total is Gamma(mass, rate)."""

    mass: Numeric
    rate: Numeric
    discount = 0.0

    def __init__(self, mass: Numeric, rate: Numeric = 1.0) -> None:
        self.mass, self.rate = positive("mass", mass), positive("rate", rate)


@pytree
class GeneralizedGammaProcess(GammaFamily):
    """mass · v^(-1-σ) e^(-rate v) / Γ(1-σ), with discount σ in [0, 1). The rate may be 0 if the discount is not."""

    mass: Numeric
    discount: Numeric
    rate: Numeric

    def __init__(self, mass: Numeric, discount: Numeric, rate: Numeric = 1.0) -> None:
        self.mass, self.discount = positive("mass", mass), checked_discount(discount)
        self.rate = non_negative("rate", rate)
        either = checked("discount + rate", self.discount + self.rate, lambda total: total > 0, "positive")
        self.mass = self.mass if not is_traced(either) else jnp.where(jnp.isnan(either), jnp.nan, self.mass)


@pytree
class InverseGaussianProcess(GammaFamily):
    """The generalized gamma process with discount 1/2. Its total is inverse Gaussian."""

    mass: Numeric
    rate: Numeric
    discount = 0.5

    def __init__(self, mass: Numeric, rate: Numeric = 1.0) -> None:
        self.mass, self.rate = positive("mass", mass), positive("rate", rate)


@pytree
class StableProcess(GammaFamily):
    """mass · v^(-1-σ) / Γ(1-σ), with discount σ in (0, 1). Its total has no mean."""

    mass: Numeric
    discount: Numeric
    rate = 0.0

    def __init__(self, mass: Numeric, discount: Numeric) -> None:
        self.mass = positive("mass", mass)
        self.discount = checked("discount", discount, lambda d: (d > 0) & (d < 1), "in (0, 1)")

    def tilt(self, u: Numeric) -> GeneralizedGammaProcess:
        return GeneralizedGammaProcess(self.mass, self.discount, u)
