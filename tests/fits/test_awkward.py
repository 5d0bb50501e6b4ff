"""Ordinary data on which a prior, a rounding or a threshold could decide the answer."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import crmpp
from benchmarks import coverage
from benchmarks.designs import Design
from benchmarks.peers import classical
from crmpp import kernels
from crmpp.fit import neutral_inputs
from crmpp.frames.subjects import Subjects
from crmpp.frames.ties import event_bounds
from tests.fits.cases import assert_agree, moments
from tests.support import some_long

QUICK = {"chains": 2, "draws": 500, "progress": False}
BOTH = pytest.mark.parametrize("function", [crmpp.fit_survival, crmpp.fit_hazard], ids=lambda f: f.__name__)
PLAIN = {
    "rows": 200,
    "effect": 3.0,
    "coding": "plain",
    "censoring": 0.0,
    "ties": "none",
    "entry": False,
    "strata": "one",
    "causes": 1,
}


STUDIES = {
    "strong effect": {},
    "rare events": {"rows": 50, "effect": 0.5, "censoring": 0.95},
    "calendar years": {"coding": "year", "censoring": 0.3, "entry": True},
    "skew in small strata": {"coding": "skewed", "strata": "small"},
    "squares in periods": {"coding": "square", "ties": "heavy", "strata": "three", "rows": 1000},
}


@pytest.mark.parametrize(
    "name", some_long([name for name in STUDIES if name != "rare events"], "strong effect", "calendar years")
)
def test_both_fits_agree_with_the_classical_estimate(name):
    records = pd.DataFrame(coverage.assess(Design(0, **PLAIN | STUDIES[name]), 0))
    assert records.gap.notna().all()
    assert not len(coverage.misses(records))
    assert not records.problems.any()


@pytest.mark.parametrize("name", ["strong effect", "rare events"])
@pytest.mark.long
def test_intervals_cover_a_fixed_truth(name):
    study = Design(1, **PLAIN | STUDIES[name])
    records = pd.DataFrame(
        [each for replicate in range(25) for each in coverage.assess(study, replicate, ["fit_survival"])]
    )
    for quantity in "coefficients", "curves":
        assert stats.binom.cdf(records[quantity].sum(), len(records), 0.95) > 0.005


def test_a_wild_value_and_a_far_censoring_time_move_nothing():
    data = Design(2, **PLAIN | {"effect": 1.0}).simulate(0)
    sign = np.sign(classical.cox(data.x, data.time, data.cause > 0)[0].item())
    estimate, error = classical.cox(data.x[1:], data.time[1:], data.cause[1:] > 0)
    data.loc[0, ["x", "time", "cause"]] = -sign * 999_999, 1e7, 0
    fit = crmpp.fit_survival(data, time="time", event=data.cause > 0, covariates="x", progress=False)
    mean, sd = moments(fit.coefficients)
    assert abs(mean - estimate) < 0.2 * error and sd == pytest.approx(error, rel=0.06)
    assert moments(fit.survival(data.time.median()))[0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.long
def test_many_small_strata_in_whole_periods_keep_the_effect():
    data = Design(3, **PLAIN | {"rows": 3000, "effect": 1.0, "ties": "heavy"}).simulate(0)
    estimate, _ = classical.grouped(data.x, data.time, data.cause)
    options = {"time": "time", "event": data.cause > 0, "covariates": "x", "strata": np.arange(3000) % 150}
    assert moments(crmpp.fit_survival(data, **options, **QUICK).coefficients)[0] == pytest.approx(estimate[0], rel=0.05)


def test_a_hazard_over_many_decades():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    time, at = (rng.exponential(size=200) / np.exp(3 * x)) ** 2, 10.0 ** np.arange(-6, 5, 2)
    fit = crmpp.fit_hazard({"x": x}, time=time, event=True, covariates="x", progress=False)
    mean, sd = moments(fit.survival(at))
    np.testing.assert_array_less(np.abs(mean - np.exp(-np.outer(np.exp(3 * x), at**0.5)).mean(0)), 2.5 * sd)


def life_table(size):
    """Deaths of two causes over five years, in two groups."""
    rates, rows = np.array([[0.3, 0.2], [0.6, 0.1]]), []
    for x, rate in enumerate(rates):
        alive = np.round(size * np.exp(-rate.sum() * np.arange(6)))
        rows += [
            (t + 1, k + 1, x, round(-dead * rate[k] / rate.sum()))
            for t, dead in enumerate(np.diff(alive))
            for k in (0, 1)
        ]
        rows.append((5, 0, x, alive[-1]))
    return pd.DataFrame(rows, columns=["time", "cause", "x", "people"]), np.log(rates[1] / rates[0])


@BOTH
@pytest.mark.long
def test_a_national_life_table_with_two_causes(function):
    table, truth = life_table(1e6)
    fit = function(table, time="time", event=table.cause > 0, mark="cause", covariates="x", weights="people", **QUICK)
    np.testing.assert_allclose(moments(fit.coefficients)[0][0], truth, atol=0.01)
    counted = table[table.cause > 0].pivot_table("people", "cause", "time", "sum").cumsum(axis=1) / table.people.sum()
    np.testing.assert_allclose(moments(fit.incidence([1, 2, 3, 4, 5]))[0], counted, atol=0.002)
    check = fit.predictive_check([1, 2.5, 4])
    binomial = np.sqrt(check["observed"] * (1 - check["observed"]) / table.people.sum())
    np.testing.assert_allclose(check["replicated"].std("replicate"), 2**0.5 * binomial, rtol=0.25)
    assert np.isfinite(fit.loo().elpd)


@BOTH
@pytest.mark.long
def test_weights_give_the_answer_of_repeated_rows(function):
    table = life_table(150)[0].assign(dead=lambda f: f.cause > 0)
    options = {"time": "time", "event": "dead", "strata": "x", "progress": False}
    weighted, repeated = (
        function(table, weights="people", **options),
        function(table.loc[table.index.repeat(table.people)], **options),
    )
    assert list(weighted.summary().index) == list(repeated.summary().index)
    assert_agree(weighted.survival([1, 3, 5]), repeated.survival([1, 3, 5]))
    assert weighted.loo().elpd == pytest.approx(repeated.loo().elpd, abs=0.3)
    checks = [fit.predictive_check([1, 1.5, 4], replicates=1000)["replicated"].values for fit in (weighted, repeated)]
    assert_agree(
        *(
            weighted.survival([1, 1.5, 4]).isel(x=0, chain=[0], draw=slice(1000)).copy(data=each[None])
            for each in checks
        )
    )


@pytest.mark.long
def test_causes_have_one_prior_however_many_the_times(monkeypatch):
    rng = np.random.default_rng(0)
    options = {
        "time": rng.exponential(size=12),
        "event": np.arange(12) < 9,
        "mark": np.arange(12) % 4 == 0,
        "progress": False,
    }
    marked = crmpp.fit_survival(**options)
    monkeypatch.setattr(neutral_inputs, "MOST_EXACT_TIMES", 1)
    separate = crmpp.fit_survival(**options)
    assert len(separate.baseline.measures[0]) == 2 > len(marked.baseline.measures[0])
    assert_agree(separate.incidence([0.5, 2, 6]), marked.incidence([0.5, 2, 6]))


def test_tied_events_fill_their_period_and_a_lone_one_is_exact():
    time, weights = np.array([0.0, 1, 2, 4, 5, 5.5]), np.array([4.0, 100, 2, 10, 1, 7])
    subjects = Subjects(time, np.array([0, 0, 0, 0, 0, -1]), weights, np.zeros(6, int), np.arange(6))
    lower, upper = event_bounds(subjects)
    np.testing.assert_allclose(lower, [0, 0.01, 1.5, 3.1, 5, 5.5])
    np.testing.assert_allclose(upper, [0.75, 1, 2, 4, 5, 5.5])


@pytest.mark.parametrize(
    "kernel", [None, pytest.param(kernels.Falling(), marks=pytest.mark.long)], ids=["default", "falling"]
)
def test_whole_periods_agree_with_the_table_and_nobody_is_immortal(kernel):
    people = np.array([420, 130, 75, 50, 325])
    fit = crmpp.fit_hazard(time=[1, 2, 3, 4, 4], event=[1, 1, 1, 1, 0], weights=people, kernel=kernel, **QUICK)
    mean, sd = moments(fit.survival([1, 2, 3, 4]))
    np.testing.assert_array_less(np.abs(mean - 1 + people[:4].cumsum() / 1000), sd)
    ratios = np.log(fit.hazard([8, 40, 4000]) / fit.hazard(4).values)
    assert (np.abs(ratios.median(("chain", "draw"))[:2]) < 0.5).all()
    assert (ratios.std(("chain", "draw")).diff("time") > 0).all()
    assert kernel is None or (ratios <= 0).all()
    slope = fit.cumulative_hazard([39.9, 40.1]).diff("time") / 0.2
    np.testing.assert_allclose(fit.hazard(40), slope, rtol=1e-4)
    assert np.isfinite(fit.predict()["time"]).mean() > 0.999


@pytest.mark.long
def test_a_prior_function_may_use_any_name_and_need_set_nothing():
    def scaled():
        return crmpp.SurvivalPrior(
            coefficient_scale=numpyro.sample("beta", dist.LogNormal(numpyro.sample("mu", dist.Normal())))
        )

    options = {"data": crmpp.datasets.veteran(), "time": "time", "event": "event", "covariates": "karno", **QUICK}
    assert set(crmpp.fit_survival(**options, prior=scaled).posterior) == {"coefficients", "beta", "mu"}
    empty, default = (crmpp.fit_hazard(**options, prior=prior) for prior in (lambda: crmpp.MixturePrior(), None))
    np.testing.assert_array_equal(empty.hazard([5, 700]), default.hazard([5, 700]))
