"""Kernels on several axes."""

import math

import jax.numpy as jnp
from jax import Array

from crmpp.kernels.base import Kernel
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
