"""Running chains for the one-call fits: compiled once for each model and shape, with progress and extension."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crmpp.infer.diagnostics import has_converged
from crmpp.infer.gibbs.scheme import Scheme, Sizes
from crmpp.infer.hamiltonian import Tuning, hamiltonian_step, start_hamiltonian
from crmpp.infer.laplace import Laplace
from crmpp.infer.nuts import nuts_step, start_nuts
from crmpp.infer.target import NO_START, Model, Target
from crmpp.infer.workers import Batching, Workers, as_key, key_data, progress_bar
from crmpp.numerics.arrays import Host

MOST_THINNING = 8
_MOST_HALVINGS = 3
_MOST_RESTARTS = 10
_BUFFER = 100
_SECONDS_PER_CALL = 0.3
_CHAIN_STREAM = 1

Record = dict[str, dict[str, Any]]  # "sites" and "stats"


class Run(NamedTuple):
    """Draws shaped (chain, draw, ...), and what a fit should record about how they were made."""

    sites: dict[str, Host]
    stats: dict[str, Host]
    notes: dict[str, Any]


class Settings(NamedTuple):
    chains: int
    draws: int
    seed: int
    workers: Workers


class Sampler(ABC):
    """One chain's pure functions. Equal samplers share compiled code, so subclasses are frozen dataclasses."""

    @property
    @abstractmethod
    def num_warmup(self) -> int: ...

    @abstractmethod
    def start(self, key: Array, inputs: Any) -> Any: ...

    @abstractmethod
    def step(self, key: Array, state: Any, inputs: Any) -> tuple[Any, Record]: ...

    def lacks_density(self, records: Record) -> Host:
        """Which of the records, shaped (chain, iteration), are of a point where the density is NaN or 0."""
        stats = records["stats"]
        return ~np.isfinite(stats["energy"]) if "energy" in stats else np.zeros_like(stats["diverging"])


def hamiltonian_stats(state: Any) -> dict[str, Array]:
    return {
        "diverging": state.diverging,
        "energy": state.energy,
        "acceptance_rate": state.accept_prob,
        "n_steps": state.num_steps,
    }


def dispersed(key: Array, target: Target, from_prior: bool) -> Array:
    """A starting point. The built-in models are scaled so that 0 is a good one."""
    centre = target.prior_median(key) if from_prior else 0.0
    return centre + jax.random.uniform(key, (target.size,), minval=-0.5, maxval=0.5)


@dataclass(frozen=True)
class Hamiltonian(Sampler):
    """`JitteredHMC` on `model(inputs)`."""

    model: Model
    tuning: Tuning
    unrecorded: tuple[str, ...] = ()

    @property
    def num_warmup(self) -> int:
        return self.tuning.num_warmup

    def start(self, key: Array, inputs: Any) -> Any:
        return start_hamiltonian(dispersed(key, Target(self.model, (inputs,)), False), self.tuning)

    def step(self, key: Array, state: Any, inputs: Any) -> tuple[Any, Record]:
        target = Target(self.model, (inputs,))
        state = hamiltonian_step(jax.random.normal(key, (state.noise_size,)), state, target.potential, self.tuning)
        sites = {name: value for name, value in target.constrain(state.z).items() if name not in self.unrecorded}
        return state, {"sites": sites, "stats": hamiltonian_stats(state)}


@dataclass(frozen=True)
class NoUTurn(Sampler):
    """NumPyro's NUTS on `model(inputs[0])`, in the coordinates that the Laplace fit `inputs[1]` whitens, if any."""

    model: Model
    warmup: int
    accept_prob: float
    from_prior: bool

    @property
    def num_warmup(self) -> int:
        return self.warmup

    def start(self, key: Array, inputs: tuple[Any, Laplace | None]) -> Any:
        target = Target(self.model, inputs[:1])
        return start_nuts(dispersed(key, target, self.from_prior and inputs[1] is None), self.warmup)

    def step(self, key: Array, state: Any, inputs: tuple[Any, Laplace | None]) -> tuple[Any, Record]:
        target, frame = Target(self.model, inputs[:1]), inputs[1]

        def place(z: Array) -> Array:
            return z if frame is None else frame.mode + frame.factor @ z

        state = nuts_step(key, state, lambda z: target.potential(place(z)), self.warmup, self.accept_prob)
        return state, {"sites": target.constrain(place(state.z)), "stats": hamiltonian_stats(state)}


@dataclass(frozen=True)
class Gibbs(Sampler):
    """`MixtureGibbs` on `model(inputs)`."""

    model: Model
    warmup: int
    sizes: Sizes

    @property
    def num_warmup(self) -> int:
        return self.warmup

    def start(self, key: Array, inputs: Any) -> Any:
        return Scheme(Target(self.model, (inputs,)), self.sizes, self.warmup).start(key)

    def step(self, key: Array, state: Any, inputs: Any) -> tuple[Any, Record]:
        scheme = Scheme(Target(self.model, (inputs,)), self.sizes, self.warmup)
        state = scheme.step(key, state)
        return state, {
            "sites": scheme.sites(state.z),
            "stats": {"diverging": state.diverging, "overflow": state.overflow},
        }

    def lacks_density(self, records: Record) -> Host:
        overflow = records["stats"]["overflow"]
        weights = [values for name, values in records["sites"].items() if name.endswith("_log_weights")]
        return np.any([np.isnan(each).reshape(*overflow.shape, -1).any(-1) for each in weights], 0) & ~overflow


@dataclass(frozen=True)
class _Start:
    sampler: Sampler

    def __call__(self, inputs: Any, key: Array) -> Any:
        return self.sampler.start(as_key(key), inputs)


