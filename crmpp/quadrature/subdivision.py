"""Adaptive subdivision of a window into boxes, until the covariates are resolved.

Each box has two nodes, placed at random and opposite each other. That rule is exact for a linear integrand and unbiased
for any, so a periodic covariate cannot fall in step with it. A box's error is judged from its corners, its centre and
the observed points in it, which show spikes that are too narrow for any grid to meet.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import shapely

from crmpp.numerics.arrays import Host
from crmpp.observations.window import box_overlaps, clipped_boxes, grid_points, overlaps
from crmpp.quadrature.pilot import Pilot

MOST_ERROR = 0.05  # posterior s.d.s: the accuracy rule
TOLERANCE = 0.02  # what subdivision and merging each aim for
MOST_BOXES = 2**21  # with up to four terms, and fewer in proportion with more
_FEWEST_BOXES = 2**15
_MOST_ROUNDS = 8
_MOST_SPLITS = 40  # in a round
_MOST_WITNESSES = 2**17
_VALUES_AT_ONCE = 2**21
_SD_PER_GAP = 0.4  # the rule's s.d. over the gap between a box's centre and corners: 0.3 for a parabola, 0.4 for a step
_INSET = 1 - 1e-6  # keeps corners off the steps that boxes end on


class Boxes(NamedTuple):
    """`cell` numbers the cell that each box is part of. Boxes that the window's outline crosses are `is_cut`."""

    low: Host
    high: Host
    centre: Host
    volume: Host
    cell: Host
    is_cut: Host


class Subdivision(NamedTuple):
    """`places` and `terms` are shaped (box, 2, ...). `error` is in posterior s.d.s."""

    boxes: Boxes
    places: Host
    terms: Host
    pilots: list[Pilot]
    error: float

    def nodes(self) -> tuple[Host, Host]:
        """The volume and the terms of every node."""
        return self.boxes.volume.repeat(2) / 2, self.terms.reshape(-1, self.terms.shape[-1])


class _Witnesses(NamedTuple):
    """Observed points, with the box that each is in, or -1."""

    places: Host
    terms: Host
    box: Host


def too_rough(error: float) -> str:
    """What to say of an error above `MOST_ERROR`."""
    return (
        f"integrating the covariates may err by about {error:.2g} posterior s.d., as they vary too finely or too "
        "widely for the limit on nodes (check them for codes of missing values, such as 9999)"
    )


def _take(arrays: Any, rows: Any) -> Any:
    return type(arrays)(*(each[rows] for each in arrays))


def _join(first: Boxes, second: Boxes) -> Boxes:
    return Boxes(*map(np.concatenate, zip(first, second, strict=True)))


def _size(errors: Host) -> float:
    """The boxes' errors are independent, so they add in squares."""
    return float(np.sqrt((errors**2).sum(0).max()))


def worst(badness: Host, allowed: float, most: int) -> Host:
    """The fewest entries, up to `most`, without which the rest of `badness` sums to at most `allowed`."""
    order = np.argsort(badness)
    return order[max(np.searchsorted(badness[order].cumsum(), allowed, "right"), len(order) - max(most, 0)) :]


def _locate(edges: list[Host], points: Host) -> Host:
    """The cell of a grid that each point is in, row-major."""
    index = [np.searchsorted(e[1:-1], column, "right") for e, column in zip(edges, points.T, strict=True)]
    return np.ravel_multi_index(index, [len(e) - 1 for e in edges])


def _first_edges(edges: list[Host], breaks: list[Host], most: int) -> list[Host]:
    """The cells' edges, with the rasters' own if they fit, and enough others to notice most features."""
    parts = math.ceil((_FEWEST_BOXES / math.prod(len(e) - 1 for e in edges)) ** (1 / len(edges)))
    even = [np.interp(np.arange((len(e) - 1) * parts + 1) / parts, np.arange(len(e)), e) for e in edges]
    inner = [np.unique(b[(b > e[0]) & (b < e[-1])]) for e, b in zip(edges, breaks, strict=True)]
    joined = [np.union1d(*pair) for pair in zip(even, inner, strict=True)]
    return joined if math.prod(len(e) - 1 for e in joined) <= most else even


