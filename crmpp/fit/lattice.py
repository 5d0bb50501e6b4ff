"""The cells of the default intensity prior: grids of Gaussian bumps of several widths, and the nodes under them."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from crmpp.kernels import Gaussian, Kernel, Product
from crmpp.kernels.tabulated import Separable
from crmpp.models.scales import Scales, Trend
from crmpp.numerics.arrays import Host

# For each level: its bumps' width as a multiple of the narrowest, the gamma shape of a bump's weight, and that of the
# level's share. The first level's weights hardly vary, so it follows the trend.
LEVELS = ((4.0, 100.0, 1.0), (2.2, 0.15, 1.0), (1.0, 0.06, 1.0))
SPACING = 1.5  # between neighbouring bumps, in widths
NODES_PER_WIDTH = 1.4
TREND_SPREAD = 0.6
TREND_DECAY = 1.0
_CELLS_PER_POINT = (0.3, 12.0, 10.0)  # at the narrowest level, by dimension
MOST_CELLS = (300, 8000, 4000)
_FEWEST_CELLS = (30, 200, 300)
_FEWEST_NODES = (200, 48, 12)  # along each axis
_ROUND_UP_TO = 10  # the ratio of the window's sides; from its square on, bumps have the window's own proportions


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


def _proportions(extent: Host, isotropic: bool | None, cells: float) -> Host:
    """The bumps' widths along each axis, up to a common factor. They are continuous in the window's sides."""
    elongation = extent.max() / extent
    if isotropic is None:
        return extent * np.minimum(elongation, np.maximum(_ROUND_UP_TO**2 / elongation, 1))
    # Round bumps stop growing across a strip that is already narrower than one of them.
    return extent * np.minimum(elongation, cells if isotropic else 1)


def place_lattice(bounds: Host, points: int, isotropic: bool | None = None) -> Lattice:
    """More points earn narrower bumps. Centres run one width past each edge, so the prior does not sag there."""
    extent, dimension = np.ptp(bounds, axis=1), len(bounds)
    cells = np.clip(_CELLS_PER_POINT[dimension - 1] * points, _FEWEST_CELLS[dimension - 1], MOST_CELLS[dimension - 1])
    unit = _proportions(extent, isotropic, cells)
    narrowest = (np.prod(extent / unit) / cells) ** (1 / dimension) / SPACING * unit
    widths = [multiple * narrowest for multiple, *_ in LEVELS]

    def centres(width: Host) -> list[Host]:
        counts = np.round((extent / width + 2) / SPACING + 1e-6).astype(int) + 1
        return [
            np.linspace(low - w, high + w, count) for (low, high), w, count in zip(bounds, width, counts, strict=True)
        ]

    counts = np.ceil(np.maximum(NODES_PER_WIDTH * extent / widths[-1], _FEWEST_NODES[dimension - 1]) - 1e-6).astype(int)
    nodes = [np.linspace(*ends, count + 1) for ends, count in zip(bounds, counts, strict=True)]
    return Lattice(widths, [centres(width) for width in widths], nodes)


@jax.jit
def _gaussians(widths: list[Host], centres: list[list[Host]], nodes: list[Host]) -> Separable:
    levels = zip(widths, centres, strict=True)
    return Separable(
        tuple(
            tuple(Gaussian(w)(at[:, None], y) for w, y, at in zip(width, axes, nodes, strict=True))
            for width, axes in levels
        )
    )


def tabulate(lattice: Lattice) -> tuple[Separable, float]:
    """The kernels at the nodes, and the volume per which they are given.

    Their products are most of a gradient's cost, which float32 halves. Its rounding is far below the grid's own error,
    and the unit keeps the values in its range.
    """
    unit = lattice.widths[-1]
    in_units = (
        [w / unit for w in lattice.widths],
        [_over(axes, unit) for axes in lattice.centres],
        _over(lattice.nodes, unit),
    )
    return jax.tree.map(lambda leaf: np.array(leaf, np.float32), _gaussians(*in_units)), float(unit.prod())


def _over(axes: list[Host], unit: Host) -> list[Host]:
    return [axis / length for axis, length in zip(axes, unit, strict=True)]


def _trend(lattice: Lattice) -> Trend:
    """Cosines, down to the shortest wave that the widest bumps can follow, with s.d. falling as frequency rises."""
    extent = np.array([np.ptp(axis) for axis in lattice.nodes])
    waves = [
        np.arange(max(2, int(length / width / 2))) for length, width in zip(extent, lattice.widths[0], strict=True)
    ]

    def cosines(axis: int, centres: Host) -> Host:
        place = np.clip((centres - lattice.nodes[axis][0]) / extent[axis], 0, 1)
        return np.cos(np.pi * place[:, None] * waves[axis]) * np.where(waves[axis] > 0, np.sqrt(2), 1.0)

    lengths = extent / lattice.widths[0]
    frequency = np.linalg.norm(np.array(list(itertools.product(*waves))) * lengths.max() / lengths, axis=1)
    spread = TREND_SPREAD * (1 + frequency / 2) ** -(TREND_DECAY + (len(extent) - 2) / 4) * (frequency > 0)
    bases = tuple(Separable((tuple(itertools.starmap(cosines, enumerate(axes))),)) for axes in lattice.centres)
    return Trend(bases, spread)


def prior_scales(lattice: Lattice, volume: float, counts: Host) -> Scales:
    """Every level has the same flat mean, and together they expect each type's count."""
    areas = [np.prod([y[1] - y[0] for y in axes]) for axes in lattice.centres]
    mean = np.maximum(counts, 1)[..., None] / volume / len(areas) * np.repeat(areas, lattice.sizes)
    _, shapes, level_shapes = zip(*LEVELS, strict=True)
    return Scales(lattice.locations, mean, _trend(lattice), shapes, level_shapes, lattice.sizes)


def _parabolas(points: Host, nodes: list[Host]) -> Iterator[tuple[Host, Host]]:
    """Each point's neighbours, three along each axis, one at a time: the flattened index and the share.

    The shares interpolate the log intensity by a parabola, which is exact under one bump, so some are negative. Linear
    shares would penalise narrow bumps at every point.
    """
    shape = tuple(map(len, nodes))
    position = np.array(
        [np.interp(column, axis, np.arange(len(axis))) for column, axis in zip(points.T, nodes, strict=True)]
    )
    middle = np.clip(np.rint(position).astype(int), 1, np.array(shape)[:, None] - 2)
    past = position - middle
    parabola = {-1: past * (past - 1) / 2, 0: 1 - past**2, 1: past * (past + 1) / 2}
    for steps in itertools.product(parabola, repeat=len(shape)):
        shares = reduce(np.multiply, (parabola[step][axis] for axis, step in enumerate(steps)))
        yield np.ravel_multi_index(middle + np.array(steps)[:, None], shape), shares


def share_to_nodes(points: Host, nodes: list[Host]) -> Host:
    """Counts by node, flattened, with each point shared among its neighbours."""
    size = math.prod(map(len, nodes))
    return sum(np.bincount(neighbours, shares, size) for neighbours, shares in _parabolas(points, nodes))


def stencil(points: Host, nodes: list[Host]) -> tuple[Host, Host]:
    """The points' neighbours and shares, each shaped (neighbour, point)."""
    neighbours, shares = zip(*_parabolas(points, nodes), strict=True)
    return np.array(neighbours, np.int32), np.array(shares)
