"""Pareto smoothing and its threshold, against ArviZ's."""

import threading
import warnings

import arviz as az
import numpy as np
import pytest

from crmpp.results.loo import Scoring, leave_one_out


def loo_of(log_likelihood):
    rows = np.arange(log_likelihood.shape[1])
    batches = np.array_split(rows, min(len(rows), 8))
    return leave_one_out(Scoring("rows", "", batches, lambda some: log_likelihood[:, some], rows, np.ones(len(rows))))


@pytest.mark.filterwarnings("ignore:.*(Pareto|shape parameter)")
@pytest.mark.parametrize("draws", [100, 900, 2500])  # ArviZ's two lines round other tail lengths differently
def test_scores_k_and_its_threshold_are_those_of_arviz(draws):
    normals = np.random.default_rng(draws).normal(size=(draws, 24))
    log_likelihood = -((normals + 1) ** 2) * np.linspace(0.1, 0.6, 24)
    groups = {"posterior": {"x": normals[None]}, "log_likelihood": {"y": log_likelihood[None]}}
    is_old = az.__version__ < "1"
    theirs = az.loo(az.from_dict(**groups) if is_old else az.from_dict(groups), pointwise=True, reff=1.0)
    large = int((theirs.pareto_k > theirs.good_k).sum())
    with pytest.warns(UserWarning, match=f"^{large} of 24 rows have Pareto k above {theirs.good_k:.2g}"):
        ours = loo_of(log_likelihood)
    assert ours.good_k == pytest.approx(theirs.good_k)
    assert f"{large} rows have k > {theirs.good_k:.2g}" in repr(ours)
    np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-8)
    np.testing.assert_allclose(ours.pointwise, theirs.loo_i if is_old else theirs.elpd_i, atol=1e-8)


def test_a_score_that_cannot_be_judged_is_flagged():
    log_likelihood = 0.3 * np.random.default_rng(0).normal(size=(1000, 4))
    log_likelihood[7, :2] = -np.inf, np.nan
    log_likelihood[::2, 2] = -3.0  # the largest weights are all equal, so there is no tail to fear
    with pytest.warns(UserWarning, match="^2 of 4 rows"):
        found = loo_of(log_likelihood)
    np.testing.assert_array_equal(found.pointwise[:2], [-np.inf, np.nan])
    np.testing.assert_allclose(found.pointwise[2], -np.log(np.exp(-log_likelihood[:, 2]).mean()))
    with pytest.warns(UserWarning, match="^1 of 1 rows"):
        loo_of(log_likelihood[:15, 3:])


def test_no_other_thread_touches_the_warning_filters(monkeypatch):
    """Threads that each save and restore the filters leave behind those of whichever ends last."""
    before, threads, enter = list(warnings.filters), {threading.get_ident()}, warnings.catch_warnings.__enter__
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", lambda c: threads.add(threading.get_ident()) or enter(c))
    loo_of(0.3 * np.random.default_rng(0).normal(size=(1000, 64)))
    assert (warnings.filters, len(threads)) == (before, 1)
