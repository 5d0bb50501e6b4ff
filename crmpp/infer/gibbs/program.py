"""Reading a NumPyro program as a multiplicative intensity model: its measures, and the sites that observe them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.primitives import Messenger

from crmpp.infer.target import Model
from crmpp.kernels.base import Pieces
from crmpp.likelihoods.intensity import IntensityLaw
from crmpp.likelihoods.mixture_hazard import MixtureHazard
from crmpp.measures.measure import Measure
from crmpp.measures.sample import MeasureSite, intercept_measures
from crmpp.numerics.arrays import Numeric, Shape, real, tiny
from crmpp.numerics.distribution import check_counted_once, whole_sample_law
from crmpp.numerics.laws import unwrapped


class Observed(NamedTuple):
    """One observed site. Its rows are flattened, and matrices have the pieces along their last axis."""

    law: IntensityLaw
    value: Array

    @property
    def is_bracketed(self) -> bool:
        return isinstance(self.law, MixtureHazard) and self.law.upper is not None

    def completed(self, times: Array | None) -> "Observed":
        """The site with imputed `times` in place of its intervals."""
        return (
            self
            if times is None or not isinstance(self.law, MixtureHazard)
            else Observed(self.law.with_exact_times(), times)
        )

    def counts(self) -> Array:
        return jnp.broadcast_to(self.law.counts(self.value), self._shapes()[0]).ravel()

    def _shapes(self) -> tuple[Shape, Shape]:
        """The shapes of the rates and of the exposures."""
        law, value = self
        return jax.eval_shape(lambda: law.rates(value, law.pieces)).shape, jax.eval_shape(
            lambda: law.exposures(value, law.pieces)
        ).shape

    def members(self) -> tuple[Array, Array]:
        """Which of the batch of measures each rate, and each exposure, belongs to."""
        (rates, exposures), batch = self._shapes(), self.law.measure.batch_shape
        own = jnp.arange(math.prod(batch)).reshape(batch) if self.law.stratum is None else jnp.asarray(self.law.stratum)
        own = jnp.broadcast_to(own, exposures)
        return jnp.broadcast_to(
            own.reshape(exposures + (1,) * (len(rates) - len(exposures))), rates
        ).ravel(), own.ravel()

    def _unit(self, locations: Numeric, spread: Numeric) -> Pieces:
        return Pieces(
            jnp.asarray(locations), jnp.broadcast_to(real(spread), jnp.shape(locations)), None, self.law.stratum
        )

    def log_kernel(self, locations: Numeric, spread: Numeric = 0.0) -> Array:
        matrix = self.law.rates(self.value, self._unit(locations, spread))
        return jnp.log(matrix.reshape(len(matrix), -1).T + tiny())

    def exposure(self, locations: Numeric, spread: Numeric = 0.0) -> Array:
        """g(y) for each member of the batch."""
        matrix, batch = self.law.exposures(self.value, self._unit(locations, spread)), self.law.measure.batch_shape
        matrix = matrix.reshape(len(matrix), -1).T
        return (
            jax.ops.segment_sum(matrix, self.members()[1], math.prod(batch)).reshape(*batch, -1)
            if batch
            else matrix.sum(0)
        )


class Reading(NamedTuple):
    measures: dict[str, MeasureSite]
    observed: dict[str, Observed]

    def of(self, measure: str) -> dict[str, Observed]:
        return {name: site for name, site in self.observed.items() if site.law.measure.name == measure}


class _SetAside(Messenger):
    """Takes the sites that observe a measure out of the joint density, and keeps their laws."""

    def __init__(self, observed: dict[str, Observed]) -> None:
        self.observed = observed
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or not msg["is_observed"]:
            return
        law = unwrapped(msg["fn"])
        check_counted_once(msg["fn"], msg["value"])
        if not isinstance(law, IntensityLaw) and isinstance(whole_sample_law(law), IntensityLaw):
            raise ValueError(f"MixtureGibbs cannot mask the patterns at the site {msg['name']!r}. Use NUTS.")
        if isinstance(law, IntensityLaw):
            if law.measure.name is None or msg["scale"] is not None:
                raise ValueError(
                    f"MixtureGibbs needs the site {msg['name']!r} to use a measure just as sample_measure "
                    "returned it, and weights= in place of a scale or a subsample."
                )
            self.observed[msg["name"]] = Observed(law, msg["value"])
            msg["fn"] = msg["fn"].mask(False)


def read(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], measures: dict[str, Measure]) -> Reading:
    """Run the model with the given measures. The other sites go on to whatever handlers are active."""
    reading = Reading({}, {})

    def supply(site: MeasureSite) -> Measure:
        reading.measures[site.name] = site
        return measures[site.name]

    with intercept_measures(supply), _SetAside(reading.observed):
        model(*args, **kwargs)
    return reading


def event_capacity(site: Observed, max_events: int | None) -> int:
    """How many events the site can hold. Counts that are being traced cannot be added up."""
    with jax.ensure_compile_time_eval():
        counts = site.law.counts(site.value)
        if isinstance(site.law, MixtureHazard) and site.is_bracketed:
            waiting = site.law.bracketed(site.value) * site.law.weights
            if not isinstance(waiting, jax.core.Tracer) and waiting.max() > 1:
                raise ValueError(
                    "MixtureGibbs imputes one time a row, so repeat interval-censored rows in place of weights."
                )
            counts = counts + waiting
        if isinstance(counts, jax.core.Tracer):
            return max_events or math.prod(site._shapes()[0])
        if (np.asarray(counts) % 1).any():
            raise ValueError("MixtureGibbs allocates events one by one, so weights must be whole numbers.")
        return max(1, int(np.broadcast_to(counts, site._shapes()[0]).sum()))
