import itertools

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from scipy import special, stats

from crmpp import kernels, pad_pattern
from crmpp.distributions import PoissonProcess
from crmpp.shrinkage import (
    GammaPoissonPosterior,
    NormalPredictive,
    PoissonPredictive,
    ShrinkagePrior,
    normal_risk,
    poisson_risk,
    poisson_risk_reduction,
    sample_shrinkage_measure,
)
from tests.support import assert_mean, finished_mcmc

KEY, RNG = jax.random.key(0), np.random.default_rng
OUTCOMES = np.array(list(itertools.product(range(45), repeat=3)))


# Op by op, each of these would compile hundreds of small programs.
score = jax.jit(lambda law, value: law.log_prob(value))
draw = jax.jit(lambda law: law.sample(KEY, (20_000,)))
mean_of = jax.jit(lambda law: law.mean)
risk, reduction = jax.jit(poisson_risk, static_argnames="plug_in"), jax.jit(poisson_risk_reduction)


@pytest.mark.parametrize("gamma", [0.0, 1.2, -1.0])
def test_poisson_predictive_is_the_posterior_mixture(gamma):
    counts, alpha = np.array([0, 3, 1]), np.array([0.5, 1.0, 0.7])
    law = PoissonPredictive(counts, alpha, gamma, exposure=2.0, future_exposure=1.5)
    probabilities = np.exp(score(law, OUTCOMES))
    assert probabilities.sum() == pytest.approx(1, abs=1e-9)
    np.testing.assert_allclose(probabilities @ OUTCOMES, mean_of(law), rtol=1e-7)
    assert_mean(draw(law), mean_of(law))
    rates = RNG(0).gamma(counts + alpha, 1 / 2, (200_000, 3))  # the posterior for γ = 0, to be reweighted
    weights = rates.sum(1) ** -gamma / np.mean(rates.sum(1) ** -gamma)
    assert_mean(weights * stats.poisson.pmf([1, 2, 0], 1.5 * rates).prod(1), np.exp(score(law, np.array([1, 2, 0]))))
    assert_mean(weights[:, None] * rates, law.posterior_mean)


def test_improper_posterior_is_refused():
    with pytest.raises(ValueError, match=r"improper.*admissible range"):
        PoissonPredictive([0, 1], 0.5, 2.0)
    with pytest.raises(ValueError, match="improper"):
        GammaPoissonPosterior([0.5], 2.0, dist.Uniform(), gamma=3.0)


@pytest.mark.parametrize("plug_in", [False, True])
def test_poisson_risk_matches_enumeration(plug_in):
    rates, cells = np.array([0.3, 1.2]), np.array(list(itertools.product(range(25), repeat=2)))
    law = PoissonPredictive(cells[:, None], [0.5, 1.5], 1.3, 2.0, 0.7)
    predicted = stats.poisson.logpmf(cells, mean_of(law)).sum(-1) if plug_in else score(law, cells)
    truth = stats.poisson.logpmf(cells, 0.7 * rates).sum(-1)
    exact = stats.poisson.pmf(cells, 2 * rates).prod(-1) @ (truth - predicted) @ np.exp(truth)
    assert risk(rates, np.array([0.5, 1.5]), 1.3, 2.0, 0.7, plug_in=plug_in) == pytest.approx(float(exact), abs=1e-10)


def test_published_risk_reductions():
    np.testing.assert_allclose(reduction(1.0, np.array([1.5, 5]), np.array([0.5, 4])), [0.120313, 1.704755], atol=1e-6)


TOTALS = np.geomspace(1e-3, 1e3, 40)


def test_shrinkage_dominates_every_prior_with_a_smaller_gamma():
    for total_alpha, gamma in [(1.5, 0.0), (5.0, 0.0), (5.0, 3.5), (0.8, -1.0)]:
        best = reduction(TOTALS, total_alpha, total_alpha - 1, 2.0, 0.5)
        assert (best > reduction(TOTALS, total_alpha, gamma, 2.0, 0.5)).all()


def test_shrinkage_dominates_jeffreys_which_dominates_plugging_in():
    rates = TOTALS[:, None] * np.array([0.1, 0.3, 0.6])
    assert (risk(rates, 0.5, 0.5) < risk(rates, 0.5, 0.0)).all()
    assert (risk(rates, 0.5, 0.0) < risk(rates, 0.5, 0.0, plug_in=True)).all()


def test_risk_curves_of_admissible_priors_cross():
    for first, second in itertools.combinations([4.0, 4.3, 4.6, 4.9], 2):
        difference = reduction(TOTALS, 5.0, first) - reduction(TOTALS, 5.0, second)
        assert difference.min() < 0 < difference.max()


