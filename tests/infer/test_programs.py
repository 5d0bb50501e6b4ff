"""A program is reported rightly, or refused with the cause."""

import copy
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer import HMC, MCMC, HMCGibbs
from numpyro.infer.util import log_density

import crmpp
from crmpp import kernels, levy, shrinkage
from crmpp.distributions import MixtureHazard, NegativeBinomialProcess, NeutralToTheRight, PanelCounts, PoissonProcess
from crmpp.infer import LaplaceMetropolis
from crmpp.infer.finished import read_mcmc
from tests.support import finished_mcmc

TIME, X = np.array([3.0, 4, 5, 6]), np.array([1.0, -1, 0.5, 2])
KEPT, DATA = np.array([True, True, False, True]), crmpp.SurvivalData(TIME)
STEP, KEY = kernels.DykstraLaud(), jax.random.key(0)


def constant(*rates):
    """The measure of a constant hazard, or a batch of them."""
    return crmpp.Measure(np.zeros(1), np.log(rates)[:, None] if len(rates) > 1 else np.log(rates))


def hazard(**options):
    return MixtureHazard(STEP, constant(0.2), **options)


def neutral():
    return NeutralToTheRight(levy.BetaProcess(1.0, 1.0), dist.Exponential(0.2), DATA)


def observe(make, value, *contexts):
    with contexts[0]() if contexts else nullcontext():
        return observe(make, value, *contexts[1:]) if contexts else sample("y", make(), obs=value)


def rows():
    return plate("row", 4)


def masked():
    return handlers.mask(mask=KEPT)


WHOLE_SAMPLES = {
    "NeutralToTheRight": (neutral, DATA.values),
    "PoissonProcess": (lambda: PoissonProcess(STEP, constant(0.2), (0, 9), 4), TIME),
    "NegativeBinomialProcess": (lambda: NegativeBinomialProcess(1.0, dist.Uniform(0, 9), 1.0, 4), TIME),
    "PoissonPredictive": (lambda: shrinkage.PoissonPredictive.jeffreys(TIME), TIME),
    "NormalPredictive": (lambda: shrinkage.NormalPredictive(TIME), TIME),
}
OVER_ROWS = {
    "plate": [rows],
    "mask": [masked],
    "scale": [lambda: handlers.scale(scale=TIME)],
    "subsample": [lambda: handlers.seed(rng_seed=0), lambda: plate("row", 4, subsample_size=2)],
    "plate outside a mask": [rows, lambda: handlers.mask(mask=np.True_)],
    "plate outside one of size 1": [rows, lambda: plate("one", 1, dim=-2)],
}


@pytest.mark.parametrize("name", WHOLE_SAMPLES)
def test_a_whole_sample_is_not_counted_once_a_row(name):
    for contexts in OVER_ROWS.values():
        with pytest.raises(ValueError, match=f"{name} scores a whole sample.* plate, mask or scale"):
            log_density(observe, (*WHOLE_SAMPLES[name], *contexts), {}, {})


def test_separate_patterns_may_be_plated_and_masked():
    patterns = np.array([TIME, TIME + 1, TIME + 100, crmpp.pad_pattern([1.0], 4)])
    found = jax.jit(
        lambda: log_density(observe, (WHOLE_SAMPLES["PoissonProcess"][0], patterns, rows, masked), {}, {})[0]
    )
    assert found() == pytest.approx(9 * np.log(0.2) - 3 * 9 * 0.2)


@pytest.mark.parametrize("contexts", [(rows, masked), (masked, rows)], ids=["mask inside", "plate inside"])
def test_a_masked_row_may_hold_anything(contexts):
    value, late = np.where(KEPT, TIME, np.nan), TIME[KEPT] - 2
    laws = [
        (lambda r: hazard(entry=2.0, log_risk=r), np.where(KEPT, TIME, -1.0), 3 - 0.2 * late.sum()),
        (lambda r: hazard(upper=TIME + 1, log_risk=r), value, 0.6 / np.expm1(0.2) - 0.2 * TIME[KEPT].sum()),
        (lambda r: PanelCounts(STEP, constant(0.2), 5.0, log_risk=r), value, TIME[KEPT].sum() - 3),
    ]

    def total(risk, make, value):
        return log_density(observe, (lambda: make(risk), value, *contexts), {}, {})[0]

    found = jax.jit(lambda r: [jax.value_and_grad(total)(r, make, value) for make, value, _ in laws])(0.0)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(np.array(found)[:, 1], [slope for *_, slope in laws])


class Program:
    """β ~ Normal, followed by whatever `rest` observes. One run then serves every test of how a run is read."""

    def rest(self, beta, *args):
        pass

    def __call__(self, *args):
        self.rest(sample("beta", dist.Normal()), *args)


@pytest.fixture(scope="module")
def finished():
    mcmc = MCMC(LaplaceMetropolis(Program()), num_warmup=10, num_samples=400, progress_bar=False)
    mcmc.warmup(KEY, X)
    warm = copy.copy(mcmc)
    mcmc.run(KEY, X)
    return warm, mcmc


@pytest.fixture
def report(finished, monkeypatch):
    def fit(rest, x=X, mcmc=finished[1], **options):
        monkeypatch.setattr(Program, "rest", staticmethod(rest))
        return crmpp.fit_from_mcmc(mcmc, x, **options)

    return fit


