"""Draws of a kernel mixture, and its value and integral at any points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from crmpp.kernels.base import Kernel, Pieces
from crmpp.measures.measure import Measure
from crmpp.numerics.arrays import Host, bucket, replaced

_VALUES_PER_CALL = 2**22


def shared_if_equal(draws: Host) -> Host:
    """One row in place of many equal ones."""
    return draws[:1] if (draws == draws[:1]).all() else draws


def fixed_mixture(kernel: Kernel, locations: Host, log_weights: Host) -> tuple[Kernel, Measure]:
    """Draws of a kernel and a measure in which only the weights vary."""
    parts = {"locations": locations[None], "log_weights": log_weights, "widths": np.zeros((1, *locations.shape))}
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], kernel), replaced(
        object.__new__(Measure), **parts, event_dim=kernel.event_dim
    )


def _values(kernel: Kernel, pieces: Pieces, points: Array) -> Array:
    return kernel.mix(points, pieces)


def _integrals(kernel: Kernel, pieces: Pieces, limits: Array) -> Array:
    return kernel.mix_integral(limits[:, 0], limits[:, 1], pieces)


@partial(jax.jit, static_argnums=0)
def _over_draws(function: Callable[..., Array], drawn: Any, points: Array) -> Array:
    axes = jax.tree.map(lambda leaf: 0 if len(leaf) > 1 else None, drawn)
    lean = jax.tree.map(lambda leaf: leaf if len(leaf) > 1 else leaf[0], drawn)
    return jax.vmap(lambda each: function(*each, points), (axes,), axis_size=max(map(len, jax.tree.leaves(drawn))))(
        lean
    )


@dataclass
class MixtureDraws:
    """Draws lie along the first axis of every array and kernel parameter; it has length 1 where they all agree."""

    kernel: Kernel
    locations: Host
    widths: Host
    log_weights: Host

    @classmethod
    def of_members(cls, kernel: Kernel, measure: Measure) -> list[Self]:
        """One for each member of a batch of measures, given draws of both."""
        batch = measure.log_weights.shape[1:-1]

        def member(array: Any, index: tuple[int, ...], tail: int) -> Host:
            array = shared_if_equal(np.asarray(array, float))
            if array.ndim <= 1 + tail:
                return array
            lined_up = array.reshape(len(array), *(1,) * (len(batch) + tail + 1 - array.ndim), *array.shape[1:])
            return np.broadcast_to(lined_up, (len(array), *batch, *array.shape[-tail:]))[:, *index]

        places = 1 + measure.event_dim
        return [
            cls(jax.tree.map(partial(member, index=index, tail=1), kernel), member(measure.locations, index, places),
                member(measure.widths, index, places), np.asarray(measure.log_weights, float)[:, *index])
            for index in np.ndindex(batch)
        ]  # fmt: skip

    def __len__(self) -> int:
        return len(self.log_weights)

    def subset(self, draws: slice | Host) -> Self:
        parts = self.kernel, self.locations, self.widths, self.log_weights
        return type(self)(*jax.tree.map(lambda leaf: leaf[draws] if len(leaf) > 1 else leaf, parts))

    def drawn(self, factors: Host | float = 1.0) -> tuple[Kernel, Pieces]:
        return self.kernel, Pieces(self.locations, self.widths, np.exp(self.log_weights) * factors)

    def _evaluate(self, function: Callable[..., Array], points: Host, factors: Host | float = 1.0) -> Host:
        pieces, (kernel, drawn) = self.log_weights.shape[1], self.drawn(factors)
        weights = drawn.weights
        # Where only the weights vary, the kernels are evaluated once, and that code serves any number of draws.
        is_fixed = all(len(leaf) == 1 for leaf in jax.tree.leaves((kernel, drawn[:2])))
        drawn, copies = (drawn._replace(weights=None), 1) if is_fixed else (drawn, len(self))
        size = bucket(min(len(points), max(1, _VALUES_PER_CALL // pieces // copies)), least=16, steps=1)
        result = np.empty((len(self), len(points)))
        with jax.enable_x64(True):
            arguments = jax.device_put(jax.tree.map(np.array, (kernel, drawn)))
            for start in range(0, len(points), size):
                some = points[np.minimum(np.arange(start, start + size), len(points) - 1)]
                values = np.asarray(_over_draws(function, arguments, some))[..., : len(points) - start]
                result[:, start : start + size] = weights @ values[0] if is_fixed else values
        return result

    def values(self, points: Host, factors: Host | float = 1.0) -> Host:
        return self._evaluate(_values, points, factors)

    def integrals(self, low: Host | float, high: Host, factors: Host | float = 1.0) -> Host:
        return self._evaluate(_integrals, np.stack(np.broadcast_arrays(low, high), 1), factors)
