"""A point pattern with its window, types and covariates, read and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import shapely
import xarray as xr

from crmpp.frames.subjects import usable_rows
from crmpp.frames.table import Table
from crmpp.frames.values import TimeKind, as_categories, as_times, from_days, read_query
from crmpp.numerics.arrays import Host, positive
from crmpp.observations.checks import Problem, listing
from crmpp.observations.window import read_region


@dataclass
class Region:
    """A box, or a polygon (as well-known text) within it. Datetimes are held as days."""

    bounds: Host
    outline: str | None
    kind: TimeKind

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

    def for_users(self, points: Host) -> Host:
        """Points shaped and typed as users give them."""
        return from_days(points[:, 0], self.kind) if len(self.bounds) == 1 else points


def as_region(window: Any, kind: TimeKind, argument: str = "window") -> Region:
    if kind != "number":
        window = read_query(window, kind, argument)
    bounds, polygon = read_region(window)
    return Region(bounds, None if polygon is None else shapely.to_wkt(polygon, rounding_precision=-1), kind)


def _coordinates(points: Any) -> tuple[Table, list[Any]]:
    if hasattr(points, "columns") or isinstance(points, Mapping):
        table = Table(points, "points")
        return table, [table.column(name, "points") for name in table.names]
    table = Table(points.to_frame() if isinstance(points, pd.Series) else None, "points")
    columns = (
        list(np.asarray(points).T)
        if np.ndim(points) == 2
        else [np.atleast_1d(points) if np.ndim(points) == 0 else points]
    )
    return table, [table.column(column, "points") for column in columns]


def read_points(points: Any) -> tuple[Host, TimeKind, Table]:
    """Coordinates shaped (point, axis)."""
    table, columns = _coordinates(points)
    if not 1 <= len(columns) <= 3:
        raise ValueError(f"points must have one to three columns of coordinates, but has {len(columns)}.")
    values, kinds = zip(*(as_times(column, table.labels) for column in columns), strict=True)
    if len(columns) > 1 and set(kinds) != {"number"}:
        raise ValueError("Points in two or three dimensions must be numbers. Convert dates to days first.")
    return np.column_stack(values), kinds[0], table


def points_in(points: Any, region: Region) -> tuple[Host, Table]:
    """Points that must have the window's dimension and type."""
    dimension = len(region.bounds)
    if dimension > 1 and np.ndim(points) == 1 and len(points) in (0, dimension):
        points = np.reshape(points, (-1, dimension))
    if region.kind == "datetime" and isinstance(points, list | tuple | str):
        points = from_days(read_query(points, "datetime", "points"), "datetime") if len(points) else points
    values, kind, table = read_points(points)
    if values.shape[1] != dimension or (len(values) and kind != region.kind):
        raise ValueError(
            f"The window has {dimension} axes of {region.kind}s, but the points have {values.shape[1]} "
            f"columns of {kind}s. Pass the coordinates alone, with a row for each point."
        )
    return values, table


@dataclass
class Grid:
    """A covariate at the nodes of a rectangular grid, interpolated linearly and held constant past its edges."""

    axes: list[Host]
    values: Host

    def __call__(self, points: Host) -> Host:
        from scipy.interpolate import RegularGridInterpolator  # it takes a third of a second to import

        clipped = np.clip(points, [axis[0] for axis in self.axes], [axis[-1] for axis in self.axes])
        return RegularGridInterpolator(self.axes, self.values)(clipped)


def _as_grid(name: str, array: xr.DataArray, region: Region) -> Grid:
    dims = sorted(map(str, array.dims)) if set(array.dims) <= {"x", "y", "z"} else list(map(str, array.dims))
    if len(dims) != len(region.bounds) or not set(dims) <= set(array.coords):
        raise ValueError(f"The grid of {name} needs a coordinate for each of the window's {len(region.bounds)} axes.")
    array = array.sortby(dims).transpose(*dims)
    axes = [read_query(array[dim].values, region.kind, f"The coordinate {dim} of {name}") for dim in dims]
    for axis, (low, high) in zip(axes, region.bounds, strict=True):
        if len(axis) < 2 or axis[0] - low > axis[1] - axis[0] or high - axis[-1] > axis[-1] - axis[-2]:
            raise ValueError(
                f"The grid of {name} does not cover the window. Check its units and the order of its axes."
            )
    return Grid(axes, array.values.astype(float))


