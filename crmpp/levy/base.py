"""What every Lévy intensity offers, and the parts that follow from the rest."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, softplus

from crmpp.numerics.arrays import Numeric, Shape, checked, is_static_zero, leading, real, replaced
from crmpp.numerics.hermite import WORTH_A_TABLE, tabulated
from crmpp.numerics.loops import implicit, newton
from crmpp.numerics.panels import Panels
from crmpp.numerics.special import inverse_log_softplus, log1prel, log_one_minus_exp_exp, log_softplus


class NearGamma(NamedTuple):
    """A density of increments z of the form scale · z^(-1-discount) e^(-rate z) [sinh(z/2) / (z/2)]^(-bend)."""

    log_scale: Array
    discount: Numeric
    rate: Array
    bend: Numeric


class Levy(ABC):
    """A Lévy intensity ρ(dv). It is a pytree whose leaves broadcast to `batch_shape`.

    A jump has three scales. Its size is v. Its position on the real line, x, is log v or logit v. Its increment z is
    what tilts and Laplace exponents act on: v itself on (0, ∞), and -log(1 - v) on (0, 1).
    """

    mass: Numeric
    on_unit_interval: bool

    @abstractmethod
    def log_density(self, x: Numeric) -> Array:
        """The log intensity per unit of x."""

    @abstractmethod
    def log_tail(self, x: Numeric) -> Array:
        """The log of the expected number of jumps above x."""

    @abstractmethod
    def laplace_exponent(self, u: Numeric) -> Array:
        """ψ(u) = ∫ (1 - e^(-uz)) ρ(dv)."""

    @abstractmethod
    def log_moment(self, n: Numeric) -> Array:
        """log ∫ vⁿ ρ(dv), which is inf where the integral diverges."""

    @abstractmethod
    def tilt(self, u: Numeric) -> "Levy":
        """The intensity e^(-uz) ρ(dv), for u ≥ 0."""

    @abstractmethod
    def sample_fixed_jump(self, key: Array, count: Numeric, shape: Shape) -> Array:
        """Draws of x for a jump with density ∝ v^count ρ(v)."""

    @abstractmethod
    def sample_fatal_increment(self, key: Array, risk: Array) -> Array:
        """Draws of z with density ∝ (1 - e^(-risk z)) ρ: the jump at the lone death of a subject with that risk."""

    @abstractmethod
    def sample_log_total(self, key: Array, shape: Shape) -> Array:
        """Draws of the log of the sum of all increments."""

    @abstractmethod
    def log_total_density(self, log_total: Array) -> Array:
        """The log density of `sample_log_total`."""

    @abstractmethod
    def _knots(self) -> Array:
        """Knots in x, along a first axis, between which the density is smooth enough for `Panels`."""

    @property
    def has_differentiable_total(self) -> bool:
        return False

    @property
    def near_gamma(self) -> NearGamma | None:
        """The form that lets survival likelihoods use a series in place of quadrature, if the family has it."""
        return None

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(*(jnp.shape(leaf) for leaf in jax.tree.leaves(self)))

    def scale(self, factor: Numeric) -> Self:
        """The intensity `factor` · ρ(dv)."""
        return replaced(self, mass=real(self.mass) * checked("factor", factor, lambda f: f > 0, "positive"))

    def jump(self, x: Numeric) -> Array:
        """The size v of the jump held as x."""
        return jnp.exp(self.log_jump(x))

    def log_jump(self, x: Numeric) -> Array:
        return log_sigmoid(real(x)) if self.on_unit_interval else real(x)

    def increment(self, x: Numeric) -> Array:
        """The increment z of the jump held as x."""
        return softplus(real(x)) if self.on_unit_interval else jnp.exp(real(x))

    def log_increment(self, x: Numeric) -> Array:
        return log_softplus(x) if self.on_unit_interval else real(x)

    def from_log_increment(self, log_z: Numeric) -> Array:
        return inverse_log_softplus(log_z) if self.on_unit_interval else real(log_z)

    def log_increment_density(self, log_z: Array) -> Array:
        """The log intensity per unit of log z."""
        stretch = log_z - log_one_minus_exp_exp(log_z) if self.on_unit_interval else 0.0
        return self.log_density(self.from_log_increment(log_z)) + stretch

    @jax.jit
    def inverse_log_tail(self, log_xi: Numeric) -> Array:
        """The x whose `log_tail` is `log_xi`."""
        shape = jnp.broadcast_shapes(jnp.shape(log_xi), self.batch_shape)
        target = jnp.broadcast_to(real(log_xi), shape)

        def slope(log_tail: Array, x: Array) -> Array:
            return -jnp.exp(log_tail - self.log_density(x))

        def solve() -> Array:
            batch = self.batch_shape
            if math.prod(shape) < WORTH_A_TABLE * math.prod(batch) or shape[len(shape) - len(batch) :] != batch:
                return self._solve_tail(target)
            return tabulated(self._solve_tail, slope, target.reshape(-1, *batch)).reshape(shape)

        return implicit(lambda x: self.log_tail(x) - target, solve, shape)

    def _solve_tail(self, log_xi: Array) -> Array:
        """Newton's method from above, which cannot overshoot when the density is log-concave in x."""

        def step(x: Array) -> Array:
            log_tail = self.log_tail(x)
            return (log_tail - log_xi) * jnp.exp(log_tail - self.log_density(x))

        return newton(step, self.from_log_increment(self.propose_increment(log_xi)[0]))

    def propose_increment(self, log_xi: Array) -> tuple[Array, Array]:
        """log z from the inverse tail of an intensity at least as large, and the log probability of keeping it.

        Thinning the proposals at the points `xi` of a unit Poisson process gives exact jumps.
        """
        log_z = self.log_increment(self.inverse_log_tail(log_xi))
        return log_z, jnp.zeros_like(log_z)

    @partial(jax.jit, static_argnames="increments")
    def log_moments_below(self, x: Numeric, increments: bool = False) -> tuple[Array, Array]:
        """The logs of `moments_below`, or with `increments` the same for the sum of z."""
        log_size = self.log_increment if increments else self.log_jump
        ndim = max(jnp.ndim(x), len(self.batch_shape))
        orders, knots = leading(jnp.array([1.0, 2.0]), ndim), leading(self._knots(), ndim + 1)
        both = Panels(lambda t: self.log_density(t) + orders * log_size(t), knots).log_below(x)
        return both[0], both[1]

    def moments_below(self, x: Numeric) -> tuple[Array, Array]:
        """The mean and variance of the sum of the jumps below x."""
        log_mean, log_variance = self.log_moments_below(x)
        return jnp.exp(log_mean), jnp.exp(log_variance)


def checked_discount(discount: Numeric) -> Numeric:
    return checked("discount", discount, lambda d: (d >= 0) & (d < 1), "in [0, 1)")


def invert_envelope(log_ratio: Array, discount: Numeric) -> Array:
    """log y, where the tail [(1 - e^-y)^(-σ) - 1] / σ equals e^log_ratio. It dominates both built-in families."""
    log_depth = log_ratio  # depth = -log(1 - e^-y), a map that is its own inverse
    if not is_static_zero(discount):
        log_discount = jnp.log(real(discount))
        log_depth = jnp.where(log_discount > -80, log_softplus(log_ratio + log_discount) - log_discount, log_ratio)
    depth = jnp.exp(log_depth)
    deep = jnp.log(log1prel(-jnp.exp(-depth))) - depth
    return jnp.where(depth > 1, deep, jnp.log(-log_one_minus_exp_exp(log_depth)))
