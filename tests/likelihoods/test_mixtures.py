import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import crmpp
from crmpp import kernels, levy
from crmpp.distributions import MixtureHazard, PanelCounts, PoissonProcess
from tests.support import assert_mean

KEY = jax.random.key(0)
KERNELS = {
    "Dykstra-Laud": (kernels.DykstraLaud(), lambda t, y: 1.0 * (y <= t)),
    "falling": (kernels.Falling(), lambda t, y: 1.0 * (t <= y)),
    "bathtub": (kernels.Bathtub(0.9), lambda t, y: 1.0 * (min(t, 0.9) < y <= max(t, 0.9))),
    "Ornstein-Uhlenbeck": (kernels.OrnsteinUhlenbeck(3.0), lambda t, y: stats.expon.pdf(t, y, 1 / 3)),
    "rectangular": (kernels.Rectangular(0.3), lambda t, y: stats.uniform.pdf(t, y - 0.3, 0.6)),
    "Gaussian": (kernels.Gaussian(0.3), lambda t, y: stats.norm.pdf(t, y, 0.3)),
    "log-normal": (kernels.LogNormal(0.4, 0.2), lambda t, y: stats.lognorm.pdf(t + 0.2, 0.4, scale=y + 0.2)),
    "exponential": (kernels.Exponential(2.0), lambda t, y: stats.expon.pdf(t, scale=2 * y)),
    "custom": (
        kernels.Custom(lambda t, y, s: 1 / (1 + (s * (t - y)) ** 2), params=(4.0,)),
        lambda t, y: 1 / (1 + 16 * (t - y) ** 2),
    ),
}


@jax.jit
def values_and_area(kernel, grid, y, spread):
    return kernel(grid, y, spread), kernel.integral(grid[0], grid[-1], y, spread)


@pytest.mark.parametrize("name", KERNELS)
@given(st.floats(0, 2), st.floats(0.01, 2), st.floats(0.3, 1.5), st.sampled_from([0.0, 0.4]))
def test_kernels_and_their_integrals(name, low, length, y, spread):
    (kernel, formula), t, y = KERNELS[name], low + length, y + 1e-7 * np.pi
    if spread and not kernel.is_smooth:
        breaks = np.clip([t, t - 0.3, t + 0.3, 0.9], y - 0.2, y + 0.2)
        expected = integrate.quad(lambda place: formula(t, place), y - 0.2, y + 0.2, points=breaks)[0] / 0.4
    else:
        expected = formula(t, y)
    grid = np.linspace(low, t, 20_001)
    values, area = values_and_area(kernel, grid, y, spread)
    assert np.asarray(values)[-1] == pytest.approx(expected, abs=1e-7)
    assert area == pytest.approx(np.trapezoid(np.asarray(values), grid), abs=3e-4)


MU = crmpp.Measure(np.array([0.0, 1.0]), np.log([0.5, 2.0]))


def cumulative(t):
    """Of the Dykstra-Laud hazard on MU."""
    return 0.5 * t + 2 * np.maximum(t - 1, 0)


def test_every_kind_of_censoring():
    lower, upper = np.array([1.5, 1.5, 0.0, 0.5, 2.0]), np.array([1.5, np.nan, 0.7, 2.0, np.inf])
    survival = np.exp(-3 * cumulative(lower))
    expected = [survival[0] * 7.5, survival[1], 1 - np.exp(-3 * 0.35), survival[3] - np.exp(-9), survival[4]]
    law = MixtureHazard(kernels.DykstraLaud(), MU, upper=upper, log_risk=np.log(3))
    np.testing.assert_allclose(law.log_prob(lower), np.log(expected))
    late = MixtureHazard(kernels.DykstraLaud(), MU, event=False, entry=0.5, weights=2)
    assert late.log_prob(2.0) == pytest.approx(-2 * (cumulative(2.0) - cumulative(0.5)))
    assert PanelCounts(kernels.DykstraLaud(), MU, 2.0, entry=0.5).log_prob(3) == pytest.approx(
        stats.poisson.logpmf(3, 2.75)
    )


def test_censoring_far_in_the_tail(precision):
    def log_prob(log_risk):
        mu = crmpp.Measure(np.array([0.0, 1.0]), np.log([0.5, 2.0]))
        return MixtureHazard(kernels.DykstraLaud(), mu, event=False, log_risk=log_risk).log_prob(400.8)

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(log_prob))(0.0), [-1000, -1000], rtol=1e-6)


def test_event_times_have_the_hazard():
    draws = MixtureHazard(kernels.DykstraLaud(), MU, entry=0.5, log_risk=0.3).sample(KEY, (5000,))
    assert stats.kstest(np.exp(0.3) * (cumulative(draws) - cumulative(0.5)), "expon").pvalue > 1e-3
    assert_mean(np.isinf(MixtureHazard(kernels.Falling(), MU).sample(KEY, (5000,))), np.exp(-2))


