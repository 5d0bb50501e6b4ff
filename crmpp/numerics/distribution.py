"""What crmpp's distributions have in common, where NumPyro's defaults would mislead."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK

from crmpp.numerics.arrays import Shape
from crmpp.numerics.laws import unwrapped


class Law(dist.Distribution):
    """Claims no reparameterised draws. NumPyro's default claims them for any class without `arg_constraints`."""

    @property
    def has_rsample(self) -> bool:
        return False


class _KeepsGuard(dist.Distribution):
    """Plates and masks wrap this in forms that still check what they score."""

    def expand(self, batch_shape: Sequence[int]) -> dist.Distribution:
        return self if tuple(batch_shape) == self.batch_shape else _Expanded(self, tuple(batch_shape))

    def mask(self, mask: Any) -> dist.MaskedDistribution:
        return self if mask is True else _Masked(self, mask)


class WholeSampleLaw(_KeepsGuard, Law):
    """A law whose value is a whole sample, so that `log_prob` is one term for all its rows.

    NumPyro broadcasts that term against a plate, a mask or a scale over the rows, and so counts the sample once for
    each row. That is refused. A plate over several samples, each with a value of its own, works as usual.
    """

    row_advice = "To leave rows out, leave them out of the data."

    def __init__(self, batch_shape: Shape, event_shape: Shape, *, validate_args: bool | None = None) -> None:
        super().__init__(batch_shape, event_shape, validate_args=validate_args)
        # A scale is applied after `log_prob`, so the handlers in force are the only place to see it.
        for handler in _PYRO_STACK:
            if isinstance(handler, handlers.scale) and jnp.shape(handler.scale) == event_shape[:1]:
                self.check_counted_once(jnp.shape(handler.scale), ())

    def check_counted_once(self, terms: Shape, value_shape: Shape) -> None:
        """Refuses log densities of shape `terms`, if some of them would repeat the same law at the same value."""
        samples = value_shape[: max(len(value_shape) - self.event_dim, 0)]
        distinct = jnp.broadcast_shapes(self.batch_shape, samples)
        padded_distinct = (1,) * len(terms) + distinct
        repeats = [size for size, own in zip(terms[::-1], padded_distinct[::-1], strict=False) if own == 1 < size]
        if repeats:
            raise ValueError(
                f"{type(self).__name__} scores a whole sample in one term, so a plate, mask or scale of size "
                f"{repeats[0]} around it would count that sample {repeats[0]} times. Move the site out of it. "
                + self.row_advice
            )


def _guard(wrapper: dist.Distribution, value: Any) -> None:
    law = unwrapped(wrapper)
    while isinstance(law, dist.MaskedDistribution):
        law = unwrapped(law.base_dist)
    law.check_counted_once(wrapper.batch_shape, jnp.shape(value))


class _Expanded(_KeepsGuard, dist.ExpandedDistribution):
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        _guard(self, value)
        return super().log_prob(value, intermediates)


class _Masked(_KeepsGuard, dist.MaskedDistribution):
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if self._mask is False:
            return super().log_prob(value)
        _guard(self, value)
        return jnp.where(self._mask, self.base_dist.log_prob(unmasked(self, value)), 0.0)


def unmasked(law: dist.MaskedDistribution, value: Any) -> Any:
    """`value`, where a masked point pattern is emptied, so that nothing in it is checked or differentiated."""
    inner = unwrapped(law.base_dist)
    if not getattr(inner, "is_padded", False):
        return value
    return jnp.where(jnp.reshape(law._mask, jnp.shape(law._mask) + (1,) * law.event_dim), value, jnp.nan)
