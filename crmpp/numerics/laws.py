"""Hazards and quantiles of any NumPyro distribution, accurate far into its upper tail."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import log_ndtr

from crmpp.numerics.arrays import Numeric, Shape, epsilon, leading, real, replaced
from crmpp.numerics.beta import with_shape_gradients
from crmpp.numerics.loops import bisect, implicit

# A double-exponential rule on (0, ∞).
_STEPS = np.arange(-3.25, 4.1, 0.25)
_TAIL_NODES = np.exp(_STEPS - np.exp(-_STEPS))
_TAIL_LOG_WEIGHTS = np.log(0.25 * _TAIL_NODES * (1 + np.exp(-_STEPS)))


def unwrapped(law: dist.Distribution) -> dist.Distribution:
    """The distribution inside what `.expand`, plates and `.to_event` wrap around it."""
    while isinstance(law, dist.ExpandedDistribution | dist.Independent):
        law = law.base_dist
    return law


def quietly(law: dist.Distribution) -> dist.Distribution:
    """A copy that does not warn about values outside its support."""
    return replaced(unwrapped(law), _validate_args=False)


def _cdf(law: dist.Distribution, values: Array) -> Array:
    try:
        return with_shape_gradients(law).cdf(values)
    except NotImplementedError:
        raise ValueError(f"{type(law).__name__} has no cdf in NumPyro, so it cannot serve as a base here.") from None


def _gated(function: Callable[[Any, Array], Array], wanted: Array, law: dist.Distribution, times: Array) -> Array:
    """`function(law, times)`, to whose gradient only the `wanted` elements add.

    Discarding the others afterwards would not do: where their derivatives overflow, they would add 0 × inf.
    """

    def gated(wanted: Array, times: Array) -> Array:
        return function(*jax.tree.map(lambda leaf: jnp.where(wanted, leaf, lax.stop_gradient(leaf)), (law, times)))

    # The parameters of a single law, such as a mixture, may have axes of their own.
    return gated(wanted, times) if law.batch_shape else jnp.vectorize(gated)(wanted, times)


def _log_density(law: dist.Distribution, times: Array) -> Array:
    return law.log_prob(times)


def _log_upper_tail(law: dist.Distribution, times: Array, wanted: Array) -> Array:
    """log P(T > t), by integrating the density outwards in log time, in units of its local rate of decay."""
    fixed_law, fixed_times = lax.stop_gradient((law, times))
    decay = -jax.jvp(fixed_law.log_prob, (fixed_times,), (fixed_times,))[1] - 1
    unit = 1 / jnp.fmax(jnp.minimum(decay, 1e30), 0.5)
    steps = jnp.minimum(unit * leading(_TAIL_NODES, unit.ndim), 30.0)
    log_densities = fixed_law.log_prob(fixed_times * jnp.exp(steps))
    matters = wanted & (log_densities + steps >= log_densities[0] - 60) & jnp.isfinite(log_densities)
    terms = _gated(_log_density, matters, law, times * jnp.exp(steps)) + steps + leading(_TAIL_LOG_WEIGHTS, unit.ndim)
    return jax.nn.logsumexp(jnp.where(matters, terms, -jnp.inf), 0) + jnp.log(unit) + jnp.log(times)


def _cumulative_from_cdf(law: dist.Distribution, times: Array) -> Array:
    times = jnp.broadcast_to(times, jnp.broadcast_shapes(times.shape, law.batch_shape))
    end = getattr(law.support, "upper_bound", np.inf)
    inside = law.support(times) & (times < end)
    below = jnp.where(inside, _cdf(*lax.stop_gradient((law, times))), times >= end)
    far = (below > 0.999) & (end == np.inf) & inside
    # A cdf that has underflowed adds nothing to the gradient, and its own can overflow.
    in_body = inside & ~far & (below > epsilon() ** 2) & (below < 1)
    body = jnp.log1p(-jnp.where(in_body, _gated(_cdf, in_body, law, times), below))
    return -jnp.where(far, _log_upper_tail(law, times, far), body)


def cumulative_hazard(law: dist.Distribution, times: Numeric) -> Array:
    """-log P(T > t), for t ≥ 0."""
    law, times = quietly(law), real(times)
    if isinstance(law, dist.Exponential):
        return law.rate * times
    if isinstance(law, dist.Gompertz):
        return law.concentration * jnp.expm1(law.rate * times)
    positive = jnp.where(times > 0, times, 1.0)
    if isinstance(law, dist.Weibull):
        log_ratio = jnp.where(times > 0, jnp.log(positive / law.scale), 0.0)
        cumulative = jnp.exp(law.concentration * log_ratio)
    elif isinstance(law, dist.LogNormal):
        cumulative = -log_ndtr((law.loc - jnp.log(positive)) / law.scale)
    else:
        cumulative = _cumulative_from_cdf(law, positive)
    return jnp.where(times > 0, cumulative, 0.0)


def log_hazard(law: dist.Distribution, times: Numeric) -> Array:
    """The log of the hazard rate, for t > 0."""
    law, times = quietly(law), real(times)
    if isinstance(law, dist.Exponential):
        return jnp.log(real(law.rate)) + jnp.zeros_like(times)
    if isinstance(law, dist.Gompertz):
        return jnp.log(real(law.concentration * law.rate)) + law.rate * times
    if isinstance(law, dist.Weibull):
        return jnp.log(law.concentration / law.scale) + (law.concentration - 1) * jnp.log(times / law.scale)
    inside = law.support(times)
    possible = inside & jnp.isfinite(_log_density(*lax.stop_gradient((law, times))))
    return jnp.where(possible, _gated(_log_density, possible, law, times) + cumulative_hazard(law, times), -jnp.inf)


def inverse_cumulative_hazard(law: dist.Distribution, levels: Array) -> Array:
    law = quietly(law)
    if isinstance(law, dist.Exponential):
        return levels / law.rate
    if isinstance(law, dist.Gompertz):
        return jnp.log1p(levels / law.concentration) / law.rate
    if isinstance(law, dist.Weibull):
        return law.scale * jnp.exp(jnp.log(levels) / law.concentration)
    shape = jnp.broadcast_shapes(levels.shape, law.batch_shape)
    return jnp.exp(bisect(lambda u: ~(cumulative_hazard(law, jnp.exp(u)) < levels), -60.0, 60.0, shape, 42))


def quantile(law: dist.Distribution, levels: Array) -> Array:
    """The inverse cdf of a scalar law, differentiable in its parameters wherever its cdf is."""
    law = quietly(law)
    if not isinstance(law, dist.Gamma | dist.Beta | dist.StudentT):  # theirs need TensorFlow Probability
        try:
            return law.icdf(levels)
        except (NotImplementedError, ImportError):
            pass
    shape, into_support = jnp.broadcast_shapes(levels.shape, law.batch_shape), dist.biject_to(law.support)

    def solve() -> Array:
        found = bisect(lambda u: ~(_cdf(law, into_support(jnp.sinh(u))) < levels), -20.0, 20.0, shape, 56)
        return into_support(jnp.sinh(found))

    return implicit(lambda x: _cdf(law, x) - levels, solve, shape)


def take_batch(law: dist.Distribution, index: Array, size: Shape) -> dist.Distribution:
    """The members at `index` of a batch of scalar laws."""
    law = unwrapped(law)
    if not law.batch_shape:
        return law
    taken = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, size)[index] if jnp.ndim(leaf) else leaf, law)
    return replaced(taken, _batch_shape=index.shape)
