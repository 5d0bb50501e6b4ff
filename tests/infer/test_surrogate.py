"""The polynomial that stands in for a log density must be as good as it says, or give way to the density."""

import numpy as np
import pytest

from crmpp.infer.laplace import Laplace
from crmpp.infer.surrogate import interpolate


def run(log_density, size):
    """The errors of the values, the stated error, and the share of the points that were evaluated."""
    rng, evaluated = np.random.default_rng(size), []
    frame = Laplace(np.arange(size), np.tril(rng.normal(size=(size, size)), -1) + np.eye(size))
    white = rng.standard_t(30, (4000, size))

    def counted(points):
        evaluated.append(len(points))
        return log_density(np.linalg.solve(frame.factor, (points - frame.mode).T).T)

    values, stated = interpolate(counted, frame, frame.mode + white @ frame.factor.T, 0.005)
    return np.nan_to_num(values) - np.nan_to_num(log_density(white)), stated, sum(evaluated) / len(white)


def log_gamma_variable(shape):
    return lambda z: (np.sqrt(shape) * z - shape * np.exp(z / np.sqrt(shape))).sum(1) - 1e6


@pytest.mark.parametrize(("size", "shape"), [(1, 50), (3, 100), (5, 200), (7, 1e4), (12, 1e7)])
def test_the_stated_error_is_near_the_true_one(size, shape):
    errors, stated, share = run(log_gamma_variable(shape), size)
    assert share < 0.15
    assert 0.3 < np.sqrt((errors**2).mean()) / stated < 1.5


@pytest.mark.parametrize(
    "log_density",
    [
        log_gamma_variable(1),
        lambda z: -np.abs(z).sum(1),
        lambda z: np.where(z[:, 0] < 2.9, -(z**2).sum(1) / 2, -np.inf),
    ],
    ids=["skewed", "kinked", "cut off"],
)
def test_other_densities_are_evaluated_everywhere(log_density):
    errors, stated, share = run(log_density, 2)
    assert (stated, share) == (0, 1)
    np.testing.assert_allclose(errors, 0, atol=1e-8)
