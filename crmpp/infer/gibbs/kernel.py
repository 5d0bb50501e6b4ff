"""The Gibbs sampler as an `MCMCKernel`."""

from collections.abc import Callable
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.infer.gibbs.scheme import MEASURE_PARTS, GibbsState, Scheme, Sizes
from crmpp.infer.target import Model, ModelKernel, Target
from crmpp.measures.measure import Measure
from crmpp.measures.sample import MeasureSite, intercept_measures
from crmpp.numerics.arrays import Shape, counted


class MixtureGibbs(ModelKernel):
    """The exact posterior of a program's kernel mixtures, by Proposition 2, with NUTS for its other sites.

    The program is the one that NUTS would run; `num_cells` and `num_jumps` in it are ignored. For a measure `mu`, the
    samples hold `mu_num_clusters` and its pieces: `mu_locations`, `mu_log_weights` and `mu_widths`. To replay those
    samples, as `Predictive` does, use this kernel's `model`: the program itself would draw `mu` from its prior.

    Args:
        max_clusters: Room for each measure's clusters. If it runs out, `overflow` is set and the weights become NaN.
        num_jumps: The length of the Ferguson-Klass series for the part of the measure that has no fixed location.
        max_events: Room for a site's events. It is needed only if counts or weights above 1 are traced by `jit`.
    """

    def __init__(
        self, model: Model, max_clusters: int = 96, num_jumps: int = 64, max_events: int | None = None
    ) -> None:
        super().__init__(model)
        self._sizes = Sizes(counted("max_clusters", max_clusters), counted("num_jumps", num_jumps), max_events)
        self._shapes: dict[str, tuple[Shape, list[Shape]]] = {}

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "diverging", "overflow"

    @property
    def model(self) -> Model:
        return self._replay

    def _replay(self, *args: Any, **kwargs: Any) -> Any:
        def recorded(site: MeasureSite) -> Measure:
            batch, shapes = self._shapes[site.name]
            parts = [
                numpyro.sample(
                    f"{site.name}_{part}", dist.Uniform().expand(shape).to_event(len(shape) - len(batch)).mask(False)
                )
                for part, shape in zip(MEASURE_PARTS, shapes, strict=True)
            ]
            return Measure(parts[0], parts[1], parts[2], site.event_dim)

        with intercept_measures(recorded):
            return self._model(*args, **kwargs)

    def _scheme(self, target: Target) -> Scheme:
        return Scheme(target, self._sizes, self._num_warmup)

    def start(self, key: Array, num_warmup: int, init_params: Any, target: Target) -> GibbsState:
        key, start_key = jax.random.split(key)
        state = self._scheme(target).start(start_key, init_params)
        for name, measure in state.z.measures.items():
            self._shapes[name] = measure.batch_shape, [getattr(measure, part).shape for part in MEASURE_PARTS]
        return state._replace(rng_key=key)

    def advance(self, state: GibbsState, target: Target) -> GibbsState:
        key, step_key = jax.random.split(state.rng_key)
        return self._scheme(target).step(step_key, state)._replace(rng_key=key)

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[[Any], Any]:
        return lambda draw: self._scheme(Target(self._model, model_args, model_kwargs)).sites(draw)
