"""The multiplicative intensity likelihood, equation (15), which hazards, panel counts and point patterns share."""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from crmpp.kernels.base import Kernel, Pieces
from crmpp.kernels.tabulated import Separable
from crmpp.measures.measure import Measure
from crmpp.numerics.arrays import Numeric, real
from crmpp.numerics.distribution import Law


class IntensityLaw(Law):
    """Σ count · log rate - exposure, where rates and exposures are linear in the measure."""

    measure: Measure
    stratum: Numeric | None = None

    @property
    def pieces(self) -> Pieces:
        measure = self.measure
        return Pieces(measure.locations, measure.widths, measure.weights, self.stratum, measure.grid)

    @abstractmethod
    def counts(self, value: Array) -> Array:
        """The number of events at each row or point."""

    @abstractmethod
    def rates(self, value: Array, pieces: Pieces) -> Array: ...

    @abstractmethod
    def exposures(self, value: Array, pieces: Pieces) -> Array:
        """The expected number of events, for each element of the batch."""

    def log_likelihood(self, value: Array) -> Array:
        counts, exposures = self.counts(value), self.exposures(value, self.pieces)
        events = counts * jnp.log(jnp.where(counts != 0, self.rates(value, self.pieces), 1.0))
        return events.sum(range(exposures.ndim, events.ndim)) - exposures


def check_mixture(kernel: Any, measure: Any) -> None:
    if not isinstance(kernel, Kernel) or not isinstance(measure, Measure):
        raise TypeError("Pass a kernel from crmpp.kernels, then the Measure that sample_measure returns.")
    if kernel.event_dim != measure.event_dim:
        raise ValueError(
            "A measure on several axes needs kernels.Product, with one kernel for each; a scalar one does not."
        )


class BinnedEvents(IntensityLaw):
    """Events shared out to the nodes of a grid: the sufficient statistics of a large data set.

    `exposure` holds each cell's expected events per unit of weight, and `offset` multiplies the rate at each node.
    """

    pytree_data_fields = ("design", "measure", "exposure", "offset")
    support = constraints.real_vector

    def __init__(
        self, design: Separable, measure: Measure, exposure: Numeric, nodes: int, offset: Numeric = 1.0
    ) -> None:
        self.design, self.measure, self.exposure, self.offset = design, measure, exposure, offset
        super().__init__(measure.batch_shape, (nodes,), validate_args=False)

    def counts(self, value: Array) -> Array:
        return real(value)

    def rates(self, value: Array, pieces: Pieces) -> Array:
        return self.offset * self.design.mix(real(pieces.weights))

    def exposures(self, value: Array, pieces: Pieces) -> Array:
        return (self.exposure * real(pieces.weights)).sum(-1)

    def log_prob(self, value: Array) -> Array:
        return self.log_likelihood(value)
