"""Where a point pattern was observed: an interval, a box, or a polygon with holes."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import shapely
from jax import Array

from crmpp.numerics.arrays import Host, Numeric, counted, pytree, real

_EDGE_TOLERANCE = 1e-9
_BLOCK = 16


def polygonal(geometry: Any) -> Any:
    """The parts of a geometry that have area. Repairs and intersections leave lines and points beside them."""
    if isinstance(geometry, shapely.Polygon | shapely.MultiPolygon):
        return geometry
    members = geometry.geoms if isinstance(geometry, shapely.GeometryCollection) else []
    parts = [part for part in map(polygonal, members) if not part.is_empty]
    return shapely.union_all(parts) if parts else shapely.Polygon()


def read_region(region: Any) -> tuple[Host, Any]:
    """The bounding box, shaped (axes, 2), and the polygon if there is one."""
    if isinstance(region, shapely.Geometry):
        if not region.is_valid:
            raise ValueError(
                f"A window must be a valid polygon ({shapely.is_valid_reason(region)}). Check the order of its "
                "vertices, or repair it with shapely.make_valid and check that the result is what was observed."
            )
        polygon = shapely.force_2d(polygonal(region))
        if polygon.area == 0:
            raise ValueError(
                f"A window must have some area, and this {region.geom_type} has none. "
                "For the inside of an outline, use shapely.Polygon(vertices)."
            )
        return np.reshape(polygon.bounds, (2, 2)).T, polygon
    try:
        bounds = np.atleast_2d(np.array(region, float))
    except (TypeError, ValueError):
        bounds = np.empty((0, 0))
    if bounds.shape not in ((1, 2), (2, 2), (3, 2)) or not np.isfinite(bounds).all() or (np.diff(bounds) <= 0).any():
        raise ValueError(
            "A window is (low, high) with low < high, a list of up to three such pairs, or a shapely "
            f"polygon, but got {str(region)[:80]}. For a list of vertices, use shapely.Polygon(vertices)."
        )
    return bounds, None


def cell_edges(nodes: Host, beyond: float = 0.0) -> Host:
    """Edges halfway between increasing nodes. The outer ones lie `beyond` times a step past the outer nodes."""
    first, last = nodes[0] - beyond * (nodes[1] - nodes[0]), nodes[-1] + beyond * (nodes[-1] - nodes[-2])
    return np.concatenate([[first], (nodes[1:] + nodes[:-1]) / 2, [last]])


def grid_points(axes: list[Host]) -> Host:
    """Every combination of the axes' values, row-major, shaped (point, axis)."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def box_overlaps(low: Host, high: Host, polygon: Any) -> tuple[Host, Host]:
    """Which boxes share some area with the polygon, and which lie wholly in it."""
    shapely.prepare(polygon)
    boxes = shapely.box(*low.T, *high.T)
    touches, is_inside = shapely.intersects(polygon, boxes), shapely.contains(polygon, boxes)
    on_edge = touches & ~is_inside
    touches[on_edge] = ~shapely.touches(polygon, boxes[on_edge])
    return touches, is_inside


