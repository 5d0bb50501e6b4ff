"""The default hazard with covariates and many events, whose O(rows) work is done once an iteration."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from crmpp.fit.smooth.guide import Guide
from crmpp.fit.smooth.samplers import GuidedSampler, GuidedState, OnNodes, tabulated_measure
from crmpp.infer.chains import Record
from crmpp.infer.hamiltonian import as_uniform
from crmpp.kernels.base import matmul
from crmpp.models.mixture import Binned, CurveInputs
from crmpp.numerics.arrays import real, replaced

_OVERSHOOT = 0.4  # past the coefficients' conditional mode, which offsets their correlation with the curve
_LONGEST_STEP = 0.5  # in log risk for one s.d. of a term


def _row_exposures(data: CurveInputs, weights: Array) -> Array:
    """Each row's expected events at log risk 0, shaped (cause, row)."""
    law = data.rows.law(data.mixture.kernel, tabulated_measure(weights), None)
    return law.exposures(data.rows.value, law.pieces._replace(weights=weights)).reshape(data.regression.causes, -1)


def _given_coefficients(data: CurveInputs, binned: Binned, beta: Array) -> Binned:
    """The cells' exposures come from the transpose of the linear map `_row_exposures`."""
    risk, ones = jnp.exp(data.regression.linear_predictor(beta)), jnp.ones(binned.exposure.shape)
    return replaced(binned, exposure=jax.grad(lambda weights: (risk * _row_exposures(data, weights)).sum())(ones))


def _events(data: CurveInputs) -> Array:
    return real(data.rows.weights * data.rows.event).reshape(data.regression.causes, -1)


def _update_coefficients(normals: Array, beta: Array, data: CurveInputs, weights: Array, root: Array) -> Array:
    """One Newton-Metropolis step for each cause, since the coefficients are nearly normal given the measure."""
    regression, exposures, events = data.regression, _row_exposures(data, weights), _events(data)
    precision = (5.0 * regression.stretch) ** -2.0

    def newton(beta: Array) -> tuple[Array, Array]:
        """The log density by cause, and the Newton step in whitened coordinates."""
        log_risk = regression.linear_predictor(beta)
        expected = exposures * jnp.exp(log_risk)
        gradient = matmul(regression.x, (events - expected)[..., None])[..., 0] / regression.stretch - precision * beta
        step = (root * gradient[..., None]).sum(1)
        length = jnp.abs((root * step[:, None]).sum(-1)).max(1, keepdims=True) / regression.stretch
        log_density = (events * log_risk - expected).sum(1) - precision * (beta**2).sum(1) / 2
        return log_density, step / jnp.maximum(1.0, length / _LONGEST_STEP)

    (old, step), noise = newton(beta), normals[:, 1:]
    pull, variance = 1 + _OVERSHOOT, 1 - _OVERSHOOT**2
    move = pull * step + variance**0.5 * noise
    proposal = beta + (root * move[:, None]).sum(-1)
    new, back = newton(proposal)
    log_ratio = new - old + (noise**2 - (move + pull * back) ** 2 / variance).sum(1) / 2
    return jnp.where((as_uniform(normals[:, 0]) < jnp.exp(log_ratio))[:, None], proposal, beta)


@dataclass(frozen=True)
class Alternating(GuidedSampler):
    """`OnNodes` given the coefficients, and then the coefficients given the measure."""

    @property
    def num_warmup(self) -> int:
        return OnNodes().num_warmup

    @staticmethod
    def log_likelihood(data: tuple[CurveInputs, Binned], weights: Array, beta: Array) -> Array:
        at_events = (_events(data[0]) * data[0].regression.linear_predictor(beta)).sum()
        return at_events + OnNodes.log_likelihood(_given_coefficients(*data, beta), weights, beta)

    def start(self, key: Array, inputs: tuple[tuple[CurveInputs, Binned], Guide]) -> tuple[GuidedState, Array]:
        (_, binned), guide = inputs
        return OnNodes().start(key, (binned, guide)), guide.beta

    def step(
        self, key: Array, state: tuple[GuidedState, Array], inputs: tuple[tuple[CurveInputs, Binned], Guide]
    ) -> tuple[tuple[GuidedState, Array], Record]:
        ((rows, binned), guide), (curve, beta) = inputs, state
        noise = jax.random.normal(key, (curve.noise_size + beta.size + len(beta),))
        for_curve, for_beta = noise[: curve.noise_size], noise[curve.noise_size :].reshape(len(beta), -1)
        curve, record = OnNodes().advance(for_curve, curve, _given_coefficients(rows, binned, beta), guide)
        beta = _update_coefficients(for_beta, beta, rows, jnp.exp(record["sites"]["_mixture"]), guide.root)
        return (curve, beta), record | {"sites": record["sites"] | {"beta": beta}}