def two_sites(first, second, times=TIME):
    return lambda beta, x: (sample("a", first(), obs=TIME), sample("b", second(), obs=times))


def one_site(make, value=TIME, *contexts):
    return lambda beta, x: observe(lambda: make(beta), value, *contexts)


REFUSED = {
    "times at the site 't' depend": lambda beta, x: sample("t", hazard(), obs=TIME * jnp.exp(beta * x)),
    "events at the site 'y' depend": one_site(lambda beta: hazard(event=beta > X)),
    "entries at the site 'y' depend": one_site(lambda beta: hazard(entry=jax.nn.sigmoid(beta))),
    "upper bounds at the site 'y' depend": one_site(lambda beta: hazard(upper=TIME + beta**2)),
    "weights at the site 'y' depend": one_site(lambda beta: hazard().mask(beta > X)),
    "times at the site 'y' depend": one_site(lambda beta: PanelCounts(STEP, constant(0.2), jnp.exp(beta))),
    "values of its own SurvivalData": one_site(lambda beta: neutral(), DATA.values * [2, 1]),
    "scores a whole sample": one_site(lambda beta: neutral(), DATA.values, rows),
    "is scaled": one_site(lambda beta: hazard(), TIME, lambda: handlers.scale(scale=2.0)),
    "subsamples": one_site(lambda beta: hazard(), TIME[:2], lambda: plate("row", 4, subsample_size=2)),
    "rows along one axis": one_site(lambda beta: hazard(log_risk=beta * X[:, None])),
    "differs by row": one_site(lambda beta: MixtureHazard(kernels.Gaussian(TIME[:, None]), constant(0.2))),
    "missing or infinite in row 2": one_site(lambda beta: hazard(), np.where(KEPT, TIME, np.inf)),
    "Stratum 0 has no rows": one_site(lambda beta: MixtureHazard(STEP, constant(0.2, 0.3), stratum=np.ones(4, int))),
    "their times differ": two_sites(lambda: hazard(event=KEPT), lambda: hazard(event=~KEPT), TIME + 1),
    "their weights differ": two_sites(lambda: hazard().mask(KEPT), lambda: hazard(event=False)),
    "event in more than one": two_sites(hazard, hazard),
    "needs a program that observes": lambda beta, x: None,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_program_that_would_be_misreported_is_refused(cause, report):
    with pytest.raises(ValueError, match=cause):
        report(REFUSED[cause])


def regression(beta, x):
    observe(lambda: hazard(log_risk=beta * x), np.where(KEPT, TIME, np.nan), masked, rows)


def test_a_run_is_refused_without_its_draws_or_its_data(report, finished):
    with pytest.raises(ValueError, match="only warmed up"):
        report(regression, mcmc=finished[0])
    with pytest.raises(ValueError, match="other data than"):
        report(regression, X + 1)
    with pytest.raises(ValueError, match="one of the run's sites"):
        report(regression, coefficients="gamma")


def test_masked_rows_are_left_out_of_the_fit(report, finished):
    mcmc = copy.copy(finished[1])
    mcmc.post_warmup_state = mcmc.last_state  # as one does to run further
    fit, beta = report(regression, X.astype(np.float32), mcmc), np.asarray(mcmc.get_samples()["beta"])
    expected = np.exp(-0.2 * 5 * np.exp(beta[:, None] * X[KEPT])).mean(1)
    np.testing.assert_allclose(fit.survival([5.0]).values.ravel(), expected, atol=1e-6)
    np.testing.assert_array_equal(fit.coefficients.values.ravel(), beta)
    assert not fit.problems()


def test_a_site_outside_the_risk_is_no_coefficient(report):
    fit = report(one_site(lambda beta: MixtureHazard(STEP, crmpp.Measure(np.zeros(1), beta[None]))))
    assert list(fit.posterior) == ["beta"]


@pytest.mark.long
def test_a_chain_that_never_moved_has_not_converged(report, finished):
    """The baseline is drawn afresh for each draw, so the curves mix well."""
    mcmc = copy.copy(finished[1])
    mcmc._states = mcmc._states | {"z": {"beta": np.ones((1, 400))}}
    with pytest.warns(crmpp.ConvergenceWarning, match="not converged"):
        report(one_site(lambda beta: neutral(), DATA.values), mcmc=mcmc)


def test_divergences_inside_gibbs_blocks_are_counted_or_asked_for():
    def model():
        sample("coin", dist.Bernoulli(0.5))
        numpyro.factor("wall", jnp.where(sample("beta", dist.Normal()) > 1, -1e9, 0.0))

    inner = HMC(model, step_size=0.5, num_steps=3, trajectory_length=None, adapt_step_size=False)
    kernel = HMCGibbs(inner, lambda rng_key, gibbs_sites, hmc_sites: gibbs_sites, ["coin"])
    mcmc = finished_mcmc(kernel, warmup=0, samples=100, extra_fields=("block_states.1.diverging",))
    notes, recorded = read_mcmc(mcmc).notes, mcmc._states.pop("block_states.1.diverging")
    assert (notes["divergences"], notes["inaccuracies"]) == (recorded.sum(), []) != (0, [])
    assert "extra_fields=('block_states.1.diverging',)" in read_mcmc(mcmc).notes["inaccuracies"][0]
