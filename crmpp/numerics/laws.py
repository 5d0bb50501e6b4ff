"""Hazards and quantiles of any NumPyro distribution, accurate far into its upper tail."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr

from crmpp.numerics.arrays import Numeric, Shape, leading, real, replaced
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
        return law.cdf(values)
    except NotImplementedError:
        raise ValueError(f"{type(law).__name__} has no cdf in NumPyro, so it cannot serve as a base here.") from None


def _log_upper_tail(law: dist.Distribution, times: Array) -> Array:
    """log P(T > t), by integrating the density outwards in log time, in units of its local rate of decay."""
    decay = -jax.jvp(law.log_prob, (times,), (times,))[1] - 1
    unit = 1 / jnp.maximum(jax.lax.stop_gradient(decay), 0.5)
    steps = jnp.minimum(unit * leading(_TAIL_NODES, unit.ndim), 30.0)
    terms = law.log_prob(times * jnp.exp(steps)) + steps + leading(_TAIL_LOG_WEIGHTS, unit.ndim)
    return jax.nn.logsumexp(terms, 0) + jnp.log(unit * times)


def cumulative_hazard(law: dist.Distribution, times: Numeric) -> Array:
    """-log P(T > t), for t ≥ 0."""
    law, times = quietly(law), real(times)
    positive = jnp.where(times > 0, times, 1.0)
    if isinstance(law, dist.Exponential):
        return law.rate * times
    if isinstance(law, dist.Weibull):
        return jnp.where(times > 0, jnp.exp(law.concentration * jnp.log(positive / law.scale)), 0.0)
    if isinstance(law, dist.LogNormal):
        return jnp.where(times > 0, -log_ndtr((law.loc - jnp.log(positive)) / law.scale), 0.0)
    end = getattr(law.support, "upper_bound", np.inf)
    below = jnp.where(law.support(positive), _cdf(law, positive), positive > end)
    far = (below > 0.999) & (end == np.inf)
    tail = _log_upper_tail(law, jnp.broadcast_to(positive, far.shape))
    return jnp.where(times > 0, -jnp.where(far, tail, jnp.log1p(-jnp.where(far, 0.0, below))), 0.0)


def log_hazard(law: dist.Distribution, times: Numeric) -> Array:
    law, times = quietly(law), real(times)
    if isinstance(law, dist.Weibull):
        return jnp.log(law.concentration / law.scale) + (law.concentration - 1) * jnp.log(times / law.scale)
    return jnp.where(law.support(times), law.log_prob(times) + cumulative_hazard(law, times), -jnp.inf)


def inverse_cumulative_hazard(law: dist.Distribution, levels: Array) -> Array:
    law = quietly(law)
    if isinstance(law, dist.Exponential):
        return levels / law.rate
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
