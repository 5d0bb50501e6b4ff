import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate

import crmpp
from crmpp import levy
from tests.levy.families import FAMILIES, integral, size
from tests.support import assert_mean, some_further

SIZES = [{"num_cells": 24}, {"num_jumps": 6}]


def draws_of(function, count=4000):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: numpyro.handlers.seed(function, key)()))(keys))


@pytest.mark.parametrize("name", some_further(FAMILIES, "gamma", "beta"))
@pytest.mark.long
def test_laplace_functional_of_equation_1(name):
    make, density = FAMILIES[name]
    process = make()

    def step(y):
        return jnp.where(y < 0.25, 2.0, 0.5)

    exponents = [integral(lambda x, h=h: -np.expm1(-h * size(process, x)) * density(x)) for h in (2.0, 0.5)]
    expected = -0.25 * exponents[0] - 0.75 * exponents[1]
    functional = jax.jit(lambda: crmpp.log_laplace_functional(process, dist.Uniform(), step, num_cells=8))
    assert functional() == pytest.approx(expected, rel=1e-7)

    def both():
        cells = crmpp.sample_measure("cells", process, dist.Uniform(), num_cells=4)
        atoms = crmpp.sample_measure("atoms", process, dist.Uniform(), num_jumps=20)
        return jnp.stack([cells.integrate(step), atoms.integrate(step)])

    assert_mean(np.exp(-draws_of(both)), np.exp(expected))


@pytest.mark.parametrize("sizes", [{"num_cells": 24}, {"num_jumps": 40}], ids=str)
def test_intensity_that_depends_on_location(sizes):
    def local(y):
        return levy.GammaProcess(1 + 3 * y, 0.5 + y)

    expected = -integrate.quad(lambda y: (1 + 3 * y) * np.log1p(y / (0.5 + y)), 0, 1)[0]
    assert crmpp.log_laplace_functional(local, dist.Uniform(), lambda y: y) == pytest.approx(expected, rel=1e-6)
    assert_mean(
        np.exp(-draws_of(lambda: crmpp.sample_measure("mu", local, dist.Uniform(), **sizes).integrate(lambda y: y))),
        np.exp(expected),
    )


@pytest.mark.parametrize("sizes", [{"num_cells": 4}, {"num_jumps": 40}], ids=str)
@pytest.mark.long
def test_totals_are_right_when_the_series_converges_slowly(sizes):
    processes = levy.GeneralizedGammaProcess(2.0, 0.99), levy.StableBetaProcess(2.0, 0.99, 1.0)
    totals = draws_of(
        lambda: jnp.stack(
            [crmpp.sample_measure(f"mu{i}", p, dist.Uniform(), **sizes).total for i, p in enumerate(processes)]
        )
    )
    assert_mean(totals, 2.0)
    assert_mean((totals - 2) ** 2, [0.02, 0.01])


BASES = {
    "gamma": (dist.Gamma(3.0, 2.0), 1.5),
    "box": (dist.Uniform(jnp.zeros(2), jnp.array([1.0, 4.0])).to_event(1), 2.5),
    "correlated": (dist.MultivariateNormal(np.array([1.0, 2.0]), np.array([[1.0, 0.5], [0.5, 2.0]])), 3.0),
    "discrete": (dist.Categorical(np.array([0.5, 0.2, 0.3])), 0.8),
    "one for each group": (dist.Uniform(np.array([0.0, 10.0]), np.array([1.0, 12.0])), np.array([0.5, 11.0])),
}


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("name", BASES)
@pytest.mark.long
def test_bases_of_every_kind_in_a_plate(name, sizes):
    (base, mean), mass = BASES[name], np.array([1.0, 3.0])
    sizes = {"num_cells": (4, 6)} if base.event_dim and "num_cells" in sizes else sizes

    def first_moment():
        with numpyro.plate("group", 2):
            mu = crmpp.sample_measure("mu", levy.GammaProcess(mass), base, **sizes)
        return mu.integrate(lambda y: y.sum(-1) if base.event_dim else y)

    draws = draws_of(first_moment)
    assert_mean(draws, mass * mean, expected_error=0.002 * mass * mean)
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.07


def test_mistakes_are_explained():
    process = levy.GammaProcess(1.0)
    for arguments, options, message in [
        ((process, dist.Uniform()), {}, "exactly one of"),
        ((process, dist.Uniform()), {"num_cells": 2.5}, "Python integer"),
        ((process, dist.Uniform(jnp.zeros(3), 1.0).to_event(1)), {"num_cells": 1000}, "cells in all"),
        ((process, dist.Dirichlet(jnp.ones(3))), {"num_cells": 3}, "pass num_jumps="),
        ((process, dist.Poisson(1.0)), {}, "finite support"),
    ]:
        with pytest.raises(ValueError, match=message), numpyro.handlers.seed(rng_seed=0):
            crmpp.sample_measure("mu", *arguments, **options)