@dataclass
class Pattern:
    """`points` is sorted, shaped (point, axis); `row` is each one's position in the input, and `type` its
    type's code.
    """

    points: Host
    type: Host
    row: Host
    region: Region
    exposure: float
    types: list[Any] | None
    covariates: dict[str, Grid | Callable[[Host], Any]]
    dropped: int

    @property
    def counts(self) -> Host:
        return np.bincount(self.type, minlength=len(self.types or [0]))

    def terms(self, points: Host) -> Host:
        """The covariates at `points`, shaped (point, term)."""
        columns = np.empty((len(points), len(self.covariates)))
        for column, (name, covariate) in zip(columns.T, self.covariates.items(), strict=True):
            values = np.asarray(
                covariate(points if isinstance(covariate, Grid) else self.region.for_users(points)), float
            )
            if values.shape != column.shape or not np.isfinite(values).all():
                where = listing(points[~np.isfinite(values)].tolist()) if values.shape == column.shape else "each point"
                raise ValueError(f"The covariate {name} must give one finite number at {where}.")
            column[:] = values
        return columns


def _is_replicated(points: Any, window: Any) -> bool:
    """A list of patterns, rather than of points."""
    rank = 1 if not isinstance(window, shapely.Geometry) and np.ndim(window) == 1 else 2
    return isinstance(points, list | tuple) and len(points) > 0 and all(np.ndim(each) == rank for each in points)


def read_pattern(points: Any, window: Any, exposure: Any, covariates: Any, mark: Any, on_invalid: str) -> Pattern:
    exposure = positive("exposure", exposure)
    if _is_replicated(points, window):
        if np.shape(exposure) not in ((), (len(points),)):
            raise ValueError(f"exposure must be one number, or one for each of the {len(points)} replicates.")
        exposure = np.broadcast_to(exposure, len(points)).sum()
        points = np.concatenate([each for each in points if len(each)] or points)
        mark = np.concatenate(mark) if isinstance(mark, list | tuple) and len(mark) and np.ndim(mark[0]) else mark
    if np.ndim(exposure):
        raise ValueError("exposure must be one number. For one that varies with place, use its log as a covariate.")
    if isinstance(mark, str):
        table = Table(points, "points")
        coordinates = {name: table.column(name, "points") for name in table.names if name != mark}
        points, mark = pd.DataFrame(coordinates).set_axis(table.labels), table.column(mark, "mark").array
    values, kind, _ = read_points(points)
    if not len(values) and not isinstance(window, shapely.Geometry) and np.ndim(window) == 1:
        kind = "datetime" if isinstance(window[0], str) else as_times(pd.Series(list(window)), np.arange(2))[1]
    region = as_region(window, kind)
    values, table = points_in(points, region)
    missing = np.isnan(values).any(1)
    problems = [
        Problem(missing, "A coordinate is missing", "Fill it in."),
        Problem(
            ~missing & ~region.contains(values),
            "A point is outside the window",
            "Check the units, or widen the window.",
        ),
    ]
    types = None if mark is None else as_categories(table.column(mark, "mark"))
    if types is not None:
        problems.append(Problem(types.codes < 0, "mark is missing", "Fill it in."))
    keep, dropped = usable_rows(table, problems, on_invalid)
    codes = np.zeros(len(values), int) if types is None else types.codes
    rows = np.flatnonzero(keep)[np.lexsort((*values[keep].T, codes[keep]))]
    types = types.take(rows) if types is not None and len(rows) else None
    covariates = {} if covariates is None else covariates
    if not isinstance(covariates, Mapping) or not all(
        callable(c) or isinstance(c, xr.DataArray) for c in covariates.values()
    ):
        raise TypeError("covariates must map each name to a function of points, or to an xarray.DataArray on a grid.")
    terms = {
        str(name): _as_grid(name, c, region) if isinstance(c, xr.DataArray) else c for name, c in covariates.items()
    }
    return Pattern(
        values[rows],
        codes[rows] if types is None else types.codes,
        rows,
        region,
        float(exposure),
        types and types.levels,
        terms,
        dropped,
    )
