"""The marginal likelihood and the posterior draws, against formulas written out afresh with mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from crmpp import SurvivalData, levy
from crmpp.distributions import NeutralToTheRight
from crmpp.numerics.laws import cumulative_hazard, inverse_cumulative_hazard
from tests.support import assert_mean, some_further, some_long


def stable_beta(discount, c):
    scale = mp.gamma(1 + c) / mp.gamma(1 - discount) / mp.gamma(c + discount)
    return lambda z, s: scale * (-mp.expm1(-z)) ** (-1 - discount) * mp.exp(-(c + discount) * z)


def dirichlet(z, s):
    c = 3 * mp.exp(-((s / 6) ** 1.5))
    return c * mp.exp(-c * z) / -mp.expm1(-z)


# Each prior beside its density of z at time s.
PRIORS = {
    "beta": (lambda: levy.BetaProcess(1.0, 1.0), stable_beta(0, 1)),
    "stable-beta": (lambda: levy.StableBetaProcess(1.0, 0.4, 2.0), stable_beta(0.4, 2)),
    "gamma": (lambda: levy.GammaProcess(2.0, 3.0), lambda z, s: 2 * mp.exp(-3 * z) / z),
    "Dirichlet": (lambda: levy.DirichletProcess(3.0), dirichlet),
    "custom": (
        lambda: levy.CustomProcess(lambda z: -1.2 * jnp.log(z) - z - z**2),
        lambda z, s: z**-1.2 * mp.exp(-z - z**2),
    ),
}
BASE = dist.Weibull(6.0, 1.5)
ROWS = {
    "time": np.array([3.0, 1, 3, 5, 3, 7, 7, 2, 9, 4]),
    "event": np.array([1, 1, 1, 0, 0, 1, 1, 1, 1, 0]),
    "entry": np.array([0.0, 0, 1, 3, 0, 2, 0, 0.5, 6, 0]),
    "weights": np.array([1, 1, 2, 1, 3, 1, 1, 2, 1, 1]),
}
LOG_RISK = np.array([0.3, -1.0, 0.8, 0.0, 1.5, -0.4, 0.2, -2.0, 0.6, 0.1])


def over_z(function):
    return mp.quad(lambda u: function(mp.exp(u)) * mp.exp(u), [-60, -12, -5, -2, 0, 1, 2, 3, 7])


def base_hazard(s):
    return 0.25 * (s / 6) ** 0.5


def jump_density(density, rows, risk, t):
    dying = (rows["time"] == t) & (rows["event"] == 1)
    survivors = (rows["weights"] * risk)[(rows["entry"] < t) & (t <= rows["time"]) & ~dying].sum()
    pairs = list(zip(risk[dying], rows["weights"][dying], strict=True))
    return lambda z: mp.fprod((-mp.expm1(-w * z)) ** int(m) for w, m in pairs) * mp.exp(-survivors * z) * density(z, t)


def exact_log_likelihood(name, rows, risk):
    density, total = PRIORS[name][1], 0
    for t in np.unique(rows["time"][rows["event"] == 1]):
        total += mp.log(base_hazard(t) * over_z(jump_density(density, rows, risk, t)))
    for low, high in itertools.pairwise(np.unique([rows["entry"], rows["time"]])):
        at_risk = (rows["weights"] * risk)[(rows["entry"] <= low) & (high <= rows["time"])].sum()
        if name == "Dirichlet":

            def rate(s, r=at_risk):
                c = 3 * mp.exp(-((s / 6) ** 1.5))
                return c * (mp.digamma(c + r) - mp.digamma(c)) * base_hazard(s)

            total -= mp.quad(rate, [low, high])
        else:
            total -= over_z(lambda z, r=at_risk: -mp.expm1(-r * z) * density(z, 0)) * (
                (high / 6) ** 1.5 - (low / 6) ** 1.5
            )
    return float(total)


def log_likelihood(prior, data, log_risk=None, **options):
    return NeutralToTheRight(prior, BASE, data, log_risk, **options).log_prob(data.values)


@pytest.mark.parametrize("name", some_long(PRIORS, "beta", "gamma"))
def test_likelihood_with_ties_weights_and_late_entry(name):
    data, prior = SurvivalData(**ROWS), PRIORS[name][0]()
    assert log_likelihood(prior, data, LOG_RISK) == pytest.approx(
        exact_log_likelihood(name, ROWS, np.exp(LOG_RISK)), abs=1e-6
    )
    assert log_likelihood(prior, data) == pytest.approx(exact_log_likelihood(name, ROWS, np.ones(10)), abs=1e-6)


@pytest.mark.parametrize("name", ["beta", "stable-beta", "gamma"])
@pytest.mark.long
def test_likelihood_across_the_switch_from_series_to_quadrature(name):
    for survivors in (8, 20, 30, 45, 70, 3000):
        rows = ROWS | {
            "weights": np.where(np.arange(10) == 8, survivors, ROWS["weights"]),
            "entry": np.zeros(10),
            "event": ROWS["event"] * (ROWS["time"] < 9),
        }
        found = log_likelihood(PRIORS[name][0](), SurvivalData(**rows), LOG_RISK)
        assert found == pytest.approx(exact_log_likelihood(name, rows, np.exp(LOG_RISK)), abs=1e-6)


@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_500_tied_deaths_that_empty_the_risk_set(spread):
    log_risk = spread * np.linspace(-1, 1, 5)
    grouped = {"time": np.full(5, 2.0), "event": np.ones(5), "entry": np.zeros(5), "weights": np.full(5, 100)}
    found = log_likelihood(PRIORS["beta"][0](), SurvivalData(np.full(500, 2.0)), log_risk.repeat(100))
    assert found == pytest.approx(exact_log_likelihood("beta", grouped, np.exp(log_risk)), abs=1e-6)


@pytest.mark.long
def test_gradient_matches_finite_differences():
    data = SurvivalData(**ROWS)

    @jax.jit
    def objective(p):
        prior, base = levy.StableBetaProcess(1.0, p[0], p[1]), dist.Weibull(p[2], p[3])
        return NeutralToTheRight(prior, base, data, p[4] * LOG_RISK).log_prob(data.values)

    p = np.array([0.3, 2.0, 6.0, 1.5, 0.7])
    differences = [(objective(p + step) - objective(p - step)) / 2e-5 for step in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(jax.grad(objective)(p), differences, rtol=1e-5)


def test_strata_add_and_weights_repeat():
    prior, strata, rates = levy.BetaProcess(1.0, 2.0), np.arange(10) % 2, np.array([0.1, 0.3])
    data = SurvivalData(**ROWS, strata=strata)
    whole = NeutralToTheRight(prior, dist.Exponential(rates), data, LOG_RISK).log_prob(data.values)
    parts = 0
    for stratum in (0, 1):
        rows = np.flatnonzero(strata == stratum).repeat(ROWS["weights"][strata == stratum])
        part = SurvivalData(ROWS["time"][rows], ROWS["event"][rows], entry=ROWS["entry"][rows])
        parts += NeutralToTheRight(prior, dist.Exponential(rates[stratum]), part, LOG_RISK[rows]).log_prob(part.values)
    assert whole == pytest.approx(float(parts), abs=1e-9)


@pytest.mark.long
def test_small_early_risk_sets_survive_float32():
    rng = np.random.default_rng(0)
    entry = np.concatenate([[0.0, 0.0], rng.uniform(2, 3, 20_000)])
    data, log_risk = SurvivalData(entry + np.r_[1.0, 1.5, np.ones(20_000)], entry=entry), rng.normal(size=20_002) * 2

    def gradient():
        return jax.grad(lambda r: log_likelihood(levy.BetaProcess(1.0, 1.0), data, r))(jnp.asarray(log_risk, float))[:2]

    exact = gradient()
    with jax.enable_x64(False):
        np.testing.assert_allclose(
            jax.grad(lambda r: log_likelihood(levy.BetaProcess(1.0, 1.0), data, r))(log_risk.astype("f4"))[:2],
            exact,
            atol=1e-3,
        )


def test_other_values_are_never_scored_as_the_data():
    data, other = SurvivalData([1.0, 2.0, 3.0]), SurvivalData([1.0, 1.0, 4.0])
    law = NeutralToTheRight(levy.BetaProcess(1.0, 1.0), BASE, data)
    assert law.log_prob(other.values) == log_likelihood(levy.BetaProcess(1.0, 1.0), other)
    assert np.isnan(jax.jit(law.log_prob)(other.values))
    assert jax.jit(law.log_prob)(data.values.copy()) == pytest.approx(float(law.log_prob(data.values)))


def posterior(law, count=20_000):
    return jax.jit(jax.vmap(lambda key: law.sample_posterior(key).fixed))(jax.random.split(jax.random.key(0), count))


@pytest.mark.parametrize("name", some_further(PRIORS, "beta", "gamma"))
@pytest.mark.long
def test_fixed_jumps_given_covariates(name):
    rows = ROWS | {"weights": np.where(np.arange(10) == 4, 30, ROWS["weights"])}
    draws = posterior(
        NeutralToTheRight(PRIORS[name][0](), BASE, SurvivalData(**rows), LOG_RISK), 4000 if name == "custom" else 20_000
    )
    for column, t in enumerate([1, 2, 3, 7, 9]):
        density = jump_density(PRIORS[name][1], rows, np.exp(LOG_RISK), t)
        for u in (1, 30):
            expected = over_z(lambda z, u=u, density=density: mp.exp(-u * z) * density(z)) / over_z(density)
            assert_mean(np.exp(-u * draws[:, column]), float(expected), expected_error=1e-5)


@pytest.mark.parametrize("name", some_further(["beta", "stable-beta", "gamma"], "stable-beta"))
@pytest.mark.long
def test_tied_marks_are_summed_over_their_orders(name):
    counts, density = [1, 1, 4], PRIORS[name][1]
    data = SurvivalData([2.0, 2, 2, 3], [1, 1, 1, 0], mark=[0, 1, 2, 0], weights=[*counts, 1])

    def moment(count, later):
        return over_z(lambda z: (-mp.expm1(-z)) ** count * mp.exp(-later * z) * density(z, 2))

    weights, shares = [], []
    for order in itertools.permutations(range(3)):
        later, weight, alive, share = 7, 1, 1, np.zeros(3)
        for mark in order:
            later -= counts[mark]
            weight *= moment(counts[mark], later)
            jump = moment(counts[mark] + 1, later) / moment(counts[mark], later)
            share[mark], alive = alive * jump, alive * (1 - jump)
        weights.append(float(weight))
        shares.append(share)
    exposure = sum(
        over_z(lambda z, r=r: -mp.expm1(-r * z) * density(z, 0)) * mass
        for r, mass in [(7, 3**-1.5), (1, 2**-1.5 - 3**-1.5)]
    )
    marks = dist.Categorical(np.array([0.2, 0.3, 0.5]))
    expected = np.log(np.mean(weights) * base_hazard(2) ** 3 * 0.03) - float(exposure)
    assert log_likelihood(PRIORS[name][0](), data, marks=marks) == pytest.approx(expected, abs=1e-6)
    z = np.asarray(posterior(NeutralToTheRight(PRIORS[name][0](), BASE, data), 5000))[:, :3]
    total = z.sum(1, keepdims=True)
    assert_mean(-np.expm1(-total) * z / total, np.average(shares, 0, weights))


@pytest.mark.long
def test_prior_predictive_is_the_dirichlet_urn():
    data = SurvivalData([1.0, 2.0], mark=[0.0, 1.0])
    law = NeutralToTheRight(levy.DirichletProcess(3.0), BASE, data, marks=dist.Normal(5.0, 1.0))
    draws = np.asarray(law.sample(jax.random.key(0), (4000,)))
    assert_mean(draws[:, 0, 0] == draws[:, 1, 0], 1 / 4)
    np.testing.assert_array_equal(draws[:, 0, 0] == draws[:, 1, 0], draws[:, 0, 2] == draws[:, 1, 2])
    assert stats.kstest(draws[:, 0, 0], stats.weibull_min(1.5, scale=6).cdf).pvalue > 1e-3
    assert stats.kstest(draws[:, 1, 2], stats.norm(5).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("law", "exact"),
    [
        (dist.Gamma(2.5, 0.5), lambda t: mp.gammainc(2.5, t / 2, regularized=True)),
        (dist.LogNormal(0.5, 0.3), lambda t: mp.ncdf((0.5 - mp.log(t)) / 0.3)),
        (dist.HalfCauchy(2.0), lambda t: 2 / mp.pi * mp.atan(2 / t)),
        (dist.Pareto(0.005, 3.0), lambda t: (0.005 / t) ** 3),
        (dist.Uniform(0.0, 4000.0), lambda t: 1 - t / 4000),
    ],
)
@pytest.mark.long
def test_any_base_keeps_its_far_tail(law, exact):
    times = np.array([0.5, 3.0, 40.0, 2000.0])
    levels = cumulative_hazard(law, times)
    np.testing.assert_allclose(levels, [float(-mp.log(exact(mp.mpf(t)))) for t in times], rtol=1e-7)
    np.testing.assert_allclose(inverse_cumulative_hazard(law, levels), times, rtol=1e-6)


@pytest.mark.long
def test_small_ties_beside_a_large_one_add_up_over_strata():
    def log_likelihood(time, log_risk, strata=None):
        data = SurvivalData(time, time < 2, strata=strata, weights=np.where(time < 2, 1, 10_000))
        law = NeutralToTheRight(levy.BetaProcess(1.0, 1.0), dist.Exponential(1.0), data, log_risk)
        return float(law.log_prob(data.values))

    large, small = (np.append(np.ones(300), 2.0), np.linspace(-1, 1, 301)), (np.ones(3), np.array([-1.0, 0.0, 0.5]))
    joined = (np.concatenate(column) for column in zip(large, *[small] * 4, strict=True))
    with jax.enable_x64(True):
        whole = log_likelihood(*joined, strata=np.repeat(np.arange(5), [301, 3, 3, 3, 3]))
        assert whole == pytest.approx(log_likelihood(*large) + 4 * log_likelihood(*small), abs=1e-6)
