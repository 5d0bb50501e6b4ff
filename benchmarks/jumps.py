"""Draws and methods of every Lévy family, beside `jax.random` and a Numba rejection sampler."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.support import best_time, show
from crmpp import levy
from crmpp.distributions import FergusonKlass, FixedJump, Increments
from crmpp.infer.workers import cores
from crmpp.numerics.gamma import log_gamma, logit_beta
from crmpp.numerics.stable import log_tilted_stable

SHAPE = (10_000, 100)
HEADLINE = {
    "gamma": (levy.GammaProcess, (2.0,)),
    "generalized_gamma": (levy.GeneralizedGammaProcess, (2.0, 0.5)),
    "beta": (levy.BetaProcess, (2.0, 3.0)),
}


def series(family, parameters, rows):
    draw, key = jax.jit(lambda key, *p: FergusonKlass(family(*p), SHAPE[1]).sample(key, rows)), jax.random.key(0)
    return lambda: draw(key, *parameters)


def nanoseconds(function, *arguments, size, repeats=5):
    compiled = jax.jit(function)
    return 1e9 * best_time(lambda: compiled(*arguments), repeats) / size


def headline():
    from benchmarks.peers import rejection

    key, pool, rows = jax.random.key(0), ThreadPoolExecutor(cores()), []
    exponential = nanoseconds(lambda key: jax.random.exponential(key, SHAPE), key, size=1e6, repeats=20)
    for name, (family, parameters) in HEADLINE.items():
        ours = 1e3 * best_time(series(family, parameters, SHAPE[:1]), 20)
        peer = 1e3 * best_time(
            lambda n=name, p=parameters: rejection.on_all_cores(pool, cores(), getattr(rejection, n), SHAPE, *p), 20
        )
        single = 1e6 * best_time(series(family, parameters, ()), 200)
        rows.append(
            {
                "family": name,
                "ns a jump": ours,
                "/ exponential (≤ 7)": ours / exponential,
                "/ Numba (≤ 0.5)": ours / peer,
                "one draw, µs (≤ 100)": single,
            }
        )
    show("Ferguson-Klass draws", rows)
    samplers = {
        "jax.random.gamma": lambda key, a: jax.random.gamma(key, a, (200_000,)),
        "log_gamma": lambda key, a: log_gamma(key, a, (200_000,)),
        "logit_beta": lambda key, a: logit_beta(key, a, 2.0, (200_000,)),
        "log_tilted_stable": lambda key, a: log_tilted_stable(key, 0.5, a, (200_000,)),
    }
    show(
        "ns a draw, by shape",
        [
            {"sampler": name} | {a: nanoseconds(f, key, a, size=2e5, repeats=2) for a in (1e-6, 0.5, 3.0, 1e6)}
            for name, f in samplers.items()
        ],
    )


def methods():
    key, x, probs = jax.random.key(0), np.linspace(-8, 1, 2000), np.full(100, 0.01)
    calls = {
        "tail": (lambda p: p.log_tail(x), 2000),
        "inverse": (lambda p: p.inverse_log_tail(-x), 2000),
        "exponent": (lambda p: p.laplace_exponent(np.exp(x)), 2000),
        "below": (lambda p: p.moments_below(x), 2000),
        "series": (lambda p: FergusonKlass(p, 100).sample(key, (2000,)), 2e5),
        "fixed": (lambda p: FixedJump(p.tilt(3.0), 2.0).sample(key, (20_000,)), 2e4),
        "cells": (lambda p: Increments(p, probs).sample(key, (100,)), 1e4),
        "cell density": (lambda p: Increments(p, probs).log_prob(x[::20] - 2), 100),
    }
    families = {
        "gamma": levy.GammaProcess(2.0),
        "generalized gamma": levy.GeneralizedGammaProcess(2.0, 0.3),
        "inverse Gaussian": levy.InverseGaussianProcess(2.0),
        "stable": levy.StableProcess(2.0, 0.3),
        "beta": levy.BetaProcess(2.0, 3.0),
        "stable-beta": levy.StableBetaProcess(2.0, 0.3, 3.0),
        "custom": levy.CustomProcess(lambda v: -1.3 * jnp.log(v) - v),
    }
    show(
        "ns a value",
        [
            {"family": name} | {call: nanoseconds(f, p, size=size, repeats=3) for call, (f, size) in calls.items()}
            for name, p in families.items()
        ],
    )


def main():
    with jax.enable_x64(True):
        headline()
        methods()
