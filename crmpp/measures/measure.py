"""A realised measure."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from crmpp.numerics.arrays import Numeric, Shape, pytree, real, static


@pytree
class Measure:
    """A finite sum of weighted pieces. Each is an atom, or a cell over whose `widths` its weight is spread evenly.

    `log_weights` has shape (*batch, pieces). `locations` and `widths` broadcast against it, with `event_dim` more axes.
    """

    locations: Array
    log_weights: Array
    widths: Array
    event_dim: int = static()
    name: str | None = static(default=None)
    grid: Shape | None = static(default=None)  # the pieces along each axis, if they form a grid in row-major order

    def __init__(self, locations: Numeric, log_weights: Numeric, widths: Numeric = 0.0, event_dim: int = 0) -> None:
        self.locations, self.log_weights, self.event_dim = jnp.asarray(locations), real(log_weights), event_dim
        self.widths = jnp.broadcast_to(real(widths), self.locations.shape)
        self.name = self.grid = None

    @property
    def batch_shape(self) -> Shape:
        return self.log_weights.shape[:-1]

    @property
    def weights(self) -> Array:
        return jnp.exp(self.log_weights)

    @property
    def total(self) -> Array:
        return self.weights.sum(-1)

    def integrate(self, function: Callable[[Array], Numeric]) -> Array:
        """∫ function dμ, with each cell's weight at its centre. `function` maps all the locations at once."""
        return (function(self.locations) * self.weights).sum(-1)


def joined(*parts: Measure) -> Measure:
    """The sum of measures."""
    event_dim, batch = parts[0].event_dim, jnp.broadcast_shapes(*(part.batch_shape for part in parts))
    event = parts[0].locations.shape[parts[0].locations.ndim - event_dim :]

    def join(name: str, tail: Shape) -> Array:
        full = [jnp.broadcast_to(getattr(p, name), (*batch, p.log_weights.shape[-1], *tail)) for p in parts]
        return jnp.concatenate(full, len(batch))

    return Measure(join("locations", event), join("log_weights", ()), join("widths", event), event_dim)
