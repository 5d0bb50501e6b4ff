import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import gammaln

from crmpp import levy
from tests.levy.families import FAMILIES
from tests.support import some_further

MASSES = np.array([1e-10, 1e-5, 0.01, 0.3, 1.0, 4.0, 100.0, 1e4, 1e8])
DISCOUNTS = [0.0, 1e-9, 1e-3, 0.25, 0.5, 0.9, 0.99]
TOLERANCE = {"float64": 1e-8, "float32": 1e-4}


def gamma_tail(discount, rate, x):
    """The tail and the density at x, for unit mass."""
    s, y = mp.mpf(discount), rate * mp.exp(x)
    scale = 1 / mp.gamma(1 - s)
    if rate == 0:
        return scale * mp.exp(-s * x) / s, scale * mp.exp(-s * x)
    if x < -200:  # mpmath's own functions are slow here, and what this leaves out is below 1e-70
        tail = -mp.log(y) - mp.euler if s == 0 else mp.gamma(-s) + y**-s / s - y ** (1 - s) / (s - 1)
    else:
        tail = mp.gammainc(-s, y)
    return scale * mp.mpf(rate) ** s * tail, scale * mp.exp(-s * x - y)


def beta_tail(discount, c, x):
    s, c = mp.mpf(discount), mp.mpf(c)
    b, v, rest = c + s, 1 / (1 + mp.exp(-x)), 1 / (1 + mp.exp(x))
    scale = mp.gamma(1 + c) / mp.gamma(1 - s) / mp.gamma(b)
    if x > 0:
        tail = rest**b / b * mp.hyp2f1(b, 1 + s, b + 1, rest)
    else:
        s = s or mp.mpf("1e-30")  # the pole of the complete beta function cancels in this sum
        tail = mp.beta(-s, b) + v**-s / s * mp.hyp2f1(-s, 1 - b, 1 - s, v)
    return scale * tail, scale * v**-s * rest**b


def assert_tails_match(process, exact, precision):
    x = np.asarray(process.inverse_log_tail(np.log(MASSES)), float)
    log_tails = np.asarray(process.log_tail(x), float)
    for mass, at, log_tail in zip(MASSES, x, log_tails, strict=True):
        with mp.workdps(90):
            tail, density = exact(mp.mpf(at))
            errors = [float(abs(mp.log(tail) - found) * tail / density) for found in (mp.log(mass), log_tail)]
        assert max(errors) < TOLERANCE[precision] * max(1, abs(at)), (process, mass, at, errors)


@pytest.mark.parametrize("discount", DISCOUNTS)
def test_generalized_gamma_tail(discount, precision):
    for rate in (1e-3, 1.0, 1e5):
        process = levy.GeneralizedGammaProcess(1.0, discount, rate)
        assert_tails_match(process, lambda x, rate=rate: gamma_tail(discount, rate, x), precision)
    if discount:
        assert_tails_match(levy.StableProcess(1.0, discount), lambda x: gamma_tail(discount, 0, x), precision)


@pytest.mark.parametrize("discount", DISCOUNTS)
def test_stable_beta_tail(discount, precision):
    for c in (0.01, 0.3, 1.0, 7.0, 300.0, 1e5):
        process = levy.StableBetaProcess(1.0, discount, c)
        assert_tails_match(process, lambda x, c=c: beta_tail(discount, c, x), precision)


def test_named_special_cases(precision):
    assert_tails_match(levy.GammaProcess(1.0, 2.0), lambda x: gamma_tail(0, 2, x), precision)
    assert_tails_match(levy.InverseGaussianProcess(1.0, 2.0), lambda x: gamma_tail(0.5, 2, x), precision)
    for c in (0.01, 1.0, 1e5):
        assert_tails_match(levy.BetaProcess(1.0, c), lambda x, c=c: beta_tail(0, c, x), precision)


@pytest.mark.long
def test_custom_tails(precision):
    positive = levy.CustomProcess(lambda v, s: -(1 + s) * jnp.log(v) - 2 * v - gammaln(1 - s), params=(0.0,))
    unit = levy.CustomProcess(lambda v, c: jnp.log(c / v) + (c - 1) * jnp.log1p(-v), "unit", params=(1.0,))

    def with_parameter(process, value):  # shares the compiled code
        return jax.tree.unflatten(jax.tree.structure(process), [1.0, np.array(value), 0.0])

    for discount in (0.0, 0.25, 0.99):
        assert_tails_match(with_parameter(positive, discount), lambda x, s=discount: gamma_tail(s, 2, x), precision)
    for c in (1.0, 7.0, 1e5, 0.01):
        try:
            assert_tails_match(with_parameter(unit, c), lambda x, c=c: beta_tail(0, c, x), precision)
        except AssertionError:
            if (c, precision) == (0.01, "float32"):
                pytest.xfail("the density's own rounding near v = 1 moves jumps by 1e-3")
            raise


def outputs(structure, values):
    process, at = jax.tree.unflatten(structure, list(values[:-1])), values[-1] + jnp.array([-9.0, -1.0, 1.5])
    tilted = process.tilt(jnp.exp(at[1]))
    scalars = [process.laplace_exponent(jnp.exp(at[2])), tilted.log_moment(2.0), *tilted.moments_below(at[1])]
    found = jnp.concatenate([process.inverse_log_tail(-at), process.log_tail(at), jnp.stack(scalars)])
    return found, found


