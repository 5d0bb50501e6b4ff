"""A density that is NaN stops a sampler at the start and is a divergence later, and never passes for convergence."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import stats

import crmpp
from crmpp import kernels, levy
from crmpp.distributions import MixtureHazard
from crmpp.infer import JitteredHMC, LaplaceMetropolis, MixtureGibbs
from crmpp.infer.chains import Hamiltonian, Settings, run_chains
from crmpp.infer.diagnostics import convergence, has_converged
from crmpp.infer.finished import read_mcmc
from crmpp.infer.hamiltonian import Tuning
from crmpp.infer.independent import BatchedMetropolis
from crmpp.infer.workers import Workers
from tests.support import assert_mean

KEY = jax.random.key(0)


def undefined_above(limit):
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("root", 0 * jnp.sqrt(jax.lax.stop_gradient(limit - x)))


@pytest.mark.parametrize("kernel", [JitteredHMC, LaplaceMetropolis, MixtureGibbs])
def test_a_missing_covariate_stops_every_kernel(kernel):
    def model(x):
        cells = crmpp.Cells(np.zeros(1), 0.0, np.ones(1))
        mu = crmpp.sample_measure("mu", levy.GammaProcess(1.0), cells)
        numpyro.sample("t", MixtureHazard(kernels.DykstraLaud(), mu, log_risk=x), obs=np.ones(2))

    with pytest.raises(ValueError, match="NaN or infinite wherever"):
        MCMC(kernel(model), num_warmup=5, num_samples=5, progress_bar=False).run(KEY, np.array([0.0, np.nan]))


@pytest.mark.parametrize("kernel", [JitteredHMC, LaplaceMetropolis])
def test_a_later_nan_is_a_divergence(kernel):
    mcmc = MCMC(kernel(undefined_above), num_warmup=0, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, 1.0)
    run = read_mcmc(mcmc)
    assert run.notes["divergences"] > 100
    assert_mean(run.sites["x"], stats.truncnorm(-np.inf, 1).mean(), chains=True)


def test_the_samplers_of_the_one_call_fits_do_the_same():
    settings, sampler = Settings(4, 200, 0, Workers()), Hamiltonian(undefined_above, Tuning(0))

    def run(limit):
        return run_chains(sampler, np.float64(limit), settings, lambda sites: sites["x"][..., None])

    with pytest.raises(ValueError, match="NaN or infinite wherever"):
        run(np.nan)
    half = run(0.0)  # half of the starting points have no density
    assert half.notes["divergences"] > 0 >= half.sites["x"].max()
    metropolis = BatchedMetropolis(undefined_above, settings.workers.share(2.0), settings, 1)
    divergences = metropolis.run(metropolis.approximate(np.zeros(1)), strict=False).notes["divergences"]
    assert stats.binomtest(divergences, 800, 0.95 * stats.norm.sf(2) + 0.05 * stats.t.sf(2, 4)).pvalue > 1e-3


def test_a_nan_diagnostic_is_not_convergence():
    good = np.random.default_rng(0).normal(size=(4, 500, 2))
    with_nan, with_constant, stuck = good.copy(), good.copy(), good.copy()
    with_nan[0, 0, 0], with_constant[..., 0], stuck[..., 0] = np.nan, 1.0, np.arange(4)[:, None]
    assert has_converged(good) and has_converged(with_constant)
    assert not any(map(has_converged, [with_nan, good * np.nan, good * 0, stuck, good[:, :3]]))
    np.testing.assert_array_equal(np.isnan(convergence(with_nan)), [[True, False]] * 2)
