"""A Lévy intensity given by nothing but its log density."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid

from crmpp.levy.numeric import NumericLevy
from crmpp.numerics.arrays import Numeric, epsilon, is_traced, leading, positive, pytree, real, static


@pytree
class CustomProcess(NumericLevy):
    """mass · exp(log_density(v, *params)) dv, on (0, ∞) or, with `support="unit"`, on (0, 1).

    `log_density` is an elementwise JAX function, smooth and finite on the whole support. Where v or 1 - v is too
    small for floating point, it is continued as a power law. Pass batched values through `params`.
    """

    mass: Numeric
    params: tuple[Numeric, ...]
    tilting: Numeric
    function: Callable[..., Array] = static()
    on_unit_interval: bool = static()

    def __init__(
        self,
        log_density: Callable[..., Array],
        support: Literal["positive", "unit"] = "positive",
        params: tuple[Numeric, ...] = (),
        mass: Numeric = 1.0,
    ) -> None:
        if support not in ("positive", "unit"):
            raise ValueError(f'support must be "positive" or "unit", but got {support!r}.')
        self.mass, self.tilting, self.on_unit_interval = positive("mass", mass), 0.0, support == "unit"
        self.params = tuple(real(p) if is_traced(p) else np.array(p, float) for p in params)
        # Compiled code is cached by this object's identity, so a function whose globals have changed is traced anew.
        self.function = partial(log_density)
        if jax.eval_shape(lambda: self._given(real(0.0))[0]).shape != jnp.broadcast_shapes(*map(jnp.shape, params)):
            raise ValueError("log_density must be elementwise in v and params. Pass arrays it uses through params=.")
        self._check_integrable()

    def _check_integrable(self) -> None:
        slopes = self._end_slopes()
        proper = (slopes[0] > -1) & (slopes[1] < 0) & ~jnp.isnan(self._given(real(0.0))[0])
        if is_traced(proper):
            self.mass = jnp.where(proper, self.mass, jnp.nan)
        elif not proper.all():
            raise ValueError(
                "log_density is not a Lévy density: it must not be NaN, must grow more slowly than v^-2 towards 0, "
                "and must be integrable away from 0. It should return the log of the density of v."
            )

    def _given(self, x: Array) -> tuple[Array, Array]:
        """The user's density per unit of x, and the x at which rounding v caused it to be evaluated."""
        if not self.on_unit_interval:
            return self.function(jnp.exp(x), *self.params) + x, x
        v = lax.optimization_barrier(jnp.where(x > 0, 1 - sigmoid(-x), sigmoid(x)))
        log_v, log_rest = jnp.where(x > 0, jnp.log(v), log_sigmoid(x)), jnp.log1p(-v)
        return self.function(v, *self.params) + log_v + log_rest, jnp.where(x > 0, log_v - log_rest, x)

    def _trusted(self) -> tuple[float, float]:
        """The range of x in which the user's function is called."""
        edge = 100.0 if epsilon() < 1e-10 else 40.0
        return -edge, -float(np.log(epsilon())) if self.on_unit_interval else edge

    def _end_slopes(self) -> Array:
        ends = real(self._trusted())
        ndim = len(jnp.broadcast_shapes(*map(jnp.shape, self.params)))
        (outer, at_outer), (inner, at_inner) = (self._given(leading(ends * share, ndim)) for share in (1.0, 0.75))
        vanishes = outer < -1e30
        slopes = (jnp.where(vanishes, 0.0, outer) - jnp.where(vanishes, 0.0, inner)) / (at_outer - at_inner)
        # Rounding error in a slope that is really 0 would be multiplied by jumps as deep as x = -1e8.
        slopes -= lax.stop_gradient(jnp.where(jnp.abs(slopes) < 16 * epsilon(), slopes, 0.0))
        return jnp.where(vanishes, -leading(ends, ndim), slopes)

    def _log_shape(self, x: Array) -> Array:
        slopes = self._end_slopes()
        given, at = self._given(jnp.clip(x, *self._trusted()))
        return given + jnp.where(x < 0, slopes[0], slopes[1]) * (x - at)
