"""The test of proportional hazards, which depends on the data alone and so needs no fit."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import kstest

import crmpp
from crmpp.results.survival.proportionality import proportional_hazards_test
from tests.frames.support import VETERAN, read

HEART = crmpp.datasets.heart()


def check(data, covariates, start=0.0, **arguments):
    subjects, design = read(data, covariates=covariates, **arguments)
    return proportional_hazards_test(subjects, design, start * design.matrix[:, 0], subjects.event)


def untied(times):
    return times + 1e-4 * np.arange(1, len(times) + 1)


# From cox.zph(coxph(...), terms = FALSE) in survival 3.5.3, with Efron's ties.
@pytest.mark.parametrize(
    ("data", "covariates", "arguments", "expected", "tolerance"),
    [
        (
            VETERAN,
            "karno + age + celltype",
            {"time": untied(VETERAN.time)},
            [14.9171408, 2.0473751, 5.0825466, 4.7739400, 2.3707949, 30.9900340],
            1e-5,
        ),
        (VETERAN, "karno + age + celltype", {}, [14.77035, 1.99107, 4.98572, 4.68845, 2.24772, 30.18489], 1e-3),
        (
            VETERAN,
            "karno + age",
            {"time": untied(VETERAN.time), "strata": "celltype"},
            [8.1279723, 2.9555636, 12.5337164],
            1e-5,
        ),
        (
            HEART,
            "age + surgery + transplant",
            {"time": untied(HEART.stop), "entry": "start"},
            [0.897712512, 0.099674761, 0.019145423, 1.160044614],
            1e-5,
        ),
    ],
    ids=["no ties", "ties", "strata", "start and stop"],
)
def test_agrees_with_cox_zph(data, covariates, arguments, expected, tolerance):
    np.testing.assert_allclose(check(data, covariates, **arguments)["chi2"], expected, rtol=tolerance)


def test_ties_are_summed_over_their_orders():
    time, x = np.array([1, 1, 1, 2, 2, 3, 3, 3, 4]), np.array([2.0, 0.3, 1, 1.4, -1, 0.8, 1.9, -0.5, 0])
    trend = {1: 0, 2: 3 / 9, 3: 5 / 9}

    def log_likelihood(beta, theta):
        total = 0.0
        for t, g in trend.items():
            risk = np.exp((beta + theta * g) * x)
            orders = np.array(list(itertools.permutations(risk[time == t])))
            total += np.log((orders / (orders.cumsum(1) + risk[time > t].sum())).prod(1).sum())
        return total

    beta, h = minimize_scalar(lambda beta: -log_likelihood(beta, 0), tol=1e-12).x, 1e-3
    grid = np.array([[log_likelihood(beta + h * i, h * j) for j in (-1, 0, 1)] for i in (-1, 0, 1)])
    slope, bend = np.array([-0.5, 0, 0.5]) / h, np.array([1, -2, 1]) / h**2
    variance = -grid[1] @ bend + (slope @ grid @ slope) ** 2 / (grid[:, 1] @ bend)
    found = check({"time": time, "event": time < 4, "x": x}, "x")
    assert found.loc["x", "chi2"] == pytest.approx((grid[1] @ slope) ** 2 / variance, rel=1e-4)


def test_weights_are_repeated_rows_wherever_the_search_starts():
    weights = np.resize([1, 2, 7], 137)
    repeated = check(VETERAN.loc[VETERAN.index.repeat(weights)], "karno + age", strata="trt")
    weighted = check(VETERAN, "karno + age", start=0.1, strata="trt", weights=weights)
    np.testing.assert_allclose(weighted, repeated, rtol=1e-4)


def life_table(second_shape):
    """The expected yearly deaths among a billion people in each of two groups."""
    ages, parts = np.arange(11), []
    for x, depth in enumerate([(ages / 8) ** 3, 2.5 * (ages / 8) ** second_shape]):
        counts = np.round(1e9 * -np.diff(np.exp(-depth), append=0))
        parts.append(pd.DataFrame({"time": np.minimum(ages + 1, 10), "event": ages < 10, "x": x, "w": counts}))
    return pd.concat(parts)


def test_a_national_life_table_shows_a_trend_only_if_it_has_one():
    assert check(life_table(3), "x", weights="w").loc["x", "chi2"] < 1e-3
    assert check(life_table(3.003), "x", weights="w").loc["x", "chi2"] > 100


def test_the_level_holds_under_heavy_ties():
    rng, p = np.random.default_rng(0), []
    for _ in range(60):
        x, end = rng.normal(size=600), rng.integers(1, 7, 600)
        death = np.ceil(2 * rng.weibull(1.5, 600) / np.exp(x))
        p.append(check({"x": x}, "x", start=1.5, time=np.minimum(death, end), event=death <= end).loc["x", "p"])
    assert kstest(p, "uniform").pvalue > 0.01


def test_a_term_without_events_has_no_test_and_leaves_the_others_theirs():
    with pytest.warns(UserWarning, match="no events where trt is 2"):
        table = check(VETERAN.assign(event=VETERAN.event * (VETERAN.trt == 1)), "trt + karno")
    assert np.isnan(table.loc["trt", "p"])
    assert table.loc["global", "df"] == 1
    assert 0 < table.loc["karno", "p"] < 0.01