def test_stein_predictive_is_the_posterior_mixture():
    x, y = np.array([1.0, -0.5, 0.3, 2.0, 0.0]), np.array([0.5, 0.0, 1.0, 1.0, -1.0])
    law = NormalPredictive(x, 1.2, 0.8)

    def marginal(point, variance):
        return (point @ point) ** -1.5 * special.gammainc(1.5, point @ point / (2 * variance))

    pooled = (x / 1.44 + y / 0.64) / (1 / 1.44 + 1 / 0.64)
    flat = stats.norm.logpdf(y, x, np.hypot(1.2, 0.8)).sum()
    assert score(NormalPredictive(x, 1.2, 0.8, "flat"), y) == pytest.approx(flat)
    assert score(law, y) == pytest.approx(
        flat + np.log(marginal(pooled, 1 / (1 / 1.44 + 1 / 0.64)) / marginal(x, 1.44)), abs=1e-7
    )
    slopes = [np.log(marginal(x + step, 1.44) / marginal(x - step, 1.44)) / 2e-5 for step in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(mean_of(law), x + 1.44 * np.array(slopes), atol=1e-6)
    draws = draw(law)
    assert_mean(draws, mean_of(law))
    assert_mean(np.exp(stats.norm.logpdf(draws, mean_of(law), 1.1).sum(1) - score(law, draws)), 1.0)
    assert np.isfinite(score(NormalPredictive(np.zeros(5)), np.zeros(5)))


@pytest.mark.long
def test_stein_dominates_the_flat_prior_which_dominates_plugging_in():
    means = np.array([0.0, 0.5, 2.0, 5.0, 20.0])[:, None] * np.eye(4)[0]
    choices = [("stein", False), ("flat", False), ("flat", True), ("stein", True)]
    stein, flat, plugged, shrunk = np.array(jax.jit(lambda m: [normal_risk(m, 1.0, 0.7, *c) for c in choices])(means))
    assert ((stein < flat) & (flat < plugged)).all()
    x, y = means[2] + np.array([1.0, 0.7])[:, None, None] * RNG(0).normal(size=(2, 20_000, 4))
    truth, law = stats.norm.logpdf(y, means[2], 0.7).sum(1), NormalPredictive(x, 1.0, 0.7)
    assert_mean(truth - score(law, y), stein[2])
    assert_mean(truth - stats.norm.logpdf(y, x, np.hypot(1, 0.7)).sum(1), flat[2])
    assert_mean(truth - stats.norm.logpdf(y, x, 0.7).sum(1), plugged[2])
    assert_mean(truth - stats.norm.logpdf(y, mean_of(law), 0.7).sum(1), shrunk[2])


@pytest.mark.parametrize(("scale", "gamma"), [(0.5, 0.0), (np.inf, 0.0), (np.inf, 2.0)])
@pytest.mark.long
def test_process_agrees_with_the_counts_of_a_partition(scale, gamma):
    posterior = GammaPoissonPosterior([0.1, 0.2, 0.2, 0.9], 3.0, dist.Uniform(), 2.0, scale, gamma)
    counts = PoissonPredictive([3, 1], 1.5, gamma, 2 + 1 / scale, 1.5)
    left = np.asarray(posterior.sample(KEY, (20_000,), num_cells=4).integrate(lambda y: y < 0.5))
    mean, variance = posterior.moments(0.5, 3)
    assert mean == pytest.approx(float(counts.posterior_mean[0]))
    assert_mean(np.column_stack([left, (left - mean) ** 2]), [mean, variance])
    law = posterior.predictive(1.5, 60)
    draws = np.asarray(draw(law))
    seen = np.column_stack([(draws < 0.5).sum(1), (draws >= 0.5).sum(1)])
    for outcome in ([0, 0], [2, 1], [4, 0]):
        assert_mean((seen == outcome).all(1), np.exp(score(counts, np.array(outcome))))
    # Two points, at the double atom or at one new place: the base is uniform, so its density is a probability.
    two = np.isfinite(draws).sum(1) == 2
    assert_mean(two & (draws[:, :2] == 0.2).all(1), np.exp(score(law, pad_pattern([0.2, 0.2], 60))) / 2)
    assert_mean(
        two & (draws[:, 0] == draws[:, 1]) & ~np.isin(draws[:, 0], [0.1, 0.2, 0.9]),
        np.exp(score(law, pad_pattern([0.4, 0.4], 60))) / 2,
    )


@pytest.mark.long
def test_improper_priors_in_a_program_convert_to_arviz():
    counts, points, kernel = np.array([0, 3, 1]), np.array([0.3, 0.35, 0.6]), kernels.Gaussian(0.1)

    def model():
        numpyro.sample(
            "counts",
            dist.Poisson(2 * numpyro.sample("rates", ShrinkagePrior(np.full(3, 0.5), 0.5))).to_event(1),
            obs=counts,
        )
        mu = sample_shrinkage_measure("mu", 4.0, dist.Uniform(), num_cells=16)
        numpyro.sample("points", PoissonProcess(kernel, mu, (-1, 2), 3, exposure=2.0), obs=points)

    posterior = az.from_numpyro(finished_mcmc(NUTS(model), warmup=300, samples=2000)).posterior
    assert_mean(posterior["rates"], PoissonPredictive.shrinkage(counts, 2.0).posterior_mean, chains=True)
    assert_mean(np.concatenate([posterior["mu_total"], posterior["mu_total"] ** 2], -1), [2, 5], chains=True)


def test_a_kernel_mixture_gains_as_much():
    """Predictive densities by importance sampling over the improper priors, with nothing of their algebra used."""
    rng, centres, mass = RNG(0), (np.arange(5) + 0.5) / 5, 5.0
    totals = rng.gamma(1.0, 3.0, 4000)
    weights = totals[:, None] * rng.dirichlet(np.full(5, mass / 5), 4000)
    log_priors = special.xlogy(mass - 1 - np.array([[0.0], [mass - 1]]), totals) - stats.expon.logpdf(totals, scale=3)

    def log_likelihood():
        points = rng.normal(0.3, 0.15, rng.poisson(1.0))
        return np.log(weights @ stats.norm.pdf(points, centres[:, None], 0.15)).sum(1) - totals

    gains = []
    for _ in range(1000):
        past, future = log_likelihood(), log_likelihood()
        gains.append(
            np.diff(special.logsumexp(log_priors + past + future, 1) - special.logsumexp(log_priors + past, 1))
        )
    assert_mean(gains, reduction(1.0, mass, mass - 1), expected_error=0.02)
