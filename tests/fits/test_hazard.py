import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, stats

import crmpp
from crmpp import kernels, levy
from crmpp.fit.smooth import nodes
from tests.fits.cases import COX, SURVIVAL, arguments, assert_agree, competing, converged, in_r_order, moments
from tests.support import assert_mean, reference, some_further


def assert_near(draws, expected):
    mean, sd = moments(draws)
    np.testing.assert_array_less(np.abs(mean - expected), 2 * sd)


@pytest.mark.parametrize("case", some_further(SURVIVAL, "veteran"))
def test_curves_follow_kaplan_meier(case):
    answers, options = arguments("survival", case)
    assert_near(converged(crmpp.fit_hazard(**options)).survival(answers["times"]), answers["km"])


@pytest.mark.parametrize("case", some_further(COX, "veteran"))
def test_coefficients_follow_coxph(case):
    answers, options = arguments("cox", case)
    mean, _ = in_r_order(converged(crmpp.fit_hazard(**options)), answers)
    np.testing.assert_array_less(
        np.abs(mean - answers["efron_coef"]), (0.3 if answers["events"] >= 150 else 0.5) * np.array(answers["efron_se"])
    )


@pytest.mark.parametrize("case", ["mgus2", "flchain"])
@pytest.mark.long
def test_incidence_follows_aalen_johansen(case):
    answers, options = competing(case)
    fit = converged(crmpp.fit_hazard(**options))
    incidence = fit.incidence(answers["times"])
    assert_near(incidence, [answers[f"cif{cause}"] for cause in incidence.mark.values])
    np.testing.assert_allclose(incidence.sum("mark") + fit.survival(answers["times"]), 1, atol=1e-9)


@pytest.mark.long
def test_intervals_follow_turnbull():
    frame = crmpp.datasets.bcdeter()
    fit = converged(crmpp.fit_hazard(frame, time=("lower", "upper"), strata="treat", progress=False))
    for treat in (1, 2):
        answers = reference("interval_censored", f"bcdeter_treat{treat}")[0]
        assert_near(fit.survival(answers["times"]).sel(treat=treat), answers["npmle_surv"])
    np.testing.assert_allclose(
        fit.hazard_ratio([20.0])[:, :, 0], fit.hazard([20.0])[:, :, 1] / fit.hazard([20.0])[:, :, 0]
    )
    answers = reference("interval_censored", "bcdeter")[0]
    whole = crmpp.fit_hazard(frame, time=("lower", "upper"), progress=False)
    assert_near(converged(whole).survival(answers["times"]), answers["npmle_surv"])


@pytest.mark.parametrize("case", some_further(["cgd", "cgd_placebo", "cgd_interferon", "bladder_exact"], "cgd"))
def test_recurrent_events_follow_the_mean_count(case):
    answers, frame = reference("recurrent", case)
    fit = converged(crmpp.fit_hazard(frame, entry="start", time="stop", event="event", progress=False))
    assert_near(fit.cumulative_hazard(answers["times"]), answers["mean"])


@pytest.mark.long
def test_panel_counts_follow_the_exact_times_they_came_from():
    answers = reference("recurrent", "bladder_exact")[0]
    fit = converged(
        crmpp.fit_hazard(crmpp.datasets.bladder_panel(), entry="start", time="stop", count="count", progress=False)
    )
    assert_near(fit.cumulative_hazard(answers["times"]), answers["mean"])
    assert fit.loo().score == "counts"


@pytest.mark.parametrize("case", some_further(["kidney", "cgd"], "kidney"))
@pytest.mark.long
def test_frailty(case):
    answers, options = arguments("frailty", case)
    interval = crmpp.bands(converged(crmpp.fit_hazard(**options, frailty="id")).frailty_variance, prob=0.8)
    assert interval["lower"] < answers["efron_variance"] < interval["upper"]


VETERAN = {"data": crmpp.datasets.veteran(), "time": "time", "event": "event", "progress": False}
AT = [20.0, 100.0, 250.0, 500.0]


@pytest.mark.long
def test_gibbs_cells_and_atoms_agree():
    def fit(method, **sizes):
        prior = crmpp.MixturePrior(levy.GammaProcess(3.0, 0.3), dist.Uniform(-200.0, 1200.0), **sizes)
        return crmpp.fit_hazard(
            **VETERAN, kernel=kernels.Gaussian(200.0), prior=prior, method=method, chains=2, draws=1500
        )

    exact = fit("gibbs")
    assert 3 < exact.posterior["num_clusters"].mean() < 30
    assert_agree(fit("auto").hazard(AT), exact.hazard(AT))
    assert_agree(fit("nuts", num_jumps=24).hazard(AT), exact.hazard(AT))


