"""The cells of the default hazard prior: narrow bumps, on a time scale that follows the events."""

from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.kernels import LogNormal
from crmpp.kernels.tabulated import Tabulated
from crmpp.models.curve import Curve
from crmpp.numerics.arrays import Host, bucket

WIDTH = 0.02  # of a bump, as a share of warped follow-up
NUM_BUMPS = 37
SPACING = 1.5  # between neighbouring bumps, in widths
FEWEST_NODES = 128
_WIDEST = 0.15
_MEDIAN_PLACE = 0.1  # the earliest that the median event may come in warped follow-up
_WARP_LENGTHS = np.linspace(1.3, 9, 90)
_BEYOND_DISTANCES = 1.5 ** np.arange(11)
_BEYOND_MASS = 2.0


class Warp(NamedTuple):
    """u = log(1 + t / shift) / length runs from 0 to 1 over follow-up, with t counted from `offset`."""

    offset: float
    shift: float
    length: float

    def time(self, u: Host) -> Host:
        return self.shift * np.expm1(self.length * u)

    def place(self, time: Host) -> Host:
        return np.log1p(time / self.shift) / self.length


def _some(values: Host) -> Host:
    """An even sample, since rows are in order of time."""
    return values[:: max(1, len(values) // 4096)]


def choose_warp(subjects: Subjects) -> Warp:
    """Early times are spread out a little, and further if most events come very early."""
    offset = float(subjects.origins.min())
    span = float(subjects.end.max()) - offset or 1.0
    some = _some(np.flatnonzero(subjects.event))
    times, counts = subjects.event_times[some], subjects.num_events[some]
    median = np.quantile(times - offset, 0.5, weights=counts, method="inverted_cdf") / span if len(times) else 1.0
    places = np.log1p(np.expm1(_WARP_LENGTHS) * max(median, 1e-9)) / _WARP_LENGTHS
    length = float(np.interp(_MEDIAN_PLACE, places, _WARP_LENGTHS))
    return Warp(offset, span / np.expm1(length), length)


class Bumps(NamedTuple):
    """`spans` holds the stretch of time that each bump stands for."""

    kernel: LogNormal
    locations: Host
    spans: Host


def choose_width(warp: Warp, subjects: Subjects) -> float:
    """Bumps that were narrower than the steps to which times were rounded would fit the rounding."""
    exact = subjects.event if subjects.upper is None else subjects.event & (subjects.upper == subjects.time)
    times, counts = subjects.time[exact], subjects.num_events[exact]
    distinct = np.unique(_some(times))
    if subjects.count is not None or len(distinct) > min(counts.sum() / 3, 1000):
        return WIDTH
    gaps = np.diff(warp.place(distinct - warp.offset))
    return float(np.clip(0.7 * np.quantile(gaps, 0.75), WIDTH, _WIDEST)) if len(gaps) else _WIDEST


def place_bumps(warp: Warp, width: float) -> Bumps:
    inner = np.linspace(-2 * width, 1 + 2 * width, NUM_BUMPS)
    # Ever wider bumps take over after the last, so that the hazard does not drop to 0 after follow-up.
    end, takeover = warp.time(np.array([1.0, 2 * inner[-1] - inner[-2]]))
    places = np.append(inner, warp.place(end + (takeover - end) * _BEYOND_DISTANCES))
    gaps = np.gradient(places)
    widths = np.maximum(gaps / SPACING, width) * warp.length
    # A log-normal density peaks at its median times exp(-width²).
    locations = warp.shift * np.expm1(warp.length * places + widths**2)
    spans = gaps * warp.length * (locations + warp.shift) * np.exp(-(widths**2) / 2)
    return Bumps(LogNormal(widths, warp.shift), locations, spans)


def choose_nodes(warp: Warp, times: Host, events: float) -> Host:
    """Every distinct time if there are few, and otherwise a grid that is finer the more events there are."""
    most = FEWEST_NODES * (1 if events <= 2000 else 2 if events <= 200_000 else 3)
    distinct = np.unique(np.append(_some(times), 0.0))
    if len(distinct) <= most and np.isin(times, distinct).all():
        return np.append(distinct, warp.time(1 + np.arange(1, 1 + bucket(len(distinct), 32, 2) - len(distinct)) / 1000))
    return warp.time(np.linspace(0, 1, most))


@jax.jit
def _tables(kernel: LogNormal, locations: Host, nodes: Host) -> Tabulated:
    return Tabulated(kernel(nodes[:, None], locations), kernel.integral(0.0, nodes[:, None], locations))


def tabulate(bumps: Bumps, nodes: Host) -> Tabulated:
    return jax.tree.map(np.array, _tables(*jax.tree.map(np.array, (bumps.kernel, bumps.locations, nodes))))


@cache
def _basis() -> Host:
    """A constant, a line and a spline's bends from the smoothest on, each of mean square 1 and flat after follow-up."""
    line, differences = np.linspace(-1, 1, NUM_BUMPS), np.diff(np.eye(NUM_BUMPS), 2, axis=0)
    bends = np.linalg.svd(differences, full_matrices=False)[2][::-1] * NUM_BUMPS**0.5
    curves = np.vstack([np.ones(NUM_BUMPS), line / line.std(), bends * np.sign(bends[:, :1])])
    return np.pad(curves, ((0, 0), (0, len(_BEYOND_DISTANCES))), "edge")


def prior_curve(bumps: Bumps, events: Host, exposure: Host) -> Curve:
    """The prior, centred for each group on its crude rate.

    The mass keeps the weights' scatter about the curve well below what the events could detect, so the curve alone sets
    the smoothness.
    """
    mass = np.where(np.arange(len(bumps.spans)) < NUM_BUMPS, 400 + 2 * events.max(), _BEYOND_MASS)
    return Curve(bumps.locations, (events / exposure)[..., None] * bumps.spans, mass, _basis())
