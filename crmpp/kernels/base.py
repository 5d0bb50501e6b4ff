"""What every kernel offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from crmpp.numerics.arrays import Numeric, Shape, real


def matmul(a: Numeric, b: Numeric) -> Array:
    """A matrix product at full precision. A GPU would otherwise round float32 factors to 10 bits."""
    return jnp.matmul(a, b, precision="highest")


class Pieces(NamedTuple):
    """What a kernel is mixed over. `stratum` picks each row's member from a batch of measures.

    Without `weights`, a mixture is left unsummed, with the pieces along its first axis.
    """

    locations: Array
    spread: Array
    weights: Array | None
    stratum: Numeric | None = None
    grid: Shape | None = None

    def by_row(self, array: Array, event_dim: int = 0) -> Array:
        return array if self.stratum is None or array.ndim == 1 + event_dim else array[self.stratum]

    def combine(self, values: Array) -> Array:
        if self.weights is None:
            return jnp.moveaxis(values, -1, 0)
        if self.weights.ndim == 1 and values.shape[-1:] == self.weights.shape:
            return matmul(values, self.weights)
        return (values * self.by_row(self.weights)).sum(-1)


class Kernel(ABC):
    """k(t, y), elementwise. `spread` is the width of the cell around y; kernels with a step average over it."""

    is_smooth = True
    event_dim = 0
    final_trend = 0  # 1 if every mixture ends by rising, and -1 if by falling

    @abstractmethod
    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array: ...

    @abstractmethod
    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        """∫ k(t, y) dt from `low` to `high`."""

    def base(self, low: Numeric, high: Numeric) -> dist.Distribution:
        """A law of locations whose mixtures can take any shape that the kernel allows between `low` and `high`."""
        return dist.Uniform(low - 0.2 * (high - low), high + 0.2 * (high - low))

    def per_piece(self, t: Numeric) -> Array:
        """`t`, with an axis to broadcast against the pieces."""
        return real(t)[..., None]

    def _places(self, pieces: Pieces) -> tuple[Array, Array]:
        return pieces.by_row(pieces.locations, self.event_dim), pieces.by_row(pieces.spread, self.event_dim)

    def mix(self, t: Numeric, pieces: Pieces) -> Array:
        """Σ weight · k(t, y) over the pieces."""
        return pieces.combine(self(self.per_piece(t), *self._places(pieces)))

    def mix_integral(self, low: Numeric, high: Numeric, pieces: Pieces) -> Array:
        """The integral of `mix` from `low` to `high`."""
        return pieces.combine(self.integral(self.per_piece(low), self.per_piece(high), *self._places(pieces)))
