"""Kernels on several axes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from crmpp.kernels.base import Kernel, Pieces
from crmpp.numerics.arrays import Numeric, pytree, real


@pytree
class Product(Kernel):
    """Π k_j(t_j, y_j), with one kernel for each position along the last axis: time and a mark, or space."""

    factors: tuple[Kernel, ...]
    event_dim = 1

    def __init__(self, *factors: Kernel) -> None:
        self.factors = factors

    def _axes(self, *arrays: Numeric) -> list[tuple[Array, ...]]:
        size = len(self.factors)
        if any(jnp.shape(a)[-1:] not in ((), (1,), (size,)) for a in arrays):
            raise ValueError(f"A product of {size} kernels needs points and locations with a last axis of that length.")
        full = [jnp.broadcast_to(real(a), (*jnp.shape(a)[:-1], size)) for a in arrays]
        return [tuple(a[..., axis] for a in full) for axis in range(size)]

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return real(math.prod(k(*axis) for k, axis in zip(self.factors, self._axes(t, y, spread), strict=True)))

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        axes = self._axes(low, high, y, spread)
        return real(math.prod(k.integral(*axis) for k, axis in zip(self.factors, axes, strict=True)))

    def per_piece(self, t: Numeric) -> Array:
        return real(t)[..., None, :]

    def _mix_by_axis(self, value: Callable[..., Array], pieces: Pieces, *points: Numeric) -> Array | None:
        """On a grid, each factor need only be evaluated along its own axis. None if the pieces or factors forbid it."""
        grid, weights = pieces.grid, pieces.weights
        if grid is None or weights is None or pieces.locations.ndim > 2 or any(map(jnp.ndim, jax.tree.leaves(self))):
            return None
        weights = pieces.by_row(weights)
        operands = [weights.reshape(*weights.shape[:-1], *grid), [..., *range(len(grid))]]
        places = self._axes(pieces.locations, pieces.spread)
        for axis, at in enumerate(self._axes(*map(self.per_piece, points))):
            line = slice(0, math.prod(grid[axis:]), math.prod(grid[axis + 1 :]))
            operands += [value(self.factors[axis], *at, *(part[line] for part in places[axis])), [..., axis]]
        return jnp.einsum(*operands, [...], precision="highest")

    def mix(self, t: Numeric, pieces: Pieces) -> Array:
        mixed = self._mix_by_axis(lambda kernel, *where: kernel(*where), pieces, t)
        return super().mix(t, pieces) if mixed is None else mixed

    def mix_integral(self, low: Numeric, high: Numeric, pieces: Pieces) -> Array:
        mixed = self._mix_by_axis(lambda kernel, *where: kernel.integral(*where), pieces, low, high)
        return super().mix_integral(low, high, pieces) if mixed is None else mixed
