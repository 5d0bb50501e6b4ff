"""Whose curves are wanted. Each curve is a weighted average over members, who have a risk score and a stratum."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, gammaincinv

from crmpp.models.regression import LARGEST_LOG_RISK
from crmpp.numerics.arrays import Host

_MOST_EXACT_MEMBERS = 256
_BINS = 48
_MOST_BINNED_TERMS = 100
_FRAILTY_STEPS = np.linspace(-2.5, 2.5, 21)  # a tanh-sinh rule on the frailty's quantiles


@dataclass
class Effects:
    """Draws of the coefficients, shaped (draw, term, cause), and of the frailties, if any."""

    coefficients: Host
    frailty_variance: Host | None = None
    log_frailty: Host | None = None

    def __len__(self) -> int:
        return len(self.coefficients)

    def subset(self, draws: slice) -> Self:
        return type(self)(*(None if part is None else part[draws] for part in vars(self).values()))

    def frailty_nodes(self) -> tuple[Host, Host]:
        """Nodes, by draw, and weights that integrate over the frailty of a group not yet seen."""
        if self.frailty_variance is None:
            return np.ones((1, 1)), np.ones(1)
        levels, variance = expit(np.pi * np.sinh(_FRAILTY_STEPS)), np.maximum(self.frailty_variance, 1e-8)[:, None]
        weights = levels * (1 - levels) * np.cosh(_FRAILTY_STEPS)
        return variance * gammaincinv(1 / variance, levels), weights / weights.sum()


@dataclass
class Members:
    """Members in order of `curve`. One that stands for a bin of subjects lies `side` s.d. from the bin's mean score.

    `x` has a row of terms for each member or, if the coefficients are the scores themselves, the place of its score.
    """

    x: Host
    stratum: Host
    weight: Host
    curve: Host
    side: Host
    spread: Host | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, index: Any) -> Self:
        return type(self)(*(None if part is None else part[index] for part in vars(self).values()))

    def risks(self, coefficients: Host) -> Host:
        """Shaped (draw, member, cause)."""
        by_cause = coefficients.transpose(0, 2, 1)
        scores = by_cause[..., self.x] if self.x.ndim == 1 else np.tensordot(by_cause, self.x, (2, 1))
        if self.spread is not None:
            squares = (by_cause[..., None] * by_cause[..., None, :]).reshape(*by_cause.shape[:2], -1)
            scores += self.side * np.sqrt(
                np.maximum(np.tensordot(squares, self.spread.reshape(len(self), -1), (2, 1)), 0)
            )
        return np.exp(np.clip(scores, -LARGEST_LOG_RISK, LARGEST_LOG_RISK, out=scores), out=scores).transpose(0, 2, 1)

    def summed(self, values: Host) -> Host:
        """Weighted sums over each curve's members, which lie along the second axis."""
        starts = np.flatnonzero(np.diff(self.curve, prepend=-1))
        if len(starts) == 1 < len(self):
            return (self.weight @ values.reshape(*values.shape[:2], -1)).reshape(len(values), 1, *values.shape[2:])
        weighted = values if (self.weight == 1).all() else values * self.weight.reshape(-1, *(1,) * (values.ndim - 2))
        return weighted if len(starts) == len(self) else np.add.reduceat(weighted, starts, 1)


def individuals(x: Host, stratum: Host) -> Members:
    return Members(x, stratum, np.ones(len(x)), np.arange(len(x)), np.zeros(len(x)))


def _bins(scores: Host) -> Host:
    """Bins even in a blend of rank and value, so that neither the bulk nor an outlier is lumped."""
    per_cause, label = max(3, round(_BINS ** (1 / scores.shape[1]))), np.zeros(len(scores), np.int64)
    for score in scores.T:
        knots = np.quantile(score, np.linspace(0, 1, 65))
        blend = np.interp(score, knots, np.linspace(0, 1, 65)) + (score - knots[0]) / (knots[-1] - knots[0] + 1e-300)
        label = label * per_cause + np.minimum(blend * per_cause / 2, per_cause - 1).astype(int)
    return np.unique(label, return_inverse=True)[1]


def _summarise(x: Host, weights: Host, mean_coefficients: Host) -> Members:
    """Few members that stand for the rows of one stratum: the distinct rows, or two for each bin of risk."""
    if not x.shape[1]:
        x, weights = x[:1], weights.sum(keepdims=True)
    _, first, kind = np.unique(
        x @ np.sqrt(np.arange(2, 2 + x.shape[1]) + np.pi), return_index=True, return_inverse=True
    )
    if len(first) <= _MOST_EXACT_MEMBERS or x.shape[1] > _MOST_BINNED_TERMS:
        return replace(individuals(x[first], np.zeros(len(first), int)), weight=np.bincount(kind, weights))
    label = _bins(x @ mean_coefficients)
    groups = np.split(np.argsort(label, kind="stable"), np.bincount(label).cumsum()[:-1])
    means = np.array([np.average(x[rows], 0, weights[rows]) for rows in groups])
    spreads = np.array([np.atleast_2d(np.cov(x[rows].T, aweights=weights[rows], ddof=0)) for rows in groups])
    zeros, sides = np.zeros(2 * len(groups), int), np.tile([-1.0, 1.0], len(groups))
    return Members(
        means.repeat(2, 0), zeros, np.bincount(label, weights).repeat(2) / 2, zeros, sides, spreads.repeat(2, 0)
    )


def averages(populations: list[tuple[Host, Host, Host]], effects: Effects) -> Members:
    """One curve for each population of covariates, strata and weights."""
    parts, mean_coefficients = [], effects.coefficients.mean(0)
    for curve, (x, stratum, weights) in enumerate(populations):
        for code in np.unique(stratum):
            part = _summarise(x[stratum == code], weights[stratum == code] / weights.sum(), mean_coefficients)
            parts.append(replace(part, stratum=np.full(len(part), code), curve=np.full(len(part), curve)))
    joined = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("x", "stratum", "weight", "curve", "side")
    }
    if all(part.spread is None for part in parts):
        return Members(**joined)
    size = joined["x"].shape[1]
    return Members(
        **joined,
        spread=np.concatenate([np.zeros((len(p), size, size)) if p.spread is None else p.spread for p in parts]),
    )
