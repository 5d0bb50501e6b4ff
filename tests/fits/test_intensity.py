import copy
import io
from itertools import pairwise

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import shapely
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import crmpp
from crmpp import kernels
from crmpp.fit import lattice
from crmpp.fit.covariates import Covariates
from crmpp.observations.window import clipped_cells, even_edges
from crmpp.quadrature import merging
from tests.fits.cases import assert_agree, converged, moments
from tests.support import assert_mean, reference, shared_file

COAL = crmpp.datasets.coal().date
QUICK = {"chains": 2, "draws": 250, "progress": False}


@pytest.fixture(scope="module")
def coal():
    return crmpp.fit_intensity(COAL, (1851, 1963), progress=False)


def assert_total(fit, points, exposure=1.0):
    total = fit.expected_count()
    total = total.sum("mark") if "mark" in total.dims else total
    assert stats.kstest(total.values.ravel(), stats.gamma(points + 1, scale=1 / exposure).cdf).pvalue > 1e-3


def test_coal(coal):
    assert_total(converged(coal), 191)
    edges = np.linspace(1851, 1963, 5)
    parts = [coal.expected_count((low, high)) for low, high in pairwise(edges)]
    np.testing.assert_allclose(sum(parts), coal.expected_count(), rtol=2e-3)
    for part, count in zip(parts, np.histogram(COAL, edges)[0], strict=True):
        assert abs(part.mean() - count) < 2 * part.std()


def test_predictions(coal):
    assert_mean(coal.predictive_counts(0.5).values.ravel(), 96)
    assert_mean(
        [(pattern < 1890).sum() for pattern in coal.simulate(0.5, size=300)],
        coal.expected_count((1851, 1890)).mean() / 2,
    )
    new = np.array([1860.0, 1900.0, 1950.0])
    densities = (0.01 * coal.intensity(new)).prod("point") * np.exp(-0.01 * coal.expected_count())
    assert_mean(densities, np.exp(coal.log_predictive(new, exposure=0.01)), chains=True)


@pytest.mark.long
def test_default_agrees_with_gibbs_on_exact_places(coal):
    exact = crmpp.fit_intensity(COAL, (1851, 1963), method="gibbs", chains=2, progress=False)
    assert_agree(coal.intensity([1851, 1880, 1920]), exact.intensity([1851, 1880, 1920]))


def test_datetimes_and_replicates(coal):
    days = np.datetime64("2000-01-01") + ((COAL.values - 1851) * 86_400e6).astype("timedelta64[us]")
    fit = crmpp.fit_intensity([days[::2], days[1::2]], ("2000-01-01", "2000-04-22"), **QUICK)
    assert_total(fit, 191, exposure=2)
    intensity = fit.intensity(["2000-01-21"])
    assert intensity.point.values[0] == np.datetime64("2000-01-21")
    assert_agree(2 * intensity.values + 0 * intensity, coal.intensity([1871.0]))
    assert fit.simulate()[0].dtype.kind == "M"


@pytest.mark.long
def test_flat_intensity_does_not_sag_at_the_edges():
    points = 6e5 + stats.qmc.Halton(2, seed=0).random(200)
    fit = crmpp.fit_intensity(points, [(6e5, 6e5 + 1)] * 2, **QUICK)
    np.testing.assert_allclose(
        moments(fit.intensity(6e5 + np.array([[0, 0], [0.5, 1], [0.5, 0.5]])))[0], 200, rtol=0.15
    )


