"""What every distribution owes NumPyro. A new one adds a row: a function from one positive parameter to the law."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

import crmpp
from crmpp import distributions, kernels, levy, shrinkage
from crmpp.distributions import (
    FergusonKlass,
    FixedJump,
    Increments,
    MixtureHazard,
    NegativeBinomialProcess,
    NeutralToTheRight,
    PanelCounts,
    PoissonProcess,
)
from crmpp.measures.reparam import SoftGamma, _StandardTotal
from crmpp.measures.sample import Repeated
from tests.support import assert_mean, some_further, standard_error

PROBS = np.array([0.01, 0.29, 0.7])
DATA = crmpp.SurvivalData([1.0, 2.0, 3.0, 4.0], [1, 1, 0, 1])


def measure(p):
    return crmpp.Measure(np.array([0.2, 0.7]), jnp.log(jnp.asarray(p))[..., None] + np.array([1.0, 0.5]))


LAWS = {
    "FergusonKlass gamma": lambda p: FergusonKlass(levy.GammaProcess(p), 100),
    "FergusonKlass beta": lambda p: FergusonKlass(levy.BetaProcess(1.0, p / 100), 5),
    "FixedJump stable-beta": lambda p: FixedJump(levy.StableBetaProcess(1.0, 0.3, p), 2),
    "Increments gamma": lambda p: Increments(levy.GammaProcess(p), PROBS),
    "Increments stable": lambda p: Increments(levy.StableProcess(p, 0.4), PROBS),
    "Increments beta": lambda p: Increments(levy.BetaProcess(p, 2.0), PROBS),
    "MixtureHazard": lambda p: MixtureHazard(kernels.Gaussian(0.3), measure(p), entry=0.1),
    "PanelCounts": lambda p: PanelCounts(kernels.DykstraLaud(), measure(p), 1.0),
    "PoissonProcess": lambda p: PoissonProcess(kernels.Gaussian(0.3), measure(p), (0, 1), 40),
    "NegativeBinomialProcess": lambda p: NegativeBinomialProcess(p, dist.Normal(), 2.0, 40, atoms=[0.5]),
    "NeutralToTheRight": lambda p: NeutralToTheRight(levy.BetaProcess(1.0, p), dist.Exponential(0.3), DATA),
    "PoissonPredictive": lambda p: shrinkage.PoissonPredictive.shrinkage([0, 2, 5], p),
    "NormalPredictive": lambda p: shrinkage.NormalPredictive([0.0, 2.0, 1.0], p),
    "ShrinkagePrior": lambda p: shrinkage.ShrinkagePrior(jnp.asarray(p)[..., None] * np.ones(3), 1.0),
}


def test_every_distribution_has_a_row():
    public = [getattr(module, name) for module in (distributions, shrinkage) for name in module.__all__]
    assert {name.split()[0] for name in LAWS} == {
        each.__name__ for each in public if isinstance(each, type) and issubclass(each, dist.Distribution)
    }


def two_scales(v, rate):
    return -rate * v - 1.3 * jnp.log(v)


# Every kind of parameter of the laws that claim reparameterised draws, with the laws behind `sample_measure`.
MORE_LAWS = {
    "FergusonKlass stable-beta": lambda p: FergusonKlass(levy.StableBetaProcess(p, p / 5, p), 3),
    "FergusonKlass custom": lambda p: FergusonKlass(levy.CustomProcess(two_scales, params=(p,)), 3),
    "FixedJump gamma": lambda p: FixedJump(levy.GeneralizedGammaProcess(1.0, p / 5, p), p),
    "FixedJump custom": lambda p: FixedJump(levy.CustomProcess(two_scales, params=(p,)), p),
    "Increments discount": lambda p: Increments(levy.StableProcess(1.0, p / 3), PROBS),
    "Increments inverse Gaussian": lambda p: Increments(levy.InverseGaussianProcess(p), PROBS),
    "Increments custom": lambda p: Increments(levy.CustomProcess(two_scales, params=(p,)), PROBS[1:]),
    "NormalPredictive observed": lambda p: shrinkage.NormalPredictive(jnp.asarray(p)[..., None] * PROBS, 1.0, 1 / p),
    "SoftGamma": SoftGamma,
    "standard total": lambda p: _StandardTotal(levy.GeneralizedGammaProcess(p, 0.3)),
    "repeated": lambda p: Repeated(dist.Poisson(p), 2),
}


KEY = jax.random.key(0)
# The last two give a difference quotient, over a step that float32's rounding of an inverted density cannot swamp.
PARAMETERS = np.array([1.5, 3.0, 1.47, 1.53])


@cache
def evaluated(name, precision):
    """The law after it has crossed `jit` in both directions, with draws, densities and slopes in the parameter."""
    make = (LAWS | MORE_LAWS)[name]
    shape = (150 if name == "Increments custom" else 1000, 2) if make(1.5).has_rsample else (4, 2)

    def compute(law, parameters):
        p, found = parameters[0], {}
        if law.has_rsample:
            draws, found["moves"] = jax.jvp(lambda p: make(p).rsample(KEY, shape), (p,), (1.0,))
            found["log_prob"], found["scores"] = jax.jvp(lambda p: make(p).expand((2,)).log_prob(draws), (p,), (1.0,))
        else:
            draws = law.sample(KEY, shape)
        if isinstance(law, NeutralToTheRight):  # its batch axis is the strata's, and it sorts other values on the host
            batch, backwards = jax.vjp(jax.vmap(lambda p: make(p).log_prob(DATA.values)), parameters)
        else:
            if not law.has_rsample:
                found["log_prob"] = law.expand((2,)).log_prob(draws)
            batch, backwards = jax.vjp(lambda p: make(p).log_prob(draws[0, 0]), parameters)
        slopes = backwards(jnp.ones_like(batch))[0]
        return law, found | {"draws": draws, "supported": law.support(draws), "batch": batch, "slopes": slopes}

    return jax.device_get(jax.jit(compute)(make(1.5), PARAMETERS.copy()))


@pytest.mark.parametrize("precision", some_further(["float32", "float64"], "float32"), indirect=True)
@pytest.mark.parametrize("name", LAWS)
def test_contract(name, precision):
    make, (returned, found) = LAWS[name], evaluated(name, precision)
    law, draws, batch = make(1.5), found["draws"], found["batch"]
    is_joint, shape = isinstance(law, NeutralToTheRight), (len(draws), 2)

    def plated():
        with numpyro.plate("copy", 2):
            numpyro.sample("x", returned)

    assert (returned.batch_shape, returned.event_shape) == ((), law.event_shape)
    assert draws.shape == (*shape, *law.event_shape)
    assert draws.dtype.kind == "i" or draws.dtype == precision
    assert found["supported"].all()
    assert len(np.unique(np.nan_to_num(draws).reshape(2 * len(draws), -1), axis=0)) > 1
    assert jax.eval_shape(Predictive(plated, num_samples=len(draws)), KEY)["x"].shape == draws.shape
    log_prob = returned.log_prob(draws) if is_joint else found["log_prob"]
    assert log_prob.shape == shape
    assert np.isfinite(log_prob).all()
    assert found["slopes"][0] == pytest.approx(float(batch[3] - batch[2]) / 0.06, rel=0.01, abs=0.02)
    if not is_joint:
        assert batch[0] == pytest.approx(log_prob[0, 0], rel=1e-4)
        assert jax.eval_shape(jax.vmap(make), PARAMETERS.copy()).batch_shape == batch.shape == (4,)
        assert jax.eval_shape(lambda p: make(p).sample(KEY, (3,)), PARAMETERS.copy()).shape == (3, 4, *law.event_shape)


@pytest.mark.parametrize("name", [*LAWS, *some_further(MORE_LAWS, "standard total", "repeated")])
def test_reparameterised_draws_are_claimed_only_where_their_gradients_are_right(name, float32):
    """The slope of E f(X) along the draws must be E[f(X) × score], which uses the density alone."""
    law = (LAWS | MORE_LAWS)[name](1.5)
    if not law.has_rsample:
        with pytest.raises(NotImplementedError):
            law.rsample(KEY)
        return
    found = evaluated(name, "float32")[1]
    draws, moves, scores = (
        found[k].astype(float).reshape(found["scores"].size, -1) for k in ("draws", "moves", "scores")
    )
    standard, rate = (draws - np.median(draws, 0)) / draws.std(0), moves / draws.std(0)
    # f is odd to see a shift, and even to see a change of spread.
    along = np.column_stack([rate * np.cos(standard), -rate * np.sin(standard)])
    values = np.column_stack([np.sin(standard), np.cos(standard)])
    by_score = (values - values.mean(0)) * scores
    assert_mean(along - by_score, 0.0)
    assert np.abs(by_score.mean(0) / standard_error(along - by_score)).max() > 6  # so a gradient of 0 would fail
