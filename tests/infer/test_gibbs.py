"""Equation (17) summed over every set partition gives exact moments, which both samplers must match."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import special, stats

import crmpp
from crmpp import kernels, levy
from crmpp.distributions import MixtureHazard, PanelCounts, PoissonProcess
from crmpp.infer import MixtureGibbs
from tests.support import assert_mean, finished_mcmc, run_mcmc, some_further, standard_error

TIME = np.array([0.11, 0.23, 0.3, 0.42, 0.55, 0.62, 0.8, 0.95])
EVENT = np.array([1, 1, 1, 0, 1, 1, 0, 1])
AT = np.array([0.2, 0.5, 0.85])
Y = (np.arange(2000) + 0.5) / 2000

# Each kernel beside its value and its integral from 0, in NumPy.
KERNELS = {
    "Gaussian": (
        kernels.Gaussian(0.2),
        lambda t: stats.norm.pdf(t, Y, 0.2),
        lambda t: stats.norm.cdf(t, Y, 0.2) - stats.norm.cdf(0, Y, 0.2),
    ),
    "Dykstra-Laud": (kernels.DykstraLaud(), lambda t: 1.0 * (t >= Y), lambda t: np.maximum(t - Y, 0)),
    "Ornstein-Uhlenbeck": (
        kernels.OrnsteinUhlenbeck(2.0),
        lambda t: 2 * np.exp(-2 * (t - Y)) * (t >= Y),
        lambda t: -np.expm1(-2 * np.maximum(t - Y, 0)),
    ),
}


def generalized_gamma(mass, discount, rate):
    """∫ vⁿ e^(-gv) ρ(dv) and ∫ (1 - e^(-gv)) ρ(dv)."""
    return (
        lambda n, g: mass * special.gamma(n - discount) / special.gamma(1 - discount) * (rate + g) ** (discount - n),
        lambda g: mass * (((rate + g) ** discount - rate**discount) / discount if discount else np.log1p(g / rate)),
    )


LEVIES = {
    "gamma": (levy.GammaProcess(2.0, 1.0), generalized_gamma(2, 0, 1)),
    "generalized gamma": (levy.GeneralizedGammaProcess(2.0, 0.4, 1.0), generalized_gamma(2, 0.4, 1)),
    "local": (lambda y: levy.GammaProcess(1 + 3 * y, 2 - y), generalized_gamma(1 + 3 * Y, 0, 2 - Y)),
    "beta": (
        levy.BetaProcess(3.0, 1.0),
        (
            lambda n, g: 3 * special.gamma(n) * special.gammainc(n, g) / g**n,
            lambda g: 3 * (special.exp1(g) + np.log(g) + np.euler_gamma),
        ),
    ),
}


def evidence(intensity, columns, exposure):
    """E[exp(-μ(exposure)) Π μ(column)], summed over set partitions by the block that holds the first element."""
    moment, exponent = intensity
    sums = {0: 1.0}
    blocks = {
        block: np.mean(
            moment(block.bit_count(), exposure) * np.prod([c for i, c in enumerate(columns) if block >> i & 1], 0)
        )
        for block in range(1, 2 ** len(columns))
    }
    for subset in blocks:
        first = subset & -subset
        sums[subset] = sum(
            blocks[b] * sums[subset ^ b] for b in range(first, subset + 1) if b & first and b & subset == b
        )
    return sums[2 ** len(columns) - 1] * np.exp(-np.mean(exponent(exposure)))


def exact_moments(intensity, value, columns, exposure):
    powers = [[evidence(intensity, columns + [value(t)] * k, exposure) for t in AT] for k in (1, 2)]
    return np.ravel(powers) / evidence(intensity, columns, exposure)


def record_hazard(kernel, mu):
    hazard = (kernel(AT[:, None], mu.locations[..., None, :], mu.widths[..., None, :]) * mu.weights[..., None, :]).sum(
        -1
    )
    numpyro.deterministic("moments", jnp.concatenate([hazard, hazard**2], -1))


def censored_model(kernel, process, num_cells=48):
    def model():
        mu = crmpp.sample_measure("mu", process, dist.Uniform(), num_cells=num_cells)
        record_hazard(kernel, mu)
        with numpyro.plate("row", len(TIME)):
            numpyro.sample("t", MixtureHazard(kernel, mu, event=EVENT), obs=TIME)

    return model


def assert_exact(samples, expected, approximate=False):
    """Cells may also miss by what the accuracy rule allows, 0.05 posterior s.d."""
    draws = samples["moments"]
    assert_mean(draws, expected, chains=True, expected_error=approximate * 0.05 / 4 * draws.std((0, 1)))
    assert (standard_error(draws, chains=True) < 0.08 * draws.std((0, 1))).all()


CASES = [(k, p) for k in KERNELS for p in ("gamma", "generalized gamma")] + [
    ("Gaussian", "local"),
    ("Gaussian", "beta"),
]


@pytest.mark.parametrize(
    ("kernel_name", "levy_name"),
    some_further(CASES, ("Gaussian", "gamma")),
)
def test_gibbs_and_nuts_match_enumeration(kernel_name, levy_name):
    (kernel, value, integral), (process, intensity) = KERNELS[kernel_name], LEVIES[levy_name]
    expected = exact_moments(intensity, value, [value(t) for t in TIME[EVENT == 1]], sum(map(integral, TIME)))
    model = censored_model(kernel, process, {"beta": 10, "generalized gamma": 20}.get(levy_name, 48))
    assert_exact(run_mcmc(MixtureGibbs(model, num_jumps=24), samples=800 if levy_name == "beta" else 6000)[0], expected)
    assert_exact(
        run_mcmc(NUTS(model), warmup=200, samples=600 if levy_name == "generalized gamma" else 2000)[0],
        expected,
        approximate=True,
    )


@pytest.mark.parametrize(
    "base",
    [dist.Uniform(), crmpp.Cells(Y[20::40], 0.0, np.full(50, 0.02))],
    ids=["diffuse", "discrete"],
)
@pytest.mark.long
def test_coefficient_and_mass_are_updated_by_nuts(base):
    kernel, value, integral = KERNELS["Gaussian"]
    x = np.array([1.0, 1, -1, 1, -1, -1, 0, -1])

    def model():
        beta, mass = numpyro.sample("beta", dist.Normal()), numpyro.sample("mass", dist.Gamma(4.0, 2.0))
        mu = crmpp.sample_measure("mu", levy.GammaProcess(mass), base, num_cells=8)
        numpyro.sample("t", MixtureHazard(kernel, mu, event=EVENT, log_risk=beta * x), obs=TIME)

    betas, masses, columns = np.linspace(-3, 4, 15), np.linspace(0.3, 9, 15), [value(t) for t in TIME[EVENT == 1]]
    weights = np.array(
        [
            [evidence(generalized_gamma(m, 0, 1), columns, np.exp(b * x) @ integral(TIME[:, None])) for m in masses]
            for b in betas
        ]
    )
    weights *= np.outer(stats.norm.pdf(betas) * np.exp(betas * (x @ EVENT)), stats.gamma.pdf(masses, 4, scale=0.5))
    samples, _ = run_mcmc(MixtureGibbs(model), samples=3000)
    assert_mean(samples["beta"], weights.sum(1) @ betas / weights.sum(), chains=True)
    assert_mean(samples["mass"], weights.sum(0) @ masses / weights.sum(), chains=True)


@pytest.mark.long
def test_intervals_panel_counts_points_and_strata():
    (kernel, value, integral), (process, intensity) = KERNELS["Gaussian"], LEVIES["gamma"]
    points = crmpp.pad_pattern([0.7, 0.75], 4)

    def model():
        with numpyro.plate("stratum", 2):
            mu = crmpp.sample_measure("mu", process, dist.Uniform(), num_cells=32)
        record_hazard(kernel, mu)
        law = MixtureHazard(kernel, mu, upper=np.array([0.6, np.nan, 0.4]), stratum=np.array([0, 0, 1]))
        numpyro.sample("t", law, obs=np.array([0.1, 0.9, 0.4]))
        numpyro.sample("n", PanelCounts(kernel, mu, 0.5, entry=0.2, stratum=np.array([1])), obs=np.array([3]))
        numpyro.sample("x", PoissonProcess(kernel, mu, (0, 1), 4, exposure=2.0), obs=points)

    columns, shared = [value(0.7), value(0.75)], 2 * integral(1.0)

    def bracketed(extra):
        return np.subtract(
            *(evidence(intensity, columns + extra, shared + integral(0.9) + integral(t)) for t in (0.1, 0.6))
        )

    first = [bracketed([value(t)] * k) / bracketed([]) for k in (1, 2) for t in AT]
    panel = integral(0.5) - integral(0.2)
    second = exact_moments(intensity, value, [*columns, value(0.4), *[panel] * 3], shared + integral(0.4) + panel)
    assert_exact(run_mcmc(MixtureGibbs(model), samples=6000)[0], [first, second])
    assert_exact(run_mcmc(NUTS(model))[0], [first, second], approximate=True)


@pytest.mark.filterwarnings("ignore:There are not enough devices", "ignore:Some donated buffers")
@pytest.mark.parametrize("chain_method", some_further(["sequential", "vectorized", "parallel", jax.vmap], "vectorized"))
@pytest.mark.long
def test_every_chain_method(chain_method, float32):
    kernel, value, integral = KERNELS["Gaussian"]
    gibbs = MixtureGibbs(censored_model(kernel, LEVIES["gamma"][0]))
    mcmc = MCMC(gibbs, num_warmup=50, num_samples=1000, num_chains=2, chain_method=chain_method, progress_bar=False)
    mcmc.run(jax.random.key(0))
    samples = mcmc.get_samples(group_by_chain=True)
    columns = [value(t) for t in TIME[EVENT == 1]]
    exposure = sum(map(integral, TIME))
    assert not np.array_equal(*samples["moments"])
    # The evidence is a polynomial in the mass whose powers count the clusters.
    moment, exponent = LEVIES["gamma"][1]
    scaled = [evidence((lambda n, g, s=s: s * moment(n, g), exponent), columns, exposure) for s in (1 - 1e-5, 1 + 1e-5)]
    assert_mean(samples["mu_num_clusters"], np.log(scaled[1] / scaled[0]) / 2e-5, chains=True)
    if chain_method == "vectorized":
        replayed = Predictive(gibbs.model, mcmc.get_samples(), return_sites=["moments"])(jax.random.key(1))
        np.testing.assert_allclose(replayed["moments"], mcmc.get_samples()["moments"], rtol=1e-4)
        assert not az.from_numpyro(mcmc).sample_stats["diverging"].any()
        np.testing.assert_allclose(crmpp.fit_from_mcmc(mcmc).hazard(AT), samples["moments"][..., :3], rtol=1e-4)


def test_kernel_pickles():
    assert pickle.loads(pickle.dumps(MixtureGibbs(record_hazard, max_clusters=5)))._sizes.max_clusters == 5


@pytest.mark.long
def test_running_out_of_clusters_is_reported():
    cramped = MixtureGibbs(censored_model(kernels.Gaussian(0.2), levy.GammaProcess(50.0)), max_clusters=2)
    mcmc = finished_mcmc(cramped, warmup=400, samples=20)
    assert np.all(mcmc.get_extra_fields()["overflow"])
    assert np.isnan(mcmc.get_samples()["moments"]).all()
    with pytest.raises(ValueError, match="Raise max_clusters"):
        crmpp.fit_from_mcmc(mcmc)


def test_other_uses_of_the_measure_are_refused():
    def model():
        mu = crmpp.sample_measure("mu", levy.GammaProcess(1.0), dist.Uniform(), num_cells=8)
        numpyro.sample("t", MixtureHazard(kernels.Gaussian(0.2), mu), obs=TIME)
        numpyro.sample("survey", dist.Normal(mu.total, 1.0), obs=3.0)

    with pytest.raises(ValueError, match="Use NUTS for this model"):
        run_mcmc(MixtureGibbs(model))
