"""Finding a `Guide` by Newton's method. Only the derivatives are compiled; the small matrices stay on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import softmax

from crmpp.fit.smooth.guide import CORNERS, SIDES, Guide
from crmpp.infer.workers import Workers
from crmpp.models.curve import Curve, term_spreads
from crmpp.models.mixture import CurveInputs
from crmpp.models.regression import WHITE_SCALE
from crmpp.numerics.arrays import Host

_MIDDLES = CORNERS + SIDES / 2
_FLEXIBLE = int(np.abs(_MIDDLES - [0.9, 0.6]).sum(1).argmin())
_EVEN_SHARE = 0.02  # of the chances, so that no shape can trap a chain
_MOST_ITERATIONS = 100
_LONGEST_STEP = 2.0  # in log hazard
_CLOSE_ENOUGH = 0.5  # the square of a Newton step, in posterior standard deviations
_VALUES_AT_ONCE = 2**18

LogLikelihood = Callable[[Any, Array, Array], Array]  # of the data, the cells' weights and the site `beta`


def _derivatives(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """The gradient and Hessian of a sum with one term for each vector along the last axis of `point`."""
    gradient, linear = jax.linearize(jax.grad(function), point)
    return gradient, lax.map(lambda unit: linear(jnp.broadcast_to(unit, point.shape)), np.eye(point.shape[-1]))


@dataclass(frozen=True)
class _Differentiate:
    """In factors on the cells' weights, and in the coefficients. The log-likelihood is concave in each."""

    log_likelihood: LogLikelihood

    def __call__(self, shared: tuple[Any, Curve], point: tuple[Array, Array]) -> tuple[Any, Any]:
        (data, curve), (terms, beta) = shared, point
        weights = curve.weights(terms)
        in_cells = _derivatives(lambda at: self.log_likelihood(data, at * weights, beta), jnp.ones_like(weights))
        if not beta.size:
            return in_cells, None
        return in_cells, _derivatives(lambda at: self.log_likelihood(data, weights, at), beta)


@cache
def _cell_spreads(terms: int) -> Host:
    with jax.enable_x64(True):
        return np.array(jax.jit(jax.vmap(lambda shape: term_spreads(shape, terms)))(_MIDDLES))


def _in_terms(gradient: Host, information: Host, basis: Host) -> tuple[Host, Host]:
    """From factors on the cells' weights to the terms of their logarithm.

    A cell with fewer events than expected is more curved in its logarithm. That counts only where it exceeds noise.
    """
    shortfall = np.maximum(-gradient, 0)
    extra = shortfall**3 / (shortfall**2 + 2 * np.abs(information).sum(-1) + 1e-300)
    return gradient @ basis.T, basis @ (information + extra[..., None] * np.eye(basis.shape[1])) @ basis.T


def _newton(gradient: Host, precision: Host, basis: Host, unit: float = 1.0) -> tuple[Host, float]:
    """The step, cut back if it changes step · basis / unit too much, and the largest squared length of a whole one."""
    step = np.linalg.solve(precision, gradient[..., None])[..., 0]
    change = np.abs(step[..., None, :] @ basis).max(-1) / unit
    return step / np.maximum(1, change / _LONGEST_STEP), (step * gradient).sum(-1).max()


def _chances(information: Host, score: Host) -> Host:
    """The posterior of the cells of shapes, if the likelihood were normal."""
    size, log_evidence = score.shape[-1], np.zeros(len(SIDES))
    information, score = information.reshape(-1, size, size), score.reshape(-1, size)
    for cells in np.array_split(
        np.arange(len(SIDES)), min(len(SIDES), 1 + len(SIDES) * information.size // _VALUES_AT_ONCE)
    ):
        # Bordered by the score, the Cholesky factor ends in the whitened score.
        spreads, bordered = _cell_spreads(size)[cells, None], np.zeros((len(cells), len(score), size + 1, size + 1))
        bordered[..., :-1, :-1] = np.eye(size) + spreads[..., None] * information * spreads[..., None, :]
        bordered[..., -1, :-1], bordered[..., -1, -1] = spreads * score, 1e300
        lower = np.linalg.cholesky(bordered)[..., :-1]
        log_evidence[cells] = (lower[..., -1, :] ** 2 / 2 - np.log(np.diagonal(lower, 0, -2, -1))).sum((1, 2))
    return (1 - _EVEN_SHARE) * softmax(log_evidence + np.log(SIDES.prod(1))) + _EVEN_SHARE / len(SIDES)


def blank_guide(inputs: CurveInputs) -> Guide:
    curve, x = inputs.mixture.prior, inputs.regression.x
    terms, beta = (*curve.mean.shape[:-1], len(curve.basis)), (inputs.regression.causes, 0 if x is None else x.shape[1])
    return Guide(*map(np.zeros, ((*terms, terms[-1]), terms, beta, (*beta, beta[-1]), len(SIDES), len(SIDES), 2)))


def find_guide(log_likelihood: LogLikelihood, data: Any, inputs: CurveInputs, workers: Workers) -> Guide:
    """Steps in the curve and the coefficients by turns: for a flexible shape, and then for the likeliest."""
    curve, regression, cell = inputs.mixture.prior, inputs.regression, _FLEXIBLE
    shared, (_, terms, beta, root, *_) = workers.share((data, curve)), blank_guide(inputs)
    beta_precision = (WHITE_SCALE * regression.stretch) ** -2.0

    def derivatives(which: int) -> tuple[Host, Host]:
        found = workers.map(_Differentiate(log_likelihood), shared, (terms[None], beta[None]), workers.whole(1))
        return found[which][0][0], -np.moveaxis(found[which][1][0], 0, -1)

    for _ in range(2):
        term_precision = _cell_spreads(len(curve.basis))[cell] ** -2.0
        for _ in range(_MOST_ITERATIONS):
            gradient, information = _in_terms(*derivatives(0), curve.basis)
            score = gradient + (information @ terms[..., None])[..., 0]
            step, length = _newton(
                gradient - term_precision * terms, information + np.diag(term_precision), curve.basis
            )
            terms = terms + step
            if regression.x is not None:
                gradient, precision = derivatives(1)
                precision += beta_precision * np.eye(beta.shape[1])
                step, more = _newton(gradient - beta_precision * beta, precision, regression.x, regression.stretch)
                beta, length = beta + step, length + more
                root = np.linalg.inv(np.linalg.cholesky(precision)).swapaxes(1, 2)
            if length < _CLOSE_ENOUGH:
                break
        chances = _chances(information, score)
        cell = int(chances.argmax())
    return Guide(information, score, beta, root, chances, chances.cumsum(), _MIDDLES[cell])