@pytest.mark.long
def test_polygon_with_a_hole_types_and_a_factor(tmp_path):
    window = shapely.Point(0, 0).buffer(1).difference(shapely.box(-0.3, -0.3, 0.3, 0.3))
    rng, axis = np.random.default_rng(0), np.arange(-0.95, 1, 0.1)
    frame = pd.DataFrame(rng.uniform(-1, 1, (200, 2)), columns=["east", "north"])
    frame = frame[shapely.contains_xy(window, frame.east, frame.north)]
    frame = frame[(frame.north % 0.2 < 0.1) | (rng.random(len(frame)) < 0.3)]
    frame = frame.assign(side=np.where(frame.east > 0, "east", "west"))
    stripes = np.where(axis % 0.2 < 0.1, "sand", "clay")[:, None].repeat(len(axis), 1)
    soil = xr.DataArray(stripes, {"north": axis, "east": axis})
    crmpp.fit_intensity(frame, window, mark="side", covariates={"soil": soil}, **QUICK).save(tmp_path / "fit.nc")
    fit = crmpp.load(tmp_path / "fit.nc")
    assert_total(fit, len(frame))
    on_sand = (frame.north % 0.2 < 0.1).groupby(frame.side).mean()
    effect = fit.coefficients.sel(term="soil[T.sand]").mean(("chain", "draw"))
    np.testing.assert_allclose(effect, np.log(on_sand / (1 - on_sand)), atol=0.2)
    east = fit.expected_count([(0, 1), (-1, 1)])
    np.testing.assert_allclose(east + fit.expected_count(shapely.box(-2, -2, 0, 2)), fit.expected_count(), rtol=0.015)
    assert (east / fit.expected_count()).mean(("chain", "draw")).values == pytest.approx([1, 0], abs=0.2)
    assert not fit.expected_count([(-0.2, 0.2)] * 2).any()
    points, types = fit.simulate(exposure=10)[0]
    assert shapely.intersects_xy(window, *points.T).all()
    assert ((points[:, 0] > 0) == (types == "east")).mean() > 0.75
    xr.testing.assert_equal(fit.intensity(frame[["north", "side", "east"]][:3]), fit.intensity(frame.values[:3, :2]))
    with pytest.raises(ValueError, match="outside the window"):
        fit.intensity([0.0, 0.0])


@pytest.mark.long
def test_covariates_as_functions_and_grids_in_three_dimensions():
    rng = np.random.default_rng(0)
    points = rng.random((250, 3))
    points = points[rng.random(250) < np.exp(1.2 * (np.sin(9 * points[:, 0]) - 1))]
    axes = {"x": np.linspace(0, 1, 200), "y": [0.0, 1.0], "z": [0.0, 1.0]}
    grid = xr.DataArray(np.sin(9 * axes["x"])[:, None, None] * np.ones((2, 2)), axes).transpose("z", "x", "y")
    fits = [
        crmpp.fit_intensity(points, [(0, 1)] * 3, covariates={"wave": wave}, **QUICK)
        for wave in (grid, lambda p: np.sin(9 * p[:, 0]))
    ]
    assert abs(fits[0].coefficients.mean() - 1.2) < 2 * fits[0].coefficients.std()
    assert_agree(*(fit.coefficients for fit in fits))
    np.testing.assert_allclose(
        fits[0].expected_count([(0, 0.5), (0, 1), (0, 1)]) + fits[0].expected_count([(0.5, 1), (0, 1), (0, 1)]),
        fits[0].expected_count(),
        rtol=0.03,
    )


@pytest.mark.long
def test_chosen_kernel():
    options = {"kernel": kernels.Gaussian(15.0), "chains": 2, "progress": False}
    cells, exact = (crmpp.fit_intensity(COAL, (1851, 1963), method=method, **options) for method in ("auto", "gibbs"))
    assert_agree(cells.intensity([1860, 1920]), exact.intensity([1860, 1920]))


@pytest.mark.long
def test_nodes_meet_the_accuracy_rule(monkeypatch):
    points = reference("point_patterns", "redwoodfull")[1].values[::3]
    coarse = crmpp.fit_intensity(points, [(0, 1)] * 2, chains=2, progress=False)
    monkeypatch.setattr(lattice, "NODES_PER_WIDTH", 4)
    assert_agree(
        coarse.intensity(points[:8]),
        crmpp.fit_intensity(points, [(0, 1)] * 2, chains=2, progress=False).intensity(points[:8]),
    )


