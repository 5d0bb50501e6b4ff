"""The times at which the default hazard's kernels are tabulated, and the tables."""

import jax
import numpy as np

from crmpp.fit.smooth.bumps import Bumps, Warp
from crmpp.kernels import LogNormal
from crmpp.kernels.tabulated import Tabulated
from crmpp.numerics.arrays import Host, bucket

FEWEST_NODES = 128


def _even_sample(values: Host) -> Host:
    return values[:: max(1, len(values) // 4096)]


def choose_nodes(warp: Warp, times: Host, events: float) -> Host:
    """Every distinct time if there are few, and otherwise a grid that is finer the more events there are."""
    most = FEWEST_NODES * (1 if events <= 2000 else 2 if events <= 200_000 else 3)
    distinct = np.unique(np.append(_even_sample(times), 0.0))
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
