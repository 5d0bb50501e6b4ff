"""Posterior draws of whole curves, against closed forms and against simulation that shares no code with them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import crmpp
from crmpp import levy
from crmpp.distributions import FergusonKlass, FixedJump, NeutralToTheRight
from crmpp.infer import LaplaceMetropolis, independent
from crmpp.observations import deaths
from tests.fits.cases import assert_agree, moments
from tests.support import assert_mean, reference, run_mcmc, some_further, some_long, standard_error

GEHAN = crmpp.datasets.gehan().query("treat == '6-MP'")
TIMES = np.array([0.7, 6.0, 10.5, 23.0, 35.0, 60.0])
RATE = 0.03


def fit_gehan(process, **options):
    prior = crmpp.SurvivalPrior(process, dist.Exponential(RATE))
    return crmpp.fit_survival(GEHAN, time="time", event="event", prior=prior, progress=False, **options)


def pooled(draws):
    return draws.values.reshape(-1, *draws.shape[2:])


def closed_form(discount, c, power, t):
    """E S(t)^power for the stable-beta prior."""

    def exponent(u):
        if discount == 0:
            return c * (special.digamma(c + u) - special.digamma(c))
        return c / discount * (special.poch(c + u, discount) / special.poch(c, discount) - 1)

    edges = np.unique(np.append(np.minimum(GEHAN.time, t), [0, t]))
    at_risk = (GEHAN.time.values >= edges[1:, None]).sum(1)
    moment = np.exp(-RATE * np.diff(edges) @ (exponent(at_risk + power) - exponent(at_risk)))
    for time, count in GEHAN.query("event == 1 and time <= @t").time.value_counts().items():
        rest = c + discount + (GEHAN.time >= time).sum() - count
        moment *= special.poch(rest, power) / special.poch(rest + count - discount, power)
    return moment


@pytest.mark.parametrize(
    ("discount", "c"),
    some_long([(0, 0.05), (0, 1.0), (0, 30.0), (0, 1e4), (0.5, 1.0), (0.9, 2.0)], (0, 0.05), (0, 1.0)),
)
def test_draws_have_the_closed_form_mean_and_variance(discount, c):
    fit = fit_gehan(levy.StableBetaProcess(1.0, discount, c) if discount else levy.BetaProcess(1.0, c), draws=4000)
    draws = pooled(fit.survival(TIMES))
    mean, square = np.array([[closed_form(discount, c, k, t) for t in TIMES] for k in (1, 2)])
    variance = square - mean**2
    assert_mean(draws, mean, expected_error=0.0125 * np.sqrt(variance))
    assert_mean((draws - mean) ** 2, variance, expected_error=0.025 * variance + 1e-6)
    with jax.enable_x64(True):
        data = crmpp.SurvivalData(GEHAN.time, GEHAN.event)
        law = NeutralToTheRight(levy.StableBetaProcess(1.0, discount, c), dist.Exponential(RATE), data)
        np.testing.assert_allclose(law.posterior_moments(TIMES), [mean, variance], rtol=1e-5)


def test_kaplan_meier_is_the_limit():
    answers = reference("survival", "gehan_6mp")[0]
    assert_mean(pooled(fit_gehan(levy.BetaProcess(1.0, 1e-8), draws=4000).survival(answers["times"])), answers["km"])


@pytest.mark.long
def test_dirichlet_posterior_is_dirichlet():
    times, marks = np.array([1.0, 2, 2, 5, 9]), np.array([[0.0, 0], [1, 2], [1, 2], [-1, 0.5], [3, 1]])
    prior = crmpp.SurvivalPrior(
        levy.DirichletProcess(4.0), dist.Gamma(2.0, 0.5), dist.Normal(np.zeros(2), 1.0).to_event(1)
    )
    fit = crmpp.fit_survival(time=times, event=True, mark=marks, prior=prior, progress=False)
    inside = 4 * np.diff(stats.gamma(2, scale=2).cdf([1.5, 6]))[0] * stats.norm.sf(0.5) + 2
    draws = fit.probability(1.5, 6, lambda x: x[:, 1] > 0.5)
    assert stats.kstest(draws.values.ravel(), stats.beta(inside, 9 - inside).cdf).pvalue > 1e-3
    assert_mean(pooled(fit.mark_mean(1e4, lambda x: x[:, 0])), marks[:, 0].sum() / 9)
    future = fit.predict(pd.DataFrame(index=range(2), data={"unused": 0}))
    assert_mean(pooled(future["time"] == 2), 2 / 9)
    assert_mean(pooled((future["time"] == 2) == (future["mark"][..., 1] == 2)), 1.0)
    assert_mean(pooled(future["time"][..., 0] == future["time"][..., 1]), (4 + 3 * 2 + 6) / 90, expected_error=0.002)


def test_prior_draws_are_centred_on_the_base():
    fit = fit_gehan(levy.BetaProcess(1.0, 2.0), prior_only=True)
    assert_mean(pooled(fit.survival(TIMES)), np.exp(-RATE * TIMES))
    assert_mean(pooled(fit.cumulative_hazard(TIMES)), RATE * TIMES)
    assert_mean(pooled(fit.rmst(50.0)), -np.expm1(-50 * RATE) / RATE)


def simulate_from_the_prior(rng, discount, c, rows):
    """Jumps above 1e-6 on (0, 3], with Λ₀(t) = t / 2, thinned from a power law; the rest are a drift."""
    scale, least = special.gamma(1 + c) / special.gamma(1 - discount) / special.gamma(c + discount), 1e-6
    tail = -np.log(least) if discount == 0 else (least**-discount - 1) / discount
    levels = tail * rng.random(rng.poisson(1.5 * scale * tail))
    v = np.exp(-levels) if discount == 0 else (1 + discount * levels) ** (-1 / discount)
    v = v[rng.random(len(v)) < (1 - v) ** (c + discount - 1)]
    places, marks = np.sort(rng.uniform(0, 3, len(v))), rng.integers(2, size=len(v))
    mass = v * np.append(1, np.cumprod(1 - v))[:-1]
    atom = rng.choice(len(v) + 1, rows, p=np.append(mass, 1 - mass.sum()))
    event_time, censor_time = np.append(places, np.inf)[atom], rng.uniform(0.3, 3, rows)
    frame = pd.DataFrame(
        {
            "time": np.minimum(event_time, censor_time),
            "event": event_time <= censor_time,
            "mark": np.append(marks, 0)[atom],
        }
    )
    return frame, [1 - mass[places <= 1].sum(), mass[(places <= 2) & (marks == 1)].sum()]


@pytest.mark.long
@pytest.mark.parametrize(("discount", "c"), [(0.0, 3.0), (0.3, 2.0)])
def test_posterior_ranks_of_the_truth_are_uniform(discount, c):
    """Each replicate is a stratum, so that one fit serves them all."""
    rng = np.random.default_rng(1)
    frames, truths = zip(*(simulate_from_the_prior(rng, discount, c, 12) for _ in range(300)), strict=True)
    prior = crmpp.SurvivalPrior(
        levy.StableBetaProcess(1.0, discount, c), dist.Exponential(0.5), dist.Categorical(np.full(2, 0.5))
    )
    data = pd.concat(frames, keys=range(300), names=["replicate"]).reset_index(0).reset_index(drop=True)
    fit = crmpp.fit_survival(
        data,
        time="time",
        event="event",
        mark="mark",
        strata="replicate",
        prior=prior,
        chains=1,
        draws=99,
        progress=False,
    )
    draws = np.stack([fit.survival(1.0)[0, ..., 0], fit.incidence(2.0).sel(mark=1)[0, ..., 0]], -1)
    for ranks in (draws < np.array(truths)).sum(0).T:
        assert stats.chisquare(np.bincount(ranks // 10, minlength=10)).pvalue > 1e-3


@pytest.mark.parametrize("covariates", some_further([None, "x"], "x"))
@pytest.mark.long
def test_pooling_event_times_meets_the_accuracy_rule(covariates, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    frame = pd.DataFrame({"time": np.ceil(2e4 * rng.exponential(np.exp(-x))), "event": rng.random(5000) < 0.8, "x": x})
    times = np.quantile(frame.time, [0.002, 0.02, 0.3, 0.7, 0.99, 0.9995])
    monkeypatch.setattr(deaths, "MOST_EXACT_TIMES", 200)
    coarse = crmpp.fit_survival(frame, time="time", event="event", covariates=covariates, progress=False)
    monkeypatch.setattr(deaths, "MOST_EXACT_TIMES", 10_000)
    exact = crmpp.fit_survival(frame, time="time", event="event", covariates=covariates, progress=False)
    assert coarse.notes["exact_at_times"] < 1000
    assert "exact_at_times" not in exact.notes
    for quantity in (lambda fit: fit.survival(times), lambda fit: fit.quantile([0.1, 0.6])):
        (mean, sd), draws = moments(quantity(exact)), pooled(quantity(coarse))
        assert_mean(draws, mean, expected_error=np.hypot(standard_error(draws), 0.0125 * sd))
        np.testing.assert_allclose(draws.std(0), sd, rtol=0.08)


ROWS = crmpp.SurvivalData([1.0, 2.0, 2.0, 3.0, 4.0, 5.0], [1, 1, 1, 0, 1, 0])
X = np.array([1.0, 0.5, -0.5, 0.0, 1.0, -2.0])


def integrated():
    beta = numpyro.sample("beta", dist.Normal())
    numpyro.sample(
        "y", NeutralToTheRight(levy.BetaProcess(1.0, 2.0), dist.Uniform(0.0, 10.0), ROWS, beta * X), obs=ROWS.values
    )


def written_out():
    """The model of the manual's page on writing programs."""
    risk = jnp.exp(numpyro.sample("beta", dist.Normal()) * X)
    process, times, deaths = levy.BetaProcess(1.0, 2.0), np.array([1.0, 2.0, 4.0]), np.array([1, 2, 1])
    edges = np.arange(6.0)
    with numpyro.plate("interval", 5), numpyro.handlers.reparam(config={"free": crmpp.LevyReparam()}):
        free = process.increment(
            numpyro.sample("free", FergusonKlass(process.scale(-np.diff(np.log1p(-edges / 10))), 6))
        ).sum(-1)
    with numpyro.plate("time", 3):
        x = numpyro.sample("fixed", FixedJump(process, deaths))
    z, dies = process.increment(x), (ROWS.time[:, None] == times) & ROWS.event[:, None]
    survived = (ROWS.time[:, None] >= edges[1:]) @ free + ((ROWS.time[:, None] >= times) & ~dies) @ z
    numpyro.factor(
        "y", -risk @ survived + jnp.log(-jnp.expm1(-risk * (dies @ z))[ROWS.event]).sum() - deaths @ process.log_jump(x)
    )
    numpyro.deterministic("survival", jnp.exp(-free[:3].sum() - z[:2].sum()))


