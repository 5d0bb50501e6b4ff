"""The sampler of `fit_hazard` for many rows with covariates, which does its O(rows) work once an iteration.

Given the coefficients, the rows reduce to each cell's exposure, and HMC updates the measure at a cost that does not
depend on their number. Given the measure, the coefficients have a nearly normal law, and take one Newton-Metropolis
step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from crmpp.infer.chains import Record, Sampler, dispersed, hamiltonian_stats
from crmpp.infer.hamiltonian import HamiltonianState, Tuning, hamiltonian_step, start_hamiltonian
from crmpp.infer.target import Target
from crmpp.kernels.base import matmul
from crmpp.measures.measure import Measure
from crmpp.models.mixture import Binned, HazardInputs, binned_model
from crmpp.numerics.arrays import real

_CLIMBING_STEPS = 30  # warm-up iterations that only climb, because Metropolis would reject long Newton steps
_LONGEST_STEP = 0.5  # in log risk for one s.d. of a term


def row_exposures(inputs: HazardInputs, weights: Array) -> Array:
    """Each row's expected events at log risk 0, shaped (cause, row)."""
    measure = Measure(jnp.zeros(weights.shape[-1]), jnp.zeros_like(weights))
    law = inputs.rows.law(inputs.mixture.kernel, measure, None)
    return law.exposures(inputs.rows.value, law.pieces._replace(weights=weights)).reshape(inputs.regression.causes, -1)


def cell_exposures(inputs: HazardInputs, shape: tuple[int, ...], risk: Array | float) -> Array:
    """Each cell's expected events per unit of weight: the transpose of the linear map `row_exposures`."""
    return jax.grad(lambda weights: (risk * row_exposures(inputs, weights)).sum())(jnp.ones(shape))


class _State(NamedTuple):
    measure: HamiltonianState
    beta: Array
    root: Array  # of the coefficients' conditional covariance, for each cause


@dataclass(frozen=True)
class Alternating(Sampler):
    tuning: Tuning

    @property
    def num_warmup(self) -> int:
        return self.tuning.num_warmup

    def start(self, key: Array, inputs: tuple[HazardInputs, Binned]) -> _State:
        causes, terms = inputs[0].regression.coefficient_prior(1.0).event_shape
        z = dispersed(key, Target(binned_model, inputs[1:]), False)
        return _State(start_hamiltonian(z, self.tuning), jnp.zeros((causes, terms)), jnp.zeros((causes, terms, terms)))

    def _update_coefficients(
        self, key: Array, state: _State, inputs: HazardInputs, weights: Array
    ) -> tuple[Array, Array]:
        regression, iteration = inputs.regression, state.measure.i
        x, exposures = real(regression.x) / regression.stretch, row_exposures(inputs, weights)
        events = real(inputs.rows.weights * inputs.rows.event).reshape(exposures.shape)
        precision = (inputs.prior.coefficient_scale * regression.stretch) ** -2.0

        def refreshed() -> Array:
            expected = exposures * jnp.exp(regression.linear_predictor(state.beta))
            information = matmul(x * expected[:, None], x.swapaxes(1, 2)) + precision * jnp.eye(x.shape[1])
            return jnp.linalg.inv(jnp.linalg.cholesky(information)).swapaxes(1, 2)

        root = lax.cond(iteration < self.num_warmup // 2, refreshed, lambda: state.root)

        def newton(beta: Array) -> tuple[Array, Array]:
            """The log density by cause, and the Newton step in whitened coordinates."""
            log_risk = regression.linear_predictor(beta)
            expected = exposures * jnp.exp(log_risk)
            gradient = matmul(x, (events - expected)[..., None])[..., 0] - precision * beta
            step = (root * gradient[..., None]).sum(1)
            length = jnp.abs((root * step[:, None]).sum(-1)).max(1, keepdims=True) / regression.stretch
            log_density = (events * log_risk - expected).sum(1) - precision * (beta**2).sum(1) / 2
            return log_density, step / jnp.maximum(1.0, length / _LONGEST_STEP)

        normals = jax.random.normal(key, (len(root), x.shape[1] + 1))
        noise, climbing = normals[:, 1:], iteration < _CLIMBING_STEPS
        old, step = newton(state.beta)
        move = jnp.where(climbing, step * jax.scipy.special.ndtr(normals[:, :1]), step + noise)
        proposal = state.beta + (root * move[:, None]).sum(-1)
        new, back = newton(proposal)
        correction = ((noise**2).sum(1) - ((move + back) ** 2).sum(1)) / 2 - jax.scipy.special.log_ndtr(normals[:, 0])
        moves = new - old + jnp.where(climbing, 0.0, correction) > 0
        return jnp.where(moves[:, None], proposal, state.beta), root

    def step(self, key: Array, state: _State, inputs: tuple[HazardInputs, Binned]) -> tuple[_State, Record]:
        (rows, binned), (measure_key, beta_key) = inputs, jax.random.split(key)
        exposure = cell_exposures(rows, binned.scales.mean.shape, jnp.exp(rows.regression.linear_predictor(state.beta)))
        target = Target(binned_model, (binned._replace(exposure=exposure),))
        measure = hamiltonian_step(measure_key, state.measure, target.potential, self.tuning)
        sites = target.constrain(measure.z)
        beta, root = self._update_coefficients(beta_key, state, rows, jnp.exp(sites["_mixture"]))
        return _State(measure, beta, root), {"sites": sites | {"beta": beta}, "stats": hamiltonian_stats(measure)}
