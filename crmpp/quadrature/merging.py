"""Reducing a subdivision to few nodes, given that the rest of the intensity is smooth across each cell.

A cell keeps the covariates at its centre wherever that is accurate. Otherwise its nodes are merged into one that has
their integral and their mean terms under the pilot. A cell that is too mixed for that is divided by its terms, and each
part gets a node in a place of its own. The variance that merging loses is restored as a factor on the whole integral.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host
from crmpp.observations.window import grid_points
from crmpp.quadrature.pilot import Pilot, narrowed, tilt
from crmpp.quadrature.subdivision import TOLERANCE, Subdivision, worst

_SLOPE = 0.4  # how much the log of the smooth intensity may change across a cell
_MOST_SKEW = 2 * TOLERANCE  # a third cumulant moves a mean by half of itself
_PARTS_OF_INTERVAL = 4  # in one dimension nodes are cheap, so a rough cell gets several
_MOST_DIVISIONS = 12
_EXTRA_NODES = 3  # at most, for each cell
_EXTRA_NODES_AT_LEAST = 8192


class Rule(NamedTuple):
    """∫ f(x) exp(β·z(x)) dx ≈ exp(δᵀ variance δ / 2) Σ volumes · f(places) · exp(β·terms), where δ = β - anchor.

    The first nodes are the grid's cells, in order, and may have no volume. The others lie in `cell`. From
    `volumes` on, each field has a row for each type.
    """

    places: Host
    cell: Host
    volumes: Host
    terms: Host
    anchor: Host
    variance: Host

    def log_factor(self, code: int, coefficients: Host) -> Host:
        """For coefficients along the last axis."""
        shift = coefficients - self.anchor[code]
        return ((shift @ self.variance[code]) * shift).sum(-1) / 2


class _Nodes(NamedTuple):
    places: Host
    volumes: Host
    terms: Host
    cell: Host


class _Merged(NamedTuple):
    """For one type, each group's volume and terms, and each node's expected points and terms less its group's."""

    volumes: Host
    terms: Host
    counts: Host
    deviations: Host


def _sums(group: Host, values: Host, groups: int) -> Host:
    return np.column_stack([np.bincount(group, column, groups) for column in values.T])


