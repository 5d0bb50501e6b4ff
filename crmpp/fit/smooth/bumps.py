"""The cells of the default hazard prior: narrow bumps, on a time scale that follows the events."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.frames.ties import tied_periods
from crmpp.kernels import LogNormal
from crmpp.models.curve import Curve
from crmpp.numerics.arrays import Host

WIDTH = 0.02  # of a bump, as a share of warped follow-up
NUM_BUMPS = 37
SPACING = 1.5  # between neighbouring bumps, in widths
# The earliest places in warped follow-up for these quantiles of the events, as under a hazard that is flat at first.
_LEVELS, _EARLIEST_PLACES = np.array([0.02, 0.1, 0.5]), np.array([0.003, 0.015, 0.1])
_FEWEST_BELOW = 5  # events below a lower quantile, for it to count
_WARP_LENGTHS = np.linspace(1.3, 60, 680)
_SPANNING_DECADES = (4.0, 8.0)  # lengths over which events come to be taken as doing so
_BELOW_EARLIEST = 3.0  # how far the logarithm then reaches past the first few
_ORDINARY_LENGTH = 9.0  # in a longer warp, the same power of time is a steeper line
_TIGHT_SPREAD, _MOST_CROWDING, _FEWEST_TO_CROWD = 0.15, 0.8, 20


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

    def places(self) -> Host:
        """Of the bumps, which run two widths past each end."""
        return self.crowded(np.linspace(-2 * WIDTH, 1 + 2 * WIDTH, NUM_BUMPS))

    def edges(self) -> Host:
        """The times that part each bump from the next, with one more at each end."""
        places = self.places()
        return self.offset + self.time(np.concatenate([places[:1], (places[1:] + places[:-1]) / 2, places[-1:]]))

    def is_wide(self, lower: Host, upper: Host) -> Host:
        """Whether each period is longer than the bumps there are wide."""
        low, high = (
            np.interp(self.place(t - self.offset), self.places(), np.arange(NUM_BUMPS)) for t in (lower, upper)
        )
        return (high - low) * SPACING > 1


def choose_warp(subjects: Subjects) -> Warp:
    """Early times are spread out a little, and further if many events come very early."""
    offset = float(subjects.origins.min())
    span = float(subjects.end.max()) - offset or 1.0
    timed = subjects.event & (subjects.event_times > offset)
    times, counts = subjects.event_times[timed] - offset, subjects.num_events[timed]
    quantiles = np.full(5, span)
    if len(times):
        quantiles = np.quantile(times, [*_LEVELS, 0.25, 0.75], weights=counts, method="inverted_cdf")
    places = np.log1p(np.expm1(_WARP_LENGTHS) * quantiles[:3, None] / span) / _WARP_LENGTHS
    lengths = np.array([np.interp(*pair, _WARP_LENGTHS) for pair in zip(_EARLIEST_PLACES, places, strict=True)])
    length = float(lengths[(_LEVELS * counts.sum() >= _FEWEST_BELOW) | (_LEVELS == 0.5)].max())
    if len(times):  # events that span decades have no flat start, so the logarithm must reach down to the first few
        earliest = np.quantile(times, min(0.5, 0.002 + 1.5 / counts.sum()), weights=counts, method="inverted_cdf")
        reach = min(np.log1p(span / earliest) + _BELOW_EARLIEST, _WARP_LENGTHS[-1])
        length += np.interp(length, _SPANNING_DECADES, [0, 1]) * max(reach - length, 0)
    warp = Warp(offset, span / np.expm1(length), length)
    centre, low, high = warp.place(quantiles[2:])
    is_packed = low < centre < high and counts.sum() >= _FEWEST_TO_CROWD and subjects.count is None
    return warp._replace(centre=centre, spread=max(high - low, 1e-4)) if is_packed else warp


class Bumps(NamedTuple):
    """`spans` holds the stretch of time that each bump stands for."""

    kernel: LogNormal
    locations: Host
    spans: Host


def place_bumps(warp: Warp) -> Bumps:
    places = warp.places()
    gaps = np.gradient(places)
    widths = gaps / SPACING * warp.length
    # A log-normal density peaks at its median times exp(-width²).
    locations = warp.shift * np.expm1(warp.length * places + widths**2)
    spans = gaps * warp.length * (locations + warp.shift) * np.exp(-(widths**2) / 2)
    return Bumps(LogNormal(widths, warp.shift), locations, spans)


@cache
def _bends() -> Host:
    """A spline's bends from the smoothest on, each of mean square 1."""
    bends = np.linalg.svd(np.diff(np.eye(NUM_BUMPS), 2, axis=0), full_matrices=False)[2][::-1] * NUM_BUMPS**0.5
    return bends * np.sign(bends[:, :1])


def _knots(warp: Warp, subjects: Subjects) -> Host:
    """The bumps' places, except that those in one period of tied events give way to its middle.

    The data cannot see bends within such a period, and pin its total so exactly that a sampler could not cross them.
    """
    places = warp.places()
    if subjects.upper is not None or subjects.count is not None:
        return places
    _, lower, upper = tied_periods(subjects)
    lower, upper = (times[upper > lower] - warp.offset for times in (lower, upper))
    inside = np.clip(places, WIDTH, 1 - 1e-9)[:, None]  # those at each end belong to any period that reaches it
    members = (warp.place(lower) < inside) & (inside <= warp.place(upper))
    is_merged = warp.is_wide(lower + warp.offset, upper + warp.offset) & (members.sum(0) > 1)
    return np.union1d(places[~members[:, is_merged].any(1)], warp.place((lower + upper)[is_merged] / 2))


def prior_curve(warp: Warp, bumps: Bumps, events: Host, exposure: Host, subjects: Subjects) -> Curve:
    """The prior, centred for each group on its crude rate. Its basis is a constant, a line and the bends.

    The mass keeps the weights' scatter about the curve well below what the events could detect, so the curve alone sets
    the smoothness.
    """
    places, knots, line = warp.places(), _knots(warp, subjects), np.linspace(-1, 1, NUM_BUMPS)
    bends = [np.interp(places, knots, np.interp(knots, places, bend)) for bend in _bends()]
    basis = np.vstack([np.ones(NUM_BUMPS), line / line.std() * max(1, warp.length / _ORDINARY_LENGTH), *bends])
    mass = np.full(NUM_BUMPS, 400 + 2 * events.max())
    return Curve(bumps.locations, (events / exposure)[..., None] * bumps.spans, mass, basis)
