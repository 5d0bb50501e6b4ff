import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crmpp.fit.coding import choose_coding


def awkward_terms(rng, rows):
    rare = np.arange(rows) < 2
    return np.column_stack([rng.normal(size=rows), np.exp(2 * rng.normal(size=rows)), rare])


@given(st.integers(0, 10_000), st.integers(30, 300), st.integers(1, 4))
def test_recoding_leaves_the_prior_of_the_log_risks_alone(seed, rows, strata):
    rng = np.random.default_rng(seed)
    terms, weights, stratum = awkward_terms(rng, rows), rng.integers(1, 4, rows), np.arange(rows) % strata
    recoded = terms @ rng.normal(size=(3, 3)) + 2000
    first, second = (choose_coding(x, weights, stratum).whiten(x) for x in (terms, recoded))
    np.testing.assert_allclose(first @ first.T, second @ second.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [12, 2000])
@pytest.mark.parametrize("wild", [1e3, 999_999_999])
def test_one_wild_value_does_not_narrow_the_prior(rows, wild):
    terms = np.random.default_rng(0).normal(size=(rows, 2))
    terms[0, 0] = wild
    coding = choose_coding(terms, np.ones(rows))
    assert np.linalg.norm(coding.basis, axis=1).min() > 0.7
    assert np.abs(coding.centre).max() < 1


def test_a_rare_level_keeps_its_own_spread():
    level = (np.arange(1000) < 3.0)[:, None] * 1.0
    assert choose_coding(level, np.ones(1000)).basis.item() == pytest.approx(1 / level.std())


def test_the_root_gives_coefficients_for_one_standard_deviation():
    terms = awkward_terms(np.random.default_rng(1), 200)
    coding = choose_coding(terms, np.ones(200))
    np.testing.assert_allclose(coding.coefficients(coding.root.T), np.diag(1 / terms.std(0)), atol=1e-10)
