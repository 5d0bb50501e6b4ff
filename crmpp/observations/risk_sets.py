"""Risk sets as prefix sums.

Going backwards in time through one stratum after another, each row joins the risk set at its exit and leaves at its
entry. The total risk at any moment is then a prefix sum of these signed changes.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host, bucket, padded, pytree, static

SMALL_DATA = 1024  # below this, array sizes follow the counts of rows and events alone, so resamples share code
_GRID_CELLS = 40


@pytree
class RiskSets:
    """Changes are indexed from 1, so that position 0 of their prefix sums is an empty risk set.

    A knot is a distinct entry or exit time in a stratum; it heads the interval that runs down to the next knot.
    """

    row: Host
    change: Host
    knot_time: Host
    knot_stratum: Host
    knot_position: Host
    knot_is_lowest: Host
    first_knot: Host
    origin: Host
    last: Host
    grid: Host
    cancels: bool = static()


class DeadRows(NamedTuple):
    """The rows that end in an event, in order of stratum and time, and the distinct event times they fall on."""

    row: Host
    weight: Host
    event: Host
    time: Host
    stratum: Host
    position: Host
    survivors: Host

    @property
    def count(self) -> Host:
        return np.bincount(self.event, self.weight, len(self.time))


def starts_of_runs(*keys: Host) -> Host:
    """Whether each element differs from the one before in any of `keys`."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def _grid(times: Host, at_risk: Host, origin: float) -> Host:
    """Times that cut follow-up into cells within which the number at risk changes little."""
    edges = np.concatenate([[origin], times])
    if edges[-1] == origin:
        return np.full(_GRID_CELLS + 1, origin)
    change = np.concatenate([[0.0], np.abs(np.diff(np.log1p(at_risk))), [0.0]]).cumsum()
    elapsed = np.sqrt((edges - origin) / (edges[-1] - origin))
    progress = change + (1 + change[-1] / 2) * elapsed
    targets = np.linspace(0, progress[-1], _GRID_CELLS + 1)
    # A large step in the number at risk draws the cell's edge onto its own time.
    before = np.concatenate([[0.0], progress[1:] - np.diff(change)])
    return np.interp(targets, np.column_stack([before, progress]).ravel(), edges.repeat(2))


def index_risk_sets(
    time: Host, died: Host, entry: Host | None, strata: Host, weights: Host, origin: float | None
) -> tuple[RiskSets, DeadRows]:
    rows, num_strata = np.flatnonzero(weights).astype(np.int32), int(strata.max()) + 1
    cancels = entry is not None or num_strata > 1
    # At one time, rows leave before censored rows join, and the dead join last.
    at, kind, row = time[rows], 1 + died[rows].astype(np.int8), rows
    if cancels:
        leaves = np.full(len(rows), -1.0) if entry is None else entry[rows]
        at, kind, row = np.concatenate([at, leaves]), np.concatenate([kind, 0 * kind]), np.tile(rows, 2)
    order = np.lexsort((kind, -at, strata[row]))
    at, kind, row = at[order], kind[order], row[order]
    stratum, change = strata[row], np.where(kind == 0, -1, 1) * weights[row]
    at_risk = np.concatenate([[0.0], change.cumsum()])

    def position(index: Host) -> Host:
        return np.where(at_risk[index] > 0, index, 0).astype(np.int32)

    ends = np.flatnonzero(np.roll(starts_of_runs(stratum, at), -1) & (at >= 0))
    first_knot = np.searchsorted(stratum[ends], np.arange(num_strata + 1)).astype(np.int32)
    seen = np.diff(first_knot) > 0
    lowest, last = at[ends][first_knot[1:] - 1], at[ends][np.minimum(first_knot[:-1], len(ends) - 1)]
    origins = (
        np.where(seen, lowest, 0.0) if origin is None and entry is not None else np.full(num_strata, origin or 0.0)
    )
    spans = [ends[low:high][::-1] for low, high in pairwise(first_knot)]
    grid = np.stack([_grid(at[span], at_risk[span + 1], start) for span, start in zip(spans, origins, strict=True)])

    capacity = bucket(len(time) * (1 + cancels) + 1)
    knots = capacity if len(time) <= SMALL_DATA else bucket(len(ends))
    risk_sets = RiskSets(
        row=padded(np.concatenate([row[:1], row]), capacity, row[0]),
        change=padded(np.concatenate([[0.0], change]), capacity),
        knot_time=padded(at[ends], knots, at[ends[-1]]),
        knot_stratum=padded(stratum[ends], knots, stratum[-1]),
        knot_position=padded(position(ends + 1), knots),
        knot_is_lowest=padded(np.roll(starts_of_runs(stratum[ends]), -1), knots, True),
        first_knot=first_knot,
        origin=origins,
        last=np.where(seen, last, origins),
        grid=grid,
        cancels=cancels,
    )

    dead = np.flatnonzero(kind == 2)
    dead = dead[np.lexsort((at[dead], stratum[dead]))]
    starts = starts_of_runs(stratum[dead], at[dead])
    first = dead[starts]
    events = (starts.cumsum() - 1).astype(np.int32)
    return risk_sets, DeadRows(
        row[dead], change[dead], events, at[first], stratum[first], position(first), at_risk[first]
    )
