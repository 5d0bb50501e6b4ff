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
from crmpp.measures.measure import Measure
from crmpp.models.curve import Frame
from crmpp.models.mixture import Binned, CurveInputs, binned_model, hazard_model
from crmpp.numerics.arrays import Host, real, replaced

_UNIT_METRIC = Tuning(num_warmup=100, path_length=2.0, max_steps=64, target_accept_prob=0.88, is_standard=True)
_LEARNT_METRIC = Tuning(num_warmup=250, path_length=3.0, max_steps=128, target_accept_prob=0.8)
_SHAPE_NOISE = 5


def tabulated_measure(weights: Array) -> Measure:
    """Tabulated kernels need no locations."""
    return Measure(jnp.zeros(weights.shape[-1]), jnp.log(weights))


class GuidedSampler(Sampler):
    """Its inputs are its data and a guide to them."""

    @staticmethod
    @abstractmethod
    def log_likelihood(data: Any, weights: Array, beta: Array) -> Array:
        """What the guide approximates. Frailties are left out."""


class GuidedState(NamedTuple):
    hamiltonian: HamiltonianState
    frame: Frame

    @property
    def noise_size(self) -> int:
        return _SHAPE_NOISE + self.hamiltonian.noise_size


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

    def start(self, key: Array, inputs: tuple[Any, Guide]) -> GuidedState:
        frame = inputs[1].frame(inputs[1].likeliest)
        return GuidedState(start_hamiltonian(dispersed(key, self._target(inputs[0], frame), False), self.tuning), frame)

    def step(self, key: Array, state: GuidedState, inputs: tuple[Any, Guide]) -> tuple[GuidedState, Record]:
        noise, (data, guide) = jax.random.normal(key, (state.noise_size,)), inputs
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
        return GuidedState(moved, frame), {"sites": sites, "stats": hamiltonian_stats(moved)}


@dataclass(frozen=True)
class OnRows(_Joint):
    """For any data. Every gradient passes over the rows."""

    model: Model = hazard_model
    tuning: Tuning = _LEARNT_METRIC

    @staticmethod
    def log_likelihood(data: CurveInputs, weights: Array, beta: Array) -> Array:
        log_risk = data.regression.linear_predictor(beta).ravel() if beta.size else None
        return data.rows.law(data.mixture.kernel, tabulated_measure(weights), log_risk).log_prob(data.rows.value).sum()


@dataclass(frozen=True)
class OnNodes(_Joint):
    """For exact and right-censored times with known risks, which reduce to their events and exposure by node."""

    model: Model = binned_model
    tuning: Tuning = _UNIT_METRIC

    @staticmethod
    def log_likelihood(data: Binned, weights: Array, beta: Array) -> Array:
        observations = data.observations(tabulated_measure(weights)).values()
        return real(sum(law.log_prob(value).sum() for law, value in observations))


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