def overlaps(edges: list[Host], window: Any) -> tuple[Host, Host]:
    """Like `box_overlaps`, for the cells of a grid, and a polygon or bounds. The results are shaped like the grid."""
    if not isinstance(window, shapely.Geometry):
        places = [(e - low) / (high - low) for e, (low, high) in zip(edges, window, strict=True)]
        touches = [(e[1:] > _EDGE_TOLERANCE) & (e[:-1] < 1 - _EDGE_TOLERANCE) for e in places]
        inside = [(e[:-1] > -_EDGE_TOLERANCE) & (e[1:] < 1 + _EDGE_TOLERANCE) for e in places]
        return reduce(np.logical_and.outer, touches), reduce(np.logical_and.outer, inside)
    # Blocks of cells go first, so that only those along the outline are taken cell by cell.
    blocks = [np.append(e[:-1:_BLOCK], e[-1]) for e in edges]
    by_block = box_overlaps(grid_points([e[:-1] for e in blocks]), grid_points([e[1:] for e in blocks]), window)
    own_block = np.ix_(*(np.arange(len(e) - 1) // _BLOCK for e in edges))
    touching, within = (each.reshape([len(e) - 1 for e in blocks])[own_block] for each in by_block)
    cells = np.nonzero(touching & ~within)
    low, high = (np.column_stack([e[i + side] for e, i in zip(edges, cells, strict=True)]) for side in (0, 1))
    touching[cells], within[cells] = box_overlaps(low, high, window)
    return touching, within


def clipped_boxes(low: Host, high: Host, polygon: Any) -> tuple[Host, Host]:
    """The centre and area of the part of each box that is in the polygon.

    The centre is the centroid or, where that falls outside the polygon, another point of the part.
    """
    parts = shapely.intersection(shapely.box(*low.T, *high.T), polygon)
    areas, centres = shapely.area(parts), (low + high) / 2
    centres[areas > 0] = shapely.get_coordinates(shapely.centroid(parts[areas > 0]))
    astray = (areas > 0) & ~shapely.intersects_xy(polygon, *centres.T)
    centres[astray] = shapely.get_coordinates(shapely.point_on_surface(parts[astray]))
    return centres, areas


def clipped_cells(edges: list[Host], polygon: Any) -> tuple[Host, Host]:
    """The centre and volume of each cell of a grid, row-major, once the cell is clipped to `polygon` (if any)."""
    low, high = grid_points([e[:-1] for e in edges]), grid_points([e[1:] for e in edges])
    centres, volumes = (low + high) / 2, (high - low).prod(1)
    if polygon is not None:
        touches, is_inside = (each.ravel() for each in overlaps(edges, polygon))
        cut = touches & ~is_inside
        volumes[~touches] = 0.0
        centres[cut], volumes[cut] = clipped_boxes(low[cut], high[cut], polygon)
    return centres, volumes


def even_edges(bounds: Host, num_cells: int) -> list[Host]:
    """The edges of a grid of about `num_cells` cells, with as many along each axis."""
    per_axis = int(np.ceil(num_cells ** (1 / len(bounds))))
    return [np.linspace(*ends, per_axis + 1) for ends in bounds]


@pytree
class Window:
    """A (low, high) pair, a list of such pairs, or a shapely polygon. It is a pytree.

    Args:
        region: The pair, pairs or polygon. Of a collection, as `shapely.make_valid` returns, the polygons are kept.
        num_nodes: Integrals with no closed form use the centres of about this many grid cells, clipped to the window.

    Example:
        >>> bool(Window([(0, 2), (0, 1)]).contains([1.5, 0.5]))
        True
    """

    bounds: Host
    segments: Host | None
    nodes: Host
    volumes: Host

    def __init__(self, region: Any, num_nodes: int = 2048) -> None:
        self.bounds, polygon = read_region(region)
        self.segments = None
        if polygon is not None:
            rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(polygon))]
            self.segments = np.concatenate([np.stack([ring[:-1], ring[1:]], 1) for ring in rings])
        centres, volumes = clipped_cells(even_edges(self.bounds, counted("num_nodes", num_nodes)), polygon)
        self.nodes, self.volumes = centres[volumes > 0], volumes[volumes > 0]

    @property
    def dimension(self) -> int:
        return len(self.bounds)

    def contains(self, points: Numeric) -> Array:
        """Whether each point, with coordinates along the last axis, is in the window or on its edge."""
        points, low, high = real(points), self.bounds[:, 0], self.bounds[:, 1]
        slack = (high - low) * _EDGE_TOLERANCE + 4 * jnp.finfo(points.dtype).eps * jnp.abs(points)
        inside = jnp.all((points >= low - slack) & (points <= high + slack), -1)
        if self.segments is None:
            return inside
        start, along = points[..., None, :] - self.segments[:, 0], self.segments[:, 1] - self.segments[:, 0]
        spans = (points[..., None, 1] < self.segments[:, 0, 1]) != (points[..., None, 1] < self.segments[:, 1, 1])
        to_left = (start[..., 0] * along[:, 1] < start[..., 1] * along[:, 0]) == (along[:, 1] > 0)
        share = jnp.clip((start * along).sum(-1) / jnp.maximum((along**2).sum(-1), 1e-30), 0, 1)
        on_edge = jnp.all(jnp.abs(start - share[..., None] * along) <= slack[..., None, :], -1)
        return inside & (((spans & to_left).sum(-1) % 2 == 1) | on_edge.any(-1))
