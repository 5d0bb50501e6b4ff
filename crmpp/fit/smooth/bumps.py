"""The cells of the default hazard prior: narrow bumps, on a time scale that follows the events."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.kernels import LogNormal
from crmpp.models.curve import Curve
from crmpp.numerics.arrays import Host

WIDTH = 0.02  # of a bump, as a share of warped follow-up
NUM_BUMPS = 37
SPACING = 1.5  # between neighbouring bumps, in widths
_MEDIAN_PLACE = 0.1  # the earliest that the median event may come in warped follow-up
_WARP_LENGTHS = np.linspace(1.3, 9, 90)
_TIGHT_SPREAD, _MOST_CROWDING, _FEWEST_TO_CROWD = 0.15, 0.8, 20
_BEYOND_DISTANCES = 1.5 ** np.arange(11)
_BEYOND_MASS = 2.0


class Warp(NamedTuple):
    """The place u = log(1 + t / shift) / length runs from 0 to 1 over follow-up, with t counted from `offset`.

    The middle half of the events takes up `spread` around the place `centre`.
    """

    offset: float
    shift: float
    length: float
    centre: float = 0.5
    spread: float = 1.0

    def crowded(self, even: Host) -> Host:
        """Evenly spaced places, drawn in towards the events if those are tightly packed."""
        if self.spread >= _TIGHT_SPREAD:
            return even
        share, ends = _MOST_CROWDING * (1 - self.spread / _TIGHT_SPREAD), np.array([0.0, 1.0, -1.0, 2.0])
        first, last, *outer = np.arcsinh(2 * (ends - self.centre) / self.spread)
        angles = np.union1d(np.linspace(*outer, 4000), [first, last])
        places = self.centre + self.spread / 2 * np.sinh(angles)
        return np.interp(even, (1 - share) * places + share * (angles - first) / (last - first), places)

    def time(self, u: Host) -> Host:
        return self.shift * np.expm1(self.length * u)

    def place(self, time: Any) -> Any:
        return np.log1p(time / self.shift) / self.length


def even_sample(values: Host) -> Host:
    """Rows are in order of time, so every so many stand for them all."""
    return values[:: max(1, len(values) // 4096)]


def choose_warp(subjects: Subjects) -> Warp:
    """Early times are spread out a little, and further if most events come very early."""
    offset = float(subjects.origins.min())
    span = float(subjects.end.max()) - offset or 1.0
    some = even_sample(np.flatnonzero(subjects.event))
    times, counts = subjects.event_times[some], subjects.num_events[some]
    quartiles = np.full(3, span)
    if len(times):
        quartiles = np.quantile(times - offset, [0.25, 0.5, 0.75], weights=counts, method="inverted_cdf")
    places = np.log1p(np.expm1(_WARP_LENGTHS) * max(quartiles[1] / span, 1e-9)) / _WARP_LENGTHS
    length = float(np.interp(_MEDIAN_PLACE, places, _WARP_LENGTHS))
    warp = Warp(offset, span / np.expm1(length), length)
    low, centre, high = warp.place(quartiles)
    is_packed = low < centre < high and counts.sum() >= _FEWEST_TO_CROWD and subjects.count is None
    return warp._replace(centre=centre, spread=max(high - low, 1e-4)) if is_packed else warp


class Bumps(NamedTuple):
    """`spans` holds the stretch of time that each bump stands for."""

    kernel: LogNormal
    locations: Host
    spans: Host


def place_bumps(warp: Warp) -> Bumps:
    inner = warp.crowded(np.linspace(-2 * WIDTH, 1 + 2 * WIDTH, NUM_BUMPS))
    # Ever wider bumps take over after the last, so that the hazard does not drop to 0 after follow-up.
    end, takeover = warp.time(np.array([1.0, 2 * inner[-1] - inner[-2]]))
    places = np.append(inner, warp.place(end + (takeover - end) * _BEYOND_DISTANCES))
    gaps = np.gradient(places)
    widths = gaps / SPACING * warp.length
    # A log-normal density peaks at its median times exp(-width²).
    locations = warp.shift * np.expm1(warp.length * places + widths**2)
    spans = gaps * warp.length * (locations + warp.shift) * np.exp(-(widths**2) / 2)
    return Bumps(LogNormal(widths, warp.shift), locations, spans)


@cache
def _basis() -> Host:
    """A constant, a line and a spline's bends from the smoothest on, each of mean square 1 and flat after follow-up."""
    line, differences = np.linspace(-1, 1, NUM_BUMPS), np.diff(np.eye(NUM_BUMPS), 2, axis=0)
    bends = np.linalg.svd(differences, full_matrices=False)[2][::-1] * NUM_BUMPS**0.5
    curves = np.vstack([np.ones(NUM_BUMPS), line / line.std(), bends * np.sign(bends[:, :1])])
    return np.pad(curves, ((0, 0), (0, len(_BEYOND_DISTANCES))), "edge")


def prior_curve(bumps: Bumps, events: Host, exposure: Host, resolution: float) -> Curve:
    """The prior, centred for each group on its crude rate, and without bends shorter than `resolution` in warped time.

    The mass keeps the weights' scatter about the curve well below what the events could detect, so the curve alone sets
    the smoothness.
    """
    mass = np.where(np.arange(len(bumps.spans)) < NUM_BUMPS, 400 + 2 * events.max(), _BEYOND_MASS)
    resolved = (np.arange(NUM_BUMPS) - 1) * resolution < 1
    return Curve(bumps.locations, (events / exposure)[..., None] * bumps.spans, mass, _basis() * resolved[:, None])
