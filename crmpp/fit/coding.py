"""Coordinates for the coefficients that do not depend on how the variables were coded.

The default prior is independent and normal on terms whitened by their covariance, as in Zellner's g-prior. Any recoding
that spans the same model, such as the year as 2010 or as 0 in an interaction, then gives the same prior. Outlying rows
are left out of that covariance, because they would inflate it, and so narrow the prior for all the others.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from crmpp.frames.design import group_means
from crmpp.numerics.arrays import Host

_OUTLYING = 3.0  # standard deviations past the typical distance from the centre
_WORTH_TRIMMING = 0.9  # the share of its spread that some direction must fall below
_NO_SPREAD = 1e-9  # a share that is rounding error
_MOST_TRIMS = 50


class Coding(NamedTuple):
    """`(terms - centre) @ basis` is white, and its coefficients are `root` times those for one s.d. of each term."""

    centre: Host
    basis: Host
    root: Host

    def whiten(self, terms: Host) -> Host:
        return (terms - self.centre) @ self.basis

    def coefficients(self, white: Host) -> Host:
        """In the data's units, from those of the white terms. Terms lie along the last axis."""
        return white @ self.basis.T


def _deviations(terms: Host, weights: Host, stratum: Host) -> Host:
    return terms - group_means(terms, stratum, weights, stratum.max() + 1)[stratum]


def _triangle(rows: Host) -> Host:
    """The lower triangular L, with a positive diagonal, for which LᵀL = rowsᵀ rows."""
    lower = np.linalg.qr(rows[:, ::-1], mode="r")[::-1, ::-1]
    return lower * np.where(np.diag(lower) < 0, -1, 1)[:, None]


def _spread(deviations: Host, weights: Host) -> Host:
    return _triangle(deviations * np.sqrt(weights / weights.sum())[:, None])


def _inverse(lower: Host) -> Host:
    return solve_triangular(lower, np.eye(len(lower)), lower=True)


def choose_coding(terms: Host, weights: Host, stratum: Host | None = None, relevance: Host | float = 1.0) -> Coding:
    """For terms that are not collinear, whose rows each stand for `weights` observations.

    The covariance is taken within strata, and each row counts in it by its weight times its `relevance`.
    """
    stratum = np.zeros(len(terms), int) if stratum is None else stratum
    total, shares, kept = weights.sum(), weights * relevance, np.ones(len(terms), bool)
    deviations = _deviations(terms, shares, stratum)
    spread = _spread(deviations, shares)
    # A row's distance is judged as if it had been left out, since among few rows none can lie far from the rest.
    limit = 1 / ((np.sqrt(terms.shape[1]) + _OUTLYING) ** -2 + 1 / max(total - 1, 1))
    for _ in range(_MOST_TRIMS):
        basis = _inverse(spread)
        inside = kept & (((deviations @ basis) ** 2).sum(1) <= limit)
        if (inside == kept).all() or weights[inside].sum() < total / 2 or inside.sum() <= terms.shape[1]:
            break
        deviations = _deviations(terms, shares * inside, stratum)
        _, remaining, directions = np.linalg.svd(_spread(deviations @ basis, shares * inside))
        remaining[remaining < _NO_SPREAD] = 1.0  # a rare level, whose rows are all outlying, keeps its spread
        if remaining.min() > _WORTH_TRIMMING:
            break
        spread, kept = _triangle(remaining[:, None] * directions @ spread), inside
    deviation = np.sqrt(np.average((terms - np.average(terms, 0, weights)) ** 2, 0, weights))
    return Coding(np.average(terms, 0, weights * kept), _inverse(spread), spread / deviation)