def test_shares_keep_the_log_of_a_bump():
    points, nodes = np.random.default_rng(0).random((50, 2)), [np.linspace(0, 1, 9), np.linspace(0, 1, 6)]
    grid = np.stack(np.meshgrid(*nodes, indexing="ij"), -1).reshape(-1, 2)
    log_bump = stats.multivariate_normal([0.3, 0.6], 0.01).logpdf
    assert lattice.share_to_nodes(points, nodes) @ log_bump(grid) == pytest.approx(log_bump(points).sum())


def test_no_points(coal, monkeypatch):
    monkeypatch.setattr(lattice, "_FEWEST_CELLS", (lattice._CELLS_PER_POINT[0] * len(COAL),))  # shares coal's code
    assert_total(crmpp.fit_intensity([], (0, 1), exposure=3.0, **QUICK), 0, exposure=3)


def test_a_prior_function_that_sets_nothing_is_the_default(coal):
    fit = crmpp.fit_intensity(COAL, (1851, 1963), prior=lambda: crmpp.MixturePrior(), **QUICK)
    np.testing.assert_array_equal(fit.mixtures[0].locations, coal.mixtures[0].locations)
    assert_agree(fit.intensity([1860, 1920]), coal.intensity([1860, 1920]))


def test_changing_a_result_leaves_the_fit_alone(coal):
    for result in coal.expected_count, lambda: coal.intensity([1900.0]):
        before = result().values.copy()
        result().values[:] = 0
        np.testing.assert_array_equal(result(), before)


def test_bumps_change_continuously_with_the_window_and_the_count():
    def widths(side, points, isotropic=None):
        return lattice.place_lattice(np.array([(0, side), (0, 1.0)]), points, isotropic).widths[-1]

    for sweep in [widths(side, 100) for side in np.geomspace(1, 300, 200)], [widths(2, n) for n in range(50, 300, 2)]:
        assert np.abs(np.diff(np.log(sweep), axis=0)).max() < 0.05
    for side, isotropic, ratio in (3, None, 1), (500, None, 500), (500, True, 1), (3, False, 3):
        assert np.divide(*widths(side, 100, isotropic)) == pytest.approx(ratio)


def is_open(when):
    return (when.day_of_week < 5) & (when.hour >= 9) & (when.hour < 17)


@pytest.fixture(scope="module")
def office():
    rng, zone = np.random.default_rng(0), "America/New_York"
    hours = pd.date_range("2023-01-01", "2024-01-01", freq="h", tz=zone, inclusive="left")
    counts = rng.poisson(np.where(is_open(hours), 0.3, 0.05))
    points = pd.Series(hours.repeat(counts) + pd.to_timedelta(rng.random(counts.sum()), unit="h"), name="US$ 1 or $_")

    def prior():
        return crmpp.MixturePrior(coefficient_scale=numpyro.sample("beta", dist.LogNormal(2.0, 0.1)))

    fit = crmpp.fit_intensity(
        points.to_frame(), ("2023-01-01", "2024-01-01"), covariates={"open": is_open}, prior=prior, **QUICK
    )
    return fit, counts[is_open(hours)], counts[~is_open(hours)]


@pytest.mark.long
def test_office_hours_over_a_year_in_a_time_zone(office):
    fit, during, outside = office
    error = np.sqrt(1 / during.sum() + 1 / outside.sum())
    assert_mean(fit.coefficients, np.log(during.mean() / outside.mean()), chains=True)
    assert fit.coefficients.std() == pytest.approx(error, rel=0.15)
    assert fit.notes["integration_error"] < 0.05
    assert_mean(np.log(fit.posterior["beta"]), 2.0, chains=True, expected_error=0.01)
    # A Friday and the Saturday and Sunday on which the clocks go forward, against the midpoint rule on its hours.
    halves = pd.date_range("2023-03-10 00:30", "2023-03-13", freq="h", tz="America/New_York")
    intensity = fit.intensity(halves.tz_localize(None))
    np.testing.assert_array_equal(intensity.point, halves.tz_localize(None))
    np.testing.assert_allclose(fit.expected_count(("2023-03-10", "2023-03-13")), intensity.sum("point") / 24, rtol=1e-3)
    assert_mean([is_open(each).sum() for each in fit.simulate(size=30)], during.sum())
    ax = fit.plot(ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO())