jacobian_and_outputs = jax.jit(jax.jacrev(outputs, 1, has_aux=True), static_argnums=0)


@pytest.mark.parametrize("name", some_further(FAMILIES, "generalized gamma", "stable-beta"))
@pytest.mark.long
def test_gradients_match_finite_differences(name):
    leaves, structure = jax.tree.flatten(FAMILIES[name][0]().tilt(0.2) if "custom" in name else FAMILIES[name][0]())
    values = np.array([*leaves, 0.1])

    def at(values):
        return jax.device_get(jacobian_and_outputs(structure, values))

    differences = [(at(values + step)[1] - at(values - step)[1]) / 2e-6 for step in 1e-6 * np.eye(len(values))]
    np.testing.assert_allclose(at(values)[0].T, differences, rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("family", [levy.GeneralizedGammaProcess, levy.StableBetaProcess])
def test_gradient_in_the_discount_is_continuous_at_zero(family):
    structure = jax.tree.structure(family(1.0, 0.5, 2.0))
    at_zero, near_zero = (np.asarray(jacobian_and_outputs(structure, np.array([1, s, 2, -0.5]))[0]) for s in (0, 1e-9))
    np.testing.assert_allclose(at_zero[1:3, 1], near_zero[1:3, 1], rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    "process",
    [levy.GammaProcess(3.0), levy.BetaProcess(1.0, 0.01), levy.StableBetaProcess(1.0, np.array([0.1, 0.9]), 2.0)],
)
@pytest.mark.long
def test_table_for_large_arrays_is_as_accurate_as_the_solver(process):
    log_xi = np.linspace(-12, 6, 20_000)[:, None] + np.zeros(process.batch_shape)
    np.testing.assert_allclose(
        process.inverse_log_tail(log_xi)[::10], process.inverse_log_tail(log_xi[::10]), rtol=1e-8, atol=1e-8
    )


@jax.jit
def there_and_back(process, tilt, log_xi):
    tilted = process.tilt(tilt)
    return tilted.log_tail(tilted.inverse_log_tail(log_xi))


@given(st.floats(0, 0.99), st.floats(-4, 11), st.floats(-20, 18), st.floats(0, 50))
def test_inverse_undoes_the_tail_when_tilted(discount, log_c, log_xi, tilt):
    for family in (levy.GeneralizedGammaProcess, levy.StableBetaProcess):
        assert there_and_back(family(2.0, discount, np.exp(log_c)), tilt, log_xi) == pytest.approx(log_xi, abs=1e-8)


@pytest.mark.parametrize("name", FAMILIES)
def test_limits_and_nan(name):
    process = FAMILIES[name][0]()
    edges = np.resize([-np.inf, np.inf, np.nan], MASSES.shape)  # a shape that is compiled already
    np.testing.assert_array_equal(process.inverse_log_tail(edges), -edges)
    np.testing.assert_array_equal(process.log_tail(edges), -edges)


def test_finite_activity_runs_out_of_jumps():
    process = levy.CustomProcess(lambda v: -v, mass=3.0)
    np.testing.assert_allclose(process.jump(process.inverse_log_tail(np.log([1.0, 3.1]))), [np.log(3), 0], atol=1e-9)


BAD = [-1.0, np.nan, np.inf]
INVALID = [
    *((levy.GammaProcess, args) for bad in [*BAD, 0.0] for args in [(bad, 1.0), (1.0, bad)]),
    *((levy.BetaProcess, args) for bad in [*BAD, 0.0] for args in [(bad, 1.0), (1.0, bad)]),
    *itertools.product(
        [levy.GeneralizedGammaProcess, levy.StableBetaProcess], [(1.0, 1.0, 1.0), (1.0, -0.1, 1.0), (1.0, 0.0, 0.0)]
    ),
    (levy.StableProcess, (1.0, 0.0)),
]


@pytest.mark.parametrize(("family", "arguments"), INVALID)
def test_invalid_parameters_raise_or_give_nan(family, arguments):
    with pytest.raises(ValueError, match="must be finite and"):
        family(*arguments)
    assert np.isnan(traced_results(family, arguments)).all()


@jax.jit(static_argnums=0)
def traced_results(family, arguments):
    process, key = family(*arguments), jax.random.key(0)
    draws = [process.sample_log_total(key, ()), process.sample_fixed_jump(key, 1.0, ())]
    return jnp.stack([process.log_density(0.0), process.inverse_log_tail(0.0), process.laplace_exponent(1.0), *draws])


def test_custom_density_is_checked():
    with pytest.raises(ValueError, match="not a Lévy density"):
        levy.CustomProcess(lambda v: -2.5 * jnp.log(v) - v)
    with pytest.raises(ValueError, match="not a Lévy density"):
        levy.CustomProcess(lambda v: -jnp.log(v))
    with pytest.raises(ValueError, match="through params"):
        levy.CustomProcess(lambda v: -jnp.log(v) - jnp.ones(3) * v)
