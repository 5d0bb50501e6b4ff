import tracemalloc
from functools import partial

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate

import crmpp
from crmpp.infer import chains
from crmpp.results.survival import population, segments
from tests.results.conftest import OPTIONS
from tests.support import assert_mean

FRAME = OPTIONS["data"]
ONE = {"karno": [60], "celltype": ["large"]}


def test_a_value_never_depends_on_what_else_was_asked(survival_fit):
    times = [500.0, 0.0, 30.0, 5000.0, 30.0]
    for quantity in (survival_fit.survival, survival_fit.cumulative_hazard, survival_fit.rmst):
        together = quantity(times, new=ONE)
        for index in (0, 2, 3):
            np.testing.assert_allclose(
                quantity([times[index]], new=ONE)[..., 0], together[..., index], rtol=1e-10, atol=1e-300
            )
    assert (survival_fit.survival(0.0, new=ONE) == 1).all()


def test_restricted_mean_and_quantiles_belong_to_the_curve(survival_fit):
    grid = np.linspace(0, 400, 2001)
    curves = survival_fit.survival(grid, over=FRAME[:3]).values
    np.testing.assert_allclose(survival_fit.rmst(400.0, over=FRAME[:3]), integrate.trapezoid(curves, grid), atol=0.11)
    np.testing.assert_allclose(survival_fit.quantile(0.4, over=FRAME[:3]), grid[(curves > 0.6).sum(-1)], atol=0.25)
    assert np.isinf(survival_fit.quantile(0.999, new={"karno": [150], "celltype": ["squamous"]})).mean() > 0.95
    np.testing.assert_allclose(
        survival_fit.survival([50, 200], given=100, over=FRAME[:3]), curves[..., [500, 1000]] / curves[..., 500, None]
    )


def test_hazard_is_the_slope_of_the_cumulative_hazard(smooth):
    slope = smooth.cumulative_hazard([99.99, 100.01]).diff("time") / 0.02
    np.testing.assert_allclose(smooth.hazard([100.0]), slope, rtol=1e-5)


def test_standardised_curves_and_contrasts(survival_fit):
    rows = survival_fit.survival([100.0], new=FRAME.assign(celltype="adeno"))
    by = survival_fit.survival([100.0], by="celltype")
    np.testing.assert_allclose(by.sel(celltype="adeno"), rows.mean("row"))
    contrast = crmpp.contrast(by, "celltype", reference="adeno").sel(celltype="squamous")
    np.testing.assert_allclose(contrast["ratio"], by.sel(celltype="squamous") / by.sel(celltype="adeno"))
    assert contrast["probability"] == (survival_fit.coefficients.sel(term="celltype[T.squamous]") < 0).mean()


def test_quadrature_of_risk_scores_meets_the_accuracy_rule(cox, monkeypatch):
    rng = np.random.default_rng(0)
    many = pd.DataFrame({"karno": 20 * rng.lognormal(0.8, 0.6, 2000), "celltype": rng.choice(FRAME.celltype, 2000)})
    binned = cox.survival([10, 100, 500], over=many)
    monkeypatch.setattr(population, "_MOST_EXACT_MEMBERS", 10**6)
    exact = cox.survival([10, 100, 500], over=many)
    assert (np.sqrt(((binned - exact) ** 2).mean(("chain", "draw"))) < 0.05 * exact.std(("chain", "draw"))).all()


def test_frailty_is_integrated_out():
    variance = np.array([1e-9, 0.3, 2.0])
    nodes, weights = population.Effects(np.zeros((3, 0, 1)), variance).frailty_nodes()
    for depth in (0.1, 1.0, 10.0):
        np.testing.assert_allclose(
            np.exp(-depth * nodes) @ weights, np.exp(-np.log1p(variance * depth) / variance), atol=5e-4
        )


def test_new_rows_are_checked(cox):
    with pytest.raises(ValueError, match=r"celltype is 'oat'.*fitted levels are 'adeno'"):
        cox.survival(1.0, new={"karno": [60], "celltype": ["oat"]})
    with pytest.raises(ValueError, match="names 'celltype'"):
        cox.survival(1.0, new={"karno": [60]})
    with pytest.raises(ValueError, match="has no hazard rate"):
        cox.hazard(1.0)
    with pytest.raises(TypeError, match="Unknown argument 'newdata'"):
        cox.survival(1.0, newdata=ONE)


def test_timedeltas_come_back():
    fit = crmpp.fit_survival(time=pd.to_timedelta(FRAME.time, "D"), event=FRAME.event, progress=False)
    plain = crmpp.fit_survival(time=FRAME.time, event=FRAME.event, progress=False)
    np.testing.assert_allclose(fit.rmst(pd.Timedelta(weeks=10)) / np.timedelta64(1, "D"), plain.rmst(70))
    assert fit.quantile(0.5).dtype.kind == fit.survival(pd.Timedelta("1D")).time.dtype.kind == "m"
    assert "survival[" in repr(fit)
    with pytest.raises(ValueError, match="timedeltas"):
        fit.survival(70)


