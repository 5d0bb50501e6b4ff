"""A NumPyro model's posterior as a function of one unconstrained vector."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_median
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn, potential_energy
from numpyro.util import is_prng_key

from crmpp.numerics.arrays import Shape, is_traced, real
from crmpp.numerics.distribution import check_counted_once
from crmpp.numerics.forks import refuse_if_forked

Model = Callable[..., Any]

NO_START = (
    "The model's log density is NaN or infinite wherever the sampler tried to start. Look for missing or infinite "
    "values in the data, for a base that does not cover every time, and for parameters outside their range."
)
_START_ATTEMPTS = 100


def is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def placeholder(site: dict[str, Any]) -> Array | None:
    """A stand-in for a latent value, for when only shapes are wanted."""
    if not is_latent(site):
        return None
    return jnp.ones(site["fn"].shape(site["kwargs"]["sample_shape"]), int if site["fn"].support.is_discrete else float)


class Target:
    def __init__(self, model: Model, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs or {}

    def _unconstrained(self, key: Array, choose: Callable[..., Any]) -> dict[str, Array]:
        model = handlers.substitute(handlers.seed(self.model, key), substitute_fn=choose)
        trace = handlers.trace(model).get_trace(*self.args, **self.kwargs).values()
        for site in trace:
            if site["type"] == "sample" and site["scale"] is not None:
                check_counted_once(site["fn"], site["value"], site["scale"])
        sites = [site for site in trace if is_latent(site)]
        for site in sites:
            if site["fn"].support.is_discrete:
                raise ValueError(f"The site {site['name']!r} is discrete, and this sampler needs continuous ones.")
        return {site["name"]: biject_to(site["fn"].support).inv(site["value"]) for site in sites}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        found = jax.eval_shape(lambda: self._unconstrained(jax.random.key(0), placeholder))
        return {name: value.shape for name, value in found.items()}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def unflatten(self, flat: Array) -> dict[str, Array]:
        parts = jax.lax.split(flat, [math.prod(shape) for shape in self.shapes.values()]) if self.shapes else []
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def flatten(self, values: dict[str, Any]) -> Array:
        return jnp.concatenate([jnp.zeros(0), *(real(values[name]).ravel() for name in self.shapes)])

    def prior_median(self, key: Array) -> Array:
        return self.flatten(self._unconstrained(key, init_to_median))

    def feasible_start(self, key: Array, init_params: Any = None) -> Array:
        """`init_params`, or else the prior median or a random point, where the density is finite. NaN if it is not."""
        first = self.prior_median(key) if init_params is None else self.flatten(init_params)
        attempts = _START_ATTEMPTS if init_params is None else 1

        def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count = state[2]
            random = jax.random.uniform(jax.random.fold_in(key, count), first.shape, minval=-2, maxval=2)
            z = jnp.where(count == 0, first, random)
            return z, jnp.isfinite(self.log_density(z)), count + 1

        start = first, jnp.asarray(False), jnp.uint32(0)
        z, found, _ = lax.while_loop(lambda state: ~state[1] & (state[2] < attempts), attempt, start)
        return jnp.where(found, z, jnp.nan)

    def log_density(self, flat: Array) -> Array:
        """It is -inf where the posterior has no mass, and NaN where the model could not be evaluated."""
        value = -potential_energy(self.model, self.args, self.kwargs, self.unflatten(flat))
        return jnp.where(value == jnp.inf, jnp.nan, value)

    def potential(self, flat: Array) -> Array:
        """Minus the log density, with inf for NaN."""
        energy = -self.log_density(flat)
        return jnp.where(jnp.isnan(energy), jnp.inf, energy)

    def constrain(self, flat: Array, deterministic: bool = True) -> dict[str, Array]:
        return constrain_fn(self.model, self.args, self.kwargs, self.unflatten(flat), deterministic)


class ModelKernel(MCMCKernel):
    """Connects a sampler's functions for one chain to `numpyro.infer.MCMC`, with any `chain_method`."""

    def __init__(self, model: Model) -> None:
        self._model, self._num_warmup = model, 0
        self._sample_fn: bool | None = None

    @property
    def model(self) -> Model:
        return self._model

    @property
    def sample_field(self) -> str:
        return "z"

    def start(self, key: Array, num_warmup: int, init_params: Any, target: Target) -> Any:
        raise NotImplementedError

    def advance(self, state: Any, target: Target) -> Any:
        raise NotImplementedError

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any = None, model_args: Any = (), model_kwargs: Any = None
    ) -> Any:
        refuse_if_forked()
        target = Target(self._model, model_args, model_kwargs)
        self._num_warmup, self._sample_fn = num_warmup, True  # tells MCMC not to start afresh when it resumes

        def start(key: Array, init_params: Any) -> Any:
            return self.start(key, num_warmup, init_params, target)

        state = jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)
        # Under `jit` or `pmap` nothing can be raised. There the draws stay NaN, and every transition diverges.
        if not is_traced(state) and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state.z)):
            raise ValueError(NO_START)
        return state

    def sample(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        advance = partial(self.advance, target=Target(self._model, model_args, model_kwargs))
        return (advance if is_prng_key(state.rng_key) else jax.vmap(advance))(state)

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[[Any], Any]:
        return Target(self._model, model_args, model_kwargs).constrain
