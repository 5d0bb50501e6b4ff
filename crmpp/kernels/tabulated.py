"""Kernels evaluated once, on a grid of nodes, for fits whose cells and kernel are fixed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crmpp.kernels.base import Kernel, Pieces, matmul
from crmpp.numerics.arrays import Host, Numeric, pytree, real


@pytree
class Tabulated(Kernel):
    """Tables of shape (nodes, cells), interpolated linearly. Times are given as fractional node numbers."""

    values: Numeric
    integrals: Numeric

    @staticmethod
    def _interpolate(table: Array, position: Numeric, *columns: Numeric) -> Array:
        position = jnp.clip(real(position), 0, len(table) - 1)
        node = jnp.minimum(position.astype(jnp.int32), len(table) - 2)
        # One gather of pairs, whose transpose is one scatter.
        pairs = jnp.stack([table[:-1], table[1:]], -1)[node, *columns]
        share = (position - node).reshape(position.shape + (1,) * (table.ndim - 1 - len(columns)))
        return (pairs * jnp.stack([1 - share, share], -1)).sum(-1)

    def __call__(self, t: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        return self._interpolate(real(self.values), real(t)[..., 0])

    def integral(self, low: Numeric, high: Numeric, y: Numeric, spread: Numeric = 0.0) -> Array:
        table = real(self.integrals)
        return self._interpolate(table, real(high)[..., 0]) - self._interpolate(table, real(low)[..., 0])

    def _mixed(self, table: Numeric, pieces: Pieces) -> tuple[Array, tuple[Numeric, ...]]:
        assert pieces.weights is not None
        return matmul(table, pieces.weights.T), () if pieces.stratum is None else (pieces.stratum,)

    def mix(self, t: Numeric, pieces: Pieces) -> Array:
        if pieces.weights is None:
            return super().mix(t, pieces)
        table, columns = self._mixed(self.values, pieces)
        return self._interpolate(table, t, *columns)

    def mix_integral(self, low: Numeric, high: Numeric, pieces: Pieces) -> Array:
        if pieces.weights is None:
            return super().mix_integral(low, high, pieces)
        table, columns = self._mixed(self.integrals, pieces)
        return self._interpolate(table, high, *columns) - self._interpolate(table, low, *columns)


def _along(grid: Array, matrix: Numeric, axis: int) -> Array:
    return jnp.moveaxis(jnp.tensordot(grid, matrix, (axis, 1), precision="highest"), -1, axis)


@pytree
class Separable:
    """Product kernels on grids of cells, one grid for each level, evaluated on a common grid of nodes.

    `factors[level][axis]` has shape (nodes, cells) for that axis. Cells are numbered level by level, row-major.
    The products are taken in the factors' precision.
    """

    factors: tuple[tuple[Numeric, ...], ...]

    def mix(self, weights: Array) -> Array:
        """The mixture at every node, flattened, for weights along the last axis."""
        parts, batch = [], weights.shape[:-1]
        shapes = [tuple(jnp.shape(matrix)[1] for matrix in matrices) for matrices in self.factors]
        # Along the axis with the fewest cells, all the levels go through one product.
        shared = int(np.argmin(np.sum(shapes, 0)))
        levels = jax.lax.split(
            weights.astype(jnp.result_type(self.factors[0][0])), list(map(math.prod, shapes)), len(batch)
        )
        for matrices, shape, level in zip(self.factors, shapes, levels, strict=True):
            grid = level.reshape(*batch, *shape)
            for axis, matrix in enumerate(matrices):
                grid = grid if axis == shared else _along(grid, matrix, len(batch) + axis)
            parts.append(grid)
        joined = jnp.concatenate([matrices[shared] for matrices in self.factors], 1)
        mixed = _along(jnp.concatenate(parts, len(batch) + shared), joined, len(batch) + shared)
        return mixed.reshape(*batch, -1).astype(weights.dtype)

    def transposed(self, values: Host) -> Host:
        """Σ over the nodes of values · kernel, for each cell."""
        cells = sum(math.prod(jnp.shape(matrix)[1] for matrix in matrices) for matrices in self.factors)
        return np.array(_transposed(np.ones(cells), self, values))


_transposed = jax.jit(jax.grad(lambda weights, design, values: design.mix(weights) @ values))
