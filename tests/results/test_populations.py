"""Whose curve it is."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import crmpp
from tests.fits.cases import assert_agree, moments
from tests.support import reference

QUICK = {"chains": 2, "draws": 500, "progress": False}
AGES = np.array([56.0, 60, 65, 70])


def cohort(rng, size):
    """People who enter at whole ages, and may fall ill, which multiplies their hazard by e²."""
    rows = []
    for person in range(size):
        start, x, to_illness = rng.integers(50, 58), rng.normal(), rng.exponential(25)
        well, ill = rng.exponential(60 / np.exp(x + np.array([0, 2])))
        rows.append((person, start, start + min(well, to_illness, 20), well < min(to_illness, 20), x, 0))
        if to_illness < min(well, 20):
            rows.append((person, start + to_illness, start + min(to_illness + ill, 20), to_illness + ill < 20, x, 1))
    return pd.DataFrame(rows, columns=["id", "start", "stop", "dead", "x", "ill"])


WHOLE = cohort(np.random.default_rng(0), 300)
MIDDLE = WHOLE.start + 0.9 * (WHOLE.stop - WHOLE.start)
SPLIT = pd.concat([WHOLE.assign(stop=MIDDLE, dead=False), WHOLE.assign(start=MIDDLE)], ignore_index=True)


@pytest.fixture(scope="module", params=["fit_survival", "fit_hazard"])
def fits(request):
    options = {"entry": "start", "time": "stop", "event": "dead", "id": "id", "covariates": "x + ill"}
    return [getattr(crmpp, request.param)(rows, **options, **QUICK) for rows in (WHOLE, SPLIT)]


def test_with_entry_the_default_curve_is_kaplan_meier(fits):
    steps = np.sort(WHOLE.stop[WHOLE.dead])[:, None]
    at_risk = ((WHOLE.start.values < steps) & (steps <= WHOLE.stop.values)).sum(1, keepdims=True)
    expected = np.where(steps <= AGES, 1 - 1 / at_risk, 1).prod(0)
    curve = fits[0].survival(AGES)
    mean, sd = moments(curve)
    np.testing.assert_array_less(np.abs(mean - expected), (0.3 if "num_nodes" not in fits[0].notes else 1.5) * sd)
    assert curve.attrs["population"] == "those at risk"
    assert fits[0].plot().get_title("left") == "those at risk"


def test_splitting_rows_changes_nothing(fits):
    whole, split = fits
    np.testing.assert_allclose(split.coefficients, whole.coefficients, atol=0.01)
    for who in {}, {"by": "ill"}:
        assert_agree(split.survival(AGES, **who), whole.survival(AGES, **who))
    scores = [fit.loo() for fit in fits]
    assert len(scores[1].pointwise) == 300
    np.testing.assert_allclose(scores[1].pointwise, scores[0].pointwise, atol=0.06)


def test_by_standardises_over_first_rows_or_without_id_over_all(fits):
    fit, first = fits[0], WHOLE.drop_duplicates("id")
    np.testing.assert_allclose(fit.survival(AGES, by="ill"), fit.survival(AGES, by="ill", over=first), atol=1e-4)
    anonymous = replace(fit, sample=replace(fit.sample, subjects=replace(fit.sample.subjects, subject=None)))
    np.testing.assert_allclose(anonymous.survival(AGES, by="ill"), fit.survival(AGES, by="ill", over=WHOLE), atol=1e-4)
    assert fit.rmst(70, by="ill").attrs["population"] == "average over the subjects, with ill set to each value"


@pytest.fixture(scope="module", params=["fit_survival", "fit_hazard"])
def mixed(request):
    """Two causes in two strata, in whole periods, with frailties."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.integers(0, 3, 240), "site": np.arange(240) % 2, "family": np.arange(240) // 6})
    risks = (
        np.exp(np.outer(frame.x, [1.0, -0.5]) + frame.site.values[:, None]) * rng.gamma(2, 0.5, 40).repeat(6)[:, None]
    )
    waits = rng.exponential(40 / risks)
    outcome = {"time": np.minimum(np.ceil(waits.min(1)), 12), "event": waits.min(1) < 12, "mark": waits.argmin(1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("crmpp.infer.chains.has_converged", lambda _: True)  # these identities hold in every draw
        return getattr(crmpp, request.param)(
            frame, **outcome, covariates="x", strata="site", frailty="family", chains=1, draws=8, progress=False
        )


@pytest.mark.parametrize("who", [{}, {"by": "x"}, {"new": {"x": [2], "site": [1]}}], ids=["strata", "by", "new"])
@pytest.mark.long
def test_every_curve_describes_the_same_people(mixed, who):
    """dΛ = dF / S, on a grid that holds every event time."""
    is_smooth = "num_nodes" in mixed.notes
    grid = np.linspace(0, 10, 401)
    survival, incidence = mixed.survival(grid, **who).values[..., None, :], mixed.incidence(grid, **who).values
    alive = (survival[..., :-1] + survival[..., 1:]) / 2 if is_smooth else survival[..., :-1]
    cumulative = mixed.cumulative_hazard(10, by_mark=True, **who).values[..., 0]
    np.testing.assert_allclose(cumulative, (np.diff(incidence) / alive).sum(-1), rtol=5e-3)
    if is_smooth:
        slope = -np.log(mixed.survival([5.99, 6.01], **who)).diff("time") / 0.02
        np.testing.assert_allclose(mixed.hazard([6.0], **who), slope, rtol=1e-4)


@pytest.mark.parametrize("function", [crmpp.fit_survival, crmpp.fit_hazard])
@pytest.mark.long
def test_recurrent_events_give_the_mean_count(function):
    answers, frame = reference("recurrent", "cgd")
    fit = function(frame, entry="start", time="stop", event="event", id="id", covariates="treat + age", **QUICK)
    mean, sd = moments(fit.cumulative_hazard(answers["times"]))
    np.testing.assert_array_less(np.abs(mean - answers["mean"]), (0.3 if function is crmpp.fit_survival else 1.5) * sd)
    each = fit.mean_count(300, new=frame.drop_duplicates("id"))
    np.testing.assert_allclose(
        fit.cumulative_hazard(300, over=frame.drop_duplicates("id")), each.mean("row"), rtol=1e-6
    )