def _error_by_scale(errors: Host, shape: tuple[int, ...]) -> float:
    """The cells' errors, summed in blocks of the size at which they add up to most. Errors in step add up fast."""
    index, sizes = np.unravel_index(np.arange(len(errors)), shape), []
    for block in 4 ** np.arange(np.ceil(np.log(max(shape)) / np.log(4)) + 1).astype(int):
        own = np.ravel_multi_index([each // block for each in index], [-(-size // block) for size in shape])
        sizes.append(np.sqrt((_sums(own, errors, 0) ** 2).sum(0).max()))
    return float(max(sizes))


def _rough_cells(nodes: _Nodes, at_centres: Host, shape: tuple[int, ...], pilots: list[Pilot]) -> Host:
    """The cells that their centres stand for worst: enough of them that the rest meet the tolerance."""
    cells = len(at_centres)
    volumes = np.bincount(nodes.cell, nodes.volumes, cells)[:, None]
    errors = np.hstack(
        [
            volumes * pilot.influence(at_centres)
            - _sums(nodes.cell, nodes.volumes[:, None] * pilot.influence(nodes.terms), cells)
            for pilot in pilots
        ]
    )
    sizes = np.abs(errors).max(1)
    # The last limit leaves errors that meet the tolerance even if they all add up.
    for limit in np.geomspace(sizes.max() + TOLERANCE, TOLERANCE / cells, 16):
        if _error_by_scale(errors * (sizes <= limit)[:, None], shape) <= TOLERANCE:
            break
    return sizes > limit


def _merge(nodes: _Nodes, group: Host, groups: int, pilot: Pilot) -> _Merged:
    log_risk, highest = nodes.terms @ pilot.coefficients, np.full(groups, -np.inf)
    np.maximum.at(highest, group, log_risk)
    weights = nodes.volumes * np.exp(log_risk - highest[group])
    totals = np.bincount(group, weights, groups)
    terms = _sums(group, weights[:, None] * nodes.terms, groups) / totals[:, None]
    volumes = totals * np.exp(highest - terms @ pilot.coefficients)
    return _Merged(volumes, terms, nodes.volumes * pilot.density(nodes.terms), nodes.terms - terms[group])


def _centroids(nodes: _Nodes, group: Host, groups: int, weights: Host) -> Host:
    return _sums(group, weights[:, None] * nodes.places, groups) / np.bincount(group, weights, groups)[:, None]


def _skew(group: Host, merged: _Merged, pilot: Pilot) -> Host:
    """The third cumulant that each group loses and a bound on the fourth, added, shaped (group, coefficient)."""
    within, between = merged.deviations @ pilot.root, ((merged.terms - pilot.centre) @ pilot.root)[group]
    second, groups = merged.counts[:, None] * within**2, len(merged.volumes)
    third, fourth = second * (within + 3 * between), second * (np.abs(within) + 2 * np.abs(between)) ** 2
    return np.abs(_sums(group, third, groups)) + _sums(group, fourth, groups)


def _drift(group: Host, merged: _Merged, pilot: Pilot, terms: Host, offsets: Host) -> Host:
    """The squared error from taking the smooth intensity at one place, shaped (group, score)."""
    influence = _SLOPE * merged.counts[:, None] * pilot.scores(terms)
    return np.sum([_sums(group, influence * along[:, None], len(merged.volumes)) ** 2 for along in offsets.T], 0)


def _too_mixed(badness: Host, allowed: float, most: int) -> Host:
    """The groups to divide, for the sake of each column of `badness` whose sum is more than `allowed`."""
    failing = badness[:, badness.sum(0) > allowed].sum(1)
    return worst(failing, max(allowed / 2, failing.sum() / 10), most)


def _group(nodes: _Nodes, widths: Host, low: Host, pilots: list[Pilot], most: int) -> tuple[Host, Host, Host]:
    """Each node's group; and for each group its place, and whether it needs that place rather than its cell's."""
    is_interval = nodes.places.shape[1] == 1
    part = np.clip((nodes.places[:, 0] - low[:, 0]) / widths[:, 0] * _PARTS_OF_INTERVAL, 0, _PARTS_OF_INTERVAL - 1)
    keys, group = np.unique(nodes.cell * _PARTS_OF_INTERVAL + is_interval * part.astype(int), return_inverse=True)
    is_free = np.full(len(keys), is_interval)
    for division in itertools.count():
        groups = len(is_free)
        merged = [_merge(nodes, group, groups, pilot) for pilot in pilots]
        pairs = list(zip(merged, pilots, strict=True))
        counts = np.sum([each.counts for each in merged], 0) + 1e-100 * nodes.volumes / nodes.volumes.max()
        places = _centroids(nodes, group, groups, np.where(is_free[group], counts, nodes.volumes))
        offsets, room = (nodes.places - places[group]) / widths, (most - is_free.sum()) // 4
        skew = np.hstack([_skew(group, *pair) for pair in pairs])
        drift = np.hstack([_drift(group, *pair, nodes.terms, offsets) for pair in pairs])
        chosen = np.union1d(_too_mixed(skew, _MOST_SKEW, room), _too_mixed(drift, TOLERANCE**2, room))
        if not len(chosen) or division == _MOST_DIVISIONS:
            break
        # Each is cut at the mean of the term whose spread matters most, which soon parts the values of a discrete one.
        spreads = [m.counts[:, None] * m.deviations**2 * (pilot.root**2).sum(1) for m, pilot in pairs]
        term = _sums(group, np.sum(spreads, 0), groups).argmax(1)
        values = nodes.terms[np.arange(len(group)), term[group]]
        means = np.bincount(group, counts * values) / np.bincount(group, counts)
        is_chosen = np.isin(np.arange(groups), chosen)
        keys, group = np.unique(2 * group + (is_chosen[group] & (values > means[group])), return_inverse=True)
        is_free = (is_free | is_chosen)[keys // 2]
    return group, places, is_free


def merge(fine: Subdivision, terms: Callable[[Host], Host], edges: list[Host], centres: Host) -> Rule:
    """A rule for the grid that was subdivided, whose cells have these `centres` in the window."""
    pilots, cells = fine.pilots, len(centres)
    nodes = _Nodes(fine.places.reshape(-1, len(edges)), *fine.nodes(), fine.boxes.cell.repeat(2))
    cell_volumes = np.bincount(nodes.cell, nodes.volumes, cells)
    at_centres = np.tile(pilots[0].centre, (cells, 1))
    at_centres[cell_volumes > 0] = terms(centres[cell_volumes > 0])
    is_rough = _rough_cells(nodes, at_centres, tuple(len(e) - 1 for e in edges), pilots)
    anchor = np.array([pilot.coefficients for pilot in pilots])
    volumes, values = np.tile(cell_volumes * ~is_rough, (len(pilots), 1)), np.tile(at_centres, (len(pilots), 1, 1))
    if not is_rough.any():
        return Rule(centres, np.arange(cells), volumes, values, anchor, np.zeros((*anchor.shape, anchor.shape[1])))

    nodes = _Nodes(*(each[is_rough[nodes.cell]] for each in nodes))
    widths, low = grid_points([np.diff(e) for e in edges]), grid_points([e[:-1] for e in edges])
    most = max(_EXTRA_NODES * cells, _EXTRA_NODES_AT_LEAST)
    group, places, is_free = _group(nodes, widths[nodes.cell], low[nodes.cell], pilots, most)
    slot = np.zeros(len(places), int)
    slot[group] = nodes.cell
    cell = np.append(np.arange(cells), slot[is_free])
    slot[is_free] = cells + np.arange(is_free.sum())
    volumes = np.pad(volumes, [(0, 0), (0, is_free.sum())])
    values = np.pad(values, [(0, 0), (0, is_free.sum()), (0, 0)])
    variance = []
    for code, pilot in enumerate(pilots):
        merged = _merge(nodes, group, len(places), pilot)
        values[code, :cells][is_rough] = pilot.centre  # an emptied cell must not overflow
        volumes[code, slot], values[code, slot] = merged.volumes, merged.terms
        variance.append((merged.counts * merged.deviations.T) @ merged.deviations / pilot.num_points)
    return Rule(np.concatenate([centres, places[is_free]]), cell, volumes, values, anchor, np.array(variance))


def merging_error(rule: Rule, fine: Subdivision, code: int, pilot: Pilot, coefficients: Host, smooth: Host) -> Host:
    """How far the rule moves one type's log total and coefficients, in s.d.s, judged at one draw.

    `smooth` is that draw's smooth intensity in each cell. It absorbs errors as it absorbs the covariates' signal, so
    errors count against all the information in the points, even where the posterior is wider than that.
    """
    volumes, terms = fine.nodes()
    exact, exact_log = tilt(volumes * smooth[fine.boxes.cell.repeat(2)], terms, coefficients)
    shares, log_integral = tilt(rule.volumes[code] * smooth[rule.cell], rule.terms[code], coefficients)
    mean = shares @ rule.terms[code] + rule.variance[code] @ (coefficients - rule.anchor[code])
    white = (terms - exact @ terms) @ pilot.root
    root = narrowed(pilot.root, pilot.num_points * (exact * white.T) @ white)
    log_total = log_integral + rule.log_factor(code, coefficients) - exact_log
    return np.append(np.sqrt(pilot.num_points) * log_total, pilot.num_points * (mean - exact @ terms) @ root)
