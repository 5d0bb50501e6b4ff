import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from crmpp import levy
from tests.levy.families import FAMILIES, increment, integral, size
from tests.support import assert_mean, some_further

ARGUMENTS, LEVELS = [1e-6, 2.5, 1e4], [-5.0, 1.0]


@jax.jit
def methods(process, tilt):
    process = process if tilt is None else process.tilt(tilt)
    return {
        "density": jnp.exp(process.log_density(-0.7)),
        "tail": jnp.exp(process.log_tail(-2.0)),
        "exponents": process.laplace_exponent(jnp.array(ARGUMENTS)),
        "below": jnp.stack(process.moments_below(jnp.array(LEVELS))),
        "moment": jnp.exp(process.log_moment(2.5)),
    }


@pytest.mark.parametrize("name", some_further(FAMILIES, "gamma", "generalized gamma", "beta", "stable-beta", "custom"))
def test_methods_match_quadrature(name, precision):
    make, untilted = FAMILIES[name]
    process = make()

    def exact(tilt):
        def density(x):
            return untilted(x) * np.exp(-tilt * increment(process, x))

        def moment(n, high=60):
            return integral(lambda x: size(process, x) ** n * density(x), high=high)

        def exponent(u):
            return integral(lambda x: -np.expm1(-u * increment(process, x)) * density(x))

        return {
            "density": density(-0.7),
            "tail": integral(density, low=-2),
            "exponents": [exponent(u) for u in ARGUMENTS],
            "below": [[moment(n, level) for level in LEVELS] for n in (1, 2)],
            "moment": np.inf if name == "stable" and not tilt else moment(2.5),
        }

    for tilt in (0.0, 4.0):
        found = methods(process, None if name == "stable" and not tilt else tilt)  # a tilt changes its class
        for key, value in exact(tilt).items():
            np.testing.assert_allclose(found[key], value, rtol=1e-7 if precision == "float64" else 1e-4, err_msg=key)


def test_laplace_exponent_does_not_cancel_at_large_concentration(float32):
    for process in levy.BetaProcess(1.0, 1e5), levy.StableBetaProcess(1.0, 0.5, 1e5):
        assert jax.jit(type(process).laplace_exponent)(process, 1.0) == pytest.approx(1.0, rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_thinned_proposals_have_the_right_tail(name):
    process, density = FAMILIES[name][0](), FAMILIES[name][1]
    xi = np.linspace(0, 20, 200_001)[1:] - 5e-5

    @jax.jit
    def propose(log_xi):
        log_z, log_keep = process.propose_increment(log_xi)
        return process.from_log_increment(log_z), log_keep

    x, log_keep = map(np.asarray, propose(np.log(xi)))
    assert log_keep.max() <= 1e-12
    kept = 1e-4 * np.exp(log_keep)[x > -2].sum()
    assert kept == pytest.approx(integral(density, low=-2), rel=1e-3)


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


def gamma_shape(v):
    return -jnp.log(v) - 2 * v


@pytest.mark.parametrize("mass", [1e-4, 0.3, 5.0, 1e4])
@pytest.mark.long
def test_inverted_density_matches_the_gamma_density(mass):
    process = levy.CustomProcess(gamma_shape, mass=mass)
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
