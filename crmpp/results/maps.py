"""Plots of an intensity: a band over a rug, or a map clipped to the window."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely
import xarray as xr

from crmpp.frames.values import from_days
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing
from crmpp.observations.window import clipped_cells
from crmpp.results.plots import axes, literal, plot_bands, plot_forest, positions

if TYPE_CHECKING:
    from crmpp.results.intensity import IntensityFit

_MAP_DRAWS = 400
_PIXELS = 12_000
_MOST_DOTS = 5000
_STEPS = 300
_STEPS_WITH_COVARIATES = 3000  # enough for a daily cycle over a year


def _label_in_zone(ax: Any, zone: Any) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    ax.xaxis.set_major_locator(locator := AutoDateLocator(zone))
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, zone))


def _plot_line(fit: "IntensityFit", ax: Any, codes: list[int], points: Host, **options: Any) -> Any:
    region = fit.pattern.region
    grid = np.linspace(*region.bounds[0], _STEPS_WITH_COVARIATES if fit.pattern.covariates else _STEPS)[:, None]
    values = sum(fit._at(grid, code) for code in codes)
    ax = plot_bands(
        xr.DataArray(
            np.reshape(values, (*fit.shape, -1)),
            {"time": from_days(grid[:, 0], region.kind)},
            ("chain", "draw", "time"),
            "intensity",
        ),
        ax,
        **options,
    )
    ax.plot(
        positions(from_days(points[:, 0], region.kind)),
        np.zeros(len(points)),
        "|",
        color="black",
        alpha=0.5,
        markersize=9,
        clip_on=False,
    )
    ax.set_ylim(0)
    if region.names:
        ax.set_xlabel(literal(region.names[0]) + " (days)" * (region.kind == "timedelta"))
    if region.kind == "datetime" and region.zone is not None:
        _label_in_zone(ax, pd.Timestamp(0, tz=region.zone).tz)
    return ax


def _plot_map(fit: "IntensityFit", kind: str, ax: Any, codes: list[int], points: Host) -> Any:
    from matplotlib.colors import PowerNorm
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    region = fit.pattern.region
    extent = np.ptp(region.bounds, axis=1)
    is_map = extent[:2].max() <= 10 * extent[:2].min()
    aspect = extent[0] / extent[1] if is_map else 1.0
    pixels = _PIXELS if len(extent) == 2 else _PIXELS // 6
    counts = [round((pixels * aspect) ** 0.5), round((pixels / aspect) ** 0.5), 12][: len(extent)]
    edges = [np.linspace(*ends, count + 1) for ends, count in zip(region.bounds, counts, strict=True)]
    nodes, volumes = clipped_cells(edges, region.polygon)
    draws = slice(0, None, max(1, len(fit.mixtures[0]) // _MAP_DRAWS))
    inside = np.asarray(sum(fit._at(nodes[volumes > 0], code, draws) for code in codes))
    values = np.full((len(inside), len(nodes)), np.nan)
    values[:, volumes > 0] = inside
    values = values.reshape(len(values), *counts[:2], -1).mean(-1)
    ax = axes(ax, (6.4, float(np.clip(5.2 / aspect + 0.6, 2, 6))))
    field = values.mean(0) if kind == "mean" else values.std(0)
    image = ax.pcolormesh(
        *edges[:2], field.T, cmap="viridis" if kind == "mean" else "magma", norm=PowerNorm(0.5, 0), rasterized=True
    )
    ax.figure.colorbar(image, ax=ax, label="intensity" if kind == "mean" else "s.d. of intensity", shrink=0.85)
    if region.outline is not None:
        rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(region.polygon)))
        outline = Path.make_compound_path(*(Path(shapely.get_coordinates(ring), closed=True) for ring in rings))
        image.set_clip_path(ax.add_patch(PathPatch(outline, fill=False, linewidth=0.8)))
    if kind == "mean":
        ax.plot(*points.T[:2], ".", color="white", markersize=1.5, alpha=0.6, markeredgewidth=0)
    names = region.names or ["x", "y"]
    ax.set(xlabel=literal(names[0]), ylabel=literal(names[1]), aspect="equal" if is_map else "auto")
    return ax


def plot_intensity(fit: "IntensityFit", kind: str, ax: Any, mark: Any, **options: Any) -> Any:
    pattern, types = fit.pattern, fit.pattern.types or []
    if kind == "forest":
        return plot_forest(fit.coefficients, ax, ratio="intensity ratio", **options)
    if kind not in ("mean", "sd") or (mark is not None and mark not in types):
        raise ValueError(
            f"kind must be mean, sd or forest, and mark one of the types ({listing(types)}), "
            f"but got {literal(kind)} and {mark!r}."
        )
    codes = list(range(len(fit.mixtures))) if mark is None else [types.index(mark)]
    points = pattern.points[np.isin(pattern.type, codes)]
    points = points[:: 1 + len(points) // _MOST_DOTS]
    return (
        _plot_line(fit, ax, codes, points, **options)
        if points.shape[1] == 1
        else _plot_map(fit, kind, ax, codes, points, **options)
    )
