"""Hazards of NumPyro's laws and their gradients, against SciPy, from time 0 to far in the tail."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from scipy import special, stats

from crmpp.numerics.laws import cumulative_hazard, log_hazard, quantile
from tests.support import some_further


class Pair:
    """SciPy's methods, for an even mixture of two laws."""

    def __init__(self, *laws):
        self.laws = laws

    def __getattr__(self, name):
        return lambda t: special.logsumexp([getattr(law, name)(t) for law in self.laws], 0, b=0.5)


class LogOf:
    def __init__(self, law):
        self.logsf = lambda t: law.logsf(np.log(t))
        self.logpdf = lambda t: law.logpdf(np.log(t)) - np.log(t)


# NumPyro's law and SciPy's, from the parameters (1.5, 0.8), and a time far in the tail.
BASES = {
    "exponential": (lambda a, b: dist.Exponential(a * b), lambda a, b: stats.expon(scale=1 / (a * b)), 1e4),
    "Gompertz": (dist.Gompertz, lambda a, b: stats.gompertz(a, scale=1 / b), 7.0),
    "Weibull": (lambda a, b: dist.Weibull(b, a), lambda a, b: stats.weibull_min(a, scale=b), 50.0),
    "log-normal": (dist.LogNormal, lambda a, b: stats.lognorm(b, scale=np.exp(a)), 1e5),
    "gamma": (dist.Gamma, lambda a, b: stats.gamma(a, scale=1 / b), 150.0),
    "inverse gamma": (dist.InverseGamma, lambda a, b: stats.invgamma(a, scale=b), 1e12),
    "half-normal": (lambda a, b: dist.HalfNormal(a * b), lambda a, b: stats.halfnorm(scale=a * b), 18.0),
    "half-Cauchy": (lambda a, b: dist.HalfCauchy(a * b), lambda a, b: stats.halfcauchy(scale=a * b), 1e9),
    "Pareto": (lambda a, b: dist.Pareto(b, a), lambda a, b: stats.pareto(a, scale=b), 1e12),
    "Levy": (lambda a, b: dist.Levy(0.0, a * b), lambda a, b: stats.levy(scale=a * b), 1e9),
    "Dagum": (lambda a, b: dist.Dagum(b, 4 * a, 2.0), lambda a, b: stats.burr(4 * a, b, scale=2), 12.0),
    "uniform": (lambda a, b: dist.Uniform(b, 3 * a), lambda a, b: stats.uniform(b, 3 * a - b), 4.4),
    "log-uniform": (lambda a, b: dist.LogUniform(b, 3 * a), lambda a, b: stats.loguniform(b, 3 * a), 4.4),
    "truncated normal": (
        lambda a, b: dist.TruncatedNormal(a, b, low=0.0),
        lambda a, b: stats.truncnorm(-a / b, np.inf, a, b),
        14.0,
    ),
    "log-logistic": (
        lambda a, b: dist.TransformedDistribution(dist.Logistic(a, b / 4), ExpTransform()),
        lambda a, b: LogOf(stats.logistic(a, b / 4)),
        200.0,
    ),
    "log-Student": (
        lambda a, b: dist.TransformedDistribution(dist.StudentT(8 * a, 0.0, b), ExpTransform()),
        lambda a, b: LogOf(stats.t(8 * a, 0, b)),
        100.0,
    ),
    "scaled beta": (
        lambda a, b: dist.TransformedDistribution(
            dist.Beta(a, b), AffineTransform(0.0, 5.0, dist.constraints.unit_interval)
        ),
        lambda a, b: stats.beta(a, b, scale=5),
        4.9,
    ),
    "mixture": (
        lambda a, b: dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), dist.Weibull(jnp.stack([a, b]), 3.0)),
        lambda a, b: Pair(stats.weibull_min(3, scale=a), stats.weibull_min(3, scale=b)),
        8.0,
    ),
}
CASES = [(name, precision) for name in BASES for precision in ("float32", "float64")]
QUICK = [(name, "float32") for name in ("Gompertz", "Weibull", "Dagum", "scaled beta")]


@pytest.mark.parametrize(("name", "precision"), some_further(CASES, *QUICK), indirect=["precision"])
def test_hazards_and_their_gradients(name, precision):
    ours, theirs, far = BASES[name]
    times, parameters = np.array([0.0, 1e-9, 1e-3, 0.5, 1.0, 2.5, 4.0, far]), np.array([1.5, 0.8])

    def exact(parameters):
        law = theirs(*parameters)
        with np.errstate(all="ignore"):
            return np.concatenate([-law.logsf(times), (law.logpdf(times) - law.logsf(times))[2:]])

    def found(parameters):
        law = ours(*parameters)
        return jnp.concatenate([cumulative_hazard(law, times), log_hazard(law, times[2:])])

    # In reverse mode, an overflow at any one time would spoil the gradients at all of them.
    values, gradients = map(np.asarray, jax.jit(lambda p: (found(p), jax.jacrev(found)(p)))(parameters))
    expected, tolerance = exact(parameters), 1e-3 if precision == "float32" else 1e-5
    np.testing.assert_allclose(values, expected, rtol=tolerance, atol=tolerance)
    assert np.isfinite(gradients).all()
    finite = np.isfinite(expected)
    for gradient, step in zip(gradients.T, 1e-5 * np.eye(2), strict=True):
        slope = (exact(parameters + step)[finite] - exact(parameters - step)[finite]) / 2e-5
        np.testing.assert_allclose(gradient[finite], slope, rtol=10 * tolerance, atol=10 * tolerance)


def test_a_batch_of_bases_keeps_each_gradient_apart(float32):
    scales, times = np.array([1e-9, 1.0, 30.0]), np.array([0.0, 6.0, 2.0])
    gradient = jax.jit(jax.grad(lambda s: cumulative_hazard(dist.HalfNormal(s), times).sum()))(scales)
    z = times / scales
    np.testing.assert_allclose(gradient, -z / scales * stats.norm.pdf(z) / stats.norm.sf(z), rtol=1e-3)


def test_cells_of_a_beta_base_move_with_its_shapes():
    levels, shapes = np.array([0.01, 0.4, 0.99]), np.array([0.7, 30.0])
    found = jax.jit(jax.jacrev(lambda s: quantile(dist.Beta(*s), jnp.asarray(levels))))(shapes)
    moves = [stats.beta(*shapes + h).ppf(levels) - stats.beta(*shapes - h).ppf(levels) for h in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(found.T, np.array(moves) / 2e-5, rtol=1e-5)