def test_simultaneous_bands_hold_fresh_paths(cox):
    times = np.linspace(1, 900, 150)
    band = crmpp.bands(cox.survival(times, new=ONE), simultaneous=True)
    fresh = crmpp.fit_survival(**OPTIONS, covariates="karno + celltype", seed=1).survival(times, new=ONE)
    assert_mean(
        ((band["lower"] <= fresh) & (fresh <= band["upper"])).all("time").transpose("chain", "draw", ...),
        0.95,
        chains=True,
        expected_error=0.004,
    )


def test_predictions_follow_the_curves(survival_fit):
    times = survival_fit.predict(ONE)["time"]
    assert_mean((times > 80) - survival_fit.survival(80, new=ONE)[..., 0], 0.0, chains=True)


def test_predictive_check_catches_a_wrong_model(smooth):
    assert smooth.predictive_check()["p_value"] > 0.1
    rigid = crmpp.SurvivalPrior(crmpp.levy.BetaProcess(1.0, 1e5), dist.Exponential(1 / 300))
    assert crmpp.fit_survival(**OPTIONS, prior=rigid, draws=100).predictive_check()["p_value"] == 0


def test_proportional_hazards_check_matches_r(cox):
    """R: cox.zph(coxph(Surv(time, event) ~ karno + celltype, veteran, ties = "breslow"), "rank", terms = FALSE)."""
    np.testing.assert_allclose(
        cox.check_proportional_hazards().loc[["karno", "global"], "chi2"], [14.74, 23.74], rtol=0.1
    )


def test_summary(any_fit):
    table = any_fit.summary()
    assert table["r_hat"].max() < 1.02
    assert table.index[0] in repr(any_fit)
    if "coefficients" in any_fit.posterior:
        assert table.loc["karno", "ratio_upper"] == pytest.approx(
            np.exp(any_fit.coefficients.sel(term="karno").quantile(0.975).item()), rel=1e-4
        )


def test_users_text_stays_text():
    fit = crmpp.fit_survival(**OPTIONS | {"strata": np.where(FRAME.trt == 1, "<b>$\\frac$", "_low")}, draws=100)
    assert "<b>" not in fit._repr_html_()
    ax = fit.plot()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["<b>\\$\\frac\\$", "_low"]


def test_unconverged_chains_sample_further_and_then_say_so(monkeypatch):
    options = OPTIONS | {"covariates": "karno + celltype"}
    verdicts = iter([False, True])
    monkeypatch.setattr(chains, "has_converged", lambda draws: next(verdicts))
    fit = crmpp.fit_hazard(**options)
    assert fit.notes["thinning"] == 2
    assert fit.coefficients.shape == (4, 1000, 4)
    fit.posterior = fit.posterior + xr.DataArray([0, 0, 0, 1.0], dims="chain")
    with pytest.warns(crmpp.ConvergenceWarning, match="have not converged"):
        fit.check()
    assert "have not converged" in repr(fit)


@pytest.mark.parametrize("quantity", ["rmst", "cumulative_hazard", "incidence"])
def test_merging_slight_rises_meets_the_accuracy_rule(quantity, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=1500), "cause": rng.integers(1, 3, 1500)})
    frame["time"] = rng.exponential(np.exp(-frame.x))
    fit = crmpp.fit_survival(frame, time="time", event=True, mark="cause", covariates="x", draws=50, progress=False)
    ask = partial(getattr(fit, quantity), np.quantile(frame.time, [0.01, 0.5, 0.99, 1]), new={"x": [-2, 0, 2]})
    merged = ask()
    monkeypatch.setattr(segments, "MOST_UNMERGED_NODES", np.inf)
    exact = ask()
    assert (merged != exact).any()
    assert (abs((merged - exact).mean(("chain", "draw"))) < 0.05 * exact.std(("chain", "draw"))).all()


@pytest.mark.long
def test_a_prior_function_is_read_while_the_fit_is_made():
    concentration = [1e6]

    def prior():
        return crmpp.SurvivalPrior(crmpp.levy.BetaProcess(1.0, concentration[0]), dist.Exponential(0.001))

    fit = crmpp.fit_survival(**OPTIONS, covariates="karno", prior=prior, draws=100)
    concentration[0] = 1.0
    np.testing.assert_allclose(fit.survival(100.0, log_risk=[0.0]).mean(), np.exp(-0.1), rtol=0.01)


@pytest.mark.parametrize("who", [{"stratum": 1}, {"log_risk": [0.0]}, {"log_risk": [0.0], "stratum": -1}])
def test_a_stratum_is_never_ignored_or_guessed(who):
    fit = crmpp.fit_survival(**OPTIONS, strata="celltype", draws=10)
    with pytest.raises(ValueError, match="stratum="):
        fit.survival(100.0, **who)


def test_memory_grows_only_in_proportion_to_the_scores():
    fit, scores = crmpp.fit_survival(**OPTIONS, chains=1, draws=10), np.linspace(-1, 1, 20_000)
    at_zero = fit.survival(100.0, log_risk=[0.0]).values
    tracemalloc.start()
    curves = fit.survival(100.0, log_risk=scores)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * curves.nbytes
    np.testing.assert_allclose(curves, at_zero ** np.exp(scores)[:, None])
