"""The quadrature and the prior of covariates on a point pattern, against integrals known in closed form."""

import numpy as np
import pytest
import shapely
import xarray as xr
from scipy import optimize, special, stats

import crmpp
from crmpp.fit.covariates import Covariates
from crmpp.frames.pattern import read_pattern
from crmpp.models.regression import WHITE_SCALE
from crmpp.observations.window import clipped_cells, even_edges
from crmpp.quadrature import subdivision

SQUARE = [(0, 1)] * 2


def resolved(points, window, covariates, cells=300, prior=None):
    pattern = read_pattern(points, window, 1.0, covariates, None, "raise")
    edges = even_edges(pattern.region.bounds, cells ** min(len(pattern.region.bounds), 1.5))
    return Covariates(pattern, edges, clipped_cells(edges, pattern.region.polygon)[0], prior, False)


def log_integral(found, beta, smooth=lambda places: 1.0):
    rule, beta = found.rule, np.atleast_1d(beta)
    weights = rule.volumes[0] * smooth(rule.places)
    return special.logsumexp(rule.terms[0] @ beta, b=weights) + rule.log_factor(0, beta)


def posterior(log_normaliser, values, grid):
    """The mean and s.d. of a lone coefficient under a flat prior."""
    weights = special.softmax(grid * values.sum() - len(values) * np.array([log_normaliser(beta) for beta in grid]))
    return weights @ grid, np.sqrt(np.cov(grid, aweights=weights, ddof=0))


def assert_same_posterior(found, exact, smooth=lambda places: 1.0):
    pilot, values = found.fine.pilots[0], found.at_points
    grid = pilot.coefficients[0] + abs(pilot.root[0, 0]) * np.linspace(-8, 8, 81)
    mean, sd = posterior(exact, values, grid)
    assert posterior(lambda beta: log_integral(found, beta, smooth), values, grid) == pytest.approx(
        (mean, sd), abs=0.05 * sd
    )
    assert log_integral(found, mean, smooth) == pytest.approx(exact(mean), abs=0.05 / np.sqrt(len(values)))
    assert found.fine.error < 0.05


def sprinkled(indicator, high, inside, outside):
    """Uniform points where `indicator` is 0, after the given ones where it is 1."""
    points = np.random.default_rng(0).uniform(0, high, (outside, *np.shape(inside)[1:]))
    return np.concatenate([inside, points[~indicator(points)]])


RNG = np.random.default_rng(1)
SWITCHES = {
    "nights": (lambda t: t % 1 < 0.25, 365, 0.25, RNG.integers(0, 365, 5000) + RNG.random(5000) / 4, 50_000),
    "in step with the cells": (lambda t: t % 1 < 0.1, 300, 0.1, RNG.integers(0, 300, 90) + RNG.random(90) / 10, 500),
    "a second in a year": (lambda t: abs(t - 99) < 5e-6, 365, 1e-5 / 365, 99 + RNG.uniform(-5e-6, 5e-6, 200), 500),
    "stripes": (lambda p: p[:, 0] * 30 % 1 < 0.3, 1, 0.3, (RNG.integers(0, 30, (99, 2)) + 0.2) / 30, 300),
    "a speck": (lambda p: np.hypot(*(p - 0.4).T) < 1e-3, 1, np.pi * 1e-6, RNG.uniform(0.3995, 0.4005, (50, 2)), 300),
}


@pytest.mark.parametrize("case", SWITCHES)
def test_a_covariate_that_switches(case):
    indicator, high, share, inside, outside = SWITCHES[case]
    window = (0, high) if inside.ndim == 1 else SQUARE
    found = resolved(sprinkled(indicator, high, inside, outside), window, {"z": indicator})
    assert_same_posterior(found, lambda beta: np.log(high * (1 - share + share * np.exp(beta))))


def test_a_spike_meets_the_smooth_intensity_in_its_own_place():
    def spike(t):
        return abs(t - 0.5003) < 1e-5

    found = resolved(sprinkled(spike, 1, np.full(300, 0.5003), 300), (0, 1), {"z": spike})
    bump = stats.norm(0.49, 0.01)
    at_spike = 2e-5 * (1 + bump.pdf(0.5003) / 10)
    assert_same_posterior(
        found, lambda beta: np.log(1.1 + at_spike * np.expm1(beta)), lambda places: 1 + bump.pdf(places[:, 0]) / 10
    )