@pytest.mark.long
def test_default_sampler_agrees_with_gibbs_on_exact_times(monkeypatch):
    """The default shares events out to nodes, which Gibbs does not."""
    monkeypatch.setattr(nodes, "FEWEST_NODES", 64)
    options = VETERAN | {"covariates": "karno", "chains": 2, "draws": 1500}
    default, exact = crmpp.fit_hazard(**options), crmpp.fit_hazard(**options, method="gibbs")
    assert default.notes["num_nodes"] == 64
    assert_agree(default.hazard(AT), exact.hazard(AT))
    assert_agree(default.coefficients, exact.coefficients)


@pytest.mark.long
def test_monotone_kernel_with_few_cells_is_flagged():
    with pytest.warns(crmpp.ConvergenceWarning, match="cells are too coarse"):
        fit = crmpp.fit_hazard(
            **VETERAN, kernel=kernels.Falling(), prior=crmpp.MixturePrior(num_cells=6), chains=2, draws=300
        )
    assert (fit.hazard(AT).diff("time") <= 0).all()


@pytest.mark.long
def test_continuous_marks_and_a_prior_on_the_kernel():
    rng = np.random.default_rng(0)
    time = rng.exponential(size=150)
    frame = pd.DataFrame(
        {
            "time": np.minimum(time, 1.5),
            "event": time < 1.5,
            "size": np.where(time < 1.5, rng.normal(2 * time, 0.7), np.nan),
        }
    )

    def kernel():
        return kernels.Product(kernels.Gaussian(0.5), kernels.Gaussian(numpyro.sample("width", dist.Uniform(0.6, 0.8))))

    prior = crmpp.MixturePrior(num_cells=(14, 28))
    fit = crmpp.fit_hazard(
        frame, time="time", event="event", mark="size", kernel=kernel, prior=prior, chains=2, draws=200, progress=False
    )
    early_and_large = integrate.quad(lambda t: np.exp(-t) * stats.norm.sf(1, 2 * t, 0.7), 0, 1)[0]
    assert_near(fit.probability(0, 1, lambda size: size > 1), early_and_large)
    assert_near(fit.mark_mean(1.0), 2 * stats.expon.expect(ub=1, conditional=True))
    future = fit.predict({"unused": np.zeros(20)})
    assert_mean(
        ((future["time"] <= 1) & (future["mark"] > 1)).mean("row") - fit.probability(0, 1, lambda size: size > 1),
        0.0,
        chains=True,
    )


@pytest.mark.long
def test_guided_sampler_agrees_with_nuts_on_the_plain_program():
    options = {"data": crmpp.datasets.gehan(), "time": "time", "event": "event", "strata": "treat", "progress": False}
    guided, plain = (crmpp.fit_hazard(**options, method=method, draws=3000) for method in ("auto", "nuts"))
    assert_agree(np.log(guided.hazard([2.0, 10.0, 20.0])), np.log(plain.hazard([2.0, 10.0, 20.0])))


@pytest.mark.parametrize(
    "hazard", [lambda t: 1.5 + 0 * t, lambda t: 1.5 + np.sin(5 * np.pi * t)], ids=["flat", "waves"]
)
@pytest.mark.long
def test_a_million_events_need_no_longer_chains(hazard):
    edges, at = np.linspace(0, 1, 3001), np.linspace(0.1, 0.9, 9)
    alive = np.exp(-integrate.cumulative_trapezoid(hazard(edges), edges, initial=0))
    counts = np.random.default_rng(0).multinomial(1_300_000, -np.diff(alive, append=0))
    time = np.append((edges[1:] + edges[:-1]) / 2, 1.0)
    fit = converged(crmpp.fit_hazard(time=time, event=time < 1, weights=counts, progress=False))
    assert fit.notes["thinning"] == 1
    mean, sd = moments(fit.hazard(at))
    np.testing.assert_array_less(np.abs(mean - hazard(at)), np.minimum(3.5 * sd, 0.05))


@pytest.mark.long
def test_times_rounded_to_years_give_a_hazard_without_yearly_spikes():
    years = np.arange(1.0, 14)
    counts = np.round(-400_000 * np.diff(np.exp(-0.1 * np.arange(13)), append=0))
    fit = crmpp.fit_hazard(time=years, event=years < 13, weights=counts, progress=False)
    np.testing.assert_allclose(moments(fit.hazard([5.0, 5.5, 6.0, 6.5]))[0], 0.1, rtol=0.1)


@pytest.mark.parametrize("follow_up", [102.0, 400.0])
def test_tightly_packed_events_are_resolved(follow_up):
    rng, at = np.random.default_rng(0), np.array([98.5, 99.5, 100.5, 101.5])
    time = np.where(np.arange(1000) < 900, rng.normal(100, 1, 1000), np.inf)
    fit = crmpp.fit_hazard(time=np.minimum(time, follow_up), event=time < follow_up, progress=False)
    assert_near(fit.survival(at), (time[:, None] > at).mean(0))


def test_no_follow_up_is_refused():
    with pytest.raises(ValueError, match="no follow-up"):
        crmpp.fit_hazard(time=np.zeros(5), event=True)
