"""Event times, laid out for the likelihood and for posterior draws. Padding has count 0."""

from typing import Any, NamedTuple

import jax
import numpy as np

from crmpp.numerics.arrays import Host, bucket, padded, pytree, static
from crmpp.observations.risk_sets import SMALL_DATA, DeadRows, Rivals, starts_of_runs

MOST_EXACT_TIMES = 2048
_BLOCKS_PER_E_FOLD = 30


class EventTimes(NamedTuple):
    """`position` finds the survivors' risk among the prefix sums, and `block` is where the jump is stored."""

    time: Host
    stratum: Host
    position: Host
    count: Host
    survivors: Host
    block: Host
    rivals: Rivals | None

    def take(self, index: Host, size: int) -> "EventTimes":
        fills: tuple[Any, ...] = (1.0, 0, 0, 0.0, 1.0, 0, self.rivals and Rivals(0, 0.0))
        return jax.tree.map(lambda field, fill: padded(field[index], size, fill), self, EventTimes(*fills))


class LoneDeaths(NamedTuple):
    times: EventTimes
    row: Host


@pytree
class TiedDeaths:
    """Chunks along the first axis, starting with the times whose deaths use up most of their risk set.

    With `series_only`, a time that needs quadrature gives NaN instead, which halves the time to compile.
    """

    times: EventTimes
    row: Host
    weight: Host
    slot: Host
    series_only: bool = static(default=False)


class Deaths(NamedTuple):
    """With very many event times, neighbours are pooled into blocks, whose totals alone are drawn and stored."""

    times: EventTimes
    exact: EventTimes
    pooled: EventTimes | None
    lone: LoneDeaths
    pooled_lone: LoneDeaths | None
    tied: TiedDeaths | None
    blocks: Host


def _assign_blocks(dead: DeadRows, count: Host) -> Host:
    """Each block adds about 3% at most to the variance of the cumulative hazard, so interpolating in it is safe."""
    at_risk = dead.survivors + count
    variance = np.cumsum(count / at_risk**2)
    new_stratum = starts_of_runs(dead.stratum)
    variance -= np.maximum.accumulate(np.where(new_stratum, variance - count / at_risk**2, 0))
    progress = _BLOCKS_PER_E_FOLD * np.log(np.maximum(variance, count / at_risk**2))
    progress += np.arange(len(count)) * (0.75 * MOST_EXACT_TIMES / len(count))
    alone = (count > 0.01 * at_risk) | (np.diff(progress, prepend=-np.inf) >= 1)
    return (starts_of_runs(np.floor(progress)) | new_stratum | alone | np.roll(alone, 1)).cumsum() - 1


def _chunk_ties(dead: DeadRows, times: EventTimes, tied: Host, least_deaths: int) -> TiedDeaths:
    tied = tied[np.argsort(-(times.count[tied] + 3) / (times.survivors[tied] + 1), kind="stable")]
    sizes = np.bincount(dead.event)[tied]
    per_chunk = max(4, int(len(tied) ** 0.5 / 4), len(tied) // 256)
    width = max(per_chunk * 3, int(per_chunk * sizes.sum() / max(len(tied), 1)), sizes.max(initial=0))
    width = bucket(width, least=12, steps=1)
    per_chunk = bucket(max(per_chunk, len(tied) * width // (4 * sizes.sum() + width)), least=4, steps=2)
    ends, bounds = np.concatenate([[0], sizes.cumsum()]), [0]
    while bounds[-1] < len(tied):
        bounds.append(min(bounds[-1] + per_chunk, np.searchsorted(ends, ends[bounds[-1]] + width, "right") - 1))
    chunks = bucket(len(bounds) - 1, least=least_deaths // width + 1, steps=2)
    chunk = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    first = np.array(bounds, int)[chunk]
    slot = np.arange(len(tied)) - first

    index = np.full((chunks, per_chunk), len(tied))
    index[chunk, slot] = np.arange(len(tied))
    owner = np.repeat(np.arange(len(tied)), sizes)
    within = np.arange(len(owner)) - ends[owner]
    members = np.searchsorted(dead.event, tied)[owner] + within
    place = chunk[owner], (ends[:-1] - ends[first])[owner] + within
    row = np.zeros((chunks, width), np.int32)
    weight = np.zeros((chunks, width))
    slots = np.zeros((chunks, width), np.int32)
    row[place], weight[place], slots[place] = dead.row[members], dead.weight[members], slot[owner]
    return TiedDeaths(jax.tree.map(lambda field: field[index], times.take(tied, len(tied) + 1)), row, weight, slots)


def index_deaths(dead: DeadRows, rows: int, pool: bool) -> Deaths:
    count, small = dead.count, rows <= SMALL_DATA
    pooling = pool and len(count) > MOST_EXACT_TIMES
    block = (_assign_blocks(dead, count) if pooling else np.arange(len(count))).astype(np.int32)
    shared = np.bincount(block)[block] > 1
    times = EventTimes(dead.time, dead.stratum, dead.position, count, dead.survivors, block, dead.rivals)
    rows_of_lone = dead.row[np.searchsorted(dead.event, np.arange(len(count)))]

    def select(mask: Host) -> EventTimes:
        return times.take(
            mask, bucket(len(dead.row), least=min(rows, 64), steps=2) if small else bucket(int(mask.sum()), steps=8)
        )

    def lone(mask: Host) -> LoneDeaths:
        chosen = select(mask & (count == 1))
        return LoneDeaths(chosen, padded(rows_of_lone[mask & (count == 1)], len(chosen.time)))

    tied, every = np.flatnonzero(count > 1), select(np.ones(len(count), bool))
    return Deaths(
        times=every,
        exact=select(~shared) if pooling else every,
        pooled=select(shared) if pooling else None,
        lone=lone(~shared),
        pooled_lone=lone(shared) if pooling else None,
        tied=_chunk_ties(dead, times, tied, len(every.time) if small else 0) if len(tied) else None,
        blocks=np.arange(bucket(int(block[-1]) + 1) if pooling else len(every.time), dtype=np.int32),
    )
