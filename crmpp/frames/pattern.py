"""A point pattern with its window, types and covariates, read and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import shapely
import xarray as xr

from crmpp.frames import dates
from crmpp.frames.rasters import Grid, read_raster
from crmpp.frames.region import Region, as_region
from crmpp.frames.subjects import usable_rows
from crmpp.frames.table import Table
from crmpp.frames.values import TimeKind, as_categories, as_times
from crmpp.numerics.arrays import Host, positive
from crmpp.observations.checks import Problem, listing


def _is_frame(points: Any) -> bool:
    return hasattr(points, "columns") or isinstance(points, Mapping)


def _coordinates(points: Any, mark: Any = None) -> tuple[Table, list[pd.Series], list[str] | None]:
    """The columns of coordinates, which are all but the one that `mark` names, and their names if they have any."""
    if _is_frame(points):
        table = Table(points, "points")
        names = [name for name in table.names if not (isinstance(mark, str) and name == mark.strip())]
        are_numbered = all(name.isdecimal() for name in names)
        return table, [table.column(name, "points") for name in names], None if are_numbered else names
    table = Table(points.to_frame() if isinstance(points, pd.Series) else None, "points")
    if np.ndim(points) == 2:
        return table, [table.column(column, "points") for column in np.asarray(points).T], None
    if isinstance(points, pd.Index) or np.ndim(points) == 0:
        points = dates.as_series(points, "points")
    return table, [table.column(points, "points")], None


def _in_order(columns: list[pd.Series], names: list[str] | None, wanted: list[str] | None) -> list[pd.Series]:
    """The columns that are `wanted`, by name. Columns with other names, or none, stay in their order."""
    if names is None or wanted is None:
        return columns
    if set(wanted) <= set(names):
        return [columns[names.index(name)] for name in wanted]
    if any(name in wanted and wanted.index(name) != place for place, name in enumerate(names)):
        raise ValueError(f"These points have the columns {listing(names)}, where {listing(wanted)} are expected.")
    return columns


def _kind(column: pd.Series, labels: Host) -> TimeKind:
    is_date = column.dtype == object and pd.api.types.infer_dtype(column) in ("datetime", "date")
    return "datetime" if is_date else as_times(column, labels)[1]


def _values(columns: list[pd.Series], labels: Host, region: Region) -> Host:
    dimension = len(region.bounds)
    if len(columns) != dimension:
        raise ValueError(
            f"The window has {dimension} axes, but the points have {len(columns)} columns. "
            "Pass the coordinates alone, with a row for each point."
        )
    if region.kind == "datetime":
        return dates.readings(columns[0], region.zone)[0][:, None]
    values, kinds = zip(*(as_times(column, labels) for column in columns), strict=True)
    if len(values[0]) and set(kinds) != {region.kind}:
        advice = "In two or three dimensions, convert dates to days first." if dimension > 1 else "Give them alike."
        raise ValueError(f"The window is in {region.kind}s, but the points hold {max(kinds, key=len)}s. {advice}")
    return np.column_stack(values)


def points_in(points: Any, region: Region, mark: Any = None) -> tuple[Host, Table]:
    """Points that must have the window's dimension and type, shaped (point, axis)."""
    dimension = len(region.bounds)
    if dimension > 1 and np.ndim(points) == 1 and len(points) in (0, dimension):
        is_row = isinstance(points, pd.Series) and len(points) and set(points.index) == set(region.names or ())
        points = points.to_frame().T if is_row else np.reshape(np.asarray(points), (-1, dimension))
    table, columns, names = _coordinates(points, mark)
    return _values(_in_order(columns, names, region.names), table.labels, region), table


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
    covariates: dict[str, Grid | Callable[[Any], Any]]
    dropped: int

    @property
    def counts(self) -> Host:
        return np.bincount(self.type, minlength=len(self.types or [0]))

    @property
    def term_names(self) -> list[str]:
        pairs = self.covariates.items()
        return [term for name, each in pairs for term in (each.terms(name) if isinstance(each, Grid) else [name])]

    @property
    def breaks(self) -> list[Host]:
        """Along each axis, the places where a grid has a kink or a step."""
        grids = [each for each in self.covariates.values() if isinstance(each, Grid)]
        return [np.concatenate([ends, *(g.axes[axis] for g in grids)]) for axis, ends in enumerate(self.region.bounds)]

    def terms(self, points: Host) -> Host:
        """The covariates at `points`, shaped (point, term)."""
        if not len(points):
            return np.zeros((0, len(self.term_names)))
        pairs = self.covariates.items()
        return np.column_stack([c(points) if isinstance(c, Grid) else self._call(name, c, points) for name, c in pairs])

    def _call(self, name: str, function: Callable[[Any], Any], points: Host) -> Host:
        given = self.region.for_users(points)
        try:
            values = np.ma.asarray(function(given))
        except Exception as error:
            zone = f" in {self.region.zone}" if isinstance(given, pd.Index) else ""
            error.add_note(f"The covariate {name} was given a {type(given).__name__}{zone}, shaped {given.shape}.")
            raise
        try:
            values = values.astype(float).filled(np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The covariate {name} must give numbers. For categories, give a grid of text, "
                "or a function for each level but one that says whether a point has that level."
            ) from error
        if values.shape != (len(points),):
            raise ValueError(f"The covariate {name} must give a number for each point, but gave shape {values.shape}.")
        if not np.isfinite(values).all():
            place = self.region.describe(points[~np.isfinite(values)][0])
            raise ValueError(f"The covariate {name} is missing or infinite at {place}. The whole window needs it.")
        return values