@dataclass(frozen=True)
class _Advance:
    sampler: Sampler

    def __call__(self, shared: tuple[Any, Array], chain: tuple[Array, Any]) -> tuple[Any, Record]:
        (inputs, (first, count)), (key, state) = shared, chain
        # Traced once, both to learn the shapes of a record and to run. Philox keys need only differ, not be hashed.
        step = jax.jit(
            lambda index, state: self.sampler.step(as_key(key + (first + index).astype(key.dtype)), state, inputs)
        )
        shapes = step.eval_shape(count, state)[1]

        def advance(index: Array, carry: tuple[Any, Record]) -> tuple[Any, Record]:
            state, record = step(index, carry[0])
            return state, jax.tree.map(lambda buffer, value: buffer.at[index].set(value), carry[1], record)

        buffers = jax.tree.map(lambda shape: jnp.zeros((_BUFFER, *shape.shape), shape.dtype), shapes)
        return lax.fori_loop(jnp.zeros_like(count), count, advance, (state, buffers))


def _batching(settings: Settings) -> Batching:
    """A CPU's chains run one to a thread, and an accelerator's all at once."""
    workers = settings.workers
    return workers.whole(1 if workers.on_cpu and workers.mesh is None else settings.chains)


def prepare_chains(sampler: Sampler, inputs: Any, settings: Settings) -> None:
    """Start compiling, on a spare core, for inputs that will have the shapes of these."""
    workers, keys, batching = settings.workers, key_data(0, 0, 1), _batching(settings)
    inputs, span = workers.share((inputs, np.zeros(2, np.int32)))
    states = workers.blank_result(_Start(sampler), inputs, keys)
    workers.prepare(_Advance(sampler), (inputs, span), (keys, states), batching)
    workers.finish_tracing()  # other Python work would only hold up this, the longest compilation


class _Chains:
    def __init__(self, sampler: Sampler, inputs: Any, settings: Settings) -> None:
        self.sampler, self.workers, self.inputs = sampler, settings.workers, settings.workers.share(inputs)
        self.keys, self.done, self.pace = key_data(settings.seed, _CHAIN_STREAM, settings.chains), 0, 4
        self.divergences = self.restarts = 0
        self.batching = _batching(settings)
        self.states = self.workers.map(_Start(sampler), self.inputs, self.keys, self.batching)

    def _restart(self, stuck: Host) -> None:
        """Start the `stuck` chains from other random points."""
        if self.restarts == _MOST_RESTARTS:
            raise ValueError(NO_START)
        self.restarts += 1
        self.keys[stuck] = np.random.default_rng(self.keys.ravel()).integers(2**32, size=(stuck.sum(), 2))
        self.states = self.workers.map(_Start(self.sampler), self.inputs, self.keys, self.batching)

    def halve_steps(self) -> None:
        def halved(path: Any, leaf: Host) -> Host:
            return leaf / 2 if getattr(path[-1], "name", "") == "step_size" else leaf

        self.states, self.divergences = jax.tree.map_with_path(halved, self.states), 0

    def run(self, iterations: int, keep_every: int, description: str) -> list[Record]:
        """Advance in calls short enough for Ctrl-C. The draws do not depend on where the calls are cut."""
        kept, end = [], self.done + iterations
        with progress_bar(self.workers.progress, iterations, description) as bar:
            while self.done < end:
                count, began = min(self.pace, end - self.done), time.perf_counter()
                shared = self.inputs, self.workers.share(np.array([self.done, count], np.int32))
                self.states, records = self.workers.map(
                    _Advance(self.sampler), shared, (self.keys, self.states), self.batching
                )
                if not self.done and (stuck := self.sampler.lacks_density(records)[:, :count].all(1)).any():
                    self._restart(stuck)
                    continue
                if keep_every:
                    self.divergences += int(records["stats"]["diverging"][:, :count].sum())
                    wanted = np.flatnonzero((end - 1 - self.done - np.arange(count)) % keep_every == 0)
                    kept.append(jax.tree.map(lambda leaf, wanted=wanted: leaf[:, wanted], records))
                # Processes must agree on every call, so they cannot go by their own clocks.
                speed = count / (time.perf_counter() - began) if jax.process_count() == 1 else _BUFFER
                self.done, self.pace = self.done + count, int(np.clip(speed * _SECONDS_PER_CALL, 1, _BUFFER))
                bar.update(count)
        return kept


def run_chains(sampler: Sampler, inputs: Any, settings: Settings, watch: Callable[[dict[str, Host]], Host]) -> Run:
    """Warm up and sample, and then mend what can be mended, within bounds.

    Divergences make the chains sample afresh with half the step size. While the columns that `watch` makes of the
    sites have not converged, the chains run for as long again and keep every other draw.
    """
    chains = _Chains(sampler, inputs, settings)
    chains.run(sampler.num_warmup, 0, "warming up")
    parts, thinning, halvings = chains.run(settings.draws, 1, "sampling"), 1, 0
    while True:
        if chains.divergences and halvings < _MOST_HALVINGS:
            chains.halve_steps()
            parts = chains.run(settings.draws * thinning, thinning, "sampling with smaller steps")
            halvings += 1
            continue
        record = jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *parts)
        overflowed = bool(np.any(record["stats"].get("overflow", False)))  # the caller starts again with more room
        converged = not overflowed and has_converged(watch(record["sites"]))
        if converged or overflowed or thinning == MOST_THINNING:
            notes = {"thinning": thinning, "step_halvings": halvings, "divergences": chains.divergences}
            return Run(record["sites"], record["stats"], notes | {"converged": converged})
        parts = [jax.tree.map(lambda leaf: leaf[:, settings.draws % 2 + 1 :: 2], record)]
        thinning *= 2
        parts += chains.run((settings.draws + 1) // 2 * thinning, thinning, "sampling further")
