"""One example of each family, beside its density written out in NumPy."""

import jax.numpy as jnp
import numpy as np
from scipy.special import gamma

from crmpp import levy


def gamma_density(mass, discount, rate):
    """Per unit of x = log v."""
    return lambda x: mass * np.exp(-discount * x - rate * np.exp(x)) / gamma(1 - discount)


def beta_density(mass, discount, c):
    """Per unit of x = logit v."""
    scale = mass * gamma(1 + c) / gamma(1 - discount) / gamma(c + discount)
    return lambda x: scale * (1 + np.exp(-x)) ** discount * (1 + np.exp(x)) ** -(c + discount)


def two_scales(v, rate):
    return jnp.logaddexp(-rate * v, jnp.log(0.1) - 0.2 * v) - 1.3 * jnp.log(v)


def unit_shape(v, c):
    return jnp.log1p(v) - jnp.log(v) + (c - 1) * jnp.log1p(-v)


FAMILIES = {
    "gamma": (lambda: levy.GammaProcess(2.0, 1.5), gamma_density(2, 0, 1.5)),
    "generalized gamma": (lambda: levy.GeneralizedGammaProcess(1.5, 0.3, 2.0), gamma_density(1.5, 0.3, 2)),
    "inverse Gaussian": (lambda: levy.InverseGaussianProcess(0.7, 0.5), gamma_density(0.7, 0.5, 0.5)),
    "stable": (lambda: levy.StableProcess(0.8, 0.6), gamma_density(0.8, 0.6, 0)),
    "beta": (lambda: levy.BetaProcess(2.0, 3.0), beta_density(2, 0, 3)),
    "stable-beta": (lambda: levy.StableBetaProcess(1.5, 0.4, 0.7), beta_density(1.5, 0.4, 0.7)),
    "custom": (
        lambda: levy.CustomProcess(two_scales, params=(3.0,)),
        lambda x: (np.exp(-3 * np.exp(x)) + np.exp(-np.exp(x) / 5) / 10) * np.exp(-0.3 * x),
    ),
    "custom unit": (
        lambda: levy.CustomProcess(unit_shape, "unit", params=(2.5,)),
        lambda x: (1 + 1 / (1 + np.exp(-x))) * (1 + np.exp(x)) ** -2.5,
    ),
}


def size(process, x):
    return 1 / (1 + np.exp(-x)) if process.on_unit_interval else np.exp(x)


def increment(process, x):
    return np.log1p(np.exp(x)) if process.on_unit_interval else np.exp(x)


def integral(function, low=-400, high=60):
    """By a Gauss-Legendre rule on panels a quarter wide, across which these densities are nearly polynomials."""
    edges, (nodes, weights) = np.linspace(low, high, int(4 * (high - low)) + 1), np.polynomial.legendre.leggauss(16)
    half = np.diff(edges)[:, None] / 2
    return float((half * weights * function(edges[:-1, None] + half * (nodes + 1))).sum())
