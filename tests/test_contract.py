"""What every distribution owes NumPyro. A new one adds a row: a function from one positive parameter to the law."""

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
from tests.support import some_long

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


@pytest.mark.parametrize("precision", some_long(["float32", "float64"], "float32"), indirect=True)
@pytest.mark.parametrize("name", LAWS)
def test_contract(name, precision):
    make, key, parameters = LAWS[name], jax.random.key(0), np.array([1.5, 3.0])
    law = make(1.5)
    is_joint = isinstance(law, NeutralToTheRight)

    def plated():
        with numpyro.plate("copy", 2):
            numpyro.sample("x", law)

    # The law crosses jit as a pytree, in both directions.
    returned, draws = jax.jit(lambda law: (law, law.sample(key, (4, 2))))(law)
    assert (returned.batch_shape, returned.event_shape) == ((), law.event_shape)
    assert draws.shape == (4, 2, *law.event_shape)
    assert draws.dtype.kind == "i" or draws.dtype == precision
    assert law.support(draws).all()
    assert len(np.unique(np.nan_to_num(draws).reshape(8, -1), axis=0)) > 1
    assert jax.eval_shape(Predictive(plated, num_samples=4), key)["x"].shape == draws.shape
    log_prob = (
        returned.log_prob(draws) if is_joint else jax.jit(lambda law, x: law.expand((2,)).log_prob(x))(returned, draws)
    )
    assert log_prob.shape == (4, 2)
    assert np.isfinite(log_prob).all()

    value = DATA.values if is_joint else draws[0, 0]
    batch = jax.vmap(make)(parameters)
    scores, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda p: make(p).log_prob(value))))(
        np.array([1.5, 3.0, 1.49, 1.51])
    )
    assert slopes[0] == pytest.approx(float(scores[3] - scores[2]) / 0.02, rel=0.01, abs=0.02)
    if not is_joint:  # its batch axis is the strata's
        assert batch.batch_shape == make(parameters).batch_shape == (2,)
        np.testing.assert_allclose(jax.jit(lambda law: law.log_prob(value))(make(parameters)), scores[:2], rtol=1e-4)
        assert jax.eval_shape(lambda: make(parameters).sample(key, (3,))).shape == (3, 2, *law.event_shape)