def test_marks_come_from_the_kernel_of_their_atom():
    mu = crmpp.Measure(np.array([[0.0, -5.0], [0.0, 5.0]]), np.log([1.0, 3.0]), event_dim=1)
    law = MixtureHazard(kernels.Product(kernels.DykstraLaud(), kernels.Gaussian(2.0)), mu)
    draws = law.sample(KEY, (5000,))
    assert (
        stats.kstest(draws[:, 1], lambda x: stats.norm.cdf(x, -5, 2) / 4 + stats.norm.cdf(x, 5, 2) * 3 / 4).pvalue
        > 1e-3
    )
    assert law.log_prob(np.array([0.5, 4.0])) == pytest.approx(np.log(stats.norm.pdf(4, [-5, 5], 2) @ [1, 3]) - 2)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="event=status == 2"):
        MixtureHazard(kernels.Falling(), MU, event=np.array([1, 2]))
    with pytest.raises(ValueError, match="in rows 1"):
        MixtureHazard(kernels.Falling(), MU, entry=0.5).log_prob(np.array([0.7, 0.2]))
    with pytest.raises(ValueError, match="stratum must number"):
        MixtureHazard(kernels.Falling(), crmpp.Measure(np.zeros(2), np.zeros((2, 2))), stratum=[1, 2])


@pytest.mark.long
def test_poisson_process_on_a_polygon_with_a_covariate():
    window = shapely.Polygon([(0, 0), (1, 0), (0, 1)], holes=[[(0.1, 0.1), (0.3, 0.1), (0.3, 0.3), (0.1, 0.3)]])
    mu = crmpp.Measure(np.array([[0.6, 0.2]]), np.log([10.0]), event_dim=1)
    kernel = kernels.Product(kernels.Gaussian(0.4), kernels.Gaussian(0.3))
    law = PoissonProcess(kernel, mu, window, 40, exposure=2.0, log_risk=lambda points: -points[..., 0])

    def intensity(y, x):
        return 20 * np.exp(-x - ((x - 0.6) / 0.4) ** 2 / 2 - ((y - 0.2) / 0.3) ** 2 / 2) / (2 * np.pi * 0.12)

    total = (
        integrate.dblquad(intensity, 0, 1, 0, lambda x: 1 - x)[0] - integrate.dblquad(intensity, 0.1, 0.3, 0.1, 0.3)[0]
    )
    assert law.log_prob(crmpp.pad_pattern([[0.5, 0.5]], 40)) == pytest.approx(
        np.log(intensity(0.5, 0.5)) - total, abs=2e-3
    )
    draws = np.asarray(law.sample(KEY, (1000,)))
    assert_mean(np.isfinite(draws[..., 0]).sum(1), total)
    assert_mean((draws[..., 0] > 0.5).sum(1), integrate.dblquad(intensity, 0.5, 1, 0, lambda x: 1 - x)[0])
    assert shapely.intersects_xy(window, *draws[np.isfinite(draws[..., 0])].T).all()
    with pytest.raises(ValueError, match="outside the window in row 0"):
        law.log_prob(crmpp.pad_pattern([[0.2, 0.2]], 40))


def test_overflow_is_reported():
    laws = (
        PoissonProcess(kernels.Gaussian(1.0), MU, (0, 1), 3, exposure=1e3),
        crmpp.distributions.NegativeBinomialProcess(1e3, dist.Normal(), 1.0, 3),
    )
    for law in laws:
        draw, log_prob = jax.jit(lambda law: (draw := law.sample(KEY), law.log_prob(draw)))(law)
        assert np.isinf(draw).all()
        assert np.isnan(log_prob)


@pytest.mark.parametrize("groups", [(), (2,)])
@pytest.mark.parametrize("axes", [2, 3])
def test_a_grid_of_cells_scores_as_the_same_pieces_do_one_by_one(axes, groups):
    kernel = kernels.Product(*[kernels.DykstraLaud(), kernels.Gaussian(0.3), kernels.Gaussian(0.5)][:axes])
    base = dist.Uniform(np.full(axes, -0.2), np.arange(1.0, 1 + axes)).to_event(1)
    cells = (4, 3, 5)[:axes]

    @jax.jit
    def on_grid(noise):
        with numpyro.handlers.substitute(data={"mu_base": noise}), numpyro.plate_stack("group", groups):
            return crmpp.sample_measure("mu", levy.GammaProcess(30.0), base, num_cells=cells)

    grid = on_grid(np.random.default_rng(1).normal(size=(*groups, np.prod(cells))))
    points, stratum = np.random.default_rng(0).random((6, axes)), np.arange(6) % 2 if groups else None

    @jax.jit
    def scores(measure):
        rows = MixtureHazard(kernel, measure, entry=points[:, 0] / 2, stratum=stratum)
        box, patterns = [(0, 1)] * axes, np.stack([points, points**2, 1 - points])[:, None]
        plain, tilted = (PoissonProcess(kernel, measure, box, 6, log_risk=f) for f in (None, lambda p: p[..., 0]))
        return rows.log_prob(points), plain.log_prob(points), tilted.log_prob(patterns)

    assert grid.grid is not None
    loose = crmpp.Measure(grid.locations, grid.log_weights, grid.widths, 1)
    for found, expected in zip(scores(grid), scores(loose), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)
