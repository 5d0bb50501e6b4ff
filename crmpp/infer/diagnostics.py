"""Rank-normalised R-hat and bulk effective sample size, without the cost of importing ArviZ."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from crmpp.numerics.arrays import Host

MOST_R_HAT = 1.01
LEAST_ESS = 400


def _normal_scores(draws: Host) -> Host:
    flat = draws.reshape(-1, draws.shape[-1])
    ordered = np.sort(flat, 0)
    ranks = [
        np.searchsorted(o, f, "left") + np.searchsorted(o, f, "right") + 1
        for o, f in zip(ordered.T, flat.T, strict=True)
    ]
    return ndtri((np.transpose(ranks) / 2 - 3 / 8) / (len(flat) + 1 / 4)).reshape(draws.shape)


def convergence(draws: Host) -> tuple[Host, Host]:
    """R-hat and ESS for each column of draws shaped (chain, draw, column).

    Both are NaN for a column that is constant or holds a NaN, and for chains of under four draws.
    """
    half = draws.shape[1] // 2
    if half < 2 or not draws.size:
        return np.full(draws.shape[2], np.nan), np.full(draws.shape[2], np.nan)
    split = np.concatenate([draws[:, :half], draws[:, -half:]])
    with np.errstate(invalid="ignore", divide="ignore"):
        bulk, tails = _normal_scores(split), _normal_scores(np.abs(split - np.median(split, (0, 1))))
        ess = effective_sample_size(bulk)
        most = bulk[..., 0].size * np.log10(bulk[..., 0].size)  # antithetic chains can give absurd estimates
        r_hat, ess = np.fmax(gelman_rubin(bulk), gelman_rubin(tails)), np.where((ess > most) | (ess < 0), most, ess)
    spoilt = np.isnan(draws).any((0, 1))
    return np.where(spoilt, np.nan, r_hat), np.where(spoilt, np.nan, ess)


def has_converged(draws: Host) -> bool:
    """The thresholds are those for the default 4,000 draws, and relax in proportion when fewer were asked for.

    A constant, such as survival before anyone enters, is passed over, unless nothing else moves either.
    """
    varies = (draws != draws[:1, :1]).any((0, 1))
    if not varies.any():
        return not draws.size
    r_hat, ess = convergence(draws[..., varies])
    share = min(1.0, draws.shape[0] * draws.shape[1] / 4000)
    return bool((r_hat < 1 + (MOST_R_HAT - 1) / share).all() and (ess > LEAST_ESS * share).all())
