"""Survival times and panel counts whose hazard is a kernel mixture: λ(t) = w ∫ k(t, y) μ(dy)."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from crmpp.kernels import Kernel, Product
from crmpp.kernels.base import Pieces
from crmpp.likelihoods.intensity import IntensityLaw, check_mixture
from crmpp.likelihoods.placement import padded_points, place_in_kernel
from crmpp.measures.measure import Measure
from crmpp.numerics.arrays import Numeric, Shape, checked, is_traced, non_negative, real, replaced
from crmpp.numerics.loops import bisect, open_uniform
from crmpp.observations.checks import listing

_LOG_WAITS = np.arange(-36.0, 41.0, 2.0)


class RowLaw(IntensityLaw):
    """What the laws of one row at risk have in common."""

    kernel: Kernel
    log_risk: Numeric
    entry: Numeric
    weights: Numeric

    def _start(
        self, kernel: Kernel, measure: Measure, log_risk: Numeric, entry: Numeric, stratum: Any, weights: Numeric
    ) -> None:
        check_mixture(kernel, measure)
        members = measure.batch_shape
        if stratum is not None and not is_traced(stratum):
            if len(members) != 1 or not np.isin(stratum, np.arange(members[0])).all():
                raise ValueError(
                    f"stratum must number the members of a batch of measures, whose shape here is {members}."
                )
            stratum = np.asarray(stratum, np.int32)
        self.kernel, self.measure, self.stratum = kernel, measure, stratum
        self.log_risk = log_risk
        self.entry = non_negative("entry", entry)
        self.weights = non_negative("weights", weights)

    def _rows(self, *more: Numeric | None) -> Shape:
        members = self.measure.batch_shape if self.stratum is None else jnp.shape(self.stratum)
        parts = (self.log_risk, self.entry, self.weights, *more)
        return jnp.broadcast_shapes(members, *(jnp.shape(part) for part in parts if part is not None))

    def expand(self, batch_shape: Sequence[int]) -> Self:
        """The same law over more rows. It is not wrapped, so that a mask outside a plate still reaches it."""
        shape = tuple(batch_shape)
        if jnp.broadcast_shapes(self.batch_shape, shape) != shape:
            raise ValueError(f"Rows of shape {self.batch_shape} cannot be expanded to {shape}.")
        return self if shape == self.batch_shape else replaced(self, weights=self.weights * np.ones(shape, bool))

    def mask(self, mask: Any) -> dist.Distribution:
        """The law in which masked rows have weight 0, which every sampler and result understands."""
        if isinstance(mask, bool):
            return super().mask(mask)
        return replaced(self, weights=self.weights * (mask if is_traced(mask) else np.asarray(mask, bool)))

    def _if_counted(self, values: Numeric, filler: Numeric, event_dim: int = 0) -> Array:
        """`values`, with `filler` in rows of weight 0, which may hold anything."""
        if not is_traced(self.weights) and np.all(self.weights):
            return real(values)
        counted = jnp.expand_dims(real(self.weights) != 0, range(-event_dim, 0))
        return jnp.where(counted, real(values), real(filler))

    def _over(self, low: Numeric, high: Numeric, pieces: Pieces) -> Array:
        """The row's cumulative hazard between two times, over all marks."""
        shape = jnp.broadcast_shapes(jnp.shape(low), jnp.shape(high), self.batch_shape)
        high = jnp.broadcast_to(real(high), shape)
        if isinstance(self.kernel, Product):
            marks = len(self.kernel.factors) - 1
            low = jnp.stack([real(low), *[jnp.full(jnp.shape(low), -jnp.inf)] * marks], -1)
            high = jnp.stack([high, *[jnp.full(shape, jnp.inf)] * marks], -1)
        return jnp.exp(real(self.log_risk)) * self.kernel.mix_integral(low, high, pieces)

    def cumulative_hazard(self, times: Numeric) -> Array:
        """Each row's cumulative hazard from its entry."""
        return self._over(self.entry, times, self.pieces)


