import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from crmpp.numerics.gamma import log_gamma, logit_beta
from crmpp.numerics.stable import log_tilted_stable
from tests.support import assert_mean

SHAPES = [1e-6, 1e-3, 0.3, 1.0, 2.5, 100.0, 1e6]
KEY = jax.random.key(1)


@pytest.mark.parametrize("shape", SHAPES)
def test_gamma(shape, precision):
    draws = np.asarray(log_gamma(KEY, shape, (50_000,)), float)
    assert stats.kstest(draws, stats.loggamma(shape).cdf).pvalue > 1e-3


@jax.jit
def draws_and_slopes(shape):
    return jax.jvp(lambda a: log_gamma(KEY, a, (200,)), (shape,), (1.0,))


@pytest.mark.parametrize("shape", SHAPES)
def test_gamma_gradient_is_that_of_the_quantile(shape, precision):
    draws, slopes = draws_and_slopes(shape)
    levels, step = stats.loggamma(shape).cdf(np.asarray(draws, float)), shape * 1e-5
    expected = (stats.loggamma(shape + step).ppf(levels) - stats.loggamma(shape - step).ppf(levels)) / (2 * step)
    np.testing.assert_allclose(slopes, expected, rtol=1e-5 if precision == "float64" else 1e-3)


def test_each_element_gets_its_own_shape_under_vmap():
    shapes = np.geomspace(0.01, 100, 37)
    draws = jax.vmap(lambda key: log_gamma(key, shapes))(jax.random.split(KEY, 5000))
    assert_mean(draws, special.digamma(shapes))
    assert np.abs(np.corrcoef(np.asarray(draws).T) - np.eye(37)).max() < 0.065


@pytest.mark.parametrize(("a", "b"), [(1e-6, 1e-6), (1e-3, 2.0), (2.0, 0.5), (1e6, 1e6), (1.0, 1e6)])
def test_beta(a, b, precision):
    draws = np.asarray(logit_beta(KEY, a, b, (50_000,)), float)
    mean = special.digamma(a) - special.digamma(b)
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, special.polygamma(1, a) + special.polygamma(1, b))
    if min(a, b) > 0.1:
        assert stats.kstest(special.expit(draws), stats.beta(a, b).cdf).pvalue > 1e-3


@pytest.mark.parametrize("discount", [1e-9, 0.01, 0.5, 0.9, 0.99])
def test_tilted_stable_has_its_laplace_transform(discount, precision):
    for shape in SHAPES:
        draws = np.asarray(log_tilted_stable(KEY, discount, shape, (40_000,)), float)
        for level in (0.5, 2.0) if shape < 1e3 else (1e3,):
            # The log of the u at which the Laplace exponent reaches this level.
            growth = np.log1p(level * discount / shape) / discount
            log_u = growth + np.log(-np.expm1(-growth))
            scaled = np.exp(np.minimum(draws + log_u, 700))
            assert_mean(np.exp(level - scaled), 1.0, expected_error=1e-6 * level * (precision == "float32"))


def test_tilted_stable_of_index_one_half_is_inverse_gaussian():
    for mean in SHAPES:
        draws = np.exp(log_tilted_stable(KEY, 0.5, mean, (40_000,)))
        assert stats.kstest(draws, stats.invgauss(1 / (2 * mean), scale=2 * mean**2).cdf).pvalue > 1e-3


def test_degenerate_shapes_return_at_once():
    shapes, expected = jnp.array([0.0, jnp.inf, jnp.nan, -1.0]), [-np.inf, np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(log_gamma(KEY, shapes), expected)
    draws = log_tilted_stable(KEY, np.array([0.5] * 4 + [1.0, -1.0, np.nan]), np.append(shapes, np.ones(3)))
    np.testing.assert_array_equal(draws, expected + [np.nan] * 3)
    assert log_gamma(KEY, 1.0, (0, 3)).shape == (0, 3)
