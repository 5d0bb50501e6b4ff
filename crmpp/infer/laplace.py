"""The Laplace approximation, from batches of log densities alone, so that no derivative has to be compiled."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host

MOST_DIMENSIONS = 64
_ITERATIONS = 40
_STENCIL = 0.5  # in posterior standard deviations
_STEP_SHARES = 2.0 ** -np.arange(-1, 7)


class Laplace(NamedTuple):
    """Normal(mode, factor factorᵀ)."""

    mode: Host
    factor: Host


def _derivatives(log_density: Callable[[Host], Host], frame: Laplace) -> tuple[float, Host, Host]:
    """The value, gradient and negative Hessian, in the coordinates that `frame` whitens."""
    size = len(frame.mode)
    first, second = np.triu_indices(size, 1)
    offsets = _STENCIL * np.concatenate([np.eye(size), np.eye(size)[first] + np.eye(size)[second]])
    values = log_density(frame.mode + np.concatenate([np.zeros((1, size)), offsets, -offsets]) @ frame.factor.T)
    forward, backward = np.split(values[1:], 2)
    with np.errstate(invalid="ignore"):
        bend = (2 * values[0] - forward - backward) / _STENCIL**2
        curvature = np.diag(bend[:size])
        curvature[first, second] = curvature[second, first] = (bend[size:] - bend[first] - bend[second]) / 2
        return values[0], (forward - backward)[:size] / (2 * _STENCIL), curvature


def fit_laplace(log_density: Callable[[Host], Host], start: Host, scale: float) -> Laplace:
    """Damped Newton steps from `start`, where `scale` is a first guess at the posterior's spread.

    Samplers correct whatever error is left, so after a bounded effort the best frame so far is returned.
    """
    frame = Laplace(start, scale * np.eye(len(start)))
    for _ in range(_ITERATIONS):
        value, gradient, curvature = _derivatives(log_density, frame)
        if not np.isfinite(value):
            raise ValueError(
                "The model gives the data zero probability. Check that the prior's base covers every time."
            )
        if not np.isfinite(curvature).all():
            frame = frame._replace(factor=frame.factor / 4)
            continue
        eigenvalues, vectors = np.linalg.eigh(curvature)
        root = (vectors / np.sqrt(np.maximum(np.abs(eigenvalues), 0.01))) @ vectors.T
        step, factor = root @ gradient, frame.factor @ root
        if step @ step < 1:
            frame = Laplace(frame.mode + factor @ step, factor)
            if step @ step < 0.1 and np.abs(np.log(np.abs(eigenvalues) + 1e-9)).max() < 1.5:
                break
            continue
        trials = frame.mode + _STEP_SHARES[:, None] * (factor @ step)
        values = log_density(trials)
        frame = Laplace(trials[values.argmax()], factor) if values.max() > value else Laplace(frame.mode, factor / 4)
    return frame