@dataclass
class _Divider:
    terms: Callable[[Host], Host]
    polygon: Any
    rng: np.random.Generator

    def clipped(self, low: Host, high: Host, cell: Host, touches: Host, is_cut: Host) -> tuple[Boxes, Host]:
        """The boxes that have some volume in the window, and the new number of each given one, or -1."""
        centre, volume = (low + high) / 2, (high - low).prod(1) * touches
        if is_cut.any():
            centre[is_cut], volume[is_cut] = clipped_boxes(low[is_cut], high[is_cut], self.polygon)
        kept = volume > 0
        return _take(Boxes(low, high, centre, volume, cell, is_cut), kept), np.where(kept, kept.cumsum() - 1, -1)

    def start(self, edges: list[Host], finer: list[Host], points: Host) -> tuple[Boxes, _Witnesses]:
        low, high = grid_points([e[:-1] for e in finer]), grid_points([e[1:] for e in finer])
        touches = is_inside = np.ones(len(low), bool)
        if self.polygon is not None:
            touches, is_inside = (each.ravel() for each in overlaps(finer, self.polygon))
        boxes, number = self.clipped(low, high, _locate(edges, (low + high) / 2), touches, touches & ~is_inside)
        points = points[:: 1 + len(points) // _MOST_WITNESSES]
        return boxes, _Witnesses(points, self.terms(points), number[_locate(finer, points)])

    def split(self, boxes: Boxes, witnesses: _Witnesses, chosen: Host) -> tuple[Boxes, _Witnesses, Host]:
        """Halve the chosen boxes along every axis. The others, whose old numbers are returned too, come first."""
        parents, dimension = _take(boxes, chosen), boxes.low.shape[1]
        middle, is_upper = (parents.low + parents.high) / 2, grid_points([np.arange(2)] * dimension) > 0
        low = np.where(is_upper, middle[:, None], parents.low[:, None]).reshape(-1, dimension)
        high = np.where(is_upper, parents.high[:, None], middle[:, None]).reshape(-1, dimension)
        touches, is_inside = np.ones((2, len(low)), bool)
        if (unsure := parents.is_cut.repeat(len(is_upper))).any():
            touches[unsure], is_inside[unsure] = box_overlaps(low[unsure], high[unsure], self.polygon)
        children, child_number = self.clipped(
            low, high, parents.cell.repeat(len(is_upper)), touches, touches & ~is_inside
        )
        others = np.delete(np.arange(len(boxes.cell)), chosen)
        as_other, as_parent = np.full((2, len(boxes.cell) + 1), -1)
        as_other[others], as_parent[chosen] = np.arange(len(others)), np.arange(len(chosen))
        box, parent = as_other[witnesses.box], as_parent[witnesses.box]
        moved = parent >= 0
        corner = np.ravel_multi_index((witnesses.places[moved] >= middle[parent[moved]]).T, (2,) * dimension)
        child = child_number[parent[moved] * len(is_upper) + corner]
        box[moved] = np.where(child < 0, -1, len(others) + child)
        return _join(_take(boxes, others), children), witnesses._replace(box=box), others

    def probe(self, boxes: Boxes, offsets: Host) -> tuple[Host, Host]:
        """Places at `offsets` between -1 and 1 in each box, and their terms. Any outside the window is the centre."""
        places = (boxes.low + boxes.high)[:, None] / 2 + offsets * (boxes.high - boxes.low)[:, None] / 2
        if boxes.is_cut.any():
            cut = places[boxes.is_cut]
            is_inside = shapely.intersects_xy(self.polygon, cut[..., 0], cut[..., 1])
            places[boxes.is_cut] = np.where(is_inside[..., None], cut, boxes.centre[boxes.is_cut, None])
        return places, self.terms(places.reshape(-1, places.shape[-1])).reshape(*places.shape[:2], -1)

    def draw(self, boxes: Boxes) -> tuple[Host, Host]:
        offsets = self.rng.uniform(-1, 1, boxes.low.shape)
        return self.probe(boxes, np.stack([offsets, -offsets], 1))

    def errors(self, boxes: Boxes, at_nodes: Host, witnesses: _Witnesses, pilots: list[Pilot]) -> Host:
        """The s.d. of each box's error, for the total and each coefficient: the largest among the types."""
        dimension, found = boxes.low.shape[1], np.zeros((len(at_nodes), 1 + at_nodes.shape[-1]))
        offsets = np.array([(0.0,) * dimension, *itertools.product((-_INSET, _INSET), repeat=dimension)])
        step = max(1, _VALUES_AT_ONCE // len(offsets) // found.shape[1])
        for start in range(0, len(found), step):
            rows = slice(start, start + step)
            probes = np.concatenate([at_nodes[rows], self.probe(_take(boxes, rows), offsets)[1]], 1).swapaxes(0, 1)
            own = _take(witnesses, (witnesses.box >= start) & (witnesses.box < start + step))
            for pilot in pilots:
                values = pilot.influence(probes)
                pair, centre, corners = values[:2].mean(0), values[2], values[3:].mean(0)
                gaps = np.maximum(np.abs(pair - corners), np.abs(centre - corners))
                seen, around = pilot.influence(own.terms), values[:, own.box - start]
                np.maximum.at(gaps, own.box - start, np.maximum(seen - around.max(0), around.min(0) - seen))
                found[rows] = np.maximum(found[rows], _SD_PER_GAP * gaps * boxes.volume[rows, None])
        return found

    def refine(
        self, boxes: Boxes, witnesses: _Witnesses, errors: Host, pilots: list[Pilot], most: int
    ) -> tuple[Boxes, _Witnesses, bool]:
        """Split the worst boxes, up to `most` in all, and say whether that met the tolerance with room to spare."""
        children = 2 ** boxes.low.shape[1]
        for _ in range(_MOST_SPLITS):
            if _size(errors) <= 0.7 * TOLERANCE:
                return boxes, witnesses, True
            squares = (errors**2).sum(1)
            chosen = worst(squares, squares.sum() / 10, (most - len(squares)) // (children - 1))
            if not len(chosen):
                break
            boxes, witnesses, others = self.split(boxes, witnesses, chosen)
            new = _take(boxes, slice(len(others), None))
            in_new = witnesses._replace(box=witnesses.box - len(others))
            errors = np.concatenate([errors[others], self.errors(new, self.draw(new)[1], in_new, pilots)])
        return boxes, witnesses, False


def subdivide(
    terms: Callable[[Host], Host],
    breaks: list[Host],
    edges: list[Host],
    polygon: Any,
    points: Host,
    estimate: Callable[[Host, Host], list[Pilot]],
) -> Subdivision:
    """Divide the cells of a grid, clipped to `polygon` if there is one.

    Args:
        terms: The covariates at places shaped (place, axis). It is asked only about places in the window.
        breaks: Along each axis, where they are known to have kinks or steps.
        points: The observed points in the window.
        estimate: A pilot for each type, from the volumes and terms of nodes.
    """
    divider = _Divider(terms, polygon, np.random.default_rng(0))
    most = MOST_BOXES * 4 // max(4, terms(points[:0]).shape[1])
    boxes, witnesses = divider.start(edges, _first_edges(edges, breaks, most), points)
    children, seemed_done = 2 ** len(edges), False
    for round_ in itertools.count(1):
        # Nodes are drawn afresh. Those that decided where to split would be biased against what they missed.
        found = Subdivision(boxes, *divider.draw(boxes), [], np.inf)
        volumes, at_nodes = found.nodes()
        # A trace of volume at the points keeps the estimate finite while their spike has no node.
        traces = np.full(len(witnesses.box), np.median(np.sort(volumes)[:64]) / max(1, len(witnesses.box)))
        pilots = estimate(np.append(volumes, traces), np.concatenate([at_nodes, witnesses.terms]))
        errors = divider.errors(boxes, found.terms, witnesses, pilots)
        if _size(errors) <= TOLERANCE or round_ == _MOST_ROUNDS or len(errors) + children > most:
            break
        has_hidden_features = seemed_done and _size(errors) > 2 * TOLERANCE
        # A first pilot can be far off, so one round may only go so far.
        boxes, witnesses, seemed_done = divider.refine(boxes, witnesses, errors, pilots, min(most, 4 * len(errors)))
        if has_hidden_features and children * len(boxes.cell) <= most // 2:
            boxes, witnesses, _ = divider.split(boxes, witnesses, np.arange(len(boxes.cell)))
    return found._replace(pilots=pilots, error=_size(errors))
