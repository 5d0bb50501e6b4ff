"""These run on both lines of ArviZ."""

import copy

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

import crmpp
from crmpp import kernels, levy
from crmpp.distributions import MixtureHazard, NeutralToTheRight
from crmpp.infer import JitteredHMC
from crmpp.results import loo
from tests.results.conftest import OPTIONS
from tests.support import finished_mcmc, some_further, some_long

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Pareto|shape parameter)", "ignore::DeprecationWarning", "ignore::PendingDeprecationWarning"
)


def test_arviz_reads_every_fit(any_fit):
    data = any_fit.to_arviz(log_likelihood=True)
    ours, name = any_fit.summary(), next(iter(data.posterior.data_vars))
    theirs = az.summary(data, var_names=[name], round_to=6)
    np.testing.assert_allclose(theirs["r_hat"].astype(float), ours["r_hat"][: len(theirs)], atol=1e-3)
    np.testing.assert_allclose(theirs["ess_bulk"].astype(float), ours["ess"][: len(theirs)], rtol=0.1)
    assert len(data.observed_data["row"]) == data.log_likelihood.sizes["subject"]
    result = az.loo(data)
    assert any_fit.loo().elpd == pytest.approx(result.elpd_loo if az.__version__ < "1" else result.elpd, abs=0.05)
    az.plot_trace(data, var_names=[name])
    assert plt.get_fignums()
    plt.close("all")


def test_comparisons(cox, smooth):
    plain = crmpp.fit_survival(**OPTIONS)
    fits = {"plain": plain, "cox": cox, "smooth": smooth}
    ranking = list(crmpp.compare(fits).index)
    assert ranking[-1] == "plain"
    assert list(az.compare({name: fit.to_arviz(log_likelihood=True) for name, fit in fits.items()}).index) == ranking
    for other in (
        smooth.loo(bins=False),
        smooth.loo(bins=[10, 20, 30, 40, 50, 60, 70]),
        crmpp.fit_survival(**OPTIONS | {"data": OPTIONS["data"][1:]}),
    ):
        with pytest.raises(ValueError, match="cannot be compared"):
            crmpp.compare({"cox": cox, "other": other})
    with pytest.warns(UserWarning, match="other bins"):
        smooth.to_arviz(log_likelihood=True, bins=False)


def test_loo_matches_exact_refits():
    """Under a Dirichlet prior and no censoring, a left-out row's bin has probability (α + others in it) / (k +
    n - 1).
    """
    times, edges = np.arange(1.0, 61), np.array([0, 10.5, 30.5, 60])
    fit = crmpp.fit_survival(
        time=times,
        event=True,
        prior=crmpp.SurvivalPrior(levy.DirichletProcess(2.0), dist.Exponential(0.05)),
        progress=False,
    )
    counts = np.histogram(times, edges)[0]
    exact = np.log((-2 * np.diff(np.exp(-0.05 * edges)) + counts - 1) / 61).repeat(counts)
    np.testing.assert_allclose(fit.loo(bins=edges[1:-1]).pointwise, exact, atol=0.02)


def test_mild_weights_need_no_smoothing(cox, monkeypatch):
    quick = cox.loo()
    monkeypatch.setattr(loo, "_MILD_SPREAD", 0.0)
    assert np.isnan(quick.pareto_k).any()
    np.testing.assert_allclose(quick.pointwise, cox.loo().pointwise, atol=1e-4)


VETERAN = OPTIONS["data"]
RAW = np.column_stack(
    [
        VETERAN.trt,
        VETERAN.karno,
        VETERAN.age,
        *(VETERAN.celltype == level for level in ("large", "smallcell", "squamous")),
    ]
).astype(float)
X, TIME, EVENT = (RAW - RAW.mean(0)) / RAW.std(0), VETERAN.time.to_numpy() / 1000, VETERAN.event.to_numpy()
# R: coxph(Surv(time, event) ~ trt + karno + age + celltype, veteran)
COXPH = np.array([0.303, -0.03269, -0.008903, -0.7765, -0.3225, -1.179])
COXPH_SE = np.array([0.2057, 0.005409, 0.009224, 0.2977, 0.2689, 0.2964])


