"""One sweep: impute times, regroup the events, update the other sites by NUTS, and draw each measure afresh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from numpyro import handlers

from crmpp.infer.gibbs.clusters import AtomConditionals, CellConditionals, Conditionals, Events, Partition
from crmpp.infer.gibbs.program import Observed, Reading, event_capacity, read
from crmpp.infer.nuts import nuts_step, start_nuts
from crmpp.infer.target import Target, placeholder
from crmpp.levy import GammaProcess
from crmpp.likelihoods.mixture_hazard import MixtureHazard
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.sample import MeasureSite, intercept_measures, realise
from crmpp.numerics.arrays import real, replaced
from crmpp.numerics.loops import open_uniform

MEASURE_PARTS = ("locations", "log_weights", "widths")


class Sizes(NamedTuple):
    max_clusters: int = 96
    num_jumps: int = 64
    max_events: int | None = None


class Draw(NamedTuple):
    others: Array
    measures: dict[str, Measure]
    num_clusters: dict[str, Array]


class GibbsState(NamedTuple):
    z: Draw
    i: Array
    times: dict[str, Array]
    nuts: Any
    diverging: Array
    overflow: Array
    rng_key: Array | None = None


def _impute(key: Array, site: Observed, times: Array) -> Array:
    """A Metropolis step, from a uniform proposal, for each event that is only known to lie in an interval."""
    law, low = site.law, real(site.value)
    assert isinstance(law, MixtureHazard)
    share, uniform = open_uniform(key, (2, *times.shape))
    proposal = jnp.where(law.bracketed(low), low + share * (law.upper - low), low)
    new, old = (law.with_exact_times().log_likelihood(t) for t in (proposal, times))
    return jnp.where((jnp.log(uniform) < new - old) | ~jnp.isfinite(old), proposal, times)


def _depends(function: Callable[[Any], Array], argument: Any) -> bool:
    """Whether JAX can see any path from `argument` to the function's value."""
    seen = []
    probe = jax.custom_jvp(lambda x: x)

    @probe.defjvp
    def note(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        seen.append(True)
        return primals[0], tangents[0]

    jax.eval_shape(lambda: jax.jvp(lambda a: probe(function(a)), (argument,), (argument,)))
    return bool(seen)


class Scheme:
    def __init__(self, target: Target, sizes: Sizes, num_warmup: int) -> None:
        self.program, self.sizes, self.num_warmup = (target.model, target.args, target.kwargs), sizes, num_warmup
        self.placeholders = jax.tree.map(
            lambda shape: jnp.ones(shape.shape, shape.dtype), jax.eval_shape(self._prior_measures)
        )
        self.others = Target(lambda: read(*self.program, self.placeholders))

    def _prior_measures(self) -> dict[str, Measure]:
        found, (model, args, kwargs) = {}, self.program

        def keep(site: MeasureSite) -> Measure:
            found[site.name] = realise(site)
            return found[site.name]

        with intercept_measures(keep), handlers.seed(rng_seed=0), handlers.substitute(substitute_fn=placeholder):
            model(*args, **kwargs)
        return found

    def _read(self, others: Array, measures: dict[str, Measure]) -> Reading:
        with handlers.substitute(data=self.others.constrain(others, deterministic=False)):
            return read(*self.program, measures)

    def _events(self, reading: Reading, times: dict[str, Array]) -> tuple[dict[str, Events], Array]:
        events, overflow = {}, jnp.asarray(False)
        for name, site in reading.observed.items():
            capacity = event_capacity(site, self.sizes.max_events)
            counts = site.completed(times.get(name)).counts().astype(int)
            row = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=capacity)
            events[name] = Events(row, site.members()[0][row], jnp.arange(capacity) < counts.sum())
            overflow |= counts.sum() > capacity
        return events, overflow

    def _conditionals(
        self, reading: Reading, times: dict[str, Array], events: dict[str, Events]
    ) -> dict[str, Conditionals]:
        found: dict[str, Conditionals] = {}
        for name, site in reading.measures.items():
            observed = {key: each.completed(times.get(key)) for key, each in reading.of(name).items()}
            parts = site, self.placeholders[name].batch_shape, observed, events
            on_cells = not site.is_diffuse and site.num_jumps is None
            if isinstance(site.base, Cells) or (
                on_cells and isinstance(site.levy_along(site.cells().locations), GammaProcess)
            ):
                found[name] = CellConditionals(*parts)
            else:
                found[name] = AtomConditionals(*parts, self.sizes.max_clusters, self.sizes.num_jumps)
        return found

    def _check(self, reading: Reading, others: Array) -> None:
        if not reading.measures or not reading.observed:
            raise ValueError(
                "MixtureGibbs needs a model that calls sample_measure and observes a MixtureHazard, "
                "PanelCounts or PoissonProcess."
            )

        def rest(log_weights: dict[str, Array]) -> Array:
            measures = {name: replaced(each, log_weights=log_weights[name]) for name, each in self.placeholders.items()}

            def model() -> None:
                for name, site in read(*self.program, measures).observed.items():
                    numpyro.factor(f"_{name}", site.exposure(site.law.measure.locations).sum())

            return Target(model).potential(others)

        if _depends(rest, {name: each.log_weights for name, each in self.placeholders.items()}):
            raise ValueError(
                "MixtureGibbs needs each measure to enter the likelihood only as the measure of a "
                "MixtureHazard, PanelCounts or PoissonProcess. Use NUTS for this model."
            )

    def _finish(
        self, key: Array, others: Array, parts: dict[str, Conditionals], partitions: dict[str, Partition]
    ) -> Draw:
        measures = {
            name: parts[name].sample_measure(jax.random.fold_in(key, i), partitions[name])
            for i, name in enumerate(parts)
        }
        return Draw(others, measures, {name: (each.counts > 0).sum(-1) for name, each in partitions.items()})

    def start(self, key: Array, init_params: Any = None) -> GibbsState:
        keys = jax.random.split(key, 3)
        others = self.others.feasible_start(keys[0], init_params) if self.others.size else jnp.zeros(0)
        reading = self._read(others, self.placeholders)
        self._check(reading, others)
        times = {
            name: jnp.where(site.law.bracketed(site.value), (site.value + site.law.upper) / 2, real(site.value))
            for name, site in reading.observed.items()
            if isinstance(site.law, MixtureHazard) and site.law.upper is not None
        }
        parts = self._conditionals(reading, times, self._events(reading, times)[0])
        draw = self._finish(keys[1], others, parts, {name: part.initial(keys[2]) for name, part in parts.items()})
        nuts, no = start_nuts(others, self.num_warmup) if others.size else None, jnp.asarray(False)
        return GibbsState(draw, jnp.int32(0), times, nuts, no, no)

    def step(self, key: Array, state: GibbsState) -> GibbsState:
        impute_key, group_key, nuts_key, measure_key = jax.random.split(key, 4)
        reading, nuts, others = self._read(state.z.others, state.z.measures), state.nuts, state.z.others
        times = {
            name: _impute(jax.random.fold_in(impute_key, i), reading.observed[name], t)
            for i, (name, t) in enumerate(state.times.items())
        }
        events, overflow = self._events(reading, times)
        parts = self._conditionals(reading, times, events)
        partitions = {
            name: part.regroup(jax.random.fold_in(group_key, i), state.z.measures[name])
            for i, (name, part) in enumerate(parts.items())
        }
        for partition in partitions.values():
            overflow |= jnp.isnan(partition.counts).any()

        def collapsed() -> None:
            for name, part in self._conditionals(read(*self.program, self.placeholders), times, events).items():
                numpyro.factor(f"_{name}", part.log_marginal(partitions[name]))

        if nuts is not None:
            nuts = nuts_step(nuts_key, nuts, Target(collapsed).potential, self.num_warmup, 0.9)
            others = nuts.z
            parts = self._conditionals(self._read(others, self.placeholders), times, events)
        draw, overflow = self._finish(measure_key, others, parts, partitions), overflow | state.overflow
        spoilt = {
            name: replaced(m, log_weights=jnp.where(overflow, jnp.nan, m.log_weights))
            for name, m in draw.measures.items()
        }
        undefined = jnp.stack([jnp.isnan(m.log_weights).any() for m in draw.measures.values()]).any() & ~overflow
        diverging = undefined if nuts is None else undefined | nuts.diverging
        return GibbsState(draw._replace(measures=spoilt), state.i + 1, times, nuts, diverging, overflow)

    def sites(self, draw: Draw) -> dict[str, Array]:
        """A draw as NumPyro sites: the model's own, and each measure's pieces and number of clusters."""
        values = Target(lambda: read(*self.program, draw.measures)).constrain(draw.others)
        for name, measure in draw.measures.items():
            values |= {f"{name}_{part}": getattr(measure, part) for part in MEASURE_PARTS}
            values[f"{name}_num_clusters"] = draw.num_clusters[name]
        return values
