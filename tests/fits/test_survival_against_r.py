import numpy as np
import pytest

import crmpp
from tests.fits.cases import COX, SURVIVAL, arguments, competing, in_r_order, moments
from tests.support import assert_mean, reference, some_further, some_long


@pytest.mark.parametrize("case", some_long(SURVIVAL, "gehan", "veteran", "channing_from_816"))
def test_curves_and_restricted_means(case):
    answers, options = arguments("survival", case)
    fit = crmpp.fit_survival(**options)
    assert fit.notes["method"] == "exact"
    np.testing.assert_array_less(
        np.abs(moments(fit.survival(answers["times"]))[0] - answers["km"]), 0.5 * np.array(answers["km_se"])
    )
    np.testing.assert_array_less(
        np.abs(moments(fit.cumulative_hazard(answers["times"]))[0] - answers["na"]), 0.5 * np.array(answers["na_se"])
    )
    if answers["n"] > 100:
        mean, sd = moments(fit.rmst(answers["rmst_horizon"]))
        assert mean == pytest.approx(answers["rmst"], abs=0.3 * answers["rmst_se"])
        assert sd == pytest.approx(answers["rmst_se"], rel=0.15)
    median = crmpp.bands(fit.quantile(0.5), prob=0.5)
    assert (
        np.isinf(median["median"])
        if answers["median"] is None
        else median["lower"] <= answers["median"] <= median["upper"]
    )


@pytest.mark.parametrize("case", some_further(COX, "lung", "veteran", "heart"))
def test_cox_coefficients(case):
    answers, options = arguments("cox", case)
    mean, sd = in_r_order(crmpp.fit_survival(**options), answers)
    shift, spread = (0.25, 0.1) if answers["events"] >= 150 else (0.5, 0.2)
    np.testing.assert_array_less(np.abs(mean - answers["efron_coef"]), shift * np.array(answers["efron_se"]))
    np.testing.assert_allclose(sd, answers["efron_se"], rtol=spread)


@pytest.mark.parametrize("case", some_long(["mgus2", "flchain"], "mgus2"))
def test_competing_risks(case):
    answers, options = competing(case)
    fit = crmpp.fit_survival(**options, draws=300)
    incidence = fit.incidence(answers["times"])
    for cause, mean in enumerate(moments(incidence)[0], 1):
        np.testing.assert_array_less(np.abs(mean - answers[f"cif{cause}"]), 0.5 * np.array(answers[f"cif{cause}_se"]))
    np.testing.assert_allclose(incidence.sum("mark") + fit.survival(answers["times"]), 1, atol=1e-9)


@pytest.mark.long
def test_cause_specific_effects():
    _, options = competing("mgus2")
    fit = crmpp.fit_survival(**options, covariates="age + sex", draws=300)
    for cause in (1, 2):
        answers, (mean, sd) = reference("cox", f"mgus2_cause{cause}")[0], moments(fit.coefficients.sel(mark=cause))
        np.testing.assert_array_less(
            np.abs(mean - answers["efron_coef"]), (0.5 if cause == 1 else 0.25) * np.array(answers["efron_se"])
        )
        np.testing.assert_allclose(sd, answers["efron_se"], rtol=0.2 if cause == 1 else 0.1)
    rows, times = options["data"][:3], [0, 60, 400, 5000]
    np.testing.assert_allclose(fit.incidence(times, new=rows).sum("mark") + fit.survival(times, new=rows), 1, atol=1e-9)
    np.testing.assert_allclose(
        fit.incidence([240]).mean(("chain", "draw"))[:, 0],
        [reference("competing_risks", "mgus2")[0][f"cif{k}"][3] for k in (1, 2)],
        atol=0.02,
    )


@pytest.mark.parametrize("case", some_further(["kidney", "cgd"], "kidney"))
@pytest.mark.long
def test_frailty(case):
    answers, options = arguments("frailty", case)
    fit = crmpp.fit_survival(**options, frailty="id")
    interval = crmpp.bands(fit.frailty_variance, prob=0.8)
    assert interval["lower"] < answers["efron_variance"] < interval["upper"]
    np.testing.assert_array_less(
        np.abs(in_r_order(fit, answers)[0] - answers["efron_coef"]), 0.6 * np.array(answers["efron_se"])
    )


@pytest.mark.long
def test_nuts_agrees_with_the_default_sampler():
    _, options = arguments("cox", "veteran")
    quick, nuts = crmpp.fit_survival(**options), crmpp.fit_survival(**options, method="nuts")
    assert (quick.notes["method"], nuts.notes["method"]) == ("metropolis", "nuts")
    first, second = quick.summary(), nuts.summary()
    error = np.hypot(first["sd"] / np.sqrt(first["ess"]), second["sd"] / np.sqrt(second["ess"]))
    np.testing.assert_array_less(np.abs(first["mean"] - second["mean"]), 4 * error)
    np.testing.assert_allclose(first["sd"], second["sd"], rtol=0.08)


@pytest.mark.parametrize("size", some_further([2, 20], 2))
def test_many_small_strata_do_not_bias_the_effects(size):
    rng = np.random.default_rng(0)
    x, stratum = rng.normal(size=(4000 // size, size)), np.arange(4000) // size
    time = rng.exponential(np.exp(rng.normal(size=(len(x), 1)) - 0.7 * x))
    ordered = np.take_along_axis(x, np.argsort(-time), 1)
    grid = np.linspace(0.4, 1, 601)
    log_partial = np.array([(b * ordered - np.logaddexp.accumulate(b * ordered, 1)).sum() for b in grid])
    fit = crmpp.fit_survival(
        {"x": x.ravel()}, time=time.ravel(), event=True, covariates="x", strata=stratum, draws=250, progress=False
    )
    assert_mean(
        fit.coefficients,
        np.average(grid, weights=np.exp(log_partial - log_partial.max())),
        chains=True,
        expected_error=0.002,
    )