def spntr(X, data):
    beta = numpyro.sample("beta", dist.Normal().expand([X.shape[1]]).to_event(1))
    law = NeutralToTheRight(levy.BetaProcess(1.0, 1.0), dist.Exponential(8.0), data, log_risk=X @ beta)
    numpyro.sample("y", law, obs=data.values)


def hazard(X, time, event):
    mass = numpyro.sample("mass", dist.Gamma(2.0, 1.0))
    width = numpyro.sample("width", dist.LogNormal(-2.0, 0.5))
    beta = numpyro.sample("beta", dist.Normal().expand([X.shape[1]]).to_event(1))
    mu = crmpp.sample_measure("mu", levy.GammaProcess(mass), dist.Uniform(0, 1), num_cells=32)
    with numpyro.plate("row", len(time)):
        numpyro.sample("t", MixtureHazard(kernels.Gaussian(width), mu, event=event, log_risk=X @ beta), obs=time)


PROGRAMS = {"spntr": (spntr, (X, crmpp.SurvivalData(TIME, EVENT))), "hazard": (hazard, (X, TIME, EVENT))}


@pytest.mark.parametrize("precision", some_further(["float32", "float64"], "float32"), indirect=True)
@pytest.mark.parametrize("name", some_long(PROGRAMS, "spntr"))
def test_hand_written_programs_under_default_nuts(name, precision, cox):
    model, arguments = copy.deepcopy(PROGRAMS[name])  # JAX remembers the precision at which it saw an array
    jax.config.update("jax_disable_most_optimizations", name == "spntr")  # the other takes far more gradients
    mcmc = finished_mcmc(NUTS(model), *arguments, warmup=500, samples=2000)
    jax.config.update("jax_disable_most_optimizations", True)
    assert az.from_numpyro(mcmc).posterior["beta"].shape == (1, 2000, 6)
    fit = crmpp.fit_from_mcmc(mcmc, *arguments)
    assert not fit.problems()
    assert fit.summary()["r_hat"].max() < 1.01
    np.testing.assert_array_less(np.abs(fit.coefficients.mean(("chain", "draw")) / RAW.std(0) - COXPH), 0.3 * COXPH_SE)
    np.testing.assert_allclose(
        fit.survival([0.03, 0.2]).mean(("chain", "draw")), cox.survival([30, 200]).mean(("chain", "draw")), atol=0.04
    )
    np.testing.assert_allclose(
        fit.survival(0.1, log_risk=fit.coefficients.values @ X.T).mean("row"), fit.survival(0.1), atol=1e-4
    )
    assert fit.loo().elpd == pytest.approx(cox.loo().elpd, abs=12)


@pytest.mark.long
def test_jittered_hmc_converts():
    def model():
        mu = crmpp.sample_measure("mu", levy.GammaProcess(3.0, 0.3), dist.Uniform(-0.2, 1), num_cells=16)
        numpyro.sample("t", MixtureHazard(kernels.Gaussian(0.3), mu, event=EVENT), obs=TIME)

    mcmc = finished_mcmc(JitteredHMC(model), warmup=200, samples=1000)
    assert not az.from_numpyro(mcmc).sample_stats["diverging"].any()
    assert crmpp.fit_from_mcmc(mcmc).survival(0.1).mean() == pytest.approx(0.44, abs=0.05)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_lower_for_cuda(name):
    model, arguments = PROGRAMS[name]

    def run(key, *arguments):
        mcmc = MCMC(NUTS(model), num_warmup=10, num_samples=10, progress_bar=False)
        mcmc.run(key, *arguments)
        return mcmc.get_samples()["beta"]

    leaves, structure = jax.tree.flatten(arguments)
    exported = jax.export.export(
        jax.jit(lambda *leaves: run(jax.random.key(0), *jax.tree.unflatten(structure, leaves))), platforms=["cuda"]
    )(*leaves)
    assert "callback" not in exported.mlir_module()
