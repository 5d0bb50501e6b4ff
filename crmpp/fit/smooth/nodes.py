"""The times at which the default hazard's kernels are tabulated, and the tables."""

import jax
import numpy as np

from crmpp.fit.smooth.bumps import NUM_BUMPS, Bumps, Warp, even_sample
from crmpp.frames.subjects import Subjects
from crmpp.kernels import LogNormal
from crmpp.kernels.tabulated import Tabulated
from crmpp.numerics.arrays import Host, bucket

FEWEST_NODES = 128
_EVENTS_PER_ROUNDED_TIME = 3
_SHORTEST_WAVE = 1.5  # that the bumps can begin to follow, in the gaps between them


def choose_nodes(warp: Warp, times: Host, events: float) -> Host:
    """Every distinct time if there are few, and otherwise a grid that is finer the more events there are."""
    most = FEWEST_NODES * (1 if events <= 2000 else 2 if events <= 200_000 else 3)
    distinct = np.unique(np.append(even_sample(times), 0.0))
    if len(distinct) <= most and np.isin(times, distinct).all():
        return np.append(distinct, warp.time(1 + np.arange(1, 1 + bucket(len(distinct), 32, 2) - len(distinct)) / 1000))
    return warp.time(np.append(0.0, warp.crowded(np.linspace(0, 1, most)[1:])))


def share_to_nodes(position: Host, values: Host, group: Host, shape: tuple[int, int]) -> Host:
    """Share each value between the two nodes around its position."""
    node, size = np.minimum(position.astype(np.intp), shape[1] - 2), shape[0] * shape[1]
    upper, index = values * (position - node), group * np.intp(shape[1]) + node
    return (np.bincount(index, values - upper, size) + np.bincount(index + 1, upper, size)).reshape(shape)


@jax.jit
def _tables(kernel: LogNormal, locations: Host, nodes: Host) -> Tabulated:
    return Tabulated(kernel(nodes[:, None], locations), kernel.integral(0.0, nodes[:, None], locations))


def tabulate(bumps: Bumps, nodes: Host) -> Tabulated:
    return jax.tree.map(np.array, _tables(*jax.tree.map(np.array, (bumps.kernel, bumps.locations, nodes))))


def rounding_step(warp: Warp, subjects: Subjects) -> float | None:
    """The step to which event times were rounded, if it is so coarse that the bumps could fit the rounding."""
    if subjects.upper is not None or subjects.count is not None:
        return None
    distinct = np.unique(even_sample(subjects.time[subjects.event]))
    if not 2 <= len(distinct) <= min(subjects.num_events.sum() / _EVENTS_PER_ROUNDED_TIME, 1000):
        return None
    step, places = float(np.median(np.diff(distinct))), warp.crowded(np.linspace(0, 1, NUM_BUMPS))
    return step if warp.place(step) > _SHORTEST_WAVE * np.diff(places).min() else None


def tabulate_rounded(bumps: Bumps, nodes: Host, event_times: Host, step: float, end: float) -> Tabulated:
    """As in a life table, the hazard at a rounded time is its average over the times that round to it."""
    times = np.unique(event_times)
    middles = (times[1:] + times[:-1]) / 2
    lows = np.maximum(np.where(times > step * 1.01, times - step / 2, 0.0), np.append(0.0, middles))
    highs = np.minimum(times + step / 2, np.append(middles, end))
    cell = np.searchsorted(middles, nodes)
    low, high = lows[cell], highs[cell]
    exact, before, after = (tabulate(bumps, at) for at in (nodes, low, high))
    mean, inside = (after.integrals - before.integrals) / (high - low)[:, None], (low <= nodes) & (nodes <= high)
    averaged = Tabulated(mean, before.integrals + mean * (nodes - low)[:, None])
    return jax.tree.map(lambda new, old: np.where(inside[:, None], new, old), averaged, exact)