def _is_replicated(points: Any, window: Any) -> bool:
    """A list of patterns, rather than of points."""
    if not isinstance(points, list | tuple) or not points:
        return False
    rank = 1 if not isinstance(window, shapely.Geometry) and np.ndim(window) == 1 else 2
    return all(_is_frame(each) or np.ndim(each) == rank or np.shape(each) == (0,) for each in points)


def _pooled(replicates: list[Any], mark: Any) -> tuple[pd.DataFrame, Any]:
    """The replicates as one frame, with their columns matched by name, and their marks likewise."""
    parts = [_coordinates(each, mark) for each in replicates]
    if isinstance(mark, str):
        mark = [table.column(mark, "mark") for table, _, _ in parts if table.rows]
    elif isinstance(mark, list | tuple) and len(mark) == len(parts) and np.ndim(mark[0]):
        mark = [table.column(each, "mark") for (table, _, _), each in zip(parts, mark, strict=True) if table.rows]
    if isinstance(mark, list) and mark and isinstance(mark[0], pd.Series):
        mark = pd.concat(mark, ignore_index=True)
    parts = [part for part in parts if part[0].rows] or [max(parts, key=lambda part: len(part[1]))]
    wanted = next((names for _, _, names in parts if names), None)
    frames = [pd.concat(_in_order(columns, names, wanted), axis=1, ignore_index=True) for _, columns, names in parts]
    if len({frame.shape[1] for frame in frames}) > 1:
        raise ValueError("The replicates must all have the same columns of coordinates.")
    pooled = pd.concat(frames, ignore_index=True)
    return pooled if wanted is None else pooled.set_axis(wanted, axis=1), mark


def _zone(points: pd.Series, window: Any) -> str | None:
    """The points' time zone or, if they have none or several, the window's."""
    own, windows = dates.zones_of(points), dates.zones_of(dates.as_series(window, "window"))
    zones = own if len(own) == 1 else windows
    if len(zones) > 1 or (own and not zones):
        raise ValueError(
            f"The dates are in several time zones or offsets ({listing(sorted(own | windows))}). Put the points in "
            'one, as in pandas.to_datetime(points, utc=True).dt.tz_convert("Europe/Paris").'
        )
    return zones.pop() if zones else None


def _window(window: Any, columns: list[pd.Series], names: list[str] | None, labels: Host) -> Region:
    """The window, read in the terms of the points."""
    if not 1 <= len(columns) <= 3:
        raise ValueError(f"points must have one to three columns of coordinates, but has {len(columns)}.")
    kind = _kind(columns[0], labels) if len(columns) == 1 else "number"
    if not len(columns[0]) and not isinstance(window, shapely.Geometry) and np.ndim(window) == 1:
        ends = dates.as_series(window, "window")
        kind = "datetime" if isinstance(ends[0], str) else _kind(ends, np.arange(len(ends)))
    return as_region(window, kind, _zone(columns[0], window) if kind == "datetime" else None, names)


def _covariates(given: Any, region: Region) -> dict[str, Grid | Callable[[Any], Any]]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(callable(c) or isinstance(c, xr.DataArray) for c in given.values()):
        raise TypeError("covariates must map each name to a function of points, or to an xarray.DataArray on a grid.")
    return {str(name): read_raster(name, c, region) if isinstance(c, xr.DataArray) else c for name, c in given.items()}


def read_pattern(points: Any, window: Any, exposure: Any, covariates: Any, mark: Any, on_invalid: str) -> Pattern:
    exposure = positive("exposure", exposure)
    if _is_replicated(points, window):
        if np.shape(exposure) not in ((), (len(points),)):
            raise ValueError(f"exposure must be one number, or one for each of the {len(points)} replicates.")
        exposure = np.broadcast_to(exposure, len(points)).sum()
        points, mark = _pooled(points, mark)
    if np.ndim(exposure):
        raise ValueError(
            "exposure must be one number. If it varies with place, its log can be a covariate, but its coefficient "
            "is then estimated, and the intensity is that of recorded points."
        )
    table, columns, names = _coordinates(points, mark)
    region = _window(window, columns, names, table.labels)
    values, table = points_in(points, region, mark)
    missing = np.isnan(values).any(1)
    # A point that is dropped from within the window always lowers the total, so that is never advised.
    problems = [
        Problem(
            missing,
            "A coordinate is missing",
            "Recover it if you can: without such points, the intensity counts only those that were located.",
            "selective",
        ),
        Problem(
            ~missing & ~region.contains(values),
            "A point is outside the window",
            "Check the units and the order of the columns. The window must be exactly where points were looked for.",
        ),
    ]
    types = None if mark is None else as_categories(table.column(mark, "mark"))
    if types is not None:
        fix = 'Give such points a type of their own, such as "unknown", so that the total still counts them.'
        problems.append(Problem(types.codes < 0, "mark is missing", fix, "selective"))
    keep, dropped = usable_rows(table, problems, on_invalid)
    codes = np.zeros(len(values), int) if types is None else types.codes
    rows = np.flatnonzero(keep)[np.lexsort((*values[keep].T, codes[keep]))]
    types = types.take(rows) if types is not None and len(rows) else None
    return Pattern(
        values[rows],
        codes[rows] if types is None else types.codes,
        rows,
        region,
        float(exposure),
        types and types.levels,
        _covariates(covariates, region),
        dropped,
    )
