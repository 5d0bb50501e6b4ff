"""`fit_from_mcmc`: a finished NumPyro run of the user's own program, as a fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from numpyro.infer import MCMC

from crmpp.fit.common import flat
from crmpp.fit.replay import Replay, Site, check_reportable, check_same_arguments, survival_sites
from crmpp.fit.resolution import inaccuracies
from crmpp.frames.subjects import MOST_CAUSES, Subjects
from crmpp.infer.chains import Run
from crmpp.infer.finished import read_mcmc
from crmpp.infer.target import is_latent
from crmpp.kernels.base import matmul
from crmpp.likelihoods.mixture_hazard import RowLaw
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.measures.sample import MEASURE_SITES
from crmpp.numerics.arrays import Host
from crmpp.numerics.forks import refuse_if_forked
from crmpp.observations.checks import Problem, refuse, require_memory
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


def _map(function: Any, inputs: Any, size: int) -> Any:
    """`function` of each draw, a batch at a time, in the precision that the program ran in."""
    total, compiled = len(jax.tree.leaves(inputs)[0]), jax.jit(jax.vmap(function))
    indices = [np.minimum(np.arange(start, start + min(size, total)), total - 1) for start in range(0, total, size)]
    parts = [jax.device_get(compiled(jax.tree.map(lambda leaf, index=index: leaf[index], inputs))) for index in indices]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:total], *parts)


def _log_risks(sites: dict[str, Site]) -> list[Any]:
    return [0.0 if law.log_risk is None else law.log_risk for law, _ in sites.values()]


def _factorise(replay: Replay, draws: dict[str, Host], kept: Host) -> tuple[Host | None, Host]:
    """The `kept` rows' log risks in every draw, as factors (row, term) times coefficients (draw, term, cause)."""
    rows = len(kept)

    def log_risks(draw: dict[str, Array]) -> Array:
        scores = _log_risks(replay.observed(draw))
        return jnp.stack([jnp.ravel(each)[kept] if jnp.size(each) > 1 else jnp.full(rows, each) for each in scores], 1)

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


def _neutral_subjects(sites: dict[str, Site]) -> tuple[Subjects, Host]:
    """The rows without their causes, and each site's events."""
    law = next(iter(sites.values())).law
    data = jax.tree.map(np.array, law.data)
    weights = data.weights * ((data.entry < data.time) | (not data.has_entry))
    rows, entry = np.arange(len(data)), data.entry if data.has_entry else None
    subjects = Subjects(data.time, np.zeros(len(data), int), weights, data.strata, rows, entry=entry, mark=data.mark)
    return subjects, np.array([law.data.event for law, _ in sites.values()])


def _mixture_subjects(sites: dict[str, Site]) -> tuple[Subjects, Host]:
    """The same for a mixture hazard. Masked rows, and others of weight 0, are left out."""
    site = next(iter(sites.values()))
    given, members = site.columns(), site.law.measure.batch_shape
    size = np.broadcast_shapes(site.law.batch_shape, np.shape(given["times"]), np.shape(given.get("counts", 0)))
    rows = np.flatnonzero(np.broadcast_to(given["weights"], size))
    if not len(rows):
        raise ValueError("Every row is masked or has weight 0, so there are no data to report on.")

    def column(values: Any) -> Host:
        return np.broadcast_to(np.asarray(values, float), size)[rows]

    time, entry = column(given["times"]), column(given["entries"])
    advice = "A subject whose event never came is censored at the last time seen."
    refuse([Problem(~np.isfinite(time), "The time is missing or infinite", advice)], rows)
    stratum = column(given.get("strata", np.arange(members[0] if members else 1))).astype(int)
    subjects = Subjects(time, np.zeros(len(rows), int), column(given["weights"]), stratum, rows)
    subjects.entry = entry if entry.any() else None
    if "marks" in given:
        subjects.mark = np.broadcast_to(np.asarray(given["marks"], float), (*size, site.law.event_shape[0] - 1))[rows]
    if "counts" in given:
        subjects.count = column(given["counts"])
        return subjects, subjects.count[None] > 0
    events = np.array([column(each.law.event) > 0 for each in sites.values()])
    if "upper bounds" in given:
        events &= np.isfinite(upper := column(given["upper bounds"]))
        subjects.upper = np.where(events.any(0), upper, np.inf)
    return subjects, events


def _subjects(sites: dict[str, Site]) -> Subjects:
    law = next(iter(sites.values())).law
    subjects, events = (_neutral_subjects if isinstance(law, NeutralToTheRight) else _mixture_subjects)(sites)
    if (events.sum(0) > 1).any():
        raise ValueError(
            "Several survival sites are read as competing causes, but some rows have an event in more than one."
        )
    if len(empty := np.flatnonzero(np.bincount(subjects.stratum, subjects.weights) == 0)):
        raise ValueError(f"Stratum {empty[0]} has no rows. Number the strata that have some from 0, without gaps.")
    subjects.cause, marks = np.where(events.any(0), events.argmax(0), -1), subjects.mark
    subjects.strata = list(range(subjects.stratum.max() + 1)) if subjects.stratum.any() else None
    if len(sites) > 1:
        subjects.causes = list(sites)
    elif marks is not None and isinstance(law, NeutralToTheRight) and _are_causes(law, marks):
        possible = 0 if law.marks is None else len(law.marks.enumerate_support())
        subjects.cause, subjects.mark = np.where(subjects.event, marks, -1).astype(int), None
        subjects.causes = list(range(max(int(marks.max()) + 1, possible)))
    elif marks is not None:
        subjects.mark = np.nan_to_num(marks.reshape(len(subjects), -1))
    return subjects