class MixtureHazard(RowLaw):
    """A survival time with hazard exp(log_risk) ∫ kernel(t, y) measure(dy). `log_prob` has one term a row.

    `sample` draws uncensored event times, which are inf if the event never comes. With a `kernels.Product`, the value
    is the time followed by the marks, whose kernels must be densities.

    Args:
        event: False where the value is a right-censoring time. For competing risks, give each cause a site and a
            measure, with `event=cause == k`.
        entry: The row is at risk after this time.
        upper: Makes the row interval censored, with its event in (value, upper]. Equal bounds are an exact time, and
            a NaN or infinite upper bound is right censoring.
        stratum: Which member of a batch of measures each row uses.
        weights: How many subjects each row stands for. A row of weight 0, or a masked one, may hold any value.
    """

    pytree_data_fields = ("kernel", "measure", "event", "log_risk", "entry", "upper", "stratum", "weights")

    def __init__(
        self,
        kernel: Kernel,
        measure: Measure,
        *,
        event: Any = True,
        log_risk: Numeric = 0.0,
        entry: Numeric = 0.0,
        upper: Numeric | None = None,
        stratum: Any = None,
        weights: Numeric = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self._start(kernel, measure, log_risk, entry, stratum, weights)
        if upper is not None and isinstance(kernel, Product):
            raise ValueError("Marks need exact event times, so they cannot be combined with upper=.")
        self.event = checked("event", event, lambda e: (e == 0) | (e == 1), "0 or 1 (try event=status == 2)")
        self.upper = upper if upper is None or is_traced(upper) else np.asarray(upper, float)
        event_shape = (len(kernel.factors),) if isinstance(kernel, Product) else ()
        super().__init__(self.batch_shape, event_shape, validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        return self._rows(self.event, self.upper)

    @property
    def support(self) -> constraints.Constraint:
        return padded_points(1) if self.event_shape else constraints.nonnegative

    def times(self, value: Array) -> Array:
        return self._if_counted(real(value)[..., 0] if self.event_shape else value, self.entry)

    def counts(self, value: Array) -> Array:
        time = self.times(value)
        exact = time < jnp.inf if self.upper is None else time == self.upper
        return self.weights * self.event * exact

    def rates(self, value: Array, pieces: Pieces) -> Array:
        value = jnp.nan_to_num(self._if_counted(value, 1.0, self.event_dim))
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, self.shape()))
        return jnp.exp(real(self.log_risk)) * self.kernel.mix(value, pieces)

    def exposures(self, value: Array, pieces: Pieces) -> Array:
        return self.weights * self._over(self.entry, self.times(value), pieces)

    def bracketed(self, value: Array) -> Array:
        """Whether each row's event is known only to lie in an interval."""
        upper = jnp.inf if self.upper is None else real(self.upper)
        return (self.weights * self.event * (upper < jnp.inf) * (upper > self.times(value))) > 0

    def with_exact_times(self) -> Self:
        """The law once a time has been imputed for every bracketed row."""
        return replaced(self, event=self.event * (real(self.upper) < jnp.inf), upper=None)

    def log_prob(self, value: Array) -> Array:
        time = self.times(value)
        possible = time >= self.entry
        if not is_traced(possible) and not possible.all():
            rows = listing(np.flatnonzero(~possible))
            raise ValueError(f"Times must not be missing, negative or before entry, but they are in rows {rows}.")
        log_prob = self.log_likelihood(value)
        if self.event_shape:
            possible &= (self.counts(value) == 0) | jnp.isfinite(real(value)).all(-1)
        if self.upper is not None:
            bracketed = self.bracketed(value)
            within = self._over(time, jnp.where(bracketed, self.upper, time), self.pieces)
            log_prob += self.weights * jnp.log(-jnp.expm1(-jnp.where(bracketed, within, 1e3)))
            possible &= ~(self.upper < time) | (self.weights == 0)
        return jnp.where(possible, log_prob, -jnp.inf)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return _sample_events(self, key, (*sample_shape, *self.batch_shape))


@jax.jit(static_argnames="shape")
def _sample_events(law: MixtureHazard, key: Array, shape: Shape) -> Array:
    level_key, mark_key = jax.random.split(key)
    level = -jnp.log(open_uniform(level_key, shape))

    def reached(log_wait: Array) -> Array:
        return law.cumulative_hazard(law.entry + jnp.exp(log_wait)) >= level

    def climb(first: Array, log_wait: Array) -> tuple[Array, None]:
        return jnp.minimum(first, jnp.where(reached(log_wait), log_wait, jnp.inf)), None

    high, _ = lax.scan(climb, jnp.full(shape, jnp.inf, level.dtype), real(_LOG_WAITS))
    time = law.entry + jnp.exp(bisect(reached, high - 2, high, shape, 40))
    if not isinstance(law.kernel, Product):
        return time
    return jnp.concatenate([time[..., None], sample_marks(mark_key, law.kernel, law.pieces, time)], -1)


def sample_marks(key: Array, kernel: Product, pieces: Pieces, time: Array) -> Array:
    """Marks for events at `time`, along a new last axis."""
    first, *others = kernel.factors
    y, spread = (pieces.by_row(part, 1) for part in pieces[:2])
    shares = first(time[..., None], y[..., 0], spread[..., 0]) * pieces.by_row(real(pieces.weights))
    chosen = jax.random.categorical(jax.random.fold_in(key, 0), jnp.log(shares))
    marks = [
        place_in_kernel(
            jax.random.fold_in(key, axis), factor, y[..., axis], spread[..., axis], chosen, -jnp.inf, jnp.inf
        )
        for axis, factor in enumerate(others, 1)
    ]
    return jnp.stack(marks, -1)


class PanelCounts(RowLaw):
    """The Poisson number of events in (entry, stop], under the same hazard as `MixtureHazard`."""

    pytree_data_fields = ("kernel", "measure", "stop", "log_risk", "entry", "stratum", "weights")
    support = constraints.nonnegative_integer

    def __init__(
        self,
        kernel: Kernel,
        measure: Measure,
        stop: Numeric,
        *,
        log_risk: Numeric = 0.0,
        entry: Numeric = 0.0,
        stratum: Any = None,
        weights: Numeric = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self._start(kernel, measure, log_risk, entry, stratum, weights)
        self.stop = non_negative("stop", stop)
        super().__init__(self.batch_shape, validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        return self._rows(self.stop)

    def counts(self, value: Array) -> Array:
        return self.weights * self._if_counted(value, 0.0)

    def rates(self, value: Array, pieces: Pieces) -> Array:
        return self._over(self.entry, self.stop, pieces)

    def exposures(self, value: Array, pieces: Pieces) -> Array:
        exposures = self.weights * self.rates(value, pieces)
        return jnp.broadcast_to(exposures, jnp.broadcast_shapes(exposures.shape, jnp.shape(value)))

    def log_prob(self, value: Array) -> Array:
        backwards = (self.stop < self.entry) & (self.weights != 0)
        if not is_traced(backwards) and np.any(backwards):
            raise ValueError(f"stop must not be before entry, but it is in rows {listing(np.flatnonzero(backwards))}.")
        return jnp.where(backwards, -jnp.inf, self._log_prob(self._if_counted(value, 0.0)))

    @validate_sample
    def _log_prob(self, value: Array) -> Array:
        return self.log_likelihood(value) - self.weights * gammaln(real(value) + 1)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return jax.random.poisson(key, self.cumulative_hazard(self.stop), self.shape(sample_shape))