@pytest.mark.long
def test_an_inaccurate_rule_is_reported_and_can_be_mended(office, monkeypatch):
    fit = copy.deepcopy(office[0])
    edges = even_edges(fit.pattern.region.bounds, 365)  # every centre is at noon
    with monkeypatch.context() as patch:
        patch.setattr(merging, "TOLERANCE", 1e9)
        covariates = Covariates(fit.pattern, edges, clipped_cells(edges, None)[0], None, False)
    assert covariates.record_error(fit) > 5
    assert "integrating the covariates" in fit.problems()[-1]
    covariates.follow(fit)
    assert covariates.record_error(fit) < 0.05


def test_bad_input_is_explained():
    for points, window, options, message in [
        ([0.5, 1.5], (0, 1), {}, "outside the window in row 1"),
        ([0.5, np.nan], (0, 1), {}, "missing in row 1"),
        ([0.5], (1, 0), {}, "low < high"),
        (np.array([[0.5, 0.5]]), (0, 1), {}, "window has 1 axes"),
        ([[0.5, 0.5]], shapely.Polygon([(0, 0), (1, 1), (1, 0), (0, 1)]), {}, "Self-intersection"),
        (["0,5"], (0, 1), {}, "not a plain number"),
        ([0.5], (0, 1), {"kernel": kernels.Gaussian(1.0), "isotropic": True}, "default prior"),
        ([0.5], (0, 1), {"covariates": {"z": lambda t: np.where(t < 0.9, t, np.nan)}}, "infinite at 0.9"),
        ([0.5], (0, 1), {"covariates": {"z": lambda t: np.where(t < 0.9, "a", "b")}}, "grid of text"),
        ([0.5], (0, 1), {"exposure": 0}, "exposure must be"),
        ([0.5], (0, 1), {"covariates": {"flat": np.ones_like}}, "constant"),
        ([0.5], (0, 1), {"covariates": {"z": xr.DataArray([1.0, 2.0], {"x": [5.0, 6.0]})}}, "does not cover"),
    ]:
        with pytest.raises(ValueError, match=message), jax.enable_x64(False):
            crmpp.fit_intensity(points, window, **options)


@pytest.mark.further
@pytest.mark.parametrize("case", ["redwoodfull", "chorley", "bei", "bei with covariates"])
def test_defaults_converge_on_real_patterns(case):
    frame, window, covariates = reference("point_patterns", case.split()[0])[1], [(0, 1000), (0, 500)], None
    if case == "bei with covariates":
        covariates = pd.read_csv(shared_file("bei_covariates.csv")).set_index(["x", "y"]).to_xarray()
    elif case != "bei":
        window = shapely.Polygon(pd.read_csv(shared_file("chorley_window.csv"))) if case == "chorley" else [(0, 1)] * 2
    fit = converged(crmpp.fit_intensity(frame[["x", "y"]], window, covariates=covariates, progress=False))
    assert_total(fit, len(frame))
    if case == "chorley":
        answers = reference("point_patterns", case)[0]
        (x, y), counts = (answers[f"{axis}_breaks"] for axis in "xy"), answers["quadrat_counts"]
        for row, column in [(1, 1), (2, 2), (3, 1)]:
            mean, sd = moments(fit.expected_count([x[column : column + 2], y[row : row + 2]]))
            assert abs(mean - counts[row][column]) < 2 * sd
