"""`fit_from_mcmc`: a finished NumPyro run of the user's own program, as a fit."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer import MCMC

from crmpp.fit.common import flat
from crmpp.fit.resolution import inaccuracies
from crmpp.frames.subjects import MOST_CAUSES, Subjects
from crmpp.infer.target import is_latent
from crmpp.kernels.base import matmul
from crmpp.likelihoods.mixture_hazard import PanelCounts, RowLaw
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.measures.sample import MEASURE_SITES
from crmpp.numerics.arrays import Host
from crmpp.numerics.laws import unwrapped
from crmpp.observations.checks import require_memory
from crmpp.results.fit import as_dataset
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.survival.baseline import Baseline
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.population import Effects
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline
from crmpp.results.survival.steps import StepBaseline, step_measures

_BASIS_DRAWS = 96
_VALUES_AT_ONCE = 2**21


@dataclass
class _Replay:
    """The program with its arguments, run on one draw at a time."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def trace(self, draw: dict[str, Any]) -> dict[str, Any]:
        def supply(site: dict[str, Any]) -> Any:
            if is_latent(site) and site["name"] not in draw:
                raise ValueError(
                    f"The run has no draws of {site['name']!r}. Pass the arguments that mcmc.run was given."
                )
            return draw[site["name"]] if is_latent(site) else None

        return dict(
            handlers.trace(handlers.substitute(self.model, substitute_fn=supply)).get_trace(*self.args, **self.kwargs)
        )

    def observed(self, draw: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The law and value of each survival site. Several sites are competing causes."""
        sites = {
            name: site for name, site in self.trace(draw).items() if site["type"] == "sample" and site["is_observed"]
        }
        laws = {name: (unwrapped(site["fn"]), site["value"]) for name, site in sites.items()}
        found = {name: pair for name, pair in laws.items() if isinstance(pair[0], NeutralToTheRight | RowLaw)}
        if len({(type(law), jnp.shape(value)) for law, value in found.values()}) != 1 or any(
            sites[name]["scale"] is not None for name in found
        ):
            raise ValueError(
                "fit_from_mcmc needs a program that observes NeutralToTheRight, MixtureHazard or PanelCounts: "
                "one unscaled site, or one of the same kind and rows for each cause."
            )
        return found


def _map(function: Any, inputs: Any, size: int) -> Any:
    """`function` of each draw, a batch at a time, in the precision that the program ran in."""
    total, compiled = len(jax.tree.leaves(inputs)[0]), jax.jit(jax.vmap(function))
    indices = [np.minimum(np.arange(start, start + min(size, total)), total - 1) for start in range(0, total, size)]
    parts = [jax.device_get(compiled(jax.tree.map(lambda leaf, index=index: leaf[index], inputs))) for index in indices]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:total], *parts)


def _factorise(replay: _Replay, draws: dict[str, Host], rows: int) -> tuple[Host | None, Host]:
    """Every draw's log risks, stored as factors (row, term) times coefficients (draw, term, cause)."""

    def log_risks(draw: dict[str, Array]) -> Array:
        return jnp.stack(
            [
                jnp.broadcast_to(0.0 if law.log_risk is None else law.log_risk, (rows,))
                for law, _ in replay.observed(draw).values()
            ],
            1,
        )

    total, size = len(draws["_key"]), max(1, _VALUES_AT_ONCE // rows)
    first = _map(log_risks, jax.tree.map(lambda leaf: leaf[:: max(1, total // _BASIS_DRAWS)], draws), size)
    tolerance = 1e-4 if first.dtype == np.float32 else 1e-7
    vectors, values, _ = np.linalg.svd(first.transpose(1, 0, 2).reshape(rows, -1).astype(float), full_matrices=False)
    basis = vectors[:, values > tolerance / 100 * values[0]]

    def project(draw: dict[str, Array]) -> tuple[Array, Array]:
        scores = log_risks(draw)
        coefficients = matmul(basis.T, scores)
        return coefficients, jnp.abs(matmul(basis, coefficients) - scores).max() / (1 + jnp.abs(scores).max())

    coefficients, errors = _map(project, draws, size)
    if errors.max() <= 10 * tolerance:
        return basis if basis.size else None, coefficients.astype(float)
    require_memory(rows * (rows + total * first.shape[-1]), "The rows' risk scores", "Thin the run.")
    return np.eye(rows), _map(log_risks, draws, size).astype(float)


def _subjects(observed: dict[str, tuple[Any, Any]]) -> Subjects:
    laws, (law, value) = [law for law, _ in observed.values()], next(iter(observed.values()))
    if isinstance(law, NeutralToTheRight):
        data = jax.device_get(law.data)
        time, events, marks, stratum = data.time, [np.asarray(each.data.event) for each in laws], data.mark, data.strata
        weights = data.weights * ((data.entry < time) | (not data.has_entry))
        extra: dict[str, Any] = {"entry": data.entry if data.has_entry else None}
    else:
        value = np.array(value, float)
        time = (
            value[:, 0] if law.event_shape else np.asarray(law.stop, float) if isinstance(law, PanelCounts) else value
        )
        rows, batch = (len(value),), law.measure.batch_shape
        if value.ndim != 1 + len(law.event_shape) or len(batch) > 1:
            raise ValueError("fit_from_mcmc needs the rows along one axis, and the measures along at most one.")

        def column(values: Any) -> Host:
            return np.broadcast_to(np.asarray(values, float), rows)

        upper = (
            None if getattr(law, "upper", None) is None else np.nan_to_num(column(law.upper), nan=np.inf, posinf=np.inf)
        )
        events = (
            [value > 0]
            if isinstance(law, PanelCounts)
            else [(column(each.event) > 0) & (upper is None or upper < np.inf) for each in laws]
        )
        stratum = column(np.arange(batch[0] if batch else 1) if law.stratum is None else law.stratum).astype(int)
        time, weights, marks = column(time), column(law.weights), value[:, 1:] if law.event_shape else None
        extra = {
            "entry": column(law.entry) if np.any(law.entry) else None,
            "upper": upper,
            "count": value if isinstance(law, PanelCounts) else None,
        }
    if (np.sum(events, 0) > 1).any():
        raise ValueError(
            "Several survival sites are read as competing causes, but some rows have an event in more than one."
        )
    subjects = Subjects(
        time, np.where(np.any(events, 0), np.argmax(events, 0), -1), weights, stratum, np.arange(len(time)), **extra
    )
    subjects.strata = list(range(stratum.max() + 1)) if stratum.any() else None
    if len(laws) > 1:
        subjects.causes = list(observed)
    elif marks is not None and isinstance(law, NeutralToTheRight) and _are_causes(law, marks):
        subjects.cause = np.where(subjects.event, marks, -1).astype(int)
        subjects.causes = list(
            range(max(int(marks.max()) + 1, 0 if law.marks is None else len(law.marks.enumerate_support())))
        )
    elif marks is not None:
        subjects.mark = np.nan_to_num(marks.reshape(len(time), -1))
    return subjects


def _are_causes(law: NeutralToTheRight, marks: Host) -> bool:
    if law.marks is not None:
        return bool(law.marks.has_enumerate_support)
    return marks.ndim == 1 and bool(np.isin(marks, np.arange(MOST_CAUSES + 1)).all())


def _step_baseline(replay: _Replay, draws: dict[str, Host], observed: dict[str, tuple[Any, Any]]) -> Baseline:
    def paths(draw: dict[str, Array]) -> list[Any]:
        key = jax.random.wrap_key_data(draw["_key"])
        return [
            law.sample_posterior(jax.random.fold_in(key, cause))
            for cause, (law, _) in enumerate(replay.observed(draw).values())
        ]

    laws = [law for law, _ in observed.values()]
    size = len(laws[0].data) + 300 * laws[0].data.num_strata
    require_memory(
        2 * len(draws["_key"]) * len(laws) * (size - len(laws[0].data) + len(laws[0].data.deaths.blocks)),
        "Draws of the baseline",
        "Thin the run.",
    )
    found = _map(paths, draws, int(np.clip(_VALUES_AT_ONCE // 8 // size, 1, 128)))
    causes = [
        step_measures(jax.device_get(law.data), each, law.marks is not None)
        for law, each in zip(laws, found, strict=True)
    ]
    return StepBaseline([list(measures) for measures in zip(*causes, strict=True)])


def _mixture_baseline(replay: _Replay, draws: dict[str, Host], subjects: Subjects) -> MixtureBaseline:
    found = _map(lambda draw: [(law.kernel, law.measure) for law, _ in replay.observed(draw).values()], draws, 256)
    causes = [MixtureDraws.of_members(*pair) for pair in found]
    return MixtureBaseline.for_subjects([list(measures) for measures in zip(*causes, strict=True)], subjects)


def fit_from_mcmc(mcmc: MCMC, *args: Any, coefficients: str = "beta", seed: int = 0, **kwargs: Any) -> SurvivalFit:
    """The same result object that `fit_survival` and `fit_hazard` return, from a run of your own program.

    The program is replayed for each draw. Where the measure was integrated out, it is drawn given that draw.

    Args:
        mcmc: A finished run. Its program observes one survival site, or one for each competing cause.
        *args: The arguments that `mcmc.run` was given after its key; and likewise any keywords.
        coefficients: The site that `fit.coefficients` and `fit.summary()` report.
        seed: For the draws of an integrated measure.
    """
    model = getattr(mcmc.sampler, "model", None)
    if model is None or mcmc.last_state is None:
        raise ValueError("fit_from_mcmc needs an MCMC that has been run, on a kernel that was given a model.")
    sites, replay = jax.device_get(mcmc.get_samples(group_by_chain=True)), _Replay(model, args, kwargs)
    fields = {
        name.rsplit(".", 1)[-1]: values
        for name, values in jax.device_get(mcmc.get_extra_fields(group_by_chain=True)).items()
    }
    shape = mcmc.num_chains, mcmc.num_samples // mcmc.thinning
    draws = flat(sites) | {
        "_key": np.asarray(jax.random.key_data(jax.random.split(jax.random.key(seed), shape[0] * shape[1])))
    }
    first = jax.tree.map(lambda leaf: leaf[0], draws)
    observed = replay.observed(first)
    subjects = _subjects(observed)
    factors, scores = _factorise(replay, draws, len(subjects))
    notes = {
        "chains": shape[0],
        "draws": shape[1],
        "seed": seed,
        "method": type(mcmc.sampler).__name__,
        "divergences": int(np.sum(fields.get("diverging", 0))),
    }
    if isinstance(next(iter(observed.values()))[0], NeutralToTheRight):
        baseline = _step_baseline(replay, draws, observed)
    else:
        baseline = _mixture_baseline(replay, draws, subjects)
        if "overflow" not in fields:
            notes["inaccuracies"] = inaccuracies(
                [m for causes in baseline.measures for m in causes], subjects.box, subjects.num_events.sum()
            )
    measures = {law.measure.name for law, _ in observed.values() if isinstance(law, RowLaw)}
    hidden = {f"{name}{part}" for name in measures for part in MEASURE_SITES}
    shown = {
        "coefficients" if name == coefficients else name: np.asarray(v)
        for name, v in sites.items()
        if name not in hidden
    }
    dims, coords = {}, {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    if "coefficients" in shown and shown["coefficients"].ndim <= 3:
        shown["coefficients"], dims["coefficients"] = shown["coefficients"].reshape(*shape, -1), ["term"]
    terms = {"term": [f"{coefficients}[{i}]" for i in range(shown["coefficients"].shape[-1])]} if dims else {}
    stats = as_dataset({name: values for name, values in fields.items() if np.ndim(values) == 2}, None, coords)
    fit = SurvivalFit(
        as_dataset(shown, dims, coords | terms),
        stats,
        notes,
        Sample(subjects, Effects(scores), None, factors),
        baseline,
    )
    fit.check()
    return fit
