"""A window or a part of one, in the terms in which the user gave the points."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely

from crmpp.frames import dates
from crmpp.frames.values import TimeKind, from_days, read_query
from crmpp.numerics.arrays import Host
from crmpp.observations.window import polygonal, read_region


@dataclass
class Region:
    """A box, or a polygon (as well-known text) within it. Datetimes are held as days.

    `zone` is the time zone of plain dates, and `names` are the points' columns. Either is None if they had none.
    """

    bounds: Host
    outline: str | None
    kind: TimeKind
    zone: str | None = "UTC"
    names: list[str] | None = None

    @property
    def polygon(self) -> Any:
        return None if self.outline is None else shapely.from_wkt(self.outline)

    @property
    def shape(self) -> Any:
        """What `Window` takes."""
        return self.bounds if self.outline is None else self.polygon

    def contains(self, points: Host) -> Host:
        slack = 1e-9 * np.ptp(self.bounds, axis=1)
        inside = ((points >= self.bounds[:, 0] - slack) & (points <= self.bounds[:, 1] + slack)).all(1)
        if self.outline is not None:
            polygon = self.polygon.buffer(slack.max(), join_style="mitre")
            shapely.prepare(polygon)
            inside &= shapely.intersects_xy(polygon, *points.T)
        return inside

    def part(self, given: Any) -> "Region | None":
        """What lies in both this region and the one `given`, or None if that has no volume."""
        other = as_region(given, self.kind, self.zone, self.names, "region")
        if len(other.bounds) != len(self.bounds):
            raise ValueError(f"region must have the window's {len(self.bounds)} axes.")
        low, high = np.maximum(self.bounds, other.bounds)[:, 0], np.minimum(self.bounds, other.bounds)[:, 1]
        if (low >= high).any():
            return None
        polygons = [each.polygon for each in (self, other) if each.outline is not None]
        if not polygons:
            return replace(self, bounds=np.column_stack([low, high]))
        common = polygonal(shapely.intersection_all([*polygons, shapely.box(*low, *high)]))
        return None if common.is_empty else as_region(common, self.kind, self.zone, self.names)

    def for_users(self, points: Host) -> Any:
        """A copy of the points, shaped and typed as users give them."""
        if len(self.bounds) > 1:
            return points.copy()
        values = points[:, 0].copy()
        return dates.in_zone(values, self.zone) if self.kind == "datetime" else from_days(values, self.kind)

    def labels(self, points: Host) -> Host:
        """Like `for_users`, with plain dates, which any file format can hold."""
        return dates.on_clock(points[:, 0], self.zone) if self.kind == "datetime" else self.for_users(points)

    def describe(self, point: Host) -> str:
        if self.kind != "number":
            return str(self.labels(point[None])[0]).removesuffix(".000000")
        return f"({', '.join(f'{value:.8g}' for value in point)})" if len(point) > 1 else f"{point[0]:.8g}"


def as_region(
    window: Any, kind: TimeKind, zone: str | None, names: list[str] | None, argument: str = "window"
) -> Region:
    if kind == "datetime":
        window = dates.read_ends(dates.as_series(window, argument), zone)
    elif kind == "timedelta":
        window = read_query(window, kind, argument)
    bounds, polygon = read_region(window)
    outline = None if polygon is None else shapely.to_wkt(polygon, rounding_precision=-1)
    return Region(bounds, outline, kind, zone, names)
