"""What the one-call functions share: their settings, and turning sites into labelled draws."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from crmpp.fit.coding import choose_coding
from crmpp.frames.design import Design, group_means
from crmpp.frames.subjects import Subjects
from crmpp.infer.chains import Run, Settings
from crmpp.infer.workers import Workers
from crmpp.measures.sample import MEASURE_SITES
from crmpp.models.priors import USER_PREFIX
from crmpp.models.regression import Regression
from crmpp.numerics.arrays import Host, bucket, counted, padded
from crmpp.observations.checks import require_memory
from crmpp.results.fit import as_dataset
from crmpp.results.survival.population import Effects

_INTERNAL = {
    "beta",
    "frailty_root",
    "frailty_base",
    "level_base",
    "trend_base",
    "trend_shape",
    "_mixture",
    "_integral",
    "_log_exposure",
}
_INTERNAL |= {f"mu{part}" for part in MEASURE_SITES}
_RESULT_NAMES = (
    "coefficients",
    "survival",
    "hazard",
    "intensity",
    "point",
    "time",
    "mark",
)  # a user's site yields to these


def read_settings(chains: int, draws: int, seed: int, progress: bool, devices: Sequence[Any] | None) -> Settings:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer of at least 0, but got {seed!r}.")
    chains, draws = counted("chains", chains), counted("draws", draws)
    require_memory(300 * chains * draws, f"{chains} chains of {draws} draws", "Ask for fewer draws.")
    return Settings(chains, draws, int(seed), Workers(devices, progress))


def check_method(method: str, choices: tuple[str, ...]) -> None:
    if method not in choices:
        raise ValueError(f"method must be one of {', '.join(map(repr, choices))}, but got {method!r}.")


def flat(sites: Any) -> Any:
    """Chains end to end."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), sites)


def labelled(
    run: Run, settings: Settings, own: dict[str, Host], dims: dict[str, list[str]], coords: dict[str, Any]
) -> tuple[xr.Dataset, xr.Dataset, dict[str, Any]]:
    """The first three fields of a `Fit`: the fit's `own` parameters and the user's sites, statistics and notes."""
    sample = {"chain": np.arange(settings.chains), "draw": np.arange(settings.draws)}
    users = {name.removeprefix(USER_PREFIX): run.sites[name] for name in run.sites if name.startswith(USER_PREFIX)}
    parameters = own | {
        name: values for name, values in run.sites.items() if name not in _INTERNAL and not name.startswith(USER_PREFIX)
    }
    if "mu_num_clusters" in parameters:
        parameters["num_clusters"] = parameters.pop("mu_num_clusters")
    taken = {*parameters, *sample, *coords, *_RESULT_NAMES}
    for name, values in users.items():
        parameters[USER_PREFIX.replace("/", "_") + name if name in taken else name] = values
    notes = {"chains": settings.chains, "draws": settings.draws, "seed": settings.seed} | run.notes
    return as_dataset(parameters, dims, sample | coords), as_dataset(run.stats, None, sample), notes


def _relevance(subjects: Subjects) -> Host:
    """How many events each row is at risk for, plus its share of follow-up. Splitting a row splits this too."""
    order = np.argsort(subjects.event_times)
    times, events = subjects.event_times[order], np.append(0.0, subjects.num_events[order].cumsum())
    before = 0.0 if subjects.entry is None else events[np.searchsorted(times, subjects.entry, "right")]
    followed = np.maximum((subjects.end - subjects.start) / np.ptp(subjects.box[0]), 1e-9)
    return events[np.searchsorted(times, subjects.end, "right")] - before + followed


class Layout:
    """How subjects become a model's rows: padded so that similar sizes share code, and repeated for each cause."""

    def __init__(self, subjects: Subjects, design: Design | None, causes: int) -> None:
        self.subjects = subjects
        self.design = design
        self.causes = causes
        self.rows = bucket(len(subjects), least=32, steps=8 if len(subjects) > 1024 else 2)
        self.num_groups = causes * subjects.num_strata
        self.stretch = float(np.sqrt(1 + subjects.num_events.sum() / causes))
        if design is not None:
            self.coding = choose_coding(design.matrix, subjects.weights, subjects.stratum, _relevance(subjects))
            # One wild value drags the mean so far that the other rows' risks would overflow.
            design.centre, design.matrix = design.centre + self.coding.centre, design.matrix - self.coding.centre

    def column(self, values: Host, fill: Any = 0) -> Host:
        return np.concatenate([padded(values, self.rows, fill)] * self.causes)

    def by_cause(self, values: Host) -> Host:
        """`values` in the block of each row's own cause, and 0 in the others."""
        own = np.maximum(self.subjects.cause, 0) * (self.causes > 1)
        return np.concatenate([padded(values * (own == cause), self.rows) for cause in range(self.causes)])

    @property
    def group(self) -> Host:
        return (
            self.column(self.subjects.stratum) + self.subjects.num_strata * np.arange(self.causes).repeat(self.rows)
        ).astype(np.int32)

    def event_centres(self) -> Host:
        """The mean covariates of each group's events, shaped (cause, stratum, term)."""
        assert self.design is not None
        means = group_means(
            self.column(self.design.matrix), self.group, self.by_cause(self.subjects.num_events), self.num_groups
        )
        return means.reshape(self.causes, self.subjects.num_strata, -1)

    def regression(self, centres: Host | None = None) -> Regression:
        subjects, x = self.subjects, None
        if self.design is not None:
            blocks = (
                [self.design.matrix]
                if centres is None
                else [self.design.matrix - each[subjects.stratum] for each in centres]
            )
            x = np.stack([padded(block @ self.coding.basis, self.rows).T for block in blocks])
        cluster = None if subjects.cluster is None else padded(subjects.cluster.astype(np.int32), self.rows)
        root = None if self.design is None else self.coding.root
        return Regression(x, cluster, self.stretch, self.causes, len(subjects.clusters or ()), root)

    def effects(self, sites: dict[str, Host], draws: int) -> Effects:
        """From sites whose chains lie end to end."""
        coefficients = np.zeros((draws, 0, self.causes))
        if self.design is not None:
            coefficients = self.coding.coefficients(sites["beta"] / self.stretch).transpose(0, 2, 1)
        return Effects(coefficients, sites.get("frailty_variance"), sites.get("log_frailty"))

    def label(self, run: Run, settings: Settings, effects: Effects) -> tuple[xr.Dataset, xr.Dataset, dict[str, Any]]:
        own, dims, coords = {}, {"coefficients": ["term"], "log_frailty": ["frailty"]}, {}
        if self.subjects.clusters is not None:
            coords["frailty"] = self.subjects.clusters
        if self.design is not None:
            coefficients = effects.coefficients.reshape(*settings[:2], -1, self.causes)
            coords["term"] = self.design.terms
            own["coefficients"] = coefficients[..., 0] if self.subjects.causes is None else coefficients
            if self.subjects.causes is not None:
                dims["coefficients"], coords["mark"] = ["term", "mark"], self.subjects.causes
        return labelled(run, settings, own, dims, coords)
