from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, SVI, HMCGibbs, Predictive, Trace_ELBO, autoguide
from scipy import integrate, stats

import crmpp
from crmpp import levy
from crmpp.distributions import FergusonKlass, FixedJump, Increments
from tests.levy.families import FAMILIES, increment, integral
from tests.support import assert_mean, run_mcmc, some_further, standard_error

KEY = jax.random.key(0)


@jax.jit(static_argnums=1)
def draw(law, count):
    return law.sample(KEY, (count,))


@pytest.mark.parametrize("name", FAMILIES)
def test_largest_jumps_have_poisson_tails(name):
    make, density = FAMILIES[name]
    draws = np.asarray(draw(FergusonKlass(make(), 20), 4000))
    for level in (-2.0, 0.0):
        expected = integral(density, low=level)
        assert_mean((draws > level).sum(1), expected)
        assert_mean(draws[:, 0] <= level, np.exp(-expected), expected_error=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_fixed_jumps_match_quadrature(name):
    make, density = FAMILIES[name]
    process, counts = make(), np.array([1.0, 1000.0])

    @jax.jit
    def draws_and_densities(process):
        law = FixedJump(process.tilt(5.0), counts)
        draws = law.sample(KEY, (5000,))
        grid = jnp.linspace(draws.min(0) - 10 * draws.std(0), draws.max(0) + 4 * draws.std(0), 1500)
        return draws, grid, law.log_prob(grid[700:1200:100])

    draws, grid, log_probs = jax.device_get(draws_and_densities(process))
    for column, (count, x) in enumerate(zip(counts, grid.T, strict=True)):
        log_v = -np.log1p(np.exp(-x)) if process.on_unit_interval else x
        with np.errstate(divide="ignore"):  # the density underflows at the far end
            log_density = count * log_v + np.log(density(x)) - 5 * increment(process, x)
        cdf = integrate.cumulative_simpson(np.exp(log_density - log_density.max()), x=x, initial=0)
        assert stats.kstest(np.interp(draws[:, column], x, cdf / cdf[-1]), "uniform").pvalue > 1e-3
        expected = log_density - log_density.max() - np.log(cdf[-1])
        np.testing.assert_allclose(log_probs[:, column], expected[700:1200:100], atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.long
def test_increments_have_the_laplace_transform(name):
    make, density = FAMILIES[name]
    process, probs, u = make(), np.array([0.01, 0.3, 0.69]), np.array([4.0, 0.5, 1.0])
    draws = np.exp(draw(Increments(process, probs), 5000 if "custom" in name else 14_000))  # theirs take 64 jumps
    exponents = [integral(lambda x, s=s: -np.expm1(-s * increment(process, x)) * density(x)) for s in u]
    assert_mean(np.exp(-draws * u), np.exp(-probs * exponents))
    assert_mean(np.exp(-draws @ u), np.exp(-probs @ exponents))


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
@pytest.mark.long
def test_totals_follow_their_density(process):
    """The density's integral between neighbouring sample quantiles is the share of draws that lies there."""
    draws = np.asarray(draw(Increments(process, np.ones(3)), 14_000))
    edges = np.quantile(draws, np.linspace(0.02, 0.98, 13))
    nodes, weights = np.polynomial.legendre.leggauss(8)
    half = np.diff(edges)[:, None] / 2
    shares = (half * np.exp(process.log_total_density(edges[:-1, None] + half * (nodes + 1)))) @ weights
    np.testing.assert_allclose(shares, 0.08, atol=4 * np.sqrt(0.08 * 0.92 / draws.size))


@pytest.mark.parametrize("name", ["stable", "stable-beta", "beta", "generalized gamma", "custom"])
def test_fatal_increments_match_quadrature(name):
    make, density = FAMILIES[name]
    process = make()
    draws = np.asarray(jax.jit(process.sample_fatal_increment)(KEY, np.full(20_000, 3.0)))

    def moment(u):
        return integral(
            lambda x: -np.expm1(-3 * increment(process, x)) * np.exp(-u * increment(process, x)) * density(x)
        )

    assert_mean(np.exp(-draws[:, None] * np.array([0.3, 5.0])), [moment(0.3) / moment(0), moment(5) / moment(0)])


def test_fixed_jump_without_a_finite_integral_is_refused():
    with pytest.raises(ValueError, match="no finite integral"):
        FixedJump(levy.StableProcess(1.0, 0.5), 1.0)


PROBS = np.full(8, 1 / 8)
REPARAM = {"x": crmpp.LevyReparam()}


def mass_and_total(site, groups=None):
    def model():
        with numpyro.plate("group", groups) if groups else nullcontext():
            mass = numpyro.sample("mass", dist.Gamma(4.0, 2.0))
            numpyro.deterministic("total", jnp.exp(site(levy.GammaProcess(mass))).sum(-1))

    return model


def reparametrised(law):
    return numpyro.handlers.reparam(lambda process: numpyro.sample("x", law(process)), REPARAM)


SITES = {
    "plain increments": lambda process: numpyro.sample("x", Increments(process, np.full(2, 0.5))),
    "plain jumps": lambda process: numpyro.sample("x", FergusonKlass(process, 30)),
    "increments": reparametrised(lambda process: Increments(process, PROBS)),
    "jumps": reparametrised(lambda process: FergusonKlass(process, 30)),
    "cells": lambda process: crmpp.sample_measure("x", process, dist.Uniform(), num_cells=16).log_weights,
    "atoms": lambda process: crmpp.sample_measure("x", process, dist.Uniform(), num_jumps=10).log_weights,
}


def assert_prior_moments(mass, total, chains=True):
    """Mass has mean 2 and variance 1, so the total has mean 2, variance 3, and covariance 1 with the mass."""
    moments = np.stack([mass, total, (mass - 2) ** 2, (total - 2) ** 2, (mass - 2) * (total - 2)], -1)
    assert_mean(moments, [2, 2, 1, 3, 1], chains)
    assert standard_error(total, chains).max() < 0.15


@pytest.mark.parametrize(
    ("site", "groups"),
    some_further(
        [*((site, None) for site in SITES), ("cells", 3), ("atoms", 3), ("jumps", 3)], ("cells", 3), ("jumps", None)
    ),
)
@pytest.mark.long
def test_nuts_reproduces_the_prior(site, groups, float32):
    model = mass_and_total(SITES[site], groups)
    samples, _ = run_mcmc(NUTS(model, target_accept_prob=0.9), samples=5000)
    assert_prior_moments(samples["mass"], samples["total"])
    direct = jax.jit(Predictive(model, num_samples=4000))(KEY)
    assert_prior_moments(direct["mass"], direct["total"], chains=False)


@pytest.mark.long
def test_hmc_gibbs_reproduces_the_prior():
    def model():
        numpyro.sample("coin", dist.Bernoulli(0.5))
        mass_and_total(SITES["cells"])()

    def toss(rng_key, gibbs_sites, hmc_sites):
        return {"coin": jax.random.bernoulli(rng_key).astype(gibbs_sites["coin"].dtype)}

    samples, _ = run_mcmc(HMCGibbs(NUTS(model), toss, ["coin"]), samples=4000)
    assert_prior_moments(samples["mass"], samples["total"])


@pytest.mark.parametrize("size", some_further([{"num_cells": 2}, {"num_jumps": 6}], {"num_jumps": 6}), ids=str)
@pytest.mark.parametrize(
    "family", some_further([levy.GeneralizedGammaProcess, levy.StableBetaProcess], levy.GeneralizedGammaProcess)
)
@pytest.mark.long
def test_every_parameter_can_have_a_prior(family, size):
    def model():
        mass = numpyro.sample("mass", dist.Gamma(4.0, 2.0))
        discount = numpyro.sample("discount", dist.Beta(4.0, 6.0))
        third = numpyro.sample("third", dist.Gamma(20.0, 10.0))
        mu = crmpp.sample_measure("mu", family(mass, discount, third), dist.Uniform(), **size)
        mean = mass * third ** (discount - 1) if family is levy.GeneralizedGammaProcess else mass
        numpyro.deterministic("error", mu.total - mean)

    samples, _ = run_mcmc(NUTS(model, target_accept_prob=0.9), warmup=300, samples=1000)
    assert_mean(
        np.stack([samples[name] for name in ("mass", "discount", "third", "error")], -1), [2, 0.4, 2, 0], chains=True
    )


@pytest.mark.long
def test_svi_finds_a_conjugate_posterior():
    counts = np.array([0, 3, 30])

    def model():
        weights = jnp.exp(numpyro.sample("x", Increments(levy.GammaProcess(6.0), np.full(3, 1 / 3))))
        numpyro.sample("n", dist.Poisson(weights).to_event(1), obs=counts)

    def guide():
        shape = numpyro.param("shape", jnp.ones(3), constraint=dist.constraints.positive)
        numpyro.sample("x", Increments(levy.GammaProcess(1.0, 2.0), shape))

    def fitted(model, guide):
        svi = SVI(model, guide, numpyro.optim.Adam(lambda i: 0.2 * 0.999**i), Trace_ELBO(16))
        return svi.run(KEY, 4000, progress_bar=False).params

    @jax.jit
    def reparametrised_draws():
        centred = numpyro.handlers.reparam(model, REPARAM)
        normal = autoguide.AutoNormal(centred)
        return Predictive(centred, guide=normal, params=fitted(centred, normal), num_samples=4000, return_sites=["x"])(
            KEY
        )

    np.testing.assert_allclose(jax.jit(lambda: fitted(model, guide))()["shape"], 2 + counts, rtol=0.05)
    np.testing.assert_allclose(np.exp(reparametrised_draws()["x"]).mean(0), (2 + counts) / 2, rtol=0.08)
