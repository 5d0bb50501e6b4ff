"""A baseline's path as straight stretches, over which curves have closed forms."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host
from crmpp.results.survival.baseline import Baseline, Classes, count_below, pick, running_total

MOST_UNMERGED_NODES = 512
_MERGED_SHARE = 0.04  # of Z so far, by which a merged stretch may rise
_LARGE_RISE = 0.05


class Stretches(NamedTuple):
    """Shaped (draw, stretch, class). Z is `start` and then rises by `rise`; the other fields add up as well."""

    start: Host
    rise: Host
    duration: Host
    area: Host  # under Z
    jump_square: Host

    @classmethod
    def straight(cls, start: Host, rise: Host, duration: Host) -> "Stretches":
        duration = duration[..., None]
        jump_square = np.where(duration == 0, rise, 0.0) * rise.sum(-1, keepdims=True)
        return cls(start, rise, duration, duration * (start + rise / 2), jump_square)

    @property
    def start_by_area(self) -> Host:
        """Where a straight line with this rise must start, to have this area."""
        return np.maximum(self.area / np.maximum(self.duration, 1e-300) - self.rise / 2, 0.0)

    @property
    def jump(self) -> Host:
        """The size of the jump that a typical part of the rise belongs to."""
        return self.jump_square / np.maximum(self.rise.sum(-1, keepdims=True), 1e-300)


def _run_starts(rises: Host) -> Host:
    """Where runs of slight rises begin. They widen with Z, so their error is as small for any risk."""
    before = rises.cumsum() - rises
    alone = rises > np.minimum(_MERGED_SHARE * before / 2, _LARGE_RISE)
    level = np.floor(np.log(before + 1e-300) / _MERGED_SHARE)
    return np.flatnonzero((np.diff(level, prepend=-np.inf) > 0) | alone | np.append(False, alone[:-1]))


class Segments:
    """The path up to each of `times`. In a long path, runs of slight rises are merged."""

    def __init__(self, baseline: Baseline, stratum: int, times: Host, classes: Classes | None) -> None:
        nodes = np.sort(np.pad(baseline.nodes(stratum), ((0, 0), (1, 0))))
        needed = count_below(nodes, times.max(keepdims=True)[None] * (1 + 1e-9)).max()
        line = baseline.polyline(nodes[:, : max(needed, 2)], stratum, classes)
        last = np.maximum(count_below(line.times, times[None] * (1 + 1e-10)) - 1, 0)
        fine = Stretches.straight(line.values[:, :-1], np.diff(line.values, axis=1), np.diff(line.times))
        is_long = nodes.shape[1] > MOST_UNMERGED_NODES and len(line.times) > 1
        starts = _run_starts(fine.rise.sum(-1).max(0)) if is_long else np.arange(fine.rise.shape[1])
        self.whole = Stretches(fine.start[:, starts], *(np.add.reduceat(part, starts, 1) for part in fine[1:]))
        # A time comes after some whole stretches, the first segments of the next, and part of one more segment.
        self.count = np.searchsorted(starts, last, "right") - 1
        first, reached = starts[self.count], pick(line.values, last)
        sums = (pick(totals, last) - pick(totals, first) for totals in map(running_total, fine[1:]))
        rest = baseline.cumulative(times, stratum, classes) - reached
        self.parts = (
            Stretches(pick(line.values, first), *sums),
            Stretches.straight(reached, rest, times - pick(line.times, last)),
        )
        self.size = self.whole.rise[0].size + 2 * reached[0].size

    def total(self, term: Callable[[Stretches], Host]) -> Host:
        """The sum of `term` up to each time. Stretches lie along its last axis."""
        whole = term(self.whole)
        totals = np.zeros((*whole.shape[:-1], whole.shape[-1] + 1))
        np.cumsum(whole, -1, out=totals[..., 1:])
        index = self.count.reshape(len(self.count), *(1,) * (whole.ndim - 2), -1)
        return np.take_along_axis(totals, index, -1) + term(self.parts[0]) + term(self.parts[1])
