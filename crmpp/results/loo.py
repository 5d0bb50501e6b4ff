"""Leave-one-out cross-validation in bounded memory, and comparisons that refuse to mix scores."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from crmpp.infer.workers import gather, in_background
from crmpp.numerics.arrays import Host
from crmpp.results.pareto import largest_good_k, smooth_log_weights

_MILD_SPREAD = 0.1  # below this s.d. of a row's log-likelihood, smoothing moves its score by under 1e-4


class Scoring(NamedTuple):
    """How a fit scores its rows. Two fits can be compared only if `name` and `identity` are both equal."""

    name: str
    identity: str
    batches: list[Host]
    score: Callable[[Host], Host]
    row: Host
    weights: Host


@dataclass
class Loo:
    """The expected log predictive density, its standard error, and the effective number of parameters.

    `pointwise` and `pareto_k` run over the rows. k is NaN where the weights vary too little to need smoothing.
    A row's score is unreliable if its k is above `good_k`, which is min(1 - 1 / log10(draws), 0.7), as in ArviZ.
    """

    elpd: float
    se: float
    p: float
    pointwise: xr.DataArray
    pareto_k: xr.DataArray
    score: str
    identity: str
    good_k: float

    def __repr__(self) -> str:
        large = int((self.pareto_k > self.good_k).sum())
        estimate = f"elpd {self.elpd:.1f} ± {self.se:.1f}, p {self.p:.1f}"
        return f"{estimate}, scoring {self.score}; {large} rows have k > {self.good_k:.2g}"


@np.errstate(invalid="ignore")
def _total(pointwise: xr.DataArray) -> tuple[float, float]:
    weights = pointwise["weight"].values
    total = float(weights @ pointwise.values)
    return total, float(np.sqrt(weights @ (pointwise.values - total / max(weights.sum(), 1)) ** 2))


@np.errstate(invalid="ignore")
def _score_batch(log_likelihood: Host) -> Host:
    """Each row's fitted score, held-out score and k, and the number of draws that they come from."""
    centre = log_likelihood.mean(0)
    centred = log_likelihood - centre
    rough = ~(np.einsum("dr,dr->r", centred, centred) <= _MILD_SPREAD**2 * len(centred))
    ratios = np.exp(np.clip(centred, -300, 300, out=centred), out=centred)
    fitted = centre + np.log(ratios.mean(0))
    held_out = centre - np.log((1 / ratios).mean(0))
    k = np.full(len(centre), np.nan)
    if rough.any():
        values = np.ascontiguousarray(log_likelihood[:, rough].T)
        log_weights, k[rough] = smooth_log_weights(-values)
        fitted[rough] = logsumexp(values, 1) - np.log(values.shape[1])
        held_out[rough] = logsumexp(values + log_weights, 1)
    held_out[centre == -np.inf] = -np.inf  # a draw that rules the row out takes all the weight
    return np.stack([fitted, held_out, k, np.full(len(k), len(centred))])


def leave_one_out(scoring: Scoring) -> Loo:
    found = np.empty((4, len(scoring.row)))
    futures = [in_background(lambda rows: _score_batch(scoring.score(rows)), rows) for rows in scoring.batches]
    gather(futures, lambda index, values: found.__setitem__((slice(None), scoring.batches[index]), values))
    order = np.argsort(scoring.row)
    coords = {"row": scoring.row[order], "weight": ("row", scoring.weights[order])}
    fitted, held_out, k = (xr.DataArray(values[order], coords, "row") for values in found[:3])
    good_k = largest_good_k(int(found[3].max(initial=0)))
    if large := int((k > good_k).sum()):
        advice = " More draws would raise that threshold." if good_k < 0.7 else ""
        message = f"{large} of {len(k)} rows have Pareto k above {good_k:.2g}, so their scores are unreliable."
        warnings.warn(message + advice, stacklevel=3)
    (elpd, se), effective_parameters = _total(held_out), _total(fitted - held_out)[0]
    return Loo(elpd, se, effective_parameters, held_out, k, scoring.name, scoring.identity, good_k)


def compare(fits: Mapping[str, Any]) -> pd.DataFrame:
    """Rank fits to the same data, or their `loo()` results, by expected log predictive density."""
    results = {name: fit if isinstance(fit, Loo) else fit.loo() for name, fit in fits.items()}
    if len({(each.score, each.identity) for each in results.values()}) > 1:
        scores = "; ".join(f"{name}: {each.score} of {len(each.pointwise)} rows" for name, each in results.items())
        raise ValueError(
            f"These scores cannot be compared, because their rows, outcomes or bins differ ({scores}). "
            "Fit the same rows, and give loo() the same bins."
        )
    best = max(results.values(), key=lambda each: each.elpd)
    table = {
        name: (each.elpd, each.se, each.p, *_total(each.pointwise - best.pointwise)) for name, each in results.items()
    }
    frame = pd.DataFrame.from_dict(table, orient="index", columns=["elpd", "se", "p", "difference", "difference_se"])
    return frame.sort_values("elpd", ascending=False)
