"""A fitted intensity over a region: its integral, and points drawn from it."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from crmpp.frames.region import Region
from crmpp.numerics.arrays import Host
from crmpp.observations.window import clipped_cells, grid_points
from crmpp.quadrature.merging import merge
from crmpp.quadrature.pilot import Pilot
from crmpp.quadrature.subdivision import MOST_ERROR, Boxes, Subdivision, subdivide, too_rough
from crmpp.results.fit import ConvergenceWarning

if TYPE_CHECKING:
    from crmpp.results.intensity import IntensityFit

VALUES_AT_ONCE = 2**22
_FEWEST_CELLS = 1500
_DRAWS_AT_ONCE = 64
_MOST_TRIES = 200
_MOVES = 8


def grid_edges(fit: "IntensityFit", region: Region, refinement: int = 1) -> list[Host]:
    """Cells across which the fit's mixtures change little."""
    fewest = round(_FEWEST_CELLS ** (1 / len(region.bounds)))
    counts = np.maximum(np.ceil(np.ptp(region.bounds, axis=1) / fit.spacing), fewest).astype(int) * refinement
    return [np.linspace(*ends, count + 1) for ends, count in zip(region.bounds, counts, strict=True)]


def _subdivided(fit: "IntensityFit", region: Region, edges: list[Host]) -> Subdivision:
    """No region's count is known relatively better than the total, so each is resolved as if it had all the points."""
    pattern, draws = fit.pattern, fit._coefficient_draws()
    counts = np.ones_like(pattern.counts) if fit.notes.get("prior_only") else pattern.counts

    def estimate(volumes: Host, terms: Host) -> list[Pilot]:
        return [Pilot.from_draws(count, draws[:, code], volumes, terms) for code, count in enumerate(counts)]

    points = pattern.points[region.contains(pattern.points)]
    fine = subdivide(pattern.terms, pattern.breaks, edges, region.polygon, points, estimate)
    if fine.error > MOST_ERROR and not fit.notes.get("prior_only"):
        warnings.warn(f"In this region, {too_rough(fine.error)}.", ConvergenceWarning, stacklevel=5)
    return fine


def integrate(fit: "IntensityFit", region: Region) -> Host:
    """The expected count in a part of the window, shaped (draw, type)."""
    edges, rule = grid_edges(fit, region), None
    places, volumes = clipped_cells(edges, region.polygon)
    if fit.pattern.covariates:
        rule = merge(_subdivided(fit, region, edges), fit.pattern.terms, edges, places)
    found = np.zeros((len(fit.mixtures[0]), len(fit.mixtures)))
    for code, total in enumerate(found.T):
        if rule is not None:
            places, volumes = rule.places, rule.volumes[code]
        nodes, step = np.flatnonzero(volumes), max(1, VALUES_AT_ONCE // len(found))
        for some in np.split(nodes, np.arange(step, len(nodes), step)):
            risk = 1.0 if rule is None else fit._risk(rule.terms[code, some], code)
            total += (fit._mixture_at(places[some], code) * risk) @ volumes[some]
        if rule is not None:
            total *= np.exp(rule.log_factor(code, fit._coefficient_draws()[:, code]))
    return found


def _uniform(low: Host, high: Host, centres: Host, region: Region, rng: np.random.Generator) -> Host:
    """A point in each box's part of the region. One that never lands there stays at that part's centre."""
    points, waiting = centres.copy(), np.arange(len(centres))
    for _ in range(_MOST_TRIES):
        tries = rng.uniform(low[waiting], high[waiting])
        inside = region.contains(tries)
        points[waiting[inside]], waiting = tries[inside], waiting[~inside]
        if not len(waiting):
            break
    return points


def _settled(points: Host, propose: Callable[[], Host], risk: Callable[[Host], Host], rng: np.random.Generator) -> Host:
    """After Metropolis moves within their boxes, which keep points on the right side of a step that crosses a box."""
    own = risk(points)
    for _ in range(_MOVES):
        other = risk(others := propose())
        moves = rng.random(len(points)) * own < other
        points, own = np.where(moves[:, None], others, points), np.where(moves, other, own)
    return points


def scatter(fit: "IntensityFit", draws: Host, totals: Host, rng: np.random.Generator) -> Iterator[tuple[Host, Host]]:
    """A pattern and its types' codes for each of the `draws`, given its expected count of each type."""
    pattern, region, fine = fit.pattern, fit.pattern.region, None
    edges, types = grid_edges(fit, region, refinement=3 if len(region.bounds) < 3 else 1), range(totals.shape[1])
    centres, volumes = clipped_cells(edges, region.polygon)
    cells = np.flatnonzero(volumes)
    if pattern.covariates:
        fine = _subdivided(fit, region, edges)
        boxes = fine.boxes
    else:
        low, high = grid_points([e[:-1] for e in edges]), grid_points([e[1:] for e in edges])
        boxes = Boxes(low[cells], high[cells], centres[cells], volumes[cells], cells, np.zeros(0))
    own_cell = np.minimum(np.searchsorted(cells, boxes.cell), len(cells) - 1)

    def choose_boxes(mixture: Host, draw: int, code: int, count: int) -> Host:
        shares = mixture[own_cell] * boxes.volume
        if fine is not None:
            shares *= fit._risk(fine.nodes()[1], code, draw).reshape(-1, 2).sum(1)
        return rng.choice(len(shares), count, p=shares / shares.sum())

    def one_pattern(mixtures: Host, draw: int, counts: Host) -> tuple[Host, Host]:
        chosen = np.concatenate([choose_boxes(mixtures[code], draw, code, counts[code]) for code in types])
        propose = partial(_uniform, boxes.low[chosen], boxes.high[chosen], boxes.centre[chosen], region, rng)
        codes = np.repeat(types, counts)

        def risk(points: Host) -> Host:
            terms = pattern.terms(points)
            return np.concatenate([fit._risk(terms[codes == code], code, draw) for code in types])

        return propose() if fine is None else _settled(propose(), propose, risk, rng), codes

    for start in range(0, len(draws), _DRAWS_AT_ONCE):
        some = slice(start, start + _DRAWS_AT_ONCE)
        mixtures = np.stack([fit._mixture_at(centres[cells], code, draws[some]) for code in types], 1)
        for draw, by_type, expected in zip(draws[some], mixtures, totals[some], strict=True):
            yield one_pattern(by_type, draw, rng.poisson(expected))
