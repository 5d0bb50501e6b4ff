"""The default smooth prior: a gamma process on location and bandwidth, with a random share for each bandwidth."""

import jax.numpy as jnp
import numpyro
from jax import Array

from crmpp.levy import GammaProcess
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.reparam import SoftGamma
from crmpp.measures.sample import sample_measure
from crmpp.numerics.arrays import Host, Shape, pytree, static


@pytree
class Scales:
    """Cell k has weight mean[k] · share · Gamma(shape, shape), with a share ~ Gamma(level_shape, level_shape) by level.

    Cells come level by level, `sizes` to each. `mean` has a row for each group, if there are several.
    """

    locations: Host
    mean: Host
    shape: Host
    level_shape: Host
    sizes: tuple[int, ...] = static()

    @property
    def groups(self) -> Shape:
        return self.mean.shape[:-1]

    def by_cell(self, by_level: Array) -> Array:
        parts = [jnp.broadcast_to(by_level[..., level, None], (*by_level.shape[:-1], size)) for level, size in enumerate(self.sizes)]
        return jnp.concatenate(parts, -1)

    def sample(self) -> Measure:
        soft = SoftGamma(self.level_shape)
        levels = numpyro.sample("level_base", soft.expand((*self.groups, len(self.sizes))).to_event(len(self.groups) + 1))
        share = jnp.exp(jnp.maximum(soft.log_value(levels), -100.0)) / self.level_shape
        levy = GammaProcess(self.by_cell(jnp.asarray(self.shape)), self.by_cell(self.shape / share) / self.mean)
        return sample_measure("mu", lambda _: levy, Cells(self.locations, 0.0, 1.0 + 0 * self.mean[(0,) * len(self.groups)]))
