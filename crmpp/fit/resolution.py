"""The accuracy rule for a measure's size: whether its cells are fine enough, or its series long enough."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crmpp.kernels import Kernel, Product
from crmpp.numerics.arrays import Host, leading
from crmpp.results.mixtures import MixtureDraws

# The L¹ distance between the kernels at a cell's two edges, over their mass. It is 0.4 for a Gaussian kernel in cells
# half a bandwidth wide, which move means and s.d.s by 0.03 s.d. A kernel with a step is held to less, since the data
# can place its step precisely.
MOST_BLUR = 0.42
MOST_STEP_BLUR = 0.12
_MOST_EVENTS_IN_LAST_ATOM = 0.25


@jax.jit
def _blur(kernel: Kernel, locations: Array, widths: Array, weights: Array, ends: Array) -> Array:
    edges = ends[0] + (ends[1] - ends[0]) * leading(np.linspace(0, 1, 257), 1)
    left, right = (kernel.integral(edges[:-1], edges[1:], locations + side * widths / 2) for side in (-1, 1))
    return 2 * jnp.abs(left - right).sum(0) @ weights / ((left + right).sum(0) @ weights)


def blurs(kernel: Kernel, locations: Host, widths: Host, weights: Host, box: Host) -> Host:
    """For each axis, how coarse the cells are against what the accuracy rule allows: up to 1 passes."""
    factors = kernel.factors if isinstance(kernel, Product) else (kernel,)
    locations, widths = (np.array(part).reshape(len(weights), -1) for part in (locations, widths))
    with jax.enable_x64(True):
        found = [
            _blur(jax.tree.map(np.array, k), locations[:, a], widths[:, a], np.array(weights), np.array(box[a]))
            for a, k in enumerate(factors)
        ]
    return np.array(
        [float(blur) / (MOST_BLUR if k.is_smooth else MOST_STEP_BLUR) for blur, k in zip(found, factors, strict=True)]
    )


def coarseness(mixture: MixtureDraws, box: Host) -> Host:
    """`blurs` for the median of some draws."""
    some = [mixture.subset(slice(draw, draw + 1)) for draw in np.linspace(0, len(mixture) - 1, 9).astype(int)]
    parts = [
        jax.tree.map(lambda leaf: leaf[0], (each.kernel, each.locations, each.widths, np.exp(each.log_weights)))
        for each in some
    ]
    return np.median([blurs(k, y, widths, weights, box) for k, y, widths, weights in parts], 0)


def _inaccuracies(mixture: MixtureDraws, box: Host, events: float) -> list[str]:
    is_cell = (mixture.widths[0].reshape(mixture.log_weights.shape[1], -1) > 0).any(1)
    if is_cell.all():
        factor = coarseness(mixture, box).max()
        return (
            [f"the cells are too coarse for this kernel; use {factor:.1f} times as many along each axis"]
            if factor > 1.1
            else []
        )
    if not is_cell.any():
        return []
    weights = np.exp(mixture.log_weights - mixture.log_weights.max(1, keepdims=True))
    smallest = np.median(weights[:, ~is_cell].min(1) / weights.sum(1))
    return (
        ["the series is too short, as its last atom still explains events; raise num_jumps"]
        if smallest * events > _MOST_EVENTS_IN_LAST_ATOM
        else []
    )


def inaccuracies(mixtures: list[MixtureDraws], box: Host, events: float) -> list[str]:
    """What a fit should say if its measures are too small for the accuracy rule."""
    return sorted({text for each in mixtures[:8] for text in _inaccuracies(each, box, events / len(mixtures))})[:1]
