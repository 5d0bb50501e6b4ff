"""Covariates given on a rectangular grid: matching its axes to the points', and checking that it covers the window."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from crmpp.frames import dates
from crmpp.frames.region import Region
from crmpp.frames.table import is_blank
from crmpp.frames.values import as_categories, read_query
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing
from crmpp.observations.window import cell_edges, overlaps

_FURTHEST_FILL = 2  # pixels; a mask by pixel centres leaves gaps this wide along the window's edge


@dataclass
class Grid:
    """A covariate on a rectangular grid, held constant past its edges.

    Numbers are given at the nodes in `axes`, and interpolated linearly. With `levels`, the values are their codes, and
    each holds throughout a pixel, which starts at its entry in `axes`.
    """

    axes: list[Host]
    values: Host
    levels: list[Any] | None = None

    def terms(self, name: str) -> list[str]:
        """A factor has a term for each level but the first, named as in a formula."""
        if self.levels is None or self.levels == [False, True]:
            return [name]
        return [f"{name}[T.{level}]" for level in self.levels[1:]]

    def __call__(self, points: Host) -> Host:
        """Shaped (point, term)."""
        if self.levels is not None:
            pixel = tuple(np.searchsorted(axis[1:], at, "right") for axis, at in zip(self.axes, points.T, strict=True))
            return (self.values[pixel][:, None] == np.arange(1, len(self.levels))).astype(float)
        from scipy.interpolate import RegularGridInterpolator  # it takes a third of a second to import

        clipped = np.clip(points, [axis[0] for axis in self.axes], [axis[-1] for axis in self.axes])
        return RegularGridInterpolator(self.axes, self.values)(clipped)[:, None]


def _coordinates(name: str, array: xr.DataArray, region: Region) -> list[Any]:
    """The array's coordinate for each of the window's axes."""
    dimension = len(region.bounds)
    along = {key: each.dims[0] for key, each in array.coords.items() if each.ndim == 1}
    spellings = {str(key).strip().casefold(): key for key in along}
    columns = [column.casefold() for column in region.names or []]

    def called(names: Any) -> list[Any] | None:
        keys = [spellings[each] for each in names if each in spellings]
        return keys if len({along[key] for key in keys}) == len(keys) == dimension else None

    if array.ndim == dimension and (keys := called(columns)):
        return keys
    dims = [str(dim).strip().casefold() for dim in array.dims]
    keys = called(sorted(dims) if set(dims) <= set("xyz") else dims)
    if array.ndim != dimension or keys is None:
        raise ValueError(
            f"The grid of {name} needs one dimension, with a coordinate, for each of the window's {dimension} axes, "
            f"but its dimensions are {listing(array.dims)}."
        )
    # x, y and z are the first, second and third column, unless a column of that name says otherwise.
    pairs = zip(keys, columns, strict=False)
    is_misplaced = any(str(key).casefold() in set(columns) - {column} for key, column in pairs)
    if dimension > 1 and columns and (is_misplaced or not set(dims) <= set("xyz")):
        raise ValueError(
            f"The grid of {name} has the dimensions {listing(array.dims)}, but the points have the columns "
            f"{listing(region.names or [])}. Give them the same names, with .rename(), to say which is which."
        )
    return keys


def _positions(coordinate: xr.DataArray, name: str, region: Region) -> tuple[Host, Host]:
    """A coordinate in increasing order, and where each entry is in the array."""
    what = f"The coordinate {coordinate.name} of {name}"
    series, index = dates.as_series(coordinate.to_index(), what), np.arange(coordinate.size)
    if region.kind == "datetime":
        first, last = dates.readings(series, region.zone)
        # A record by the local clock may list the autumn's hour twice, and the hour that spring skips.
        values = np.where(series.duplicated(), last, first)
        if not dates.zones_of(series):
            is_skipped = dates.on_clock(first, region.zone) != dates.on_clock(dates.readings(series, None)[0], None)
            index = index[~(is_skipped & pd.Series(values).duplicated(keep=False).to_numpy())]
    else:
        values = read_query(series, region.kind, what)
    index = index[np.argsort(values[index])]
    if len(index) < 2 or not (np.diff(values[index]) > 0).all():
        raise ValueError(f"{what} must have two or more values, with none missing or repeated.")
    return values[index], index


def _near(axis: Host, low: float, high: float) -> slice:
    """The entries within the window's bounds and just past them. The rest of a large map is neither read nor saved."""
    margin = _FURTHEST_FILL + 1
    return slice(max(np.searchsorted(axis, low) - margin, 0), np.searchsorted(axis, high) + margin)


