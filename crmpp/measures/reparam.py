"""Non-centred forms of the jump distributions, on which NUTS and SVI do well."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.infer.reparam import Reparam

from crmpp.levy import Levy
from crmpp.levy.gamma import GammaFamily
from crmpp.levy.totals import series_log_total
from crmpp.measures.jumps import FergusonKlass, Increments, with_last_axis
from crmpp.numerics.arrays import Numeric, Shape, is_static_zero, real
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.laws import unwrapped
from crmpp.numerics.loops import implicit, newton
from crmpp.numerics.prefix import prefix_sum
from crmpp.numerics.special import log_gamma_density

JUMPS_PER_CELL = 6
_DEEP = -36.0  # below it, softplus is the exponential


class SoftGamma(dist.Distribution):
    """The law of u, when `log_value(u)` is the log of a Gamma(concentration, 1) variable.

    u has a spread near 1 whatever the concentration. The variable is linear in large u, where its logarithm would meet
    a steep wall, and for a small concentration the long left tail of the logarithm is drawn in.
    """

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.real
    reparametrized_params = ["concentration"]

    def __init__(self, concentration: Numeric) -> None:
        self.concentration = real(concentration)
        super().__init__(jnp.shape(concentration), validate_args=False)

    def _parts(self, u: Array) -> tuple[Array, Array]:
        """The log of the variable, and the log of that log's derivative."""
        a = self.concentration
        spread, squeeze = jnp.sqrt(1 + a), 1 / (a * (1 + a))
        # softplus and the sigmoid share one exponential, since this is most of the cost of a gradient.
        shifted = u + a / spread
        rising, kept = shifted > 0, jnp.maximum(shifted, _DEEP)
        small = jnp.exp(jnp.where(rising, -kept, kept))
        bend = jnp.log1p(small)
        soft, rise = jnp.where(rising, kept, 0.0) + bend, jnp.where(rising, 1.0, small) / (1 + small)
        log_value = jnp.log(spread * soft) + (shifted - kept) - squeeze * (bend - jnp.where(rising, 0.0, shifted))
        return log_value, jnp.log(rise / soft + squeeze * jnp.where(rising, small, 1.0) / (1 + small))

    def log_value(self, u: Array) -> Array:
        return self._parts(u)[0]

    def log_prob(self, value: Array) -> Array:
        log_value, log_slope = self._parts(value)
        return log_gamma_density(log_value, self.concentration) + log_slope

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        target = log_gamma(key, self.concentration, self.shape(sample_shape))

        def step(u: Array) -> Array:
            log_value, log_slope = self._parts(u)
            return (target - log_value) * jnp.exp(-log_slope)

        # `log_value` is concave, so after its first step Newton's method climbs to the root.
        return implicit(
            lambda u: self.log_value(u) - target, lambda: newton(step, jnp.zeros_like(target)), target.shape
        )


class _StandardTotal(dist.Distribution):
    """The law of u, when `log_value(u)` is the log total of a generalized gamma or stable process."""

    support = constraints.real
    pytree_data_fields = ("levy",)

    def __init__(self, levy: GammaFamily) -> None:
        self.levy = levy
        super().__init__(levy.batch_shape, validate_args=False)

    @property
    def has_rsample(self) -> bool:
        return self.levy.has_differentiable_total

    def _frame(self) -> tuple[Array, Array]:
        """Roughly the mode and the spread of the log total."""
        discount, rate = real(self.levy.discount), real(self.levy.rate)
        log_rate = jnp.log(jnp.where(rate == 0, 1.0, rate))
        shape, rest = self.levy.total_shape, 1 - discount
        floored = jnp.maximum(discount, 1e-6)
        pull = jnp.where(rate == 0, 0.0, shape * rest)  # how strongly the tilt holds the total near its mean
        centre = jnp.log(shape) - rest / floored * jnp.log((pull + floored) / (shape * rest))
        return centre - log_rate, rest * jnp.sqrt(1 / (pull + floored) + 1 / (pull + floored) ** 2)

    def log_value(self, u: Array) -> Array:
        centre, spread = self._frame()
        return centre + spread * u

    def log_prob(self, value: Array) -> Array:
        return self.levy.log_total_density(self.log_value(value)) + jnp.log(self._frame()[1])

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        centre, spread = self._frame()
        return (self.levy.sample_log_total(key, self.shape(sample_shape)) - centre) / spread


def _sample_base(name: str, law: dist.Distribution, shape: Shape, event_dim: int) -> Array:
    return numpyro.sample(f"{name}_base", law.expand(shape).to_event(event_dim))


def sample_log_arrivals(name: str, shape: Shape) -> Array:
    """The site `{name}_base`, turned into the log points of unit Poisson processes along the last axis."""
    gaps = SoftGamma(1.0)
    log_gaps = gaps.log_value(_sample_base(name, gaps, shape, 1))
    return jnp.log(jnp.moveaxis(prefix_sum(jnp.exp(jnp.moveaxis(log_gaps, -1, 0))), 0, -1))


def sample_log_totals(name: str, cells: Levy, shape: Shape, increments: bool) -> Array:
    """Sites named after `name`, turned into the log total of each cell along the last axis."""
    if isinstance(cells, GammaFamily) and is_static_zero(cells.discount):
        soft = SoftGamma(cells.mass)
        return soft.log_value(_sample_base(name, soft, shape, 1)) - jnp.log(real(cells.rate))
    if isinstance(cells, GammaFamily):
        standard = _StandardTotal(cells)
        return standard.log_value(_sample_base(name, standard, shape, 1))
    gaps = SoftGamma(1.0)
    log_gaps = gaps.log_value(_sample_base(name, gaps, (*shape, JUMPS_PER_CELL), 2))
    noise = numpyro.sample(f"{name}_rest", dist.Normal().expand(shape).to_event(1))
    return series_log_total(cells, jnp.exp(jnp.moveaxis(log_gaps, -1, 0)), noise, increments)


class LevyReparam(Reparam):
    """Samples `{name}_base`, whose law barely depends on the intensity, and records `{name}` as a function of it.

    It is exact for `FergusonKlass`, and for `Increments` of the gamma, generalized gamma and stable families. Other
    increments become their six largest jumps plus a log-normal `{name}_rest` with the mean and variance of the others.
    """

    def __call__(self, name: str, fn: dist.Distribution, obs: Any) -> tuple[None, Array]:
        law = unwrapped(fn)
        if obs is not None or not isinstance(law, FergusonKlass | Increments) or fn.event_dim != 1:
            raise ValueError(f"LevyReparam needs a latent FergusonKlass or Increments site, and {name!r} is not one.")
        if isinstance(law, FergusonKlass):
            return None, with_last_axis(law.levy).inverse_log_tail(sample_log_arrivals(name, fn.shape()))
        return None, sample_log_totals(name, law.cells, fn.shape(), increments=True)
