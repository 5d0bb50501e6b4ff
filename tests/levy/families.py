"""One example of each family, beside its density written out for mpmath."""

import jax.numpy as jnp
import mpmath as mp

from crmpp import levy


def gamma_density(mass, discount, rate):
    """Per unit of x = log v."""
    return lambda x: mass * mp.exp(-discount * x - rate * mp.exp(x)) / mp.gamma(1 - mp.mpf(discount))


def beta_density(mass, discount, c):
    """Per unit of x = logit v."""
    discount, c = mp.mpf(discount), mp.mpf(c)
    scale = mass * mp.gamma(1 + c) / mp.gamma(1 - discount) / mp.gamma(c + discount)
    return lambda x: scale * (1 + mp.exp(-x)) ** discount * (1 + mp.exp(x)) ** -(c + discount)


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
        lambda x: (mp.exp(-3 * mp.exp(x)) + mp.exp(-mp.exp(x) / 5) / 10) * mp.exp(-0.3 * x),
    ),
    "custom unit": (
        lambda: levy.CustomProcess(unit_shape, "unit", params=(2.5,)),
        lambda x: (1 + 1 / (1 + mp.exp(-x))) * (1 + mp.exp(x)) ** -2.5,
    ),
}


def size(process, x):
    return 1 / (1 + mp.exp(-x)) if process.on_unit_interval else mp.exp(x)


def increment(process, x):
    return mp.log1p(mp.exp(x)) if process.on_unit_interval else mp.exp(x)


def integral(function, low=-400, high=60):
    points = [low, *(p for p in (-100, -30, -10, -4, -1, 1, 2, 4, 7, 15) if low < p < high), high]
    return float(mp.quad(function, points))