def test_a_factor_in_finer_pixels_than_the_cells_of_a_polygon():
    rng, axis = np.random.default_rng(2), (np.arange(150) + 0.5) / 150
    is_rare = rng.random((150, 150)) < 0.1
    raster = xr.DataArray(np.where(is_rare, "rock", "loam"), {"x": axis, "y": axis})
    points = rng.random((300, 2))
    triangle = shapely.Polygon([(0, 0), (1, 0), (1, 1)])
    found = resolved(points[points[:, 1] < points[:, 0]], triangle, {"soil": raster})
    rock = (np.tril(is_rare, -1).sum() + np.trace(is_rare) / 2) / 150**2
    assert_same_posterior(found, lambda beta: np.log(0.5 + rock * np.expm1(beta)))


def test_a_function_is_asked_only_about_the_window():
    ring = shapely.Point(0, 0).buffer(1).difference(shapely.Point(0, 0).buffer(0.999))

    def inside_only(points):
        return np.where(shapely.intersects_xy(ring, *points.T), points[:, 0], np.nan)

    found = resolved(np.array([[0.9995, 0.0], [0.0, 0.9995]]), ring, {"z": inside_only})
    assert log_integral(found, 0.0) == pytest.approx(np.log(ring.area))


def test_a_smooth_covariate_costs_no_nodes():
    rng = np.random.default_rng(3)
    found = resolved(rng.random((1000, 2)), SQUARE, {"z": lambda p: np.sin(9 * p[:, 0]) * p[:, 1]})
    np.testing.assert_array_equal(found.rule.places, found.centres)


def test_reaching_the_limit_is_known(monkeypatch):
    monkeypatch.setattr(subdivision, "MOST_BOXES", 40_000)
    found = resolved(np.random.default_rng(4).random(20_000), (0, 1), {"z": lambda t: t * 1e7 % 1 < 0.5})
    assert len(found.fine.terms) <= 40_000
    assert found.fine.error == pytest.approx(np.sqrt(20_000 / 40_000), rel=0.7)


def test_the_prior_does_not_depend_on_the_coding():
    def summer(t):
        return t % 1 < 0.5

    points, variances = np.random.default_rng(5).uniform(2000, 2020, 300), []
    for origin in 0, 2010:
        terms = {"summer": summer, "trend": lambda t, origin=origin: summer(t) * (t - origin)}
        found = resolved(points, (2000, 2020), terms)
        white = found.pattern.terms(np.array([[2001.2], [2012.1], [2019.4]])) @ found.basis
        variances.append(white @ white.T)
    np.testing.assert_allclose(*variances, rtol=1e-6)


@pytest.mark.parametrize("case", ["points hug a road", "a code for no data"])
def test_the_prior_is_weak_however_skewed_the_covariate(case):
    rng, axis = np.random.default_rng(6), np.linspace(0, 1, 1001)
    if case == "points hug a road":
        points, values = rng.exponential(1 / 300, 100), axis
    else:
        points, values = 0.9 * np.sqrt(rng.random(100)), np.where(axis == 1, -1e6, axis)
    found = resolved(points, (0, 1), {"z": xr.DataArray(values, {"x": axis})})
    top = 0.999 if values[-1] < 0 else 1.0
    best = optimize.brentq(lambda b: top / -np.expm1(-b * top) - 1 / b - points.mean(), -600, 50)
    pilot = found.fine.pilots[0]
    assert pilot.coefficients[0] == pytest.approx(best, abs=0.05 * abs(pilot.root[0, 0]))
    assert WHITE_SCALE * found.basis[0, 0] > 20 * abs(pilot.root[0, 0])


def test_a_given_scale_is_for_each_sd_over_the_window():
    points = np.random.default_rng(7).beta(2, 9, 100)
    found = resolved(points, (0, 1), {"a": lambda t: t, "b": lambda t: t**2}, prior=crmpp.MixturePrior())
    white = np.array(found.effects(np.arange(3)).regression.coefficient_prior(0.5).base_dist.covariance_matrix[0])
    np.testing.assert_allclose(found.basis @ white @ found.basis.T, np.diag([12, 45 / 4]) / 4, atol=1e-4)
