"""Where a point pattern was observed: an interval, a box, or a polygon with holes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import shapely
from jax import Array

from crmpp.numerics.arrays import Host, Numeric, counted, pytree, real

_EDGE_TOLERANCE = 1e-9


def read_region(region: Any) -> tuple[Host, Any]:
    """The bounding box, shaped (axes, 2), and the polygon if there is one."""
    if isinstance(region, shapely.Geometry):
        if not isinstance(region, shapely.Polygon | shapely.MultiPolygon) or not region.is_valid or region.area == 0:
            raise ValueError(
                f"A window must be a valid polygon with some area ({shapely.is_valid_reason(region)}). "
                "shapely.make_valid may repair it."
            )
        return np.reshape(region.bounds, (2, 2)).T, region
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


def clipped_cells(edges: list[Host], polygon: Any) -> tuple[Host, Host]:
    """The centroid and volume of each cell of a grid, row-major, once the cell is clipped to `polygon` (if any)."""
    low, high = (
        np.stack(np.meshgrid(*(e[side] for e in edges), indexing="ij"), -1).reshape(-1, len(edges))
        for side in (slice(-1), slice(1, None))
    )
    centres, volumes = (low + high) / 2, (high - low).prod(1)
    if polygon is not None:
        shapely.prepare(polygon)
        boxes = shapely.box(*low.T, *high.T)
        cut = shapely.intersects(polygon, boxes) & ~shapely.contains(polygon, boxes)
        volumes[~shapely.intersects(polygon, boxes)] = 0.0
        parts = shapely.intersection(boxes[cut], polygon)
        volumes[cut] = shapely.area(parts)
        centres[cut] = shapely.get_coordinates(shapely.centroid(parts))
    return centres, volumes


@pytree
class Window:
    """A (low, high) pair, a list of such pairs, or a shapely polygon. It is a pytree.

    Integrals that have no closed form use the centroids of about `num_nodes` grid cells, clipped to the window.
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
        per_axis = int(np.ceil(counted("num_nodes", num_nodes) ** (1 / self.dimension)))
        centres, volumes = clipped_cells([np.linspace(*ends, per_axis + 1) for ends in self.bounds], polygon)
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