def _are_causes(law: NeutralToTheRight, marks: Host) -> bool:
    if law.marks is not None:
        return bool(law.marks.has_enumerate_support)
    return marks.ndim == 1 and bool(np.isin(marks, np.arange(MOST_CAUSES + 1)).all())


def _step_baseline(replay: Replay, draws: dict[str, Host], observed: dict[str, Site]) -> Baseline:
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


def _mixture_baseline(replay: Replay, draws: dict[str, Host], subjects: Subjects) -> MixtureBaseline:
    found = _map(lambda draw: [(law.kernel, law.measure) for law, _ in replay.observed(draw).values()], draws, 256)
    causes = [MixtureDraws.of_members(*pair) for pair in found]
    return MixtureBaseline.for_subjects([list(measures) for measures in zip(*causes, strict=True)], subjects)


def _posterior(run: Run, hidden: set[str], coefficients: str | None) -> tuple[xr.Dataset, xr.Dataset]:
    """The run's sites, of which the one named `coefficients` is laid out by term, and its statistics."""
    shape = run.notes["chains"], run.notes["draws"]
    shown = {name: np.asarray(values) for name, values in run.sites.items() if name not in hidden}
    dims, terms, sample = {}, {}, {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    if coefficients not in (None, "coefficients") and "coefficients" in shown:
        raise ValueError(f"The site 'coefficients' would be lost under {coefficients!r}. Rename it, or pass its name.")
    if coefficients is not None:
        shown = {"coefficients" if name == coefficients else name: values for name, values in shown.items()}
        if shown["coefficients"].ndim <= 3:
            shown["coefficients"], dims["coefficients"] = shown["coefficients"].reshape(*shape, -1), ["term"]
            terms["term"] = [f"{coefficients}[{i}]" for i in range(shown["coefficients"].shape[-1])]
    stats = {name: values for name, values in run.stats.items() if np.ndim(values) == 2}
    return as_dataset(shown, dims, sample | terms), as_dataset(stats, None, sample)


def fit_from_mcmc(mcmc: MCMC, *args: Any, coefficients: str = "beta", seed: int = 0, **kwargs: Any) -> SurvivalFit:
    """The same result object that `fit_survival` and `fit_hazard` return, from a run of your own program.

    The program is replayed for each draw. Where the measure was integrated out, it is drawn given that draw. Masked
    rows are left out. A program that a fit would misreport is refused with a `ValueError` that gives the cause.

    Args:
        mcmc: A finished run. Its program observes one survival site, or one for each competing cause, and its times,
            events, entries, strata and weights do not depend on any parameter.
        *args: The arguments that `mcmc.run` was given after its key; and likewise any keywords.
        coefficients: The site that `fit.coefficients` and `fit.summary()` report as log hazard ratios. A sampled site
            on which `log_risk` does not depend keeps its own name.
        seed: For the draws of an integrated measure.

    Returns:
        A `SurvivalFit`, whose `problems()` include the run's divergences.

    Example:
        ```python
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
        mcmc.run(jax.random.key(0), X, time, event)
        fit = crmpp.fit_from_mcmc(mcmc, X, time, event)
        ```
    """
    refuse_if_forked()
    run, replay = read_mcmc(mcmc), Replay(mcmc.sampler.model, args, kwargs)
    if coefficients != "beta" and coefficients not in run.sites:
        raise ValueError(f"coefficients must be one of the run's sites, {list(run.sites)}, but got {coefficients!r}.")
    keys = jax.random.split(jax.random.key(seed), run.notes["chains"] * run.notes["draws"])
    draws = flat(run.sites) | {"_key": np.asarray(jax.random.key_data(keys))}
    first = jax.tree.map(lambda leaf: leaf[0, ...], draws)
    trace = replay.trace(first)
    latent, sites = [name for name, site in trace.items() if is_latent(site)], survival_sites(trace)
    if spoilt := [name for name in latent if np.isnan(draws[name]).any()]:
        raise ValueError(f"Some draws of {spoilt[0]!r} are NaN. Look for missing values in the data.")
    check_reportable(replay, first, sites, latent)
    check_same_arguments(replay, Replay(replay.model, mcmc._args, mcmc._kwargs), first, sites)

    subjects = _subjects(sites)
    notes: dict[str, Any] = run.notes | {"seed": seed}
    factors, scores = _factorise(replay, draws, subjects.row)
    if isinstance(next(iter(sites.values())).law, NeutralToTheRight):
        baseline = _step_baseline(replay, draws, sites)
    else:
        baseline = _mixture_baseline(replay, draws, subjects)
        if "overflow" not in run.stats:  # Gibbs's draws are exact
            mixtures = [mixture for causes in baseline.measures for mixture in causes]
            notes["inaccuracies"] += inaccuracies(mixtures, subjects.box, subjects.num_events.sum())

    measures = {law.measure.name for law, _ in sites.values() if isinstance(law, RowLaw)}
    hidden = {f"{name}{part}" for name in measures for part in MEASURE_SITES}
    # A baseline that is drawn afresh for each draw would hide a chain that never moved.
    continuous = [draws[name] for name in latent if name not in hidden and draws[name].dtype.kind == "f"]
    notes["converged"] = not any(values.size and (values == values[0]).all() for values in continuous)
    is_effect = replay.varies(_log_risks, first, [coefficients]) if coefficients in latent else coefficients in draws
    posterior, stats = _posterior(run, hidden, coefficients if is_effect else None)
    fit = SurvivalFit(posterior, stats, notes, Sample(subjects, Effects(scores), None, factors), baseline)
    fit.check()
    return fit
