"""Reading the arguments `prior=` and `kernel=`, either of which may be a function that samples hyperparameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from crmpp.infer.target import placeholder
from crmpp.infer.workers import TRACING
from crmpp.levy.local import as_pytree
from crmpp.models.priors import MixturePrior, is_program, settle


def _inspect(program: Callable[[], Any], cls: type) -> tuple[Any, bool]:
    """The prior that a function returns, without its values, and whether the function has any sites."""
    found = []

    def run() -> None:
        with handlers.trace() as sites, handlers.substitute(substitute_fn=placeholder), handlers.seed(rng_seed=0):
            found.append((settle(program, cls), bool(sites)))

    with TRACING:
        jax.eval_shape(run)
    return found[0]


def read_prior(given: Any, cls: type) -> Any:
    """A `prior=` argument that can cross `jit`: settled now, unless it samples hyperparameters."""
    if is_program(given) and _inspect(given, cls)[1]:
        return as_pytree(given)
    # A baseline may be drawn later, when the user's own arrays have changed.
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, settle(given, cls))


def read_kernel(given: Any) -> Any:
    return as_pytree(given) if is_program(given) else given


def outline(prior: Any, cls: type) -> Any:
    """The prior, or the one that a function returns, for seeing which of its parts are set."""
    return _inspect(prior, cls)[0] if is_program(prior) else prior


def needs_kernel(prior: Any) -> bool:
    """Whether a mixture's prior says anything of the measure, and so replaces the default one."""
    prior = outline(prior, MixturePrior)
    return any(part is not None for part in (prior.levy, prior.base, prior.num_cells, prior.num_jumps))
