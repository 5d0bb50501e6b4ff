"""The cells of the default hazard prior: bumps of several widths, on a time scale that follows the events."""

from typing import NamedTuple

import jax
import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.kernels import LogNormal
from crmpp.kernels.tabulated import Separable, Tabulated
from crmpp.models.scales import Scales, Trend
from crmpp.numerics.arrays import Host, bucket

# For each level: its bumps' width as a share of warped follow-up, the gamma shape of a bump's weight, the gamma shape
# of the level's share, and that share's relative mean. The first level's weights hardly vary, so it follows the trend.
LEVELS = ((0.08, 1e4, 1.0, 1.0), (0.12, 0.3, 0.25, 0.3), (0.05, 0.25, 0.25, 0.3), (0.023, 0.2, 0.25, 0.2))
SPACING = 1.2  # between neighbouring bumps, in widths
FEWEST_NODES = 128
_MEDIAN_PLACE = 0.15  # the earliest that the median event may come in warped follow-up
_BEYOND = (np.nan, 1.0, 2.0, sum(level[3] for level in LEVELS))  # the level after follow-up stands in for them all
_BEYOND_DISTANCES = 1.5 ** np.arange(9)
_SLOPE_SPREAD = 1.2
_BEND_SPREADS = np.array([0.4, 0.14, 0.07])


class Warp(NamedTuple):
    """u = log(1 + t / shift) / length runs from 0 to 1 over follow-up, with t counted from `offset`."""

    offset: float
    shift: float
    length: float

    def time(self, u: Host) -> Host:
        return self.shift * np.expm1(self.length * u)


def choose_warp(subjects: Subjects) -> Warp:
    """Nearly linear, unless most events come early. Then their stretch of time is spread out."""
    offset = float(subjects.origins.min())
    span = float(subjects.end.max()) - offset or 1.0
    times, counts = subjects.event_times[subjects.event], subjects.num_events[subjects.event]
    median = np.quantile(times - offset, 0.5, weights=counts, method="inverted_cdf") / span if len(times) else 1.0
    lengths = np.linspace(0.1, 9, 90)
    length = float(np.interp(_MEDIAN_PLACE, np.log1p(np.expm1(lengths) * max(median, 1e-9)) / lengths, lengths))
    return Warp(offset, span / np.expm1(length), length)


class Bumps(NamedTuple):
    warp: Warp
    kernel: LogNormal
    locations: Host
    places: Host
    sizes: tuple[int, ...]


def place_bumps(warp: Warp) -> Bumps:
    margins = [level[0] * (2 if index == 0 else 1) for index, level in enumerate(LEVELS)]
    places = [
        np.linspace(-m, 1 + m, round((1 + 2 * m) / (SPACING * level[0])) + 1)
        for m, level in zip(margins, LEVELS, strict=True)
    ]
    widths = [np.full(len(each), level[0]) for each, level in zip(places, LEVELS, strict=True)]
    # Ever wider bumps take over where the first level ends, so that the hazard does not drop to 0 after follow-up.
    end, takeover = warp.time(np.array([1.0, 1 + margins[0] + SPACING * LEVELS[0][0]]))
    places.append(np.log1p((end + (takeover - end) * _BEYOND_DISTANCES) / warp.shift) / warp.length)
    widths.append(np.gradient(places[-1]) / SPACING)
    place, width = np.concatenate(places), np.concatenate(widths) * warp.length
    # A log-normal density peaks at its median times exp(-width²).
    locations = warp.shift * np.expm1(warp.length * place + width**2)
    return Bumps(warp, LogNormal(width, warp.shift), locations, place, tuple(map(len, places)))


def choose_nodes(warp: Warp, times: Host, events: float) -> Host:
    """Every distinct time if there are few, and otherwise a grid that is finer the more events there are."""
    most = FEWEST_NODES * (1 if events <= 2000 else 2 if events <= 200_000 else 3)
    distinct = np.unique(np.append(times[:: max(1, len(times) // 4096)], 0.0))
    if len(distinct) <= most and np.isin(times, distinct).all():
        return np.append(distinct, warp.time(1 + np.arange(1, 1 + bucket(len(distinct), 32, 2) - len(distinct)) / 1000))
    return warp.time(np.linspace(0, 1, most))


@jax.jit
def _tables(kernel: LogNormal, locations: Host, nodes: Host) -> Tabulated:
    return Tabulated(kernel(nodes[:, None], locations), kernel.integral(0.0, nodes[:, None], locations))


def tabulate(bumps: Bumps, nodes: Host) -> Tabulated:
    return jax.tree.map(np.array, _tables(*jax.tree.map(np.array, (bumps.kernel, bumps.locations, nodes))))


def _trend_basis(bumps: Bumps, centre: float) -> Host:
    """Lines in warped and in real time, then the smoothest bends of a cubic spline, each scaled by its prior s.d."""
    grid, places = np.linspace(-0.1, 1.1, 61), np.clip(bumps.places, -0.1, 1.1)
    bends = (
        np.linalg.svd(np.diff(np.eye(len(grid)), 2, axis=0), full_matrices=False)[2][::-1][: len(_BEND_SPREADS)]
        * len(grid) ** 0.5
    )
    bends *= np.sign(bends[:, :1]) * _BEND_SPREADS[:, None]
    real_time = bumps.warp.time(np.minimum(grid, 1.0)) / bumps.warp.time(np.ones(1)) + np.maximum(grid - 1, 0)
    curves = np.vstack([_SLOPE_SPREAD * grid, _SLOPE_SPREAD * real_time, bends])
    return np.array([np.interp(places, grid, curve) - np.interp(centre, grid, curve) for curve in curves])


def prior_scales(bumps: Bumps, nodes: Host, counts: Host, exposure: Host) -> Scales:
    """The prior, centred for each group on its crude rate, from its events and exposure by node."""
    warp, (_, shapes, level_shapes, shares) = bumps.warp, np.transpose([*LEVELS, _BEYOND])
    at_risk = exposure.sum(-1, keepdims=True)
    height = np.maximum(counts.sum(-1, keepdims=True), 0.5) / np.where(at_risk > 0, at_risk, warp.time(np.ones(1)))
    # The weight that gives a bump its height. Neighbours overlap, so a level is higher than each of its bumps.
    width = np.asarray(bumps.kernel.width)
    peak = np.exp(width**2 / 2) / (width * (bumps.locations + warp.shift) * SPACING)
    centre = np.average(
        np.log1p(nodes / warp.shift) / warp.length, weights=counts.reshape(-1, len(nodes)).sum(0) + 1e-9
    )
    mean = height * np.repeat(shares / shares[-1], bumps.sizes) / peak
    basis = _trend_basis(bumps, centre)
    trend = Trend((Separable(((basis.T,),)),), np.ones(len(basis)), has_amplitude=False)
    return Scales(bumps.locations, mean, trend, tuple(shapes.tolist()), tuple(level_shapes.tolist()), bumps.sizes)
