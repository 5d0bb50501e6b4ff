"""Summaries, bands, contrasts and plots of arrays of draws, which need no fit."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.cbook import is_math_text
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy.stats import norm

import crmpp


def draws(values, name="survival", **coords):
    return xr.DataArray(values.reshape(2, -1, *values.shape[1:]), coords, ("chain", "draw", *coords), name)


NORMAL = np.random.default_rng(0).normal(size=(8000, 6))


@pytest.mark.parametrize("as_durations", [False, True])
def test_a_few_infinite_draws_leave_the_median_and_the_interval(as_durations):
    values = np.where(NORMAL[:, 0] > 2.5, np.nan, 10 + NORMAL[:, 0])
    values = (values * 86_400).astype("timedelta64[s]") if as_durations else np.nan_to_num(values, nan=np.inf)
    row = crmpp.summarize(draws(values)).iloc[0]
    np.testing.assert_allclose(row[["lower", "median", "upper"]], norm(10).ppf([0.025, 0.5, 0.975]), atol=0.1)
    assert row["mean"] == row["sd"] == np.inf
    assert row["ess"] > 4000
    assert row["r_hat"] < 1.01


@pytest.mark.parametrize("as_durations", [False, True])
def test_a_contrast_of_times_that_are_not_always_reached(as_durations):
    values = np.tile([5.0, 7.0], (100, 1))
    values[:4, 0], values[0, 1] = np.nan, np.nan
    values = values.astype("timedelta64[D]") if as_durations else np.nan_to_num(values, nan=np.inf)
    row = crmpp.summarize(crmpp.contrast(draws(values, arm=["a", "b"]), "arm")["difference"]).iloc[0]
    assert row[["lower", "median", "upper"]].tolist() == [-np.inf, 2, 2]


@pytest.mark.parametrize("levels", [[False, True], [0.0, 1.0], np.array([False, True], object)])
@pytest.mark.parametrize(("reference", "sign"), [(None, 1), (False, 1), (True, -1), (np.True_, -1), (0, 1)])
def test_a_contrast_between_true_and_false(levels, reference, sign):
    result = crmpp.contrast(draws(NORMAL[:, :2], treated=levels), "treated", reference)
    np.testing.assert_array_equal(result["difference"].values.ravel(), sign * (NORMAL[:, 1] - NORMAL[:, 0]))


@pytest.mark.parametrize("transform", [lambda s: s, lambda s: -np.log(s), np.log, lambda s: 100 * s, lambda s: s - 1])
def test_a_simultaneous_band_holds_whole_curves_however_they_were_transformed(transform):
    curves = transform(draws(np.exp(-np.exp(NORMAL / 2).cumsum(1) / 3), time=range(6)))
    band = crmpp.bands(curves[:1], 0.9, simultaneous=True)
    fresh = curves[1]
    assert ((band["lower"] <= fresh) & (fresh <= band["upper"])).all("time").mean() == pytest.approx(0.9, abs=0.027)
    assert curves.min() <= band["lower"].min()
    assert band["upper"].max() <= curves.max()


def test_a_simultaneous_band_of_curves_that_start_level_and_sometimes_end_infinite():
    values = np.exp(NORMAL / 2).cumsum(1)
    values[:, 0], values[NORMAL[:, 0] > 1.5, -1] = 0, np.inf
    curves = draws(values, time=range(6))
    band = crmpp.bands(curves, simultaneous=True)
    assert ((band["lower"] <= curves) & (curves <= band["upper"])).all("time").mean() == pytest.approx(0.95, abs=0.01)
    assert np.isfinite(band["upper"]).values.tolist() == [True] * 5 + [False]


def test_dollar_signs_stay_text():
    label = "US$ 5% of US$"
    curves = draws(NORMAL.reshape(-1, 2, 3), label, **{"$_$": ["$1-$2", label], "$^$": ["$a$", "$b$", "$c$"]})
    figure = Figure()
    crmpp.plot_bands(curves, figure.add_subplot())
    figure.draw_without_rendering()
    texts = [text.get_text() for text in figure.findobj(Text) if "$" in text.get_text()]
    assert {text.replace(r"\$", "$") for text in texts} == {label, "$_$", "$^$", "$1-$2", "$a$", "$b$", "$c$"}
    assert not any(map(is_math_text, texts))
