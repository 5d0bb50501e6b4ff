"""A rough posterior of the coefficients, which says how much an error in an integral would matter."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from crmpp.numerics.arrays import Host

_MOST_STEPS = 100
_MOST_HALVINGS = 60
_LARGEST_LOG = 150.0  # a value that no node has seen yet may have any risk; its square must stay finite


def tilt(volumes: Host, terms: Host, coefficients: Host) -> tuple[Host, float]:
    """Each node's share of ∫ exp(β·z), and the log of that integral."""
    with np.errstate(divide="ignore"):
        log_parts = np.log(volumes) + terms @ coefficients
    log_integral = float(logsumexp(log_parts))
    return np.exp(log_parts - log_integral), log_integral


def narrowed(root: Host, information: Host) -> Host:
    """The root of a covariance, narrowed wherever `information`, in the coordinates that it whitens, is over 1."""
    values, vectors = np.linalg.eigh(information)
    return root @ vectors / np.sqrt(np.maximum(values, 1.0))


class Pilot(NamedTuple):
    """For one type, `num_points` points with density ∝ exp(β·z), where β is about Normal(coefficients, root rootᵀ).

    Under that density the terms average `centre`.
    """

    num_points: float
    coefficients: Host
    root: Host
    centre: Host
    log_integral: float

    @classmethod
    def of(cls, count: float, coefficients: Host, root: Host, volumes: Host, terms: Host) -> Self:
        shares, log_integral = tilt(volumes, terms, coefficients)
        return cls(max(count, 1.0), coefficients, root, shares @ terms, log_integral)

    @classmethod
    def from_draws(cls, count: float, draws: Host, volumes: Host, terms: Host) -> Self:
        mean = draws.mean(0)
        root = np.linalg.qr((draws - mean) / np.sqrt(len(draws)), mode="r").T
        return cls.of(count, mean, np.pad(root, [(0, 0), (0, len(mean) - root.shape[1])]), volumes, terms)

    def density(self, terms: Host) -> Host:
        """The expected points for each unit of volume."""
        return self.num_points * np.exp(np.minimum(terms @ self.coefficients - self.log_integral, _LARGEST_LOG))

    def scores(self, terms: Host) -> Host:
        """How far one more point with these terms would move the log total and each coefficient, in s.d.s."""
        total = np.full((*terms.shape[:-1], 1), self.num_points**-0.5)
        return np.concatenate([total, (terms - self.centre) @ self.root], -1)

    def influence(self, terms: Host) -> Host:
        """The integrand whose errors move the posterior by as many s.d.s."""
        return self.density(terms)[..., None] * self.scores(terms)


def fit_pilot(at_points: Host, volumes: Host, terms: Host, prior_root: Host) -> Pilot:
    """The Laplace approximation of a Poisson regression, whose prior is Normal(0, prior_root prior_rootᵀ)."""
    origin = at_points.mean(0) if len(at_points) else np.average(terms, 0, volumes)
    white, count = (terms - origin) @ prior_root, len(at_points)

    def loss(mode: Host) -> float:
        return count * tilt(volumes, white, mode)[1] + mode @ mode / 2

    mode = np.zeros(len(prior_root))
    for _ in range(_MOST_STEPS):
        shares = tilt(volumes, white, mode)[0]
        mean = shares @ white
        deviations = white - mean
        information = count * (shares * deviations.T) @ deviations + np.eye(len(mode))
        gradient = count * mean + mode
        step, before = np.linalg.solve(information, gradient), loss(mode)
        if step @ gradient < 1e-6:
            break
        lengths = 0.5 ** np.arange(_MOST_HALVINGS)
        mode = mode - step * next((length for length in lengths if loss(mode - length * step) < before), 0.0)
    return Pilot.of(count, prior_root @ mode, narrowed(prior_root, information), volumes, terms)
