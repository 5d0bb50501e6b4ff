"""Simulation-based calibration. Truths and data come from NumPy code that shares nothing with crmpp's samplers.

Each family gives, for every replicate, the true values of a few quantities and 99 posterior draws of them. If the
sampler is right, the truths' ranks are uniform. Chi-squared tests of that are corrected by Bonferroni's method.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import stats

import crmpp
from benchmarks.support import show
from crmpp import kernels, levy
from crmpp.fit.hazard_problem import HazardProblem
from crmpp.fit.smooth import bumps
from crmpp.infer import chains
from crmpp.infer.workers import cores
from crmpp.observations import survival

REPLICATES, STREAMS, DRAWS, LEVEL = 200, 4, 99, 0.01
_QUICK = ("marks", "planted error")  # these get ten times the replicates
SCALE = 0.5  # of the priors on standardised coefficients and on the frailty's s.d.


def thinned(*quantities):
    draws = np.column_stack([each.values.reshape(each.sizes["draw"], -1) for each in quantities])
    return draws[:: len(draws) // DRAWS][:DRAWS]


def covariate(rng, rows):
    return stats.zscore(rng.normal(size=rows)), rng.normal(0, SCALE)


def neutral(rng, family):
    """A beta process with c = 2 on (0, 2], centred on a unit exponential, thinned from jumps above 1e-9."""
    rows, v = 20, 1e-9 ** rng.random(rng.poisson(4 * np.log(1e9)))
    z = -np.log1p(-v[rng.random(len(v)) < 1 - v])
    places, marks = np.sort(rng.uniform(0, 2, len(z))), rng.normal(size=len(z))
    (x, beta), variance = covariate(rng, rows), (SCALE * rng.normal()) ** 2
    log_risk = {
        "marks": 0 * x,
        "Cox": beta * x,
        "frailty": beta * x + np.log(rng.gamma(1 / variance, variance, 5) + 1e-300).repeat(4),
    }[family]
    atom, censor = np.searchsorted(z.cumsum(), rng.exponential(size=rows) / np.exp(log_risk)), rng.uniform(0.5, 2, rows)
    event_time = np.append(places, np.inf)[atom]
    frame = pd.DataFrame(
        {
            "t": np.minimum(event_time, censor),
            "e": event_time <= censor,
            "x": x,
            "m": np.append(marks, 0)[atom],
            "g": np.arange(rows) // 4,
        }
    )
    options = {"marks": {"mark": "m"}, "Cox": {"covariates": "x"}, "frailty": {"covariates": "x", "frailty": "g"}}[
        family
    ]
    prior = crmpp.SurvivalPrior(levy.BetaProcess(1.0, 2.0), dist.Exponential(1.0), dist.Normal(), SCALE, SCALE)
    if family == "marks" and not frame.e.any():
        return neutral(rng, family)  # a choice that depends on the data alone leaves ranks uniform
    fit = crmpp.fit_survival(
        frame,
        time="t",
        event="e",
        prior=prior,
        chains=1,
        draws=DRAWS * (1 if family == "marks" else 3),
        seed=rng.integers(2**31),
        progress=False,
        **options,
    )
    depth = z[places <= 1].sum()
    if family == "marks":
        mass = np.exp(z - z.cumsum()) * -np.expm1(-z)
        return [np.exp(-depth), mass[(places <= 1) & (marks > 0)].sum()], thinned(
            fit.survival(1.0), fit.probability(0, 1, lambda m: m > 0)
        )
    curve = fit.survival(1.0, new={"x": [0.0]})
    if family == "Cox":
        return [np.exp(-depth), beta], thinned(curve, fit.coefficients)
    return [np.exp(-np.log1p(variance * depth) / variance), beta, variance], thinned(
        curve, fit.coefficients, fit.frailty_variance
    )


def gamma_measure(rng, mass, rate, low, high):
    """On a thousand atoms at random places."""
    return rng.uniform(low, high, (1000, *np.shape(low))), rng.gamma(mass / 1000, 1 / rate, 1000)


def mixture(rng, family):
    rows, width, grid = 30, 0.4, np.linspace(0, 1, 401)
    (places, weights), (x, beta) = gamma_measure(rng, 4.0, 1.5, -0.3, 1.3), covariate(rng, rows)
    cumulative = (stats.norm.cdf(grid[:, None], places, width) - stats.norm.cdf(0, places, width)) @ weights
    risk = np.exp(beta * x)
    event_time = np.interp(rng.exponential(size=rows) / risk, cumulative, grid, right=np.inf)
    stop = rng.uniform(0.5, 1, rows)
    if family == "interval censoring":
        visits = np.column_stack([np.zeros(rows), stop / 2, stop, np.full(rows, np.inf)])
        index = np.minimum((visits < event_time[:, None]).sum(1), 3)
        outcome = {"time": (visits[np.arange(rows), index - 1], visits[np.arange(rows), index])}
    elif family == "panel counts":
        start = stop * rng.random(rows)
        outcome = {
            "time": stop,
            "entry": start,
            "count": rng.poisson(risk * (np.interp(stop, grid, cumulative) - np.interp(start, grid, cumulative))),
        }
    else:
        outcome = {"time": np.minimum(event_time, stop), "event": event_time <= stop}
    prior = crmpp.MixturePrior(
        levy.GammaProcess(4.0, 1.5), dist.Uniform(-0.3, 1.3), num_cells=16, coefficient_scale=SCALE
    )
    options = {"kernel": kernels.Gaussian(width), "prior": prior, "method": "gibbs" if family == "Gibbs" else "nuts"}
    fit = crmpp.fit_hazard(
        {"x": x},
        **outcome,
        covariates="x",
        **options,
        chains=1,
        draws=3 * DRAWS,
        seed=rng.integers(2**31),
        progress=False,
    )
    return [*(stats.norm.pdf([[0.2], [0.7]], places, width) @ weights), beta], thinned(
        fit.hazard([0.2, 0.7], new={"x": [0.0]}), fit.coefficients
    )


def default_hazard(rng):
    """The default prior is centred on the data, so here its centring is held fixed.

    The true curve comes from the prior's plain program, which the default sampler does not run.
    """
    rows, grid, options = 100, np.linspace(0, 1, 2001), {"chains": 1, "progress": False}

    def read(fit):
        return (fit.hazard([0.1, 0.6]),)

    with (
        mock.patch.object(bumps, "choose_warp", lambda _: bumps.Warp(0.0, 1 / np.expm1(1.3), 1.3)),
        mock.patch.object(HazardProblem, "totals", lambda *_: (np.array(50.0), np.array(40.0))),
    ):
        stop = rng.uniform(0.5, 1, rows)
        truth = crmpp.fit_hazard(time=stop, event=True, prior_only=True, draws=1, seed=rng.integers(2**31), **options)
        event_time = np.interp(
            rng.exponential(size=rows), truth.cumulative_hazard(grid).values.ravel(), grid, right=np.inf
        )
        outcome = {"time": np.minimum(event_time, stop), "event": event_time <= stop}
        fit = crmpp.fit_hazard(**outcome, draws=8 * DRAWS, seed=rng.integers(2**31), **options)
    return np.concatenate([each.values.ravel() for each in read(truth)]), thinned(*read(fit))


def spatial(rng):
    """The total's prior is improper, so this ranks the density of places, given their number."""
    (places, weights), at = gamma_measure(rng, 5.0, 1.0, np.zeros(2), np.ones(2)), np.array([[0.2, 0.3], [0.9, 0.6]])
    points = rng.normal(places[rng.choice(1000, 400, p=weights / weights.sum())], 0.3)
    inside = (stats.norm.cdf(1, places, 0.3) - stats.norm.cdf(0, places, 0.3)).prod(1) @ weights
    prior = crmpp.MixturePrior(levy.GammaProcess(5.0), dist.Uniform(np.zeros(2), np.ones(2)).to_event(1), num_cells=8)
    options = {
        "kernel": kernels.Product(kernels.Gaussian(0.3), kernels.Gaussian(0.3)),
        "prior": prior,
        "seed": rng.integers(2**31),
    }
    fit = crmpp.fit_intensity(
        points[((points > 0) & (points < 1)).all(1)][:24],
        [(0, 1)] * 2,
        **options,
        chains=1,
        draws=2 * DRAWS,
        progress=False,
    )
    return stats.norm.pdf(at[:, None], places, 0.3).prod(-1) @ weights / inside, thinned(
        fit.intensity(at) / fit.expected_count()
    )


