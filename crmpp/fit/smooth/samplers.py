"""The samplers of the default hazard. They work in a guide's coordinates, so their cost does not grow with events."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from crmpp.fit.smooth.guide import Guide
from crmpp.fit.smooth.pilot import blank_guide, find_guide
from crmpp.infer.chains import Record, Run, Sampler, Settings, dispersed, hamiltonian_stats, prepare_chains, run_chains
from crmpp.infer.hamiltonian import HamiltonianState, Tuning, as_uniform, hamiltonian_step, start_hamiltonian
from crmpp.infer.target import Model, Target
from crmpp.kernels.base import matmul
from crmpp.measures.measure import Measure
from crmpp.models.curve import Frame
from crmpp.models.mixture import Binned, CurveInputs, binned_model, hazard_model
from crmpp.numerics.arrays import Host, real, replaced

_UNIT_METRIC = Tuning(num_warmup=100, path_length=2.0, max_steps=64, target_accept_prob=0.88, is_standard=True)
_LEARNT_METRIC = Tuning(num_warmup=250, path_length=3.0, max_steps=128, target_accept_prob=0.8)
_SHAPE_NOISE = 5
_OVERSHOOT = 0.4  # past the coefficients' conditional mode, which offsets their correlation with the curve
_LONGEST_STEP = 0.5  # in log risk for one s.d. of a term


def _measure(weights: Array) -> Measure:
    """Tabulated kernels need no locations."""
    return Measure(jnp.zeros(weights.shape[-1]), jnp.log(weights))


class GuidedSampler(Sampler):
    """Its inputs are its data and a guide to them."""

    @staticmethod
    @abstractmethod
    def log_likelihood(data: Any, weights: Array, beta: Array) -> Array:
        """What the guide approximates. Frailties are left out."""


class _State(NamedTuple):
    hamiltonian: HamiltonianState
    frame: Frame

    @property
    def noise_size(self) -> int:
        return _SHAPE_NOISE + len(self.hamiltonian.z) + 2


@dataclass(frozen=True)
class _Joint(GuidedSampler):
    """HMC given the curve's shape, and then a Metropolis move of the shape that keeps the white coordinates."""

    model: Model
    tuning: Tuning

    @property
    def num_warmup(self) -> int:
        return self.tuning.num_warmup

    def _target(self, data: CurveInputs | Binned, frame: Frame) -> Target:
        mixture = data.mixture._replace(prior=replaced(data.mixture.prior, frame=frame))
        return Target(self.model, (replaced(data, mixture=mixture),))

    def start(self, key: Array, inputs: tuple[Any, Guide]) -> _State:
        frame = inputs[1].frame(inputs[1].likeliest)
        return _State(start_hamiltonian(dispersed(key, self._target(inputs[0], frame), False), self.tuning), frame)

    def step(self, key: Array, state: _State, inputs: tuple[Any, Guide]) -> tuple[_State, Record]:
        return self.advance(jax.random.normal(key, (state.noise_size,)), state, *inputs)

    def advance(self, noise: Array, state: _State, data: Any, guide: Guide) -> tuple[_State, Record]:
        target, uniforms = self._target(data, state.frame), as_uniform(noise[:_SHAPE_NOISE])

        def place(z: Array) -> Array:
            sites = target.unflatten(z)
            if "beta" not in sites:
                return z
            return target.flatten(sites | {"beta": guide.beta + (guide.root * sites["beta"][:, None]).sum(-1)})

        moved = hamiltonian_step(
            noise[_SHAPE_NOISE:], state.hamiltonian, lambda z: target.potential(place(z)), self.tuning
        )
        z, (shape, hastings) = place(moved.z), guide.propose_shape(state.frame.shape, uniforms)
        proposal = guide.frame(shape)
        moves = uniforms[-1] < hastings * jnp.exp(moved.potential - self._target(data, proposal).potential(z))
        frame = jax.tree.map(partial(jnp.where, moves), proposal, state.frame)
        sites = self._target(data, frame).constrain(z)
        sites = {name: value for name, value in sites.items() if name not in ("mu", "mu_base", "trend_base")}
        return _State(moved, frame), {"sites": sites, "stats": hamiltonian_stats(moved)}


@dataclass(frozen=True)
class OnRows(_Joint):
    """For any data. Every gradient passes over the rows."""

    model: Model = hazard_model
    tuning: Tuning = _LEARNT_METRIC

    @staticmethod
    def log_likelihood(data: CurveInputs, weights: Array, beta: Array) -> Array:
        log_risk = data.regression.linear_predictor(beta).ravel() if beta.size else None
        return data.rows.law(data.mixture.kernel, _measure(weights), log_risk).log_prob(data.rows.value).sum()


@dataclass(frozen=True)
class OnNodes(_Joint):
    """For exact and right-censored times without effects, which reduce to their events and exposure by node."""

    model: Model = binned_model
    tuning: Tuning = _UNIT_METRIC

    @staticmethod
    def log_likelihood(data: Binned, weights: Array, beta: Array) -> Array:
        return data.law(_measure(weights)).log_prob(data.counts).sum()


def _row_exposures(data: CurveInputs, weights: Array) -> Array:
    """Each row's expected events at log risk 0, shaped (cause, row)."""
    law = data.rows.law(data.mixture.kernel, _measure(weights), None)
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
    precision = (data.prior.coefficient_scale * regression.stretch) ** -2.0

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
    """For such times with covariates. Curve and coefficients take turns, so HMC never passes over the rows."""

    @property
    def num_warmup(self) -> int:
        return OnNodes().num_warmup

    @staticmethod
    def log_likelihood(data: tuple[CurveInputs, Binned], weights: Array, beta: Array) -> Array:
        at_events = (_events(data[0]) * data[0].regression.linear_predictor(beta)).sum()
        return at_events + OnNodes.log_likelihood(_given_coefficients(*data, beta), weights, beta)

    def start(self, key: Array, inputs: tuple[tuple[CurveInputs, Binned], Guide]) -> tuple[_State, Array]:
        (_, binned), guide = inputs
        return OnNodes().start(key, (binned, guide)), guide.beta

    def step(
        self, key: Array, state: tuple[_State, Array], inputs: tuple[tuple[CurveInputs, Binned], Guide]
    ) -> tuple[tuple[_State, Array], Record]:
        ((rows, binned), guide), (curve, beta) = inputs, state
        noise = jax.random.normal(key, (curve.noise_size + beta.size + len(beta),))
        for_curve, for_beta = noise[: curve.noise_size], noise[curve.noise_size :].reshape(len(beta), -1)
        curve, record = OnNodes().advance(for_curve, curve, _given_coefficients(rows, binned, beta), guide)
        beta = _update_coefficients(for_beta, beta, rows, jnp.exp(record["sites"]["_mixture"]), guide.root)
        return (curve, beta), record | {"sites": record["sites"] | {"beta": beta}}


def run_guided(
    sampler: GuidedSampler,
    data: Any,
    inputs: CurveInputs,
    settings: Settings,
    watch: Callable[[dict[str, Host]], Host],
) -> Run:
    prepare_chains(sampler, (data, blank_guide(inputs)), settings)
    return run_chains(
        sampler, (data, find_guide(sampler.log_likelihood, data, inputs, settings.workers)), settings, watch
    )
