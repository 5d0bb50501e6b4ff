"""The default prior of an intensity: a gamma process on location and bandwidth, with a random rate."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.kernels.tabulated import Separable
from crmpp.levy import GammaProcess
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.reparam import SoftGamma
from crmpp.measures.sample import sample_measure
from crmpp.numerics.arrays import Host, Shape, pytree, static


@pytree
class Trend:
    """A Gaussian field on the cells: `bases` turn independent terms, of s.d. `spread`, into its values, part by part.

    The whole field is multiplied by a standard normal, so that it can vanish.
    """

    bases: tuple[Separable, ...]
    spread: Host

    def sample(self, groups: Shape) -> Array:
        shape = (*groups, len(self.spread) + 1)
        terms = numpyro.sample("trend_base", dist.Normal().expand(shape).to_event(len(shape)))
        terms = terms[..., 1:] * terms[..., :1]
        return jnp.concatenate([basis.mix(terms * self.spread) for basis in self.bases], -1)


@pytree
class Scales:
    """Cell k weighs mean[k] · exp(trend) · share · Gamma(shape, shape), with a share ~ Gamma(a, a) for its level.

    Cells come level by level, `sizes` to each, and a is `level_shape`. `mean` has a row for each group, if there are
    several.
    """

    locations: Host
    mean: Host
    trend: Trend
    shape: tuple[float, ...] = static()
    level_shape: tuple[float, ...] = static()
    sizes: tuple[int, ...] = static()

    def sample(self) -> Measure:
        groups, shape, level_shape = self.mean.shape[:-1], np.array(self.shape), np.array(self.level_shape)
        soft = SoftGamma(level_shape)
        levels = numpyro.sample("level_base", soft.expand((*groups, len(self.sizes))).to_event(len(groups) + 1))
        rates = shape * level_shape * jnp.exp(-jnp.maximum(soft.log_value(levels), -100.0))
        by_cell = [jnp.broadcast_to(rates[..., level, None], (*groups, size)) for level, size in enumerate(self.sizes)]
        levy = GammaProcess(
            shape.repeat(self.sizes), jnp.concatenate(by_cell, -1) * jnp.exp(-self.trend.sample(groups)) / self.mean
        )
        return sample_measure("mu", lambda _: levy, Cells(self.locations, 0.0, np.ones(sum(self.sizes))))
