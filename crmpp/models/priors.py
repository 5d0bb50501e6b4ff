"""What `prior=` can say. Whatever is left as None gets its default from the data."""

from typing import Any

import numpyro.distributions as dist
from numpyro import handlers

from crmpp.kernels import Kernel
from crmpp.levy import BetaStacyProcess, Levy
from crmpp.levy.local import LocalLevy, as_pytree
from crmpp.numerics.arrays import Numeric, positive, pytree, static

USER_PREFIX = "prior/"


@pytree
class SurvivalPrior:
    """The prior of `fit_survival`.

    Attributes:
        levy: The intensity, as `NeutralToTheRight` takes it. By default `RelativeBetaProcess()`.
        base: The distribution on which it is centred. By default a Weibull fitted to the data.
        marks: The law of marks, with causes numbered from 0 in sorted order. By default uniform on those seen.
        coefficient_scale: The s.d. of an independent Normal prior on each coefficient, per s.d. of its term. The
            default prior is weak, and does not depend on how the terms are coded.
        frailty_scale: The scale of the half-normal prior on the frailty's s.d.
    """

    levy: LocalLevy | BetaStacyProcess | None = None
    base: dist.Distribution | None = None
    marks: dist.Distribution | None = None
    coefficient_scale: Numeric | None = None
    frailty_scale: Numeric = 1.0

    def __post_init__(self) -> None:
        _check(self)


@pytree
class MixturePrior:
    """The prior of `fit_hazard` and `fit_intensity`. `levy`, `base` and the sizes go with a `kernel=`.

    Attributes:
        levy: The intensity. By default a gamma process whose mean matches the data's crude rate.
        base: The law of the kernels' locations. By default it covers the data.
        num_cells: Cells along each axis. By default, as many as the accuracy rule needs.
        num_jumps: Use this many Ferguson-Klass atoms in place of cells.
        coefficient_scale: The s.d. of an independent Normal prior on each coefficient, per s.d. of its term. The
            default prior is weak, and does not depend on how the terms are coded.
        frailty_scale: The scale of the half-normal prior on the frailty's s.d.
    """

    levy: LocalLevy | None = None
    base: dist.Distribution | None = None
    num_cells: int | tuple[int, ...] | None = static(default=None)
    num_jumps: int | None = static(default=None)
    coefficient_scale: Numeric | None = None
    frailty_scale: Numeric = 1.0

    def __post_init__(self) -> None:
        _check(self)


def _check(prior: SurvivalPrior | MixturePrior) -> None:
    if prior.base is not None and not isinstance(prior.base, dist.Distribution):
        raise TypeError(f"base must be a NumPyro distribution, but got {prior.base!r}.")
    prior.levy = as_pytree(prior.levy)
    if prior.coefficient_scale is not None:
        prior.coefficient_scale = positive("coefficient_scale", prior.coefficient_scale)
    prior.frailty_scale = positive("frailty_scale", prior.frailty_scale)


def is_program(given: Any) -> bool:
    """Whether a prior or a kernel is a function that samples its own parameters."""
    return callable(given) and not isinstance(given, Kernel)


def run_program(given: Any) -> Any:
    """What a prior or kernel function returns. Its sites get a prefix, so that any name is free for the user."""
    if not is_program(given):
        return given
    with handlers.scope(prefix=USER_PREFIX, divider=""):
        return given()


def settle(given: Any, cls: type) -> Any:
    """An instance of `cls`, from one, from an intensity, from None, or by running a function that returns one."""
    given = run_program(given)
    if given is None or isinstance(given, Levy | BetaStacyProcess):
        return cls(given)
    if not isinstance(given, cls):
        raise TypeError(
            f"prior must be a crmpp.{cls.__name__}, an intensity from crmpp.levy, or a function without "
            f"arguments that returns one, but got {given!r}."
        )
    return given
