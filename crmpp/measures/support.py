"""The support of a decreasing series, with a transform that depends on no parameter."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, OrderedTransform, Transform


class _DecreasingVector(constraints.ParameterFreeConstraint):
    event_dim = 1

    def __call__(self, x: Any) -> Array:
        return jnp.all(x[..., 1:] <= x[..., :-1], -1) & ~jnp.isnan(x[..., 0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DecreasingVector)

    def __hash__(self) -> int:
        return hash(type(self))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.broadcast_to(-jnp.arange(float(jnp.shape(prototype)[-1])), jnp.shape(prototype))


decreasing_vector = _DecreasingVector()


@biject_to.register(_DecreasingVector)
def _to_decreasing_vector(constraint: _DecreasingVector) -> Transform:
    return ComposeTransform([OrderedTransform(), AffineTransform(0.0, -1.0)])
