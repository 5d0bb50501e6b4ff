"""NumPyro distributions for the jumps and increments of a completely random measure."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from crmpp.levy import Levy
from crmpp.measures.support import decreasing_vector
from crmpp.numerics.arrays import Numeric, Shape, counted, is_traced, positive
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.prefix import prefix_sum


def with_last_axis(levy: Levy) -> Levy:
    """The same intensity, ready to broadcast against a last axis of jumps or cells."""
    return jax.tree.map(lambda leaf: leaf[..., None] if np.ndim(leaf) else leaf, levy)


@partial(jax.jit, static_argnames="shape")
def log_arrivals(key: Array, shape: Shape) -> Array:
    """The logs of the first points of unit Poisson processes, along the first axis."""
    return jnp.log(prefix_sum(-jnp.log(open_uniform(key, shape))))


class LevyDistribution(dist.Distribution):
    """Shapes follow from the parameters, so they stay right when `vmap` adds an axis to those."""

    levy: Levy
    arg_constraints: dict[str, Any] = {}

    def _finish(self, event_shape: Shape, validate_args: bool | None) -> None:
        if not isinstance(self.levy, Levy):
            raise TypeError(f"levy must be an intensity from crmpp.levy, but got {self.levy!r}.")
        super().__init__(self.batch_shape, event_shape, validate_args=validate_args)

    @property
    def has_rsample(self) -> bool:
        return True


class FergusonKlass(LevyDistribution):
    """The `num_jumps` largest jumps of `levy`, decreasing, each held as x.

    With tail N, the log density is Σ log ρ(x_k) - N(x_K).
    """

    support = decreasing_vector
    pytree_data_fields = ("levy",)

    def __init__(self, levy: Levy, num_jumps: int, *, validate_args: bool | None = None) -> None:
        self.levy = levy
        self._finish((counted("num_jumps", num_jumps),), validate_args)

    @property
    def batch_shape(self) -> Shape:
        return self.levy.batch_shape

    @property
    def num_jumps(self) -> int:
        return self.event_shape[0]

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        x = self.levy.inverse_log_tail(log_arrivals(key, (self.num_jumps, *sample_shape, *self.batch_shape)))
        # Neighbours can be closer than float32's error in finding them.
        return jnp.moveaxis(x if x.dtype == jnp.float64 else jax.lax.cummin(x, 0), 0, -1)

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return with_last_axis(self.levy).log_density(value).sum(-1) - jnp.exp(self.levy.log_tail(value[..., -1]))


class FixedJump(LevyDistribution):
    """A jump, held as x, with density ∝ v^count ρ(v). For a posterior jump pass `levy.tilt(...)`."""

    support = constraints.real
    pytree_data_fields = ("levy", "count")

    def __init__(self, levy: Levy, count: Numeric, *, validate_args: bool | None = None) -> None:
        self.levy, self.count = levy, positive("count", count)
        self._finish((), validate_args)
        if not is_traced(levy, count):
            log_normaliser = levy.log_moment(self.count)
            if not is_traced(log_normaliser) and not jnp.isfinite(log_normaliser).all():
                raise ValueError("v^count ρ(v) has no finite integral: raise count above the discount, or tilt levy.")

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.levy.batch_shape, jnp.shape(self.count))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.levy.sample_fixed_jump(key, self.count, (*sample_shape, *self.batch_shape))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self.levy.log_density(value) + self.count * self.levy.log_jump(value) - self.levy.log_moment(self.count)


class Increments(LevyDistribution):
    """The logs of the measure of disjoint cells, whose base probabilities lie along the last axis of `cell_probs`.

    For an intensity on (0, 1) the measure is Z, the sum of -log(1 - v). With `per_cell`, the last batch axis of `levy`
    runs over the cells too, for an intensity that depends on location.
    """

    support = constraints.real_vector
    pytree_data_fields = ("levy", "cell_probs")
    pytree_aux_fields = ("per_cell",)

    def __init__(
        self, levy: Levy, cell_probs: Numeric, *, per_cell: bool = False, validate_args: bool | None = None
    ) -> None:
        self.levy, self.cell_probs, self.per_cell = levy, positive("cell_probs", cell_probs), per_cell
        if np.ndim(self.cell_probs) == 0:
            raise ValueError("cell_probs needs a last axis with one probability for each cell.")
        self._finish(np.shape(self.cell_probs)[-1:], validate_args)

    @property
    def batch_shape(self) -> Shape:
        own = self.levy.batch_shape
        return jnp.broadcast_shapes(own[:-1] if self.per_cell else own, jnp.shape(self.cell_probs)[:-1])

    @property
    def cells(self) -> Levy:
        """The intensity of the jumps that fall in each cell."""
        return (self.levy if self.per_cell else with_last_axis(self.levy)).scale(self.cell_probs)

    @property
    def has_rsample(self) -> bool:
        return self.levy.has_differentiable_total

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.cells.sample_log_total(key, self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self.cells.log_total_density(value).sum(-1)
