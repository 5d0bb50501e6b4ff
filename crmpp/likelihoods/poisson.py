"""Poisson point patterns whose intensity is a kernel mixture."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crmpp.kernels import Kernel, Product
from crmpp.kernels.base import Pieces
from crmpp.levy.local import as_pytree
from crmpp.likelihoods.intensity import IntensityLaw, check_mixture
from crmpp.likelihoods.placement import padded_points, place_in_kernel
from crmpp.measures.measure import Measure
from crmpp.numerics.arrays import Host, Numeric, Shape, counted, is_traced, padded, positive, real
from crmpp.numerics.distribution import WholeSampleLaw
from crmpp.numerics.loops import anywhere, open_uniform
from crmpp.observations.checks import Problem, refuse
from crmpp.observations.window import Window

_PLACEMENT_ROUNDS = 2000
_RISK_MARGIN = 0.5  # how far log_risk may rise between the window's nodes without biasing draws


def pad_pattern(points: Any, max_points: int) -> Host:
    """`points`, followed by rows of NaN, as the value of a point process."""
    points = np.asarray(points, float)
    if len(points) > max_points:
        raise ValueError(f"There are {len(points)} points, so max_points must be at least that, not {max_points}.")
    return padded(points, max_points, np.nan)


def finish_pattern(points: Array, count: Array, event_dim: int) -> Array:
    """Keep the first `count` points. A count that does not fit makes every point infinite."""
    capacity, count = points.shape[-event_dim], count.reshape(count.shape + (1,) * event_dim)
    index = jnp.arange(capacity).reshape((capacity,) + (1,) * (event_dim - 1))
    return jnp.where(count > capacity, jnp.inf, jnp.where(index < count, points, jnp.nan))


class PoissonProcess(IntensityLaw, WholeSampleLaw):
    """Points with intensity λ(x) = exposure · exp(log_risk(x)) ∫ kernel(x, y) measure(dy) in `window`.

    `log_prob` is Σ log λ(x) - ∫ λ. A value has `max_points` rows, of which the unused ones are NaN; see `pad_pattern`.
    A draw with too many points is all inf, and its `log_prob` is NaN. A batch of measures gives a batch of patterns.

    Args:
        kernel: A `kernels.Product` in two or three dimensions.
        window: A `crmpp.Window`, or what makes one.
        exposure: The length of observation, or the number of pooled replicates.
        log_risk: A function from an array of points to their log-linear covariate effect.
    """

    pytree_data_fields = ("kernel", "measure", "window", "exposure", "log_risk")
    row_advice = "Rows of NaN are not points. To leave part of the region out, give a smaller window."

    def __init__(
        self,
        kernel: Kernel,
        measure: Measure,
        window: Any,
        max_points: int,
        *,
        exposure: Numeric = 1.0,
        log_risk: Callable[[Array], Array] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        check_mixture(kernel, measure)
        self.kernel, self.measure, self.log_risk = kernel, measure, as_pytree(log_risk)
        self.window = window if isinstance(window, Window) else Window(window)
        self.exposure = positive("exposure", exposure)
        axes = (len(kernel.factors),) if isinstance(kernel, Product) else ()
        if (axes or (1,)) != (self.window.dimension,):
            raise ValueError(f"The window has {self.window.dimension} axes, so it needs a kernel for each.")
        super().__init__(self.batch_shape, (counted("max_points", max_points), *axes), validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.measure.batch_shape, jnp.shape(self.exposure))

    @property
    def support(self) -> Any:
        return padded_points(self.event_dim)

    def _as_rows(self, points: Numeric) -> Array:
        return real(points) if self.kernel.event_dim else real(points)[..., None]

    def _as_points(self, rows: Numeric) -> Array:
        return real(rows) if self.kernel.event_dim else real(rows)[..., 0]

    def _risk(self, points: Array) -> Array:
        return real(1.0) if self.log_risk is None else jnp.exp(self.log_risk(points))

    def _intensity(self, points: Array, pieces: Pieces) -> Array:
        axis = -2 - self.kernel.event_dim
        y, spread = (jnp.expand_dims(part, axis) if part.ndim >= -axis else part for part in pieces[:2])
        weights = pieces.weights if pieces.weights is None or pieces.weights.ndim == 1 else pieces.weights[..., None, :]
        mixed = self.kernel.mix(points, Pieces(y, spread, weights, grid=pieces.grid))
        return real(self.exposure)[..., None] * self._risk(points) * mixed

    def intensity(self, points: Numeric) -> Array:
        """λ at `points`, along a last axis."""
        return self._intensity(real(points), self.pieces)

    def counts(self, value: Array) -> Array:
        present = real(~jnp.isnan(self._as_rows(value)).all(-1))
        return jnp.broadcast_to(present, jnp.broadcast_shapes(present.shape, (*self.batch_shape, 1)))

    def rates(self, value: Array, pieces: Pieces) -> Array:
        rows = self._as_rows(value)
        return self._intensity(self._as_points(jnp.where(jnp.isnan(rows), self.window.nodes[0], rows)), pieces)

    def exposures(self, value: Array, pieces: Pieces) -> Array:
        batch = jnp.broadcast_shapes(jnp.shape(value)[: jnp.ndim(value) - self.event_dim], self.batch_shape)
        if self.log_risk is None and self.window.segments is None:
            low, high = (
                self._as_points(jnp.broadcast_to(end, (*batch, len(end)))) for end in real(self.window.bounds).T
            )
            return self.exposure * self.kernel.mix_integral(low, high, pieces)
        nodes = real(self.window.nodes).reshape((1,) * len(batch) + self.window.nodes.shape)
        total = (self._intensity(self._as_points(nodes), pieces) * self.window.volumes).sum(-1)
        return total * jnp.ones(batch)

    def log_prob(self, value: Array) -> Array:
        rows = self._as_rows(value)
        outside = ~(self.window.contains(rows) | jnp.isnan(rows).all(-1))
        overflowed = jnp.isinf(rows).all((-2, -1))
        if not is_traced(outside) and not overflowed.any():
            advice = "The window must be the whole region that was searched."
            refuse([Problem(np.asarray(outside).ravel(), "A point is outside the window", advice)])
        return jnp.where(overflowed, jnp.nan, jnp.where(outside.any(-1), -jnp.inf, self.log_likelihood(value)))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return _sample_pattern(self, key, (*sample_shape, *self.batch_shape))


@jax.jit(static_argnames="shape")
def _sample_pattern(law: PoissonProcess, key: Array, shape: Shape) -> Array:
    """Points are drawn from the mixture on the bounding box, and thinned by the polygon and the covariates."""
    count_key, place_key = jax.random.split(key)
    slots, pieces, bounds = (*shape, law.event_shape[0]), law.pieces, real(law.window.bounds)
    factors = law.kernel.factors if isinstance(law.kernel, Product) else (law.kernel,)
    y, spread = (law._as_rows(part)[..., None, :, :] for part in pieces[:2])
    in_box = law.kernel.integral(
        law._as_points(bounds[:, 0]), law._as_points(bounds[:, 1]), pieces.locations, pieces.spread
    )
    cumulative = jnp.cumsum(in_box * real(pieces.weights), -1)[..., None, :]
    ceiling = law._risk(law._as_points(law.window.nodes)).max() * (
        1.0 if law.log_risk is None else np.exp(_RISK_MARGIN)
    )

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, round_ = state
        keys = jax.random.split(jax.random.fold_in(place_key, round_), len(factors) + 1)
        pick, thinning = open_uniform(keys[-1], (2, *slots))
        chosen = (cumulative[..., :-1] < (pick * cumulative[..., -1])[..., None]).sum(-1)
        new = jnp.stack(
            [place_in_kernel(keys[a], k, y[..., a], spread[..., a], chosen, *bounds[a]) for a, k in enumerate(factors)],
            -1,
        )
        kept = law.window.contains(new) & (thinning * ceiling < law._risk(law._as_points(new)))
        return jnp.where(jnp.isinf(rows) & kept[..., None], new, rows), round_ + 1

    start = jnp.full((*slots, len(factors)), jnp.inf, bounds.dtype), jnp.uint32(0)
    rows, _ = lax.while_loop(lambda s: anywhere(jnp.isinf(s[0])) & (s[1] < _PLACEMENT_ROUNDS), attempt, start)
    count = jax.random.poisson(count_key, law.exposures(law._as_points(rows), pieces), shape)
    return finish_pattern(law._as_points(rows), count, law.event_dim)
