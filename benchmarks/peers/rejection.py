"""Rosiński's rejection method in Numba, on every core: the fastest way we know to draw a series without gradients.

Each sampler thins a series whose tail has a closed-form inverse, and stops at `jumps` accepted log jumps.
"""

import math

import numba
import numpy as np


@numba.njit(fastmath=True, nogil=True)
def gamma(rng, out, mass):
    for row in out:
        arrival, kept = 0.0, 0
        while kept < len(row):
            arrival += rng.standard_exponential() / mass
            log_jump = -arrival if arrival > 36 else -math.log(math.expm1(arrival))
            jump = math.exp(log_jump)
            if log_jump < -18 or rng.random() < (1 + jump) * math.exp(-jump):
                row[kept] = log_jump
                kept += 1


@numba.njit(fastmath=True, nogil=True)
def generalized_gamma(rng, out, mass, discount):
    scale = discount * math.gamma(1 - discount) / mass
    for row in out:
        arrival, kept = 0.0, 0
        while kept < len(row):
            arrival += rng.standard_exponential() * scale
            log_jump = -math.log(arrival) / discount
            if rng.standard_exponential() > math.exp(log_jump):
                row[kept] = log_jump
                kept += 1


@numba.njit(fastmath=True, nogil=True)
def beta(rng, out, mass, concentration):
    """For a concentration of at least 1."""
    for row in out:
        arrival, kept = 0.0, 0
        while kept < len(row):
            arrival += rng.standard_exponential() / (mass * concentration)
            if arrival > 36 or rng.standard_exponential() > (1 - concentration) * math.log1p(-math.exp(-arrival)):
                row[kept] = -arrival
                kept += 1


def on_all_cores(pool, cores, sampler, shape, *parameters):
    out, generators = np.empty(shape), np.random.default_rng(0).spawn(cores)
    list(pool.map(lambda rng, part: sampler(rng, part, *parameters), generators, np.array_split(out, cores)))
    return out
