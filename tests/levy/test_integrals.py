import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from crmpp import levy
from tests.levy.families import FAMILIES, increment, integral, size
from tests.support import assert_mean, some_long


@pytest.mark.parametrize("name", some_long(FAMILIES, "gamma", "generalized gamma", "beta", "stable-beta", "custom"))
def test_methods_match_quadrature(name, precision):
    make, untilted = FAMILIES[name]
    close = {"rel": 1e-7 if precision == "float64" else 1e-4}
    for tilt in (0.0, 4.0):
        process = make().tilt(tilt) if tilt else make()

        def density(x, process=process, tilt=tilt):
            return untilted(x) * mp.exp(-tilt * increment(process, x))

        assert np.exp(process.log_density(-0.7)) == pytest.approx(float(density(-0.7)), **close)
        assert np.exp(process.log_tail(-2.0)) == pytest.approx(integral(density, low=-2), **close)
        for u in (1e-6, 2.5, 1e4):
            exact = integral(lambda x, p=process, u=u: u**-1 * -mp.expm1(-u * increment(p, x)) * density(x))
            assert process.laplace_exponent(u) == pytest.approx(u * exact, **close)
        for level in (-5.0, 1.0):
            exact = [integral(lambda x, p=process, n=n: size(p, x) ** n * density(x), high=level) for n in (1, 2)]
            assert np.array(process.moments_below(level)) == pytest.approx(exact, **close)
        if name == "stable" and not tilt:
            assert process.log_moment(1.0) == np.inf
        else:
            exact = integral(lambda x, p=process: size(p, x) ** 2.5 * density(x))
            assert np.exp(process.log_moment(2.5)) == pytest.approx(exact, **close)


def test_laplace_exponent_does_not_cancel_at_large_concentration(float32):
    assert levy.BetaProcess(1.0, 1e5).laplace_exponent(1.0) == pytest.approx(1.0, rel=1e-5)
    assert levy.StableBetaProcess(1.0, 0.5, 1e5).laplace_exponent(1.0) == pytest.approx(1.0, rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_thinned_proposals_have_the_right_tail(name):
    process = FAMILIES[name][0]()
    xi = np.linspace(0, 60, 600_001)[1:] - 5e-5
    log_z, log_keep = process.propose_increment(jnp.log(xi))
    assert log_keep.max() <= 1e-12
    kept = 1e-4 * np.exp(log_keep)[process.from_log_increment(log_z) > -2].sum()
    assert kept == pytest.approx(np.exp(process.log_tail(-2.0)), rel=1e-3)


def test_remainder_matches_simulation():
    process = levy.GeneralizedGammaProcess(2.0, 0.2, 1.0)
    arrivals = np.random.default_rng(0).exponential(size=(4000, 400)).cumsum(1)
    left_out = np.exp(process.inverse_log_tail(np.log(arrivals)))[:, 5:].sum(1)
    mean, variance = levy.remainder_moments(process, 5)
    assert_mean(left_out, mean)
    assert_mean((left_out - mean) ** 2, variance)


def test_remainder_of_a_beta_process_has_its_closed_form():
    # With c = 1 the jumps are exp(-ξ / mass), so the mean left out is mass · (mass / (mass + 1))^K.
    for num_jumps in (1, 10, 200):
        assert levy.remainder_moments(levy.BetaProcess(3.0, 1.0), num_jumps)[0] == pytest.approx(
            3 * 0.75**num_jumps, rel=1e-6
        )


def test_chosen_number_of_jumps_is_the_fewest():
    # Here the mean square error is (mass / 2) · (mass / (mass + 2))^K.
    fewest = int(np.ceil(np.log(1e-6 / 1.5) / np.log(0.6)))
    assert levy.choose_num_jumps(levy.BetaProcess(3.0, 1.0), 1e-3) == fewest
    with pytest.raises(ValueError, match="Raise it, or use cells"):
        levy.choose_num_jumps(levy.StableProcess(1.0, 0.99), 1e-9)


@pytest.mark.parametrize("mass", [1e-4, 0.3, 5.0, 1e4])
def test_inverted_density_matches_the_gamma_density(mass):
    process = levy.CustomProcess(lambda v: -jnp.log(v) - 2 * v, mass=mass)
    quantiles = stats.loggamma(mass).ppf([1e-9, 0.02, 0.5, 0.98, 1 - 1e-9])
    expected = stats.loggamma(mass).logpdf(quantiles)
    np.testing.assert_allclose(process.log_total_density(quantiles - np.log(2)), expected, atol=1e-4)


@pytest.mark.parametrize("mass", [1e-4, 0.3, 5.0, 1e4])
def test_zolotarev_density_matches_the_inverse_gaussian(mass, precision):
    shape = 2 * mass**2
    law = stats.invgauss(mass / shape, scale=shape)
    totals = law.ppf([1e-6, 0.02, 0.5, 0.98, 1 - 1e-6])
    found = levy.InverseGaussianProcess(mass).log_total_density(jnp.log(totals))
    np.testing.assert_allclose(
        found, law.logpdf(totals) + np.log(totals), atol=1e-6 if precision == "float64" else 1e-3
    )


TOTALS = [
    levy.GeneralizedGammaProcess(2.0, 0.0),
    levy.GeneralizedGammaProcess(0.05, 0.02),
    levy.GeneralizedGammaProcess(0.3, 0.99),
    levy.GeneralizedGammaProcess(30.0, 0.8),
    levy.StableProcess(1.0, 0.2),
    levy.StableProcess(1.0, 0.95),
    levy.BetaProcess(0.3, 0.2),
    levy.BetaProcess(2.0, 3.0),
    levy.BetaProcess(500.0, 1.0),
    levy.StableBetaProcess(1.5, 0.4, 0.7),
    levy.StableBetaProcess(1.5, 0.9, 20.0),
]


@pytest.mark.parametrize("process", TOTALS, ids=repr)
def test_totals_follow_their_density(process):
    """The density's integral between neighbouring sample quantiles is the share of draws that lies there."""
    draws = jax.jit(lambda p: p.sample_log_total(jax.random.key(0), (40_000,)))(process)
    edges = np.quantile(draws, np.linspace(0.02, 0.98, 13))
    nodes, weights = np.polynomial.legendre.leggauss(8)
    half = np.diff(edges)[:, None] / 2
    shares = (half * np.exp(process.log_total_density(edges[:-1, None] + half * (nodes + 1)))) @ weights
    np.testing.assert_allclose(shares, 0.08, atol=4 * np.sqrt(0.08 * 0.92 / 40_000))
