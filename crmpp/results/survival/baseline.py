"""What curves need from draws of a baseline: Z(t) by stratum, split into classes such as causes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import numpy as np

from crmpp.numerics.arrays import Host

Classes = Callable[[Host], Host]
"""Maps marks, shaped (..., axes), to each one's share in every class, shaped (..., classes). Shares sum to 1."""


def pick(values: Host, index: Host) -> Host:
    """`values[d, index[d, ...]]` for each draw d. Either array may have a single row that all draws share."""
    if len(index) == 1:
        return values.take(index[0], 1)
    return values.reshape(-1, *values.shape[2:]).take(index + values.shape[1] * np.arange(len(values))[:, None], 0)


def count_below(ordered: Host, points: Host, inclusive: bool = True) -> Host:
    """`numpy.searchsorted`, row by row."""
    side: Literal["left", "right"] = "right" if inclusive else "left"
    if len(ordered) == 1:
        return np.searchsorted(ordered[0], points, side)
    if points.shape[1] >= 64:  # enough to pay for a call on each row
        rows = zip(ordered, np.broadcast_to(points, (len(ordered), points.shape[1])), strict=True)
        return np.array([row.searchsorted(some, side) for row, some in rows])
    size, flat = ordered.shape[1], np.ascontiguousarray(ordered).ravel()
    offset = np.arange(len(ordered))[:, None] * size - 1
    count, compare = np.zeros((len(ordered), points.shape[1]), np.intp), np.less_equal if inclusive else np.less
    for bit in reversed(range(size.bit_length())):
        further = np.minimum(count + (1 << bit), size)
        count = np.where(compare(flat[offset + further], points), further, count)
    return count


def running_total(values: Host) -> Host:
    """Cumulative sums along the second axis, after a leading 0."""
    totals = np.zeros((len(values), values.shape[1] + 1, *values.shape[2:]))
    np.cumsum(values, 1, out=totals[:, 1:])
    return totals


class Polyline(NamedTuple):
    """Z as straight segments, of which the vertical ones are jumps.

    Shapes are (draw, point) and (draw, point, class).
    """

    times: Host
    values: Host


class Baseline(ABC):
    """Draws lie along the first axis of every array, which has length 1 where they all agree."""

    @abstractmethod
    def subset(self, draws: slice) -> Self: ...

    @abstractmethod
    def cumulative(self, times: Host, stratum: int, classes: Classes | None = None) -> Host:
        """Z at `times`, shaped (draw, time, class).

        Without `classes`, there is a class for each cause's own measure.
        """

    @abstractmethod
    def nodes(self, stratum: int) -> Host:
        """Times, by draw, between which Z is linear."""

    @abstractmethod
    def polyline(self, nodes: Host, stratum: int, classes: Classes | None = None) -> Polyline:
        """Z through the sorted `nodes`."""

    @abstractmethod
    def sample_marks(self, rng: np.random.Generator, times: Host, stratum: int) -> Host:
        """Marks for events at `times`, shaped (draw, row)."""
