"""A normal approximation to the likelihood of a `Curve`, which tells its sampler where to look.

The samplers correct for the guide's errors, so those can cost speed but not accuracy.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crmpp.kernels.base import matmul
from crmpp.models.curve import QUANTILES, Frame, term_spreads
from crmpp.numerics.arrays import Host

# The square of shapes is cut into cells, each with its lowest corner and its sides.
_EDGES = np.interp(np.linspace(0, 1, 22), np.linspace(0, 1, len(QUANTILES)), QUANTILES), np.linspace(0, 1, 8) ** 0.7
CORNERS = np.stack(np.meshgrid(*(edges[:-1] for edges in _EDGES)), -1).reshape(-1, 2)
SIDES = np.stack(np.meshgrid(*map(np.diff, _EDGES)), -1).reshape(-1, 2)
_LOCAL_SHARE = 0.25


class Guide(NamedTuple):
    """Each group's log-likelihood is near score · terms - terms · information · terms / 2.

    Given the curve, the site `beta` is near Normal(beta, root rootᵀ). `chances` has the probability of each cell of
    shapes, and `likeliest` the middle of the best.
    """

    information: Host
    score: Host
    beta: Host
    root: Host
    chances: Host
    cumulative_chances: Host
    likeliest: Host

    def frame(self, shape: Array | Host) -> Frame:
        """The coordinates in which the terms' posterior, given `shape`, is nearly standard normal."""
        spreads = term_spreads(shape, self.score.shape[-1])
        eye = jnp.broadcast_to(np.eye(len(spreads)), self.information.shape)
        lower = lax.linalg.cholesky(eye + spreads[:, None] * self.information * spreads, symmetrize_input=False)
        factor = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True, transpose_a=True)
        offset = matmul((spreads * self.score)[..., None, :], factor)[..., 0, :]
        return Frame(jnp.asarray(shape), spreads, offset, factor, jnp.log((factor * eye).sum(-1)).sum())

    def propose_shape(self, shape: Array, uniforms: Array) -> tuple[Array, Array]:
        """A new shape, from four uniforms, and the Hastings ratio.

        Most are drawn by the chances. The rest are steps of random length, for posteriors narrower than a cell.
        """
        stepped = shape + (uniforms[1:3] - 0.5) * np.array([0.3, 1.0]) * 100.0 ** -uniforms[0]
        cell = jnp.argmax(self.cumulative_chances > uniforms[0])
        drawn = jnp.asarray(CORNERS)[cell] + jnp.asarray(SIDES)[cell] * uniforms[1:3]
        row, column = ((edges[1:-1] <= value).sum() for edges, value in zip(_EDGES, shape, strict=True))
        density = jnp.asarray(self.chances / SIDES.prod(1))
        hastings = density[column * (len(_EDGES[0]) - 1) + row] / density[cell]
        is_local = uniforms[3] < _LOCAL_SHARE
        return jnp.where(is_local, 1 - jnp.abs(1 - jnp.abs(stepped)), drawn), jnp.where(is_local, 1.0, hastings)
