"""The covariates of `fit_intensity`: their coding, and a quadrature rule that resolves them."""

from functools import partial
from typing import Any

import numpy as np

from crmpp.fit.coding import choose_coding
from crmpp.frames.design import Design, check_identified
from crmpp.frames.pattern import Pattern
from crmpp.models.intensity import Effects
from crmpp.models.regression import WHITE_SCALE, Regression
from crmpp.numerics.arrays import Host
from crmpp.quadrature.merging import Rule, merge, merging_error
from crmpp.quadrature.pilot import Pilot, fit_pilot
from crmpp.quadrature.subdivision import MOST_ERROR, subdivide, too_rough
from crmpp.results.intensity import IntensityFit

_MANY = 1e9  # a window stands for a continuum of rows
_NO_SPREAD = 1e-7  # of the window's
_LEAST_SPREAD = 3e-4
_CHECKED_DRAWS = 8


def prior_basis(at_points: Host, volumes: Host, terms: Host) -> Host:
    """The lower triangular basis in which the default prior is independent.

    It whitens the terms over the points, whose spread is the information in one point however skewed the terms are
    over the window. Where the points have next to no spread, as when a level has none, it whitens them over the window.
    """
    window = choose_coding(terms, volumes * (_MANY / volumes.sum())).basis
    spread = np.zeros_like(window)
    if len(at_points) > 1:
        white = (at_points - at_points.mean(0)) @ window
        _, sizes, directions = np.linalg.svd(white / np.sqrt(len(white)), full_matrices=False)
        if len(directions := directions[sizes > _NO_SPREAD]):
            within = choose_coding(white @ directions.T, np.ones(len(white))).basis
            spread[: len(directions)] = np.linalg.solve(within, directions)
    _, sizes, directions = np.linalg.svd(spread)
    sizes = np.hypot(sizes, 1 / (1 + (sizes / _LEAST_SPREAD) ** 2))
    lower = np.linalg.qr((window @ directions.T / sizes).T, mode="r").T
    return lower * np.sign(np.diag(lower))


def _deviations(volumes: Host, terms: Host) -> Host:
    return np.sqrt(np.average((terms - np.average(terms, 0, volumes)) ** 2, 0, volumes))


class Covariates:
    """A pattern's covariates on the cells of a grid, which has these `edges` and, within the window, these `centres`.

    The rule is accurate near the `pilots`. They start as Poisson regressions, and `follow` moves them to the posterior.
    """

    def __init__(self, pattern: Pattern, edges: list[Host], centres: Host, prior: Any, prior_only: bool) -> None:
        self.pattern, self.edges, self.centres, self.prior_only = pattern, edges, centres, prior_only
        self.scale = getattr(prior, "coefficient_scale", None)
        at_points = pattern.terms(pattern.points)
        self.at_points, self.by_type = at_points, np.split(at_points, pattern.counts.cumsum()[:-1])
        self.basis = np.zeros((0, 0))
        self._resolve(self._estimate)
        self._check(self.fine.nodes()[1])
        self.centre = np.average([p.centre for p in self.fine.pilots], 0, [p.num_points for p in self.fine.pilots])

    def _check(self, terms: Host) -> None:
        centre = terms.mean(0)
        check_identified(Design("", {}, self.pattern.term_names, centre, terms - centre), np.zeros(len(terms), int))

    def _estimate(self, volumes: Host, terms: Host) -> list[Pilot]:
        if not self.basis.size:
            self._check(terms)
            self.basis = prior_basis(self.at_points, volumes, terms)
        roots = [WHITE_SCALE * self.basis] * len(self.by_type)
        if self.scale is not None:
            scales = np.broadcast_to(self.scale / _deviations(volumes, terms), (len(roots), len(self.basis)))
            roots = [np.diag(each) for each in scales]
        seen = [each[:0] if self.prior_only else each for each in self.by_type]
        return [fit_pilot(own, volumes, terms, root) for own, root in zip(seen, roots, strict=True)]

    def _resolve(self, estimate: Any) -> None:
        pattern = self.pattern
        self.fine = subdivide(
            pattern.terms, pattern.breaks, self.edges, pattern.region.polygon, pattern.points, estimate
        )
        self.rule: Rule = merge(self.fine, pattern.terms, self.edges, self.centres)

    def _frame(self) -> tuple[Host, Host]:
        """The pilots' means and s.d.s of the white coefficients, shaped (type, term)."""
        roots = [np.linalg.solve(self.basis, pilot.root) for pilot in self.fine.pilots]
        return np.linalg.solve(self.basis, self.rule.anchor.T).T, np.linalg.norm(roots, axis=2)

    def effects(self, nodes: Host, unit: float = 1.0) -> Effects:
        """For the rule's `nodes`, where -1 is padding, with their volumes in this `unit`."""
        rule, is_node = self.rule, nodes >= 0
        x = ((rule.terms[:, nodes] - self.centre) @ self.basis).swapaxes(1, 2) * (rule.volumes[:, None, nodes] > 0)
        root = np.tril(np.linalg.inv(self.basis)) / _deviations(*self.fine.nodes())
        return Effects(
            Regression(x * is_node, None, 1.0, len(x), 0, root),
            np.array([(each - self.centre).sum(0) for each in self.by_type]) @ self.basis,
            rule.volumes[:, nodes] * is_node / unit,
            self.basis.T @ rule.variance @ self.basis,
            None if self.prior_only else self._frame(),
        )

    def coefficients(self, site: Host) -> Host:
        """In the data's units, from draws of the site `beta`, shaped (..., type, term)."""
        mean, deviation = (0.0, 1.0) if self.prior_only else self._frame()
        return (mean + deviation * site) @ self.basis.T

    def _pilots_at(self, draws: Host, volumes: Host, terms: Host) -> list[Pilot]:
        pairs = zip(self.pattern.counts, draws.swapaxes(0, 1), strict=True)
        return [Pilot.from_draws(count, own, volumes, terms) for count, own in pairs]

    def _merging_error(self, fit: IntensityFit) -> float:
        """In posterior s.d.s: the root mean square over a few draws, for whichever quantity it moves most."""
        draws, has_volume = fit._coefficient_draws(), np.bincount(self.fine.boxes.cell, None, len(self.centres)) > 0
        some, errors = np.linspace(0, len(draws) - 1, _CHECKED_DRAWS).astype(int), []
        for code, pilot in enumerate(self._pilots_at(draws, *self.fine.nodes())):
            smooth = np.zeros((len(some), len(self.centres)))
            smooth[:, has_volume] = fit._mixture_at(self.centres[has_volume], code, some)
            pairs = zip(draws[some, code], smooth, strict=True)
            errors.append([merging_error(self.rule, self.fine, code, pilot, *pair) for pair in pairs])
        return float(np.sqrt(np.mean(np.square(errors), 1).max()))

    def record_error(self, fit: IntensityFit) -> float:
        """Put the rule's size and error in the notes of a fit that used it. Returns the part that is due to merging."""
        merging = self._merging_error(fit)
        error = float(np.hypot(merging, self.fine.error))
        fit.notes |= {"covariate_boxes": len(self.fine.terms), "integration_error": error}
        if error > MOST_ERROR:
            fit.notes["inaccuracies"] = [*fit.notes.get("inaccuracies", []), too_rough(error)]
        return merging

    def follow(self, fit: IntensityFit) -> None:
        self._resolve(partial(self._pilots_at, fit._coefficient_draws()))
