"""A polynomial that stands in for a nearly normal log density, where a trial shows that it may."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import chdtri

from crmpp.infer.laplace import Laplace
from crmpp.numerics.arrays import Host

_TRIALS = 256
_HIGHEST_DEGREE = 4
_TAIL = 0.005  # the normal's mass beyond the radius from which every point is evaluated


def _monomials(white: Host) -> Host:
    """Shaped (term, point), up to the highest degree that leaves two trials for each term."""
    size = len(white)
    degree = max(k for k in range(_HIGHEST_DEGREE + 1) if 2 * math.comb(size + k, k) <= _TRIALS)
    factors = np.vstack([np.ones(white.shape[1]), white])
    terms = np.array(list(combinations_with_replacement(range(size + 1), degree)))
    return reduce(np.multiply, (factors[column] for column in terms.T))


def interpolate(
    log_density: Callable[[Host], Host], frame: Laplace, points: Host, tolerance: float
) -> tuple[Host, float]:
    """The log density at independent random points, and the root mean square error of those that were not evaluated.

    That error is estimated by leaving out each trial in turn. If it is over `tolerance`, every point is evaluated.
    """
    white = np.linalg.solve(frame.factor, (points - frame.mode).T)
    normal = -(white**2).sum(0) / 2
    trials, others = np.split(np.flatnonzero(-2 * normal < chdtri(len(white), _TAIL)), [_TRIALS])
    values, first = np.zeros(len(points)), np.delete(np.arange(len(points)), others)
    values[first] = log_density(points[first])
    if not len(others):
        return values, 0.0
    if np.isfinite(values).all():
        level = values[trials[0]]
        (basis, triangle), excess = np.linalg.qr(_monomials(white[:, trials]).T), (values - normal - level)[trials]
        left_out = (excess - basis @ (excess @ basis)) / (1 - (basis**2).sum(1))
        if (error := math.sqrt((left_out**2).mean())) <= tolerance:
            values[others] = np.linalg.solve(triangle, excess @ basis) @ _monomials(white[:, others])
            values[others] += normal[others] + level
            return values, error
    values[others] = log_density(points[others])
    return values, 0.0
