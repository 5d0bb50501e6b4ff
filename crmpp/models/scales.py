"""The default smooth prior: a gamma process on location and bandwidth, with a random share for each bandwidth."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.kernels.base import matmul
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
    trend: Host | None
    shape: tuple[float, ...] = static()
    level_shape: tuple[float, ...] = static()
    sizes: tuple[int, ...] = static()

    @property
    def groups(self) -> Shape:
        return self.mean.shape[:-1]

    def by_cell(self, by_level: Array) -> Array:
        parts = [jnp.broadcast_to(by_level[..., level, None], (*by_level.shape[:-1], size)) for level, size in enumerate(self.sizes)]
        return jnp.concatenate(parts, -1)

    def _sample_trend(self, basis: Host) -> Array:
        """The first two terms are slopes and the others bends. Each kind has a random amplitude, which may vanish."""
        terms = numpyro.sample("trend_base", dist.Normal().expand((*self.groups, len(basis) + 2)).to_event(len(self.groups) + 1))
        return matmul(terms[..., 2:] * jnp.where(np.arange(len(basis)) < 2, terms[..., :1], terms[..., 1:2]), basis)

    def sample(self) -> Measure:
        shape, level_shape = np.array(self.shape), np.array(self.level_shape)
        soft = SoftGamma(level_shape)
        levels = numpyro.sample("level_base", soft.expand((*self.groups, len(self.sizes))).to_event(len(self.groups) + 1))
        share = jnp.exp(jnp.maximum(soft.log_value(levels), -100.0)) / level_shape
        mean = self.mean if self.trend is None else self.mean * jnp.exp(self._sample_trend(self.trend))
        levy = GammaProcess(shape.repeat(self.sizes), self.by_cell(shape / share) / mean)
        return sample_measure("mu", lambda _: levy, Cells(self.locations, 0.0, np.ones(sum(self.sizes))))
