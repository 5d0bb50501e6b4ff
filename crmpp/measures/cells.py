"""Cutting a base distribution into cells."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from crmpp.numerics.arrays import Numeric, Shape, counted, leading, real
from crmpp.numerics.laws import quantile, unwrapped

MOST_CELLS = 2**22


class Cells(NamedTuple):
    """Each cell's centre, its width along each axis (0 for a point) and its base probability."""

    locations: Numeric
    widths: Numeric
    probs: Numeric


def is_discrete(base: dist.Distribution) -> bool:
    return bool(base.support.is_discrete)


def _equal_shares(law: dist.Distribution, levels: Array, half_share: Numeric) -> tuple[Array, Array]:
    """Centres and widths from each cell's own quartiles, which are finite even for the outermost cells."""
    low, high = quantile(law, jnp.stack([levels - half_share / 2, levels + half_share / 2]))
    return (low + high) / 2, 2 * (high - low)


def cut(base: dist.Distribution, num_cells: int | tuple[int, ...] | None) -> Cells:
    """Cells of equal probability, `num_cells` along each axis; for a discrete base, its support points.

    The axis of cells comes after the base's batch axes and before its event axis.
    """
    batch = len(base.batch_shape)
    if is_discrete(base):
        if not base.has_enumerate_support or base.event_dim:
            raise ValueError("A discrete base must have a finite support. Otherwise pass num_jumps=.")
        points = base.enumerate_support()
        probs = jnp.moveaxis(jnp.exp(base.log_prob(points)), 0, -1)
        return Cells(jnp.moveaxis(points, 0, -1), jnp.zeros_like(probs), probs)
    dimension = math.prod(base.event_shape)
    sizes = num_cells if isinstance(num_cells, tuple) else (num_cells,) * dimension
    counts = np.array([counted("num_cells", size) for size in sizes])
    if len(counts) != dimension or base.event_dim > 1 or math.prod(map(int, counts)) > MOST_CELLS:
        raise ValueError(
            f"num_cells must give one count for each of the base's {dimension} axes, and at most "
            f"{MOST_CELLS} cells in all, but got {num_cells}."
        )
    levels = (np.indices(counts).reshape(dimension, -1).T + 0.5) / counts
    levels = leading(levels if base.event_dim else levels[:, 0], batch + base.event_dim)
    half_share, inner = real(0.5 / counts).reshape(base.event_shape), unwrapped(base)
    if isinstance(inner, dist.MultivariateNormal):
        standard, widths = _equal_shares(dist.Normal(), levels, half_share)
        centres = inner.loc + (inner.scale_tril @ standard[..., None])[..., 0]
        widths = widths * jnp.diagonal(inner.scale_tril, axis1=-2, axis2=-1)
    elif inner.event_dim == 0:
        centres, widths = _equal_shares(inner, levels, half_share)
    else:
        raise ValueError(
            f"Cells need a base with independent axes or a MultivariateNormal. For a "
            f"{type(inner).__name__}, pass num_jumps= instead."
        )
    centres, widths = (
        jnp.moveaxis(jnp.broadcast_to(part, (len(levels), *base.shape())), 0, batch) for part in (centres, widths)
    )
    return Cells(centres, widths, np.full(len(levels), 1 / len(levels)))


def grid_of(base: dist.Distribution | Cells, num_cells: int | tuple[int, ...] | None) -> Shape | None:
    """The number of cells along each axis, if `cut` lays them out as one rectangular grid on several axes."""
    if (
        isinstance(base, Cells)
        or num_cells is None
        or base.batch_shape
        or not base.event_dim
        or unwrapped(base).event_dim
    ):
        return None
    return tuple(map(int, np.broadcast_to(num_cells, base.event_shape)))


def coarse_cells(base: dist.Distribution, about: int) -> Cells:
    """Some `about` cells that cover any base, to spread a remainder over or to integrate against."""
    inner = unwrapped(base)
    has_axes = base.event_shape in ((), (1,), (2,), (3,)) and (
        inner.event_dim == 0 or isinstance(inner, dist.MultivariateNormal)
    )
    if base.has_enumerate_support if is_discrete(base) else has_axes:
        return cut(base, math.ceil(about ** (1 / math.prod(base.event_shape))))
    points = jnp.moveaxis(base.sample(jax.random.key(0), (about,)), 0, len(base.batch_shape))
    return Cells(points, jnp.zeros(points.shape), np.full(about, 1 / about))
