"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry), for many rows at once.

It agrees with ArviZ's, and unlike that it emits no warnings, which threads cannot silence safely.
"""

import math

import numpy as np
from scipy.special import exprel, logsumexp, softmax

from crmpp.numerics.arrays import Host

_LEAST_TAIL = 5
_PRIOR_DRAWS = 10  # the weight of a prior that pulls k towards 1/2


def largest_good_k(draws: int) -> float:
    """Above this Pareto k, so many draws do not give a reliable estimate."""
    return min(1 - 1 / math.log10(max(draws, 2)), 0.7)


def _fit_pareto(excess: Host) -> tuple[Host, Host]:
    """The shape and scale of a generalized Pareto law for each sorted row, by Zhang and Stephens's method."""
    size = excess.shape[1]
    points = 30 + int(math.sqrt(size))
    quartile = excess[:, int(size / 4 + 0.5) - 1, None]
    thetas = 1 / excess[:, -1:] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.stack([np.log1p(-theta[:, None] * excess).mean(1) for theta in thetas.T], 1)
    profile = size * (np.log(-thetas / shapes) - shapes - 1)
    theta = (thetas * softmax(profile, 1)).sum(1)
    shape = np.log1p(-theta[:, None] * excess).mean(1)
    return (size * shape + _PRIOR_DRAWS / 2) / (size + _PRIOR_DRAWS), -shape / theta


@np.errstate(all="ignore")
def smooth_log_weights(log_ratios: Host) -> tuple[Host, Host]:
    """Normalised log weights and each row's k, for draws along the last axis.

    A row whose tail cannot be fitted keeps its raw weights. Its k is inf, or NaN if that is because the tail is flat.
    """
    rows, draws = log_ratios.shape
    log_weights, k = log_ratios - log_ratios.max(1, keepdims=True), np.full(rows, np.inf)
    size = math.ceil(min(draws / 5, 3 * math.sqrt(draws)))
    if size >= _LEAST_TAIL:
        row = np.arange(rows)[:, None]
        largest = np.argpartition(log_weights, -size - 1, 1)[:, -size - 1 :]
        largest = largest[row, np.argsort(log_weights[row, largest], 1)]
        cutoff, tail = np.split(np.exp(log_weights[row, largest]), [1], 1)
        shape, scale = _fit_pareto(tail - cutoff)
        depth = -np.log1p(-(np.arange(size) + 0.5) / size)
        quantiles = cutoff + scale[:, None] * depth * exprel(shape[:, None] * depth)
        fitted = np.isfinite(shape)
        log_weights[row[fitted], largest[fitted, 1:]] = np.minimum(np.log(quantiles[fitted]), 0.0)
        k = np.where(fitted, shape, np.where(cutoff[:, 0] == 1, np.nan, np.inf))
    return log_weights - logsumexp(log_weights, 1, keepdims=True), k
