"""The cells of the default intensity prior: grids of Gaussian bumps of several widths, and the nodes under them."""

import itertools
import math
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from crmpp.kernels import Gaussian, Kernel, Product
from crmpp.kernels.tabulated import Separable
from crmpp.models.scales import Scales
from crmpp.numerics.arrays import Host, bucket

SPACING = 1.5  # between neighbouring bumps, in widths
WIDEST = 0.25  # as a share of the window's longest side
LEVEL_RATIO = 2.3
MOST_CELLS = 3600
CELLS_PER_POINT = {1: 0.25, 2: 6.0, 3: 6.0}
NODES_PER_WIDTH = 1.4
SHAPES = (0.5, 0.15)  # of a bump's weight, at the widest and the narrowest level
LEVEL_SHAPE = 0.5
TERMS = 0
AMP = 0.5
DECAY = 1.0
_CONSTANT_WIDTH = 30.0
_MOST_ASPECT = 10  # beyond it, the axes are taken to be in different units


class Lattice(NamedTuple):
    """For each level, the bumps' width and centres along each axis."""

    widths: list[Host]
    centres: list[list[Host]]
    nodes: list[Host]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(math.prod(map(len, axes)) for axes in self.centres)

    @property
    def locations(self) -> Host:
        grids = np.concatenate([list(itertools.product(*axes)) for axes in self.centres])
        return grids if len(self.nodes) > 1 else grids[:, 0]

    @property
    def kernel(self) -> Kernel:
        axes = [Gaussian(width) for width in np.repeat(self.widths, self.sizes, 0).T]
        return Product(*axes) if len(axes) > 1 else axes[0]


def place_lattice(bounds: Host, points: int, refinement: int = 1) -> Lattice:
    """More points earn narrower bumps. Centres run one width past each edge, so the prior does not sag there."""
    extent, dimension = np.ptp(bounds, axis=1), len(bounds)
    unit = np.full(dimension, extent.max()) if extent.max() <= _MOST_ASPECT * extent.min() else extent
    cells = np.clip(CELLS_PER_POINT[dimension] * bucket(points, steps=2), 30, MOST_CELLS if dimension > 1 else 300)
    narrowest = min((np.prod(extent / unit) / cells) ** (1 / dimension) / SPACING, WIDEST / 2)
    levels = 1 + max(1, round(math.log(WIDEST / narrowest, LEVEL_RATIO)))
    widths = [share * unit for share in np.geomspace(WIDEST, narrowest, levels)]

    def centres(width: Host) -> list[Host]:
        counts = np.round((extent / width + 2) / SPACING + 1e-6).astype(int) + 1
        return [np.linspace(low - w, high + w, count) for (low, high), w, count in zip(bounds, width, counts, strict=True)]

    counts = np.ceil(np.maximum(NODES_PER_WIDTH * extent / widths[-1], (200, 48, 12)[dimension - 1]) - 1e-6).astype(int) * refinement
    nodes = [np.linspace(*ends, count + 1) for ends, count in zip(bounds, counts, strict=True)]
    return Lattice([_CONSTANT_WIDTH * unit, *widths], [list(bounds.mean(1)[:, None]), *map(centres, widths)], nodes)


@jax.jit
def _gaussians(widths: list[Host], centres: list[list[Host]], nodes: list[Host]) -> Separable:
    levels = zip(widths, centres, strict=True)
    return Separable(tuple(tuple(Gaussian(w)(at[:, None], y) for w, y, at in zip(width, axes, nodes, strict=True)) for width, axes in levels))


def tabulate(lattice: Lattice) -> Separable:
    return jax.tree.map(np.array, _gaussians(*jax.tree.map(np.array, tuple(lattice))))


def _trend(lattice):
    if not TERMS: return None
    low, high = np.array([[a[0], a[-1]] for a in lattice.nodes]).T
    f = np.array(list(itertools.product(range(14), repeat=len(low))))[1:]
    k = np.linalg.norm(f / (high - low) * (high - low).max(), axis=1)
    o = np.argsort(k)[:TERMS]
    y = np.clip((lattice.locations.reshape(-1, len(low)) - low) / (high - low), 0, 1)
    b = np.cos(np.pi * f[o][:, None] * y).prod(-1) * (AMP * (1 + k[o] / 2) ** -DECAY * 2 ** ((f[o] > 0).sum(1) / 2))[:, None]
    b[:, 0] = 0
    return b


def prior_scales(lattice: Lattice, volume: float, counts: Host) -> Scales:
    """Every level has the same flat mean, and together they expect each type's count."""
    areas = [np.prod(np.sqrt(2 * np.pi) * lattice.widths[0]), *(np.prod([y[1] - y[0] for y in axes]) for axes in lattice.centres[1:])]
    height = np.maximum(counts, 1)[..., None] / volume / len(areas)
    shapes = (2.0, *np.geomspace(*SHAPES, len(areas) - 1).tolist())
    return Scales(lattice.locations, height * np.repeat(areas, lattice.sizes), _trend(lattice), shapes, (LEVEL_SHAPE,) * len(areas), lattice.sizes)


def share_to_nodes(points: Host, nodes: list[Host]) -> Host:
    """Counts by node, flattened, with each point shared among the corners of its cell."""
    shape = tuple(map(len, nodes))
    position = np.column_stack([np.interp(column, axis, np.arange(len(axis))) for column, axis in zip(points.T, nodes, strict=True)])
    corner, counts = np.minimum(position.astype(int), np.array(shape) - 2), np.zeros(math.prod(shape))
    for offset in itertools.product((0, 1), repeat=len(shape)):
        shares = reduce(np.multiply, (1 - np.abs(position - corner - offset)).T)
        counts += np.bincount(np.ravel_multi_index((corner + offset).T, shape), shares, len(counts))
    return counts
