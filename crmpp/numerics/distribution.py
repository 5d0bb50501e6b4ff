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

    row_advice = ""

    def __init__(self, batch_shape: Shape, event_shape: Shape, *, validate_args: bool | None = None) -> None:
        super().__init__(batch_shape, event_shape, validate_args=validate_args)
        # A scale is applied after `log_prob`, so the handlers in force are the only place to see it.
        for handler in _PYRO_STACK:
            if isinstance(handler, handlers.scale) and jnp.shape(handler.scale) == event_shape[:1]:
                self.check_terms(jnp.shape(handler.scale), ())

    def check_terms(self, terms: Shape, value_shape: Shape) -> None:
        """Refuses log densities of shape `terms`, if some of them would repeat the same law at the same value."""
        samples = value_shape[: max(len(value_shape) - self.event_dim, 0)]
        distinct = jnp.broadcast_shapes(self.batch_shape, samples)
        padded_distinct = (1,) * len(terms) + distinct
        repeats = [size for size, own in zip(terms[::-1], padded_distinct[::-1], strict=False) if own == 1 < size]
        if repeats:
            message = (
                f"{type(self).__name__} scores a whole sample in one term, so a plate, mask or scale of size "
                f"{repeats[0]} around it would count that sample {repeats[0]} times. Move the site out of it."
            )
            raise ValueError(f"{message} {self.row_advice}".strip())


def whole_sample_law(law: dist.Distribution) -> WholeSampleLaw | None:
    """The whole-sample law inside any plates and masks, if there is one."""
    while isinstance(law := unwrapped(law), dist.MaskedDistribution):
        law = law.base_dist
    return law if isinstance(law, WholeSampleLaw) else None


def check_counted_once(law: dist.Distribution, value: Any, scale: Any = 1.0) -> None:
    """Refuses a site at which plates, masks or `scale` repeat a whole sample."""
    if (inner := whole_sample_law(law)) is not None:
        inner.check_terms(jnp.broadcast_shapes(law.batch_shape, jnp.shape(scale)), jnp.shape(value))


class _Expanded(_KeepsGuard, dist.ExpandedDistribution):
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        check_counted_once(self, value)
        return super().log_prob(value, intermediates)


class _Masked(_KeepsGuard, dist.MaskedDistribution):
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if self._mask is not False:
            check_counted_once(self, value)
        return super().log_prob(value)
