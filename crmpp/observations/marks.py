"""Marked events. Different marks at one time are separate atoms, in an unknown order."""

import math

import numpy as np

from crmpp.numerics.arrays import Host, bucket, padded, pytree, static
from crmpp.observations.risk_sets import DeadRows, starts_of_runs

MOST_ORDER_STATES = 200_000


@pytree
class Orders:
    """The orders of tied atoms whose counts differ, as paths through a graph.

    Atoms with equal counts are exchangeable, so a state only says how many atoms of each count are still to be placed.
    Arrays are (state, count class); `atom` is the next atom of that class, and `after` the deaths that then remain.
    """

    root: Host
    log_orders: Host
    child: Host
    choices: Host
    atom: Host
    after: Host
    depth: int = static()


@pytree
class MarkedAtoms:
    """Distinct pairs of event time and mark, sorted by time and then count. Padding has count 0.

    `later` counts the tied deaths after each atom in that order, `kind` numbers the classes of exchangeable atoms, and
    `tangled` is set where the order matters. `orders` is None if it matters nowhere, or has too many states.
    """

    event: Host
    count: Host
    mark: Host
    later: Host
    kind: Host
    tangled: Host
    orders: Orders | None
    distinct: Host
    num_distinct: int
    too_tangled: bool = static()


def _graph(starts: Host, sizes: Host, counts: Host, offset: int, classes: int) -> list[Host]:
    """The states of one time, numbered in mixed radix by the atoms that remain in each class."""
    remaining = np.indices(sizes + 1).reshape(len(sizes), -1).T
    strides = np.cumprod(np.concatenate([[1], sizes[:0:-1] + 1]))[::-1]
    states = offset + np.arange(len(remaining))[:, None]
    open_ = remaining > 0
    tables = [
        np.where(open_, states - strides, states),
        remaining,
        np.where(open_, starts + sizes - remaining, starts),
        np.where(open_, (remaining @ counts)[:, None] - counts, 0),
    ]
    return [
        np.pad(table, ((0, 0), (0, classes - len(sizes))), mode="edge" if i != 1 else "constant")
        for i, table in enumerate(tables)
    ]


def _orders(event: Host, count: Host, kind: Host, tangled: Host) -> Orders | None:
    starts = np.flatnonzero(starts_of_runs(kind) & tangled)
    sizes = np.bincount(kind)[kind[starts]]
    cuts = np.flatnonzero(starts_of_runs(event[starts]))[1:]
    groups = list(zip(np.split(starts, cuts), np.split(sizes, cuts), strict=True))
    states = [math.prod(int(n) + 1 for n in group_sizes) for _, group_sizes in groups]
    if sum(states) > MOST_ORDER_STATES:
        return None
    offsets, classes = np.cumsum([0, *states]), max(len(group) for group, _ in groups)
    graphs = [_graph(s, n, count[s], offset, classes) for (s, n), offset in zip(groups, offsets, strict=False)]
    child, choices, atom, after = (np.concatenate(tables) for tables in zip(*graphs, strict=True))
    atoms = [int(n.sum()) for _, n in groups]
    log_orders = np.array([math.lgamma(n + 1) for n in atoms])
    return Orders(offsets[1:] - 1, log_orders, child, choices.astype(float), atom, after.astype(float), max(atoms))


def index_marks(dead: DeadRows, marks: Host, least: int) -> MarkedAtoms:
    distinct, code = np.unique(marks, axis=0, return_inverse=True)
    pairs, which = np.unique(dead.event.astype(np.int64) * max(len(distinct), 1) + code.ravel(), return_inverse=True)
    count = np.bincount(which, dead.weight, len(pairs))
    event, code = np.divmod(pairs, max(len(distinct), 1))
    order = np.lexsort((count, event))
    event, count, code = event[order], count[order], code[order]
    later = dead.count.cumsum()[event] - count.cumsum()
    new_kind = starts_of_runs(event, count)
    kind, tangled = new_kind.cumsum() - 1, np.bincount(event, new_kind)[event] > 1
    orders = _orders(event, count, kind, tangled) if tangled.any() else None
    size = bucket(len(event), least)
    return MarkedAtoms(
        event=padded(event, size),
        count=padded(count, size),
        mark=padded(distinct[code], size),
        later=padded(later, size),
        kind=padded(kind, size, size),
        tangled=padded(tangled, size),
        orders=orders,
        too_tangled=bool(tangled.any()) and orders is None,
        distinct=padded(distinct, size),
        num_distinct=max(len(distinct), 1),
    )