def off_by_one(rng):
    """The planted error: every risk set that the survivors are read from starts one row too early."""
    index_risk_sets = survival.index_risk_sets

    def shifted(*arguments):
        sets, dead = index_risk_sets(*arguments)
        return sets, dead._replace(
            position=np.maximum(dead.position - 1, 0), survivors=np.maximum(dead.survivors - 1, 0)
        )

    with mock.patch.object(survival, "index_risk_sets", shifted):
        return neutral(rng, "marks")


FAMILIES = {name: partial(neutral, family=name) for name in ("marks", "Cox", "frailty")}
FAMILIES |= {name: partial(mixture, family=name) for name in ("NUTS", "Gibbs", "interval censoring", "panel counts")}
FAMILIES |= {"default hazard": default_hazard, "spatial": spatial, "planted error": off_by_one}


def rank_stream(name, stream):
    warnings.simplefilter("ignore")
    rng, replicates = np.random.default_rng([2027, stream]), REPLICATES * (10 if name in _QUICK else 1) // STREAMS
    # Ranks need no more than the draws asked for, so chains are not extended.
    with mock.patch.object(chains, "MOST_THINNING", 1):
        return [(draws < truth).sum(0) for truth, draws in (FAMILIES[name](rng) for _ in range(replicates))]


def least_p_value(ranks):
    """Of the rank tests for shape and for location, already multiplied by their number."""
    replicates = ranks.shape[1]
    shape = [stats.chisquare(np.bincount(each // 10, minlength=10)).pvalue for each in ranks]
    location = 2 * stats.norm.sf(
        np.abs(ranks.mean(1) - DRAWS / 2) * np.sqrt(replicates / stats.randint(0, DRAWS + 1).var())
    )
    return min(1.0, 2 * len(ranks) * min(*shape, *location))


def main(*names):
    rows = []
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        streams = {name: pool.map(partial(rank_stream, name), range(STREAMS)) for name in names or FAMILIES}
        for name, parts in streams.items():
            ranks = np.concatenate(list(parts)).T
            p = least_p_value(ranks)
            rows.append({"family": name, "replicates": ranks.shape[1], "p": p, "uniform": p > LEVEL / len(FAMILIES)})
            print(f"{name}: p = {p:.2g}", flush=True)
    show("Rank tests", rows)
    if any(row["uniform"] == (row["family"] == "planted error") for row in rows):
        raise SystemExit("Calibration failed.")
