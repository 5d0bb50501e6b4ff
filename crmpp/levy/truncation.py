"""What a Ferguson-Klass series leaves out, and how long it needs to be."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crmpp.levy.base import Levy
from crmpp.numerics.arrays import Numeric, is_traced, leading, positive, real
from crmpp.numerics.panels import Panels, knots_around_peak
from crmpp.numerics.special import log_gamma_density

MOST_JUMPS = 2**24


@jax.jit
def _log_expected_moments(levy: Levy, num_jumps: Array) -> Array:
    """log E m, log E m² and log E s², for the mean m and variance s² of the sum below the last jump that is kept."""
    shape = jnp.broadcast_shapes(levy.batch_shape, num_jumps.shape)
    of_mean, of_variance = (leading(np.array(powers), len(shape)) for powers in ([1.0, 2, 0], [0.0, 0, 1]))

    def log_integrand(log_xi: Array) -> Array:
        log_mean, log_variance = jnp.maximum(jnp.stack(levy.log_moments_below(levy.inverse_log_tail(log_xi))), -1e30)
        return log_gamma_density(log_xi, num_jumps) + of_mean * log_mean + of_variance * log_variance

    start = jnp.broadcast_to(jnp.log(num_jumps), (3, *shape))
    return Panels(log_integrand, knots_around_peak(log_integrand, start)).log_total


def remainder_moments(levy: Levy, num_jumps: Numeric) -> tuple[Array, Array]:
    """The mean and variance of the sum of all jumps after the largest `num_jumps`."""
    mean, mean_square, inner_variance = jnp.exp(_log_expected_moments(levy, real(positive("num_jumps", num_jumps))))
    return mean, inner_variance + jnp.where(jnp.isinf(mean), jnp.inf, jnp.maximum(mean_square - mean**2, 0.0))


def choose_num_jumps(levy: Levy, tolerance: float) -> int:
    """The fewest jumps for which the total's root-mean-square error is at most `tolerance`, for a whole batch.

    The error is what is left once the remainder is replaced by its mean given the last jump, as `sample_measure` does.
    """
    if is_traced(levy, tolerance):
        raise ValueError(
            "choose_num_jumps fixes an array's shape, so call it outside the model, with the largest "
            "mass and discount that the prior makes plausible."
        )
    log_variance = 2 * np.log(positive("tolerance", tolerance))

    def enough(num_jumps: int) -> bool:
        return bool((_log_expected_moments(levy, real(num_jumps))[2] <= log_variance).all())

    low, high = 0, 1
    while not enough(high):
        if high >= MOST_JUMPS:
            raise ValueError(f"A tolerance of {tolerance} needs over {MOST_JUMPS} jumps. Raise it, or use cells.")
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
