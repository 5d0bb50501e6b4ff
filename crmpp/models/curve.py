"""The default prior of a hazard: a gamma process whose mean follows a random curve of unknown smoothness."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.kernels.base import matmul
from crmpp.levy import GammaProcess
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.sample import sample_measure
from crmpp.numerics.arrays import Host, Numeric, pytree

# Quantiles of the s.d.s of the log hazard's slope and first bend. It may be nearly constant or nearly linear, but
# otherwise bends are expected to be substantial: a prior that favours slight ones gives intervals that are too narrow.
QUANTILES, _SLOPES, _BENDS = np.transpose(
    [
        (0.00, 0.003, 0.001),
        (0.08, 0.05, 0.002),
        (0.10, 0.35, 0.03),
        (0.13, 1.0, 0.12),
        (0.14, 0.3, 0.4),
        (0.90, 0.4, 0.55),
        (0.98, 1.5, 1.5),
        (1.00, 4.0, 4.0),
    ]
)
_LOG_SPREADS = np.log([_SLOPES, _BENDS]).T
_LEVEL = 2.0
_SLOWEST_DECAY, _FASTEST_DECAY = 0.7, 4.0


def term_spreads(shape: Array | Host, terms: int) -> Array:
    """The s.d.s of the level, the slope and the bends. `shape` holds the quantiles of their size and smoothness."""
    size, smoothness = shape
    passed = jnp.clip((size - QUANTILES[:-1]) / np.diff(QUANTILES), 0, 1)  # it compiles faster than `interp`
    slope, bend = _LOG_SPREADS[0] + (passed[:, None] * np.diff(_LOG_SPREADS, axis=0)).sum(0)
    decay, knee = _SLOWEST_DECAY + (_FASTEST_DECAY - _SLOWEST_DECAY) * smoothness**3, 0.7 + 1.5 * smoothness
    frequency = np.arange(terms - 2) + 1.5
    bends = bend + 0.3 * (smoothness - 0.5) - decay / 2 * jnp.log((frequency**2 + knee) / (frequency[0] ** 2 + knee))
    return jnp.exp(jnp.concatenate([np.log([_LEVEL]), slope[None], bends]))


class Frame(NamedTuple):
    """Coordinates for a fixed `shape`: each group's terms, over their `spreads`, are factor · (offset + white)."""

    shape: Array
    spreads: Array
    offset: Array
    factor: Array
    log_determinant: Array


@pytree
class Curve:
    """Cell k weighs mean[k] · exp(terms · basis[:, k]) · Gamma(mass[k], mass[k]), where the terms are normal.

    `mean` has a row for each group, if there are several. The groups share their shape. With a `frame`, the program is
    conditional on that frame's shape, and samples the terms in its coordinates.
    """

    locations: Host
    mean: Host
    mass: Host
    basis: Host
    frame: Frame | None = None

    def weights(self, terms: Numeric) -> Array:
        """The mean of each cell's weight."""
        return self.mean * jnp.exp(matmul(terms, self.basis))

    def _sample_terms(self) -> Array:
        size, frame = (*self.mean.shape[:-1], len(self.basis)), self.frame
        normal = dist.Normal().expand(size).to_event(len(size))
        if frame is None:
            shape = numpyro.sample("trend_shape", dist.Uniform().expand([2]).to_event(1))
            return numpyro.sample("trend_base", normal) * term_spreads(shape, size[-1])
        white = numpyro.sample("trend_base", normal.mask(False))
        standard = matmul(frame.factor, (frame.offset + white)[..., None])[..., 0]
        numpyro.factor("trend", normal.log_prob(standard) + frame.log_determinant)
        return standard * frame.spreads

    def sample(self) -> Measure:
        levy = GammaProcess(self.mass, self.mass / self.weights(self._sample_terms()))
        return sample_measure("mu", lambda _: levy, Cells(self.locations, 0.0, np.ones(len(self.locations))))