def _codes(values: Host, name: str, order: Any) -> tuple[Host, list[Any] | None]:
    """Numbers, or the codes of levels, with NaN where a value is missing."""
    if values.dtype.kind in "iuf":
        return values.astype(float), None
    if values.dtype.kind in "mMc":
        raise ValueError(f"The grid of {name} holds {values.dtype}. Convert it to real numbers, or to text for levels.")
    series = pd.Series(values.ravel(), name=name)
    found = pd.api.types.infer_dtype(series)
    if order is None and found in ("integer", "floating", "mixed-integer-float", "empty"):
        return series.mask(is_blank(series)).to_numpy(float, na_value=np.nan).reshape(values.shape), None
    codes, levels = as_categories(series if order is None else series.astype(order))
    return np.where(codes < 0, np.nan, codes).reshape(values.shape), levels


def _check_extent(name: str, axes: list[Host], region: Region, holds: bool) -> None:
    """A grid may stop one step short of the window. A state that holds from its date says nothing of earlier ones."""
    for axis, (low, high) in zip(axes, region.bounds, strict=True):
        steps = np.diff(axis) * (1 + 1e-6)
        before, after = (0.0, steps.max()) if holds else (steps[0], steps[-1])
        if low < axis[0] - before or high > axis[-1] + after:
            ends = [region.describe(np.array([end])) for end in (axis[0], axis[-1], low, high)]
            advice = (
                "A category holds from its date until the next, so give one at each end of the window."
                if holds
                else "Check its units and the order of its axes."
            )
            raise ValueError(
                f"The grid of {name} does not cover the window: it runs from {ends[0]} to {ends[1]} along an axis "
                f"where the window runs from {ends[2]} to {ends[3]}. {advice}"
            )


def _filled(name: str, values: Host, axes: list[Host], region: Region, touches: Host, is_inside: Host) -> Host:
    """Missing values replaced by the nearest known ones, which is allowed only along and beyond the window's edge."""
    missing = ~np.isfinite(values)
    if not missing.any():
        return values
    from scipy.ndimage import distance_transform_edt

    distance, nearest = distance_transform_edt(missing, return_indices=True)
    gaps = missing & (is_inside | (touches & ((distance > _FURTHEST_FILL) | missing.all())))
    if gaps.any():
        place = np.array([axis[index] for axis, index in zip(axes, np.argwhere(gaps)[0], strict=True)])
        raise ValueError(
            f"The grid of {name} is missing or infinite at {gaps.sum():,} of the {touches.sum():,} pixels in the "
            f"window, such as at {region.describe(place)}. It is needed throughout the window, not only at the points. "
            "Supply those values, or cut that part out of the window together with its points."
        )
    return values[tuple(nearest)]


def read_raster(name: str, array: xr.DataArray, region: Region) -> Grid:
    if array.ndim > len(region.bounds):
        array = array.squeeze(drop=True)  # such as the one band of a GeoTIFF
    keys = _coordinates(name, array, region)
    order = array.dtype if isinstance(array.dtype, pd.CategoricalDtype) else None
    whole, indices = zip(*(_positions(array[key], name, region) for key in keys), strict=True)
    near = [_near(axis, *ends) for axis, ends in zip(whole, region.bounds, strict=True)]
    axes = [axis[part] for axis, part in zip(whole, near, strict=True)]
    wanted = {array[key].dims[0]: index[part] for key, index, part in zip(keys, indices, near, strict=True)}
    raw = np.asarray(array.isel(wanted).values).transpose(array.get_axis_num(list(wanted)))
    values, levels = _codes(raw, name, order)
    holds = levels is not None and region.kind == "datetime"
    _check_extent(name, list(whole), region, holds)

    edges = [np.append(axis, axis[-1] + np.ptp(axis)) if holds else cell_edges(axis, beyond=0.5) for axis in axes]
    touches, is_inside = overlaps(edges, region.shape)
    if levels is None:
        return Grid(axes, _filled(name, values, axes, region, touches, is_inside))
    # Levels that lie only outside the window have no effect to estimate.
    codes = _filled(name, np.where(touches, values, np.nan), axes, region, touches, is_inside | (holds & touches))
    used, codes = np.unique(codes.astype(int), return_inverse=True)
    if len(used) == 1:
        raise ValueError(f"{name} is constant in the window, so its effect cannot be estimated. Leave it out.")
    return Grid([each[:-1] for each in edges], codes.reshape(values.shape).astype(np.int32), [levels[i] for i in used])
