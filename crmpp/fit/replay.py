"""Running a user's program on its draws, and refusing one whose survival sites a fit would misreport."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from crmpp.infer.target import is_latent
from crmpp.likelihoods.mixture_hazard import PanelCounts, RowLaw
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.numerics.distribution import check_counted_once
from crmpp.numerics.laws import unwrapped

Draw = dict[str, Any]


class Site(NamedTuple):
    """An observed survival site."""

    law: Any
    value: Any

    def columns(self) -> dict[str, Any]:
        """What the site says about its rows, as opposed to their risks. Columns that it lacks are left out."""
        law, value = self
        if isinstance(law, NeutralToTheRight):
            data = law.data
            found = {"times": value[..., 0], "events": value[..., 1], "marks": value[..., 2:], "entries": data.entry}
            return found | {"strata": data.strata, "weights": data.weights}
        found = {"entries": law.entry, "strata": law.stratum, "weights": law.weights}
        if isinstance(law, PanelCounts):
            found |= {"times": law.stop, "counts": value}
        else:
            found |= {"times": value[..., 0], "marks": value[..., 1:]} if law.event_shape else {"times": value}
            found |= {"events": law.event, "upper bounds": law.upper}
        return {name: column for name, column in found.items() if column is not None}


@dataclass
class Replay:
    """The program with its arguments, run on one draw at a time."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def trace(self, draw: Draw) -> dict[str, Any]:
        def supply(site: dict[str, Any]) -> Any:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {site['name']!r} subsamples, so the program does not show all its rows at once. "
                    "Run it without subsample_size."
                )
            if is_latent(site) and site["name"] not in draw:
                raise ValueError(
                    f"The run has no draws of {site['name']!r}. Pass the arguments that mcmc.run was given. "
                    "A discrete site must be sampled, as by DiscreteHMCGibbs, and not summed out."
                )
            return draw[site["name"]] if is_latent(site) else None

        model = handlers.substitute(self.model, substitute_fn=supply)
        return dict(handlers.trace(model).get_trace(*self.args, **self.kwargs))

    def observed(self, draw: Draw) -> dict[str, Site]:
        return survival_sites(self.trace(draw))

    def varies(self, part: Callable[[dict[str, Site]], Any], draw: Draw, names: list[str]) -> bool:
        """Whether `part` of the survival sites is computed from any of the sites `names`. Nothing is compiled."""
        fixed, moving = {k: v for k, v in draw.items() if k not in names}, {k: draw[k][None] for k in names}
        # Without an output axis, `vmap` refuses a result that depends on what it maps over.
        unmapped = jax.vmap(lambda some: part(self.observed(fixed | some)), out_axes=None, axis_size=1)
        try:
            jax.eval_shape(unmapped, moving)
        except ValueError as error:
            if "out_axes" not in str(error):
                raise
            return True
        return False


def survival_sites(trace: dict[str, Any]) -> dict[str, Site]:
    """Several are competing causes."""
    found = {}
    for name, site in trace.items():
        if site["type"] != "sample" or not site["is_observed"]:
            continue
        check_counted_once(site["fn"], site["value"], 1.0 if site["scale"] is None else site["scale"])
        law = unwrapped(site["fn"])
        if not isinstance(law, NeutralToTheRight | RowLaw):
            continue
        if site["scale"] is not None:
            raise ValueError(f"The site {name!r} is scaled. For rows that stand for several subjects, use weights=.")
        value = site["value"]
        found[name] = Site(law, value if isinstance(value, jax.Array) else np.asarray(value, float))
    if not found:
        raise ValueError(
            "fit_from_mcmc needs a program that observes NeutralToTheRight, MixtureHazard or PanelCounts, "
            "with obs= and under no mask but one over the rows."
        )
    return found


def _agree(first: Any, second: Any) -> bool:
    """Whether two trees of arrays are equal but for float32's rounding, where a number stands for a whole column."""

    def close(a: Any, b: Any) -> bool:
        fits = np.shape(a) == np.shape(b) or not np.ndim(a) or not np.ndim(b)
        return fits and np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)

    first, second = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(first) == len(second) and all(map(close, first, second))


def _check_rows(name: str, site: Site) -> None:
    law, value = site
    if isinstance(law, NeutralToTheRight):
        if np.shape(value) != law.event_shape or not _agree(value, law.data.values):
            raise ValueError(f"The site {name!r} must observe the values of its own SurvivalData, as obs=data.values.")
        return
    rows = jnp.broadcast_shapes(law.batch_shape, np.shape(value)[: np.ndim(value) - law.event_dim])
    if len(rows) != 1 or len(law.measure.batch_shape) > 1:
        raise ValueError(
            f"fit_from_mcmc needs the rows along one axis, and the measures along at most one, but at {name!r} they "
            f"have shapes {rows} and {law.measure.batch_shape}. Check that no argument is a column shaped (n, 1)."
        )
    members = [(), (1,), law.measure.batch_shape] if law.stratum is None and law.measure.batch_shape else [()]
    if any(np.shape(parameter)[:-1] not in members for parameter in jax.tree.leaves(law.kernel)):
        raise ValueError(f"The kernel at {name!r} differs by row, so the rows share no baseline hazard to report.")


def _check_causes(sites: dict[str, Site]) -> None:
    reading = f"The survival sites {', '.join(map(repr, sites))} are read as competing causes"
    advice = "For separate groups, use one site with strata."
    first, *others = sites.values()
    if any(
        type(other.law) is not type(first.law) or np.shape(other.value) != np.shape(first.value) for other in others
    ):
        raise ValueError(f"{reading}, so they must have the same kind of law and the same rows. {advice}")
    if isinstance(first.law, PanelCounts) or np.size(first.columns().get("marks", ())):
        raise ValueError(f"{reading}, which cannot have counts or marks of their own. {advice}")
    for column in ("times", "entries", "upper bounds", "strata", "weights"):
        if not all(_agree(first.columns().get(column), other.columns().get(column)) for other in others):
            raise ValueError(f"{reading}, but their {column} differ. {advice}")


def check_reportable(replay: Replay, draw: Draw, sites: dict[str, Site], latent: list[str]) -> None:
    """Refuses survival sites that are not one fixed sample, with a baseline for each stratum and cause."""

    def columns(sites: dict[str, Site]) -> Any:
        return [site.columns() for site in sites.values()]

    if replay.varies(columns, draw, latent):
        for name, column in ((name, column) for name, site in sites.items() for column in site.columns()):
            if replay.varies(lambda each, name=name, column=column: each[name].columns()[column], draw, latent):  # type: ignore[misc]
                raise ValueError(
                    f"The {column} at the site {name!r} depend on a parameter, and a fit reports on fixed rows whose "
                    "parameters act through log_risk, the kernel and the measure. The run itself may be sound: "
                    "compute its curves from mcmc.get_samples()."
                )
    for name, site in sites.items():
        _check_rows(name, site)
    if len(sites) > 1:
        _check_causes(sites)


def check_same_arguments(replay: Replay, run: Replay, draw: Draw, sites: dict[str, Site]) -> None:
    """Refuses arguments under which the survival sites differ from those of the `run`."""
    given, original = (jax.tree.leaves((each.args, each.kwargs)) for each in (replay, run))
    are_identical = len(given) == len(original) and all(a is b for a, b in zip(given, original, strict=True))
    if not are_identical and not _agree(sites, run.observed(draw)):
        raise ValueError(
            "These arguments give other data than mcmc.run was given, so the draws are not their posterior. Pass the "
            "same ones. For the curves of new subjects, give the fit their scores, as fit.survival(t, log_risk=...)."
        )
