"""Risk sets as prefix sums.

Going backwards in time through a stratum, each row joins the risk set at its exit and leaves at its entry. The total
risk at any moment is then a prefix sum of these signed changes, which restarts with each stratum.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host, bucket, padded, pytree, static

SMALL_DATA = 1024  # below this, array sizes follow the counts of rows and events alone, so resamples share code
_GRID_CELLS = 40
_LEAVES, _CENSORED, _COMPETING, _DEAD = range(4)  # the order of the changes at one time


@pytree
class RiskSets:
    """Changes are indexed from 1, so that position 0 of their prefix sums is an empty risk set.

    A knot is a distinct entry or exit time in a stratum; it heads the interval that runs down to the next knot.
    `knot_count` rows are at risk in it, and `knot_recent` is the latest knot up to it that has any.
    """

    row: Host
    change: Host
    restarts: Host | None
    knot_time: Host
    knot_stratum: Host
    knot_position: Host
    knot_count: Host
    knot_recent: Host
    knot_is_lowest: Host
    first_knot: Host
    origin: Host
    last: Host
    grid: Host
    cancels: bool = static()


class Rivals(NamedTuple):
    """At each event time, those who die of other causes count as `share` of a survivor. `position` leaves them out."""

    position: Host
    share: Host


class DeadRows(NamedTuple):
    """The rows that end in an event, in order of stratum and time, and the distinct event times they fall on."""

    row: Host
    weight: Host
    event: Host
    time: Host
    stratum: Host
    position: Host
    survivors: Host
    rivals: Rivals | None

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


def rival_share(own: Host, rival: Host, survivors: Host) -> Host:
    """The share that gives a cause its part of the time's whole jump, as in the Aalen-Johansen estimate."""
    left = survivors + 0.5  # Σ 1 / (survivors + k), the mean of a jump, is nearly log(1 + deaths / left)
    jump = own / (own + rival) * np.log1p((own + rival) / left)
    return np.clip((own / np.expm1(jump) - left) / np.maximum(rival, 1), 0, 1)


def _index_dead(at: Host, stratum: Host, kind: Host, row: Host, change: Host, before: Host) -> DeadRows:
    """From the sorted changes, and the number at risk before each."""
    dead = np.flatnonzero(kind == _DEAD)
    dead = dead[np.lexsort((at[dead], stratum[dead]))]
    starts = starts_of_runs(stratum[dead], at[dead])
    first, events = dead[starts], (starts.cumsum() - 1).astype(np.int32)
    position = np.where(before > 0, np.arange(len(at)), 0).astype(np.int32)
    survivors, rivals = before[first], None
    ending = np.flatnonzero(starts_of_runs(stratum, at, kind >= _COMPETING))
    clear = ending[np.searchsorted(ending, first, "right") - 1]
    if (clear < first).any():
        rival = survivors - before[clear]
        rivals = Rivals(position[clear], rival_share(np.bincount(events, change[dead]), rival, before[clear]))
        survivors = before[clear] + rivals.share * rival
    return DeadRows(row[dead], change[dead], events, at[first], stratum[first], position[first], survivors, rivals)


def _recent_knots(count: Host, stratum: Host) -> Host:
    """Knots run backwards in time. One before anyone has entered takes the first that has rows."""
    occupied = np.flatnonzero(count > 0)
    earlier = np.minimum(np.searchsorted(occupied, np.arange(len(count))), len(occupied) - 1)
    return occupied[earlier - (stratum[occupied[earlier]] != stratum)].astype(np.int32)


def index_risk_sets(
    time: Host, died: Host, competing: Host, entry: Host | None, strata: Host, weights: Host, origin: float | None
) -> tuple[RiskSets, DeadRows]:
    rows, num_strata, cancels = np.flatnonzero(weights).astype(np.int32), int(strata.max()) + 1, entry is not None
    at, kind, row = time[rows], np.select([died, competing], [_DEAD, _COMPETING], _CENSORED)[rows].astype(np.int8), rows
    if entry is not None:
        at, kind, row = np.append(at, entry[rows]), np.append(kind, np.full_like(kind, _LEAVES)), np.tile(rows, 2)
    order = np.lexsort((kind, -at, strata[row]))
    at, kind, row = at[order], kind[order], row[order]
    stratum, change = strata[row], np.where(kind == _LEAVES, -1, 1) * weights[row]
    restarts, at_risk = starts_of_runs(stratum), change.cumsum()
    at_risk -= (at_risk - change)[restarts][restarts.cumsum() - 1]

    ends = np.flatnonzero(np.roll(starts_of_runs(stratum, at), -1))
    first_knot = np.searchsorted(stratum[ends], np.arange(num_strata + 1)).astype(np.int32)
    seen = np.diff(first_knot) > 0
    lowest, last = at[ends][first_knot[1:] - 1], at[ends][np.minimum(first_knot[:-1], len(ends) - 1)]
    origins = (
        np.where(seen, lowest, 0.0) if origin is None and entry is not None else np.full(num_strata, origin or 0.0)
    )
    spans = [ends[low:high][::-1] for low, high in pairwise(first_knot)]
    grid = np.stack([_grid(at[span], at_risk[span], start) for span, start in zip(spans, origins, strict=True)])

    capacity = bucket(len(time) * (1 + cancels) + 1)
    knots = capacity if len(time) <= SMALL_DATA else bucket(len(ends))
    risk_sets = RiskSets(
        row=padded(np.concatenate([row[:1], row]), capacity, row[0]),
        change=padded(np.concatenate([[0.0], change]), capacity),
        restarts=padded(np.append(False, restarts), capacity) if num_strata > 1 else None,
        knot_time=padded(at[ends], knots, at[ends[-1]]),
        knot_stratum=padded(stratum[ends], knots, stratum[-1]),
        knot_position=padded(np.where(at_risk[ends] > 0, ends + 1, 0).astype(np.int32), knots),
        knot_count=padded(at_risk[ends], knots),
        knot_recent=padded(_recent_knots(at_risk[ends], stratum[ends]), knots),
        knot_is_lowest=padded(np.roll(starts_of_runs(stratum[ends]), -1), knots, True),
        first_knot=first_knot,
        origin=origins,
        last=np.where(seen, last, origins),
        grid=grid,
        cancels=cancels,
    )
    return risk_sets, _index_dead(at, stratum, kind, row, change, at_risk - change)
