"""The relative beta process, against its definition written out with mpmath, and against Cox's likelihood."""

import jax
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import logsumexp

from crmpp import SurvivalData, levy
from crmpp.distributions import NeutralToTheRight
from crmpp.results.survival.steps import step_measures
from tests.likelihoods.test_neutral import LOG_RISK, ROWS, jump_density, over_z
from tests.support import assert_mean


def law(data, log_risk, concentration=1.0):
    return NeutralToTheRight(levy.RelativeBetaProcess(concentration), dist.Exponential(0.1), data, log_risk)


def log_integrals(rows, risk):
    total = 0
    for t in np.unique(rows["time"][rows["event"] == 1]):
        dead = risk.repeat(rows["weights"] * (rows["time"] == t) * rows["event"])

        def density(z, s, dead=dead):
            own = mp.fsum(w / mp.expm1(w * z) for w in dead) / len(dead)
            return 2 / 3 * own + dead.mean() / mp.expm1(dead.mean() * z) / 3

        total += mp.log(over_z(jump_density(density, rows, risk, t)))
    return float(total)


@pytest.mark.parametrize("survivors", [1, 30, 3000])
@pytest.mark.parametrize("strength", [1, 2])
def test_likelihood_with_ties_weights_and_late_entry(survivors, strength):
    rows = ROWS | {"weights": np.where(np.arange(10) == 3, survivors, ROWS["weights"])}
    data, log_risk = SurvivalData(**rows), strength * LOG_RISK
    found = law(data, log_risk).log_prob(data.values) - law(data, None).log_prob(data.values)
    assert found == pytest.approx(log_integrals(rows, np.exp(log_risk)) - log_integrals(rows, np.ones(10)), abs=2e-5)


@pytest.mark.parametrize("late", [False, True])
def test_without_ties_it_is_cox_however_far_apart_the_risks(late, precision):
    rng = np.random.default_rng(0)
    stratum, x = np.arange(60) % 3, rng.normal(size=60)
    time, entry = 1 + np.argsort(np.argsort(-x + 0.1 * rng.normal(size=60))) / 8, late * rng.random(60)
    entry[x.argmax()] *= 0 if precision == "float32" else 1
    # Uncentred, with one stratum far above the others.
    log_risk = 100 + (15 if precision == "float64" else 3) * x + 20 * (stratum == 0)
    data = SurvivalData(time, entry=entry if late else None, strata=stratum)
    at_risk = (stratum == stratum[:, None]) & (time >= time[:, None])
    cox = (log_risk - logsumexp(np.where(at_risk, log_risk, -np.inf), 1) + np.log(at_risk.sum(1))).sum()
    value, gradient = jax.jit(jax.value_and_grad(lambda r: law(data, r).log_prob(data.values)))(log_risk)
    assert value - law(data, None).log_prob(data.values) == pytest.approx(
        cox, abs=1e-8 if precision == "float64" else 2e-3
    )
    assert np.isfinite(gradient).all()


def test_the_gradient_under_ties_is_the_slope():
    data = SurvivalData(**ROWS)
    function = jax.jit(jax.value_and_grad(lambda b: law(data, b * LOG_RISK).log_prob(data.values)))
    for b in 0.0, 1.0, 6.0:
        np.testing.assert_allclose(function(b)[1], (function(b + 1e-3)[0] - function(b - 1e-3)[0]) / 2e-3, atol=2e-3)


@pytest.mark.long
def test_posterior_draws_have_the_closed_form_moments():
    rows = ROWS | {"weights": np.where(np.arange(10) == 3, 40, ROWS["weights"])}
    data, times = SurvivalData(**rows), np.array([0.8, 3.0, 7.5, 12.0])
    fitted = law(data, LOG_RISK + 1, concentration=4.0)
    paths = jax.jit(jax.vmap(fitted.sample_posterior))(jax.random.split(jax.random.key(0), 6000))
    (measure,) = step_measures(data, jax.tree.map(np.asarray, paths), False)
    draws = np.exp(-np.exp(1.5) * measure.cumulative(times[None], None)[..., 0])
    mean, variance = fitted.posterior_moments(times, 1.5)
    assert_mean(draws, mean, expected_error=0.0125 * np.sqrt(variance))
    assert_mean((draws - mean) ** 2, variance, expected_error=0.025 * variance)
