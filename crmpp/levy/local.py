"""Intensities that depend on location, ρ(dv | s)."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from crmpp.levy.base import Levy
from crmpp.levy.beta import BetaProcess
from crmpp.numerics.arrays import Numeric, positive, pytree

LocalLevy: TypeAlias = Levy | Callable[[Array], Levy]

_LEAST_CONCENTRATION = 1e-12


def as_pytree(function: Any) -> Any:
    """Let a function of location cross `jit`. The fresh wrapper keeps stale compiled code from being reused."""
    return Partial(partial(function)) if callable(function) and not isinstance(function, Partial) else function


def levy_at(levy: LocalLevy, locations: Array) -> Levy:
    local = levy(locations) if callable(levy) else levy
    if not isinstance(local, Levy):
        raise TypeError(
            f"Expected a Lévy intensity from crmpp.levy, or a function that returns one, but got {local!r}."
        )
    return local


@pytree
class BetaStacyProcess:
    """The survival prior whose beta process has concentration precision(s) · S₀(s), for the centring survival S₀."""

    precision: Numeric | Callable[[Array], Numeric]

    def __init__(self, precision: Numeric | Callable[[Array], Numeric]) -> None:
        self.precision = as_pytree(precision) if callable(precision) else positive("precision", precision)

    def at(self, times: Array, base_cumulative_hazard: Array) -> BetaProcess:
        precision = self.precision(times) if callable(self.precision) else self.precision
        return BetaProcess(1.0, jnp.maximum(precision * jnp.exp(-base_cumulative_hazard), _LEAST_CONCENTRATION))


def DirichletProcess(precision: Numeric) -> BetaStacyProcess:
    """The Dirichlet process as a survival prior: the beta-Stacy process of constant precision."""
    return BetaStacyProcess(positive("precision", precision))