@pytest.mark.long
def test_written_out_model_agrees_with_the_integrated_one():
    samples, _ = run_mcmc(NUTS(written_out), samples=3000)
    mcmc = MCMC(
        LaplaceMetropolis(integrated),
        num_warmup=20,
        num_samples=2000,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    fit = crmpp.fit_from_mcmc(mcmc)
    for name, draws in ("beta", fit.coefficients), ("survival", fit.survival(3.0, log_risk=[0.0])):
        draws = draws.values.reshape(2, -1)
        for power in (1, 2):
            assert_mean(
                samples[name] ** power,
                (draws**power).mean(),
                chains=True,
                expected_error=standard_error(draws**power, chains=True),
            )


@pytest.mark.long
def test_hyperparameters_can_have_priors():
    def prior():
        c, rate = numpyro.sample("c", dist.LogNormal(1.0, 0.7)), numpyro.sample("rate", dist.LogNormal(-3.0, 0.5))
        return crmpp.SurvivalPrior(levy.BetaProcess(1.0, c), dist.Exponential(rate))

    fit = crmpp.fit_survival(GEHAN, time="time", event="event", prior=prior, progress=False)
    log_c, log_rate = np.meshgrid(np.linspace(-2, 6, 80), np.linspace(-6, -1, 80))
    c, edges = np.exp(log_c)[..., None], np.unique(np.append(GEHAN.time, 0))
    at_risk, dead = (GEHAN.time.values >= edges[1:, None]).sum(1), GEHAN.groupby("time").event.sum().values
    jumps = np.where(
        dead > 0, np.log(c) + log_rate[..., None] + special.betaln(np.maximum(dead, 1), c + at_risk - dead), 0
    ).sum(-1)
    exposure = np.exp(log_rate) * ((c * (special.digamma(c + at_risk) - special.digamma(c))) @ np.diff(edges))
    weights = special.softmax(
        jumps - exposure + stats.norm.logpdf(log_c, 1, 0.7) + stats.norm.logpdf(log_rate, -3, 0.5)
    )
    assert_mean(np.log(fit.posterior["c"]), (weights * log_c).sum(), chains=True)
    assert_mean(np.log(fit.posterior["rate"]), (weights * log_rate).sum(), chains=True)


@pytest.mark.long
def test_interpolated_draws_agree_with_evaluated_ones(monkeypatch):
    options = {"time": "time", "event": "event", "covariates": "karno + age", "progress": False}
    quick = crmpp.fit_survival(crmpp.datasets.veteran(), **options)
    monkeypatch.setattr(independent, "_TOLERANCE", 0.0)
    exact = crmpp.fit_survival(crmpp.datasets.veteran(), **options)
    assert exact.notes["log_density_error"] == 0 < quick.notes["log_density_error"] < 0.005
    assert (quick.coefficients == exact.coefficients).mean() > 0.99


@pytest.mark.long
def test_the_looser_tolerance_for_costly_data_meets_the_accuracy_rule(monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 10))).add_prefix("x")
    options = {"time": rng.exponential(np.exp(-0.5 * frame.x0)), "event": True, "covariates": list(frame)}
    exact = crmpp.fit_survival(frame, **options, progress=False)
    monkeypatch.setattr(independent, "_COSTLY_VALUES", 0)
    quick = crmpp.fit_survival(frame, **options, progress=False)
    assert exact.notes["log_density_error"] == 0
    assert 0.005 < quick.notes["log_density_error"] < 0.03
    assert_agree(quick.coefficients, exact.coefficients)


@pytest.mark.long
def test_a_baseline_gets_the_quadrature_for_ties_that_its_coefficients_did_without(monkeypatch):
    """The first stage is made to return a draw far in the tail, where the series for ties fails."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"time": np.minimum(np.arange(400) // 4 + 1, 20), "x": rng.normal(size=400)})
    frame.loc[0, "x"] = frame.x.max() + 0.5
    run = independent.BatchedMetropolis.run

    def stray(self, frame, strict):
        found = run(self, frame, strict)
        assert strict
        found.sites["beta"][0, 0] = 200.0
        return found

    monkeypatch.setattr(independent.BatchedMetropolis, "run", stray)
    fit = crmpp.fit_survival(frame, time="time", event=frame.time < 20, covariates="x", draws=200, progress=False)
    assert np.isfinite(fit.survival(10.0, log_risk=[0.0])).all()
