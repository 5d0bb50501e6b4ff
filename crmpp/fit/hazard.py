"""`fit_hazard`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import jax
import numpy as np

from crmpp.fit.chosen import fit_chosen, sample_by
from crmpp.fit.common import Layout, check_method, flat, read_settings
from crmpp.fit.smooth import bumps
from crmpp.fit.smooth.alternating import Alternating
from crmpp.fit.smooth.nodes import choose_nodes, rounding_step, share_to_nodes, tabulate, tabulate_rounded
from crmpp.fit.smooth.samplers import GuidedSampler, OnNodes, OnRows, run_guided
from crmpp.frames.design import Design, take
from crmpp.frames.subjects import Subjects, read_subjects
from crmpp.infer.chains import Run, Settings
from crmpp.kernels import Kernel
from crmpp.kernels.tabulated import Separable
from crmpp.measures.measure import Measure
from crmpp.models.mixture import Binned, Chosen, CurveInputs, HazardInputs, HazardRows, Smooth, hazard_model
from crmpp.models.priors import MixturePrior, needs_kernel, read_kernel, read_prior
from crmpp.numerics.arrays import Host, replaced
from crmpp.observations.checks import require_memory
from crmpp.results.mixtures import MixtureDraws, fixed_mixture
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline

EVENTS_TO_ALTERNATE = 30  # for each term; with fewer, a coefficient's conditional law is too far from normal


class _Problem:
    def __init__(self, subjects: Subjects, design: Design | None, prior: Any, settings: Settings) -> None:
        self.subjects, self.design, self.prior, self.settings = subjects, design, prior, settings
        self.layout = layout = Layout(subjects, design, len(subjects.causes or [0]))
        self.groups = (layout.num_groups,) if layout.num_groups > 1 else ()
        self.events = int(subjects.num_events.sum())
        optional = {
            name: layout.column(values)
            for name in ("upper", "count", "mark")
            if (values := getattr(subjects, name)) is not None
        }
        time = layout.column(subjects.time, subjects.start[0])
        entry = np.zeros(()) if subjects.entry is None else layout.column(subjects.start, subjects.start[0])
        if "upper" in optional:
            optional["upper"] = layout.column(subjects.upper, np.inf)
        self.rows = HazardRows(
            time,
            entry,
            layout.by_cause(subjects.event),
            layout.column(subjects.weights),
            layout.group if self.groups else None,
            **optional,
        )

    def result(
        self, run: Run, kernel: Kernel, measure: Measure, offset: float = 0.0
    ) -> tuple[SurvivalFit, list[MixtureDraws]]:
        subjects, strata = self.subjects, self.subjects.num_strata
        effects = self.layout.effects(flat(run.sites), measure.log_weights.shape[0])
        mixtures = MixtureDraws.of_members(kernel, measure)
        baseline = MixtureBaseline.for_subjects(
            [mixtures[stratum::strata] for stratum in range(strata)], subjects, offset
        )
        return SurvivalFit(
            *self.layout.label(run, self.settings, effects), Sample(subjects, effects, self.design), baseline
        ), mixtures

    def totals(self) -> tuple[Host, Host]:
        """Each group's events and time at risk, with floors that keep their ratio positive and finite."""
        subjects, group = self.subjects, self.layout.group
        events = np.bincount(group, self.layout.by_cause(subjects.num_events))
        ends = subjects.time if subjects.upper is None else subjects.event_times
        at_risk = np.bincount(group, self.layout.column(subjects.weights * (ends - subjects.start)))
        at_risk = np.where(at_risk > 0, at_risk, np.ptp(subjects.box[0]))
        return np.maximum(events, 0.5).reshape(self.groups), at_risk.reshape(self.groups)

    def fit_chosen(self, kernel: Any, method: str) -> SurvivalFit:
        rows, box = self.rows, self.subjects.box
        volume = np.ptp(box[0]) * np.divide(*self.totals())
        inputs = HazardInputs(rows, self.layout.regression(), self.prior, Chosen(kernel, box, volume, 8, self.groups))
        return fit_chosen(
            hazard_model,
            inputs,
            method,
            self.settings,
            self.events,
            lambda run: self.result(run, *flat(run.sites["_mixture"])),
        )

    def fit_smooth(self, method: str) -> SurvivalFit:
        layout, warp = self.layout, bumps.choose_warp(self.subjects)
        cells, draws = bumps.place_bumps(warp), self.settings.chains * self.settings.draws
        require_memory(3 * layout.num_groups * len(cells.locations) * draws, "The draws", "Merge strata.")
        step = rounding_step(warp, self.subjects)
        curve = bumps.prior_curve(cells, *self.totals(), warp.place(step or 0.0))
        rows, kernel, notes = self._tabulated(warp, cells, step, wants_exact=method == "gibbs")
        # Centring on the events keeps the coefficients from being correlated with the baseline's level.
        centres = None if self.design is None else layout.event_centres()

        def build(run: Run) -> SurvivalFit:
            log_weights = flat(run.sites["_mixture"])
            if centres is not None:
                shift = np.einsum(
                    "dpc,csp->dcs", layout.effects(flat(run.sites), len(log_weights)).coefficients, centres
                )
                log_weights = log_weights - shift.reshape(-1, *self.groups, 1)
            return self.result(run, *fixed_mixture(cells.kernel, cells.locations, log_weights), warp.offset)[0]

        def watch(sites: dict[str, Host]) -> Host:
            return build(Run(sites, {}, {})).monitored()

        inputs = HazardInputs(rows, layout.regression(centres), self.prior, Smooth(curve, kernel))
        if method == "auto":
            run = run_guided(*self._fastest(inputs), inputs, self.settings, watch)
        else:
            run = sample_by(method, hazard_model, inputs, self.settings, self.events, watch)
        return build(run._replace(notes={"method": "hmc"} | notes | run.notes))

    def _tabulated(
        self, warp: bumps.Warp, cells: bumps.Bumps, step: float | None, wants_exact: bool
    ) -> tuple[HazardRows, Kernel, dict[str, Any]]:
        """The rows with their times as node numbers, the kernel's tables, and what a fit should record of them."""
        subjects = self.subjects
        times = {
            name: t - warp.offset for name in ("time", "entry", "upper") if (t := getattr(self.rows, name)) is not None
        }
        if wants_exact and step is None:
            return replaced(self.rows, **times), cells.kernel, {}
        nodes = choose_nodes(warp, np.concatenate([t[np.isfinite(t)] for t in times.values()]), self.events)
        positions = {
            name: np.where(np.isfinite(t), np.interp(t, nodes, np.arange(len(nodes))), t) for name, t in times.items()
        }
        rows, notes = replaced(self.rows, **positions), {"num_nodes": len(nodes)}
        if step is None:
            return rows, tabulate(cells, nodes), notes
        tables = tabulate_rounded(cells, nodes, subjects.time[subjects.event] - warp.offset, step, times["time"].max())
        return rows, tables, notes | {"rounding_step": step}

    def _fastest(self, inputs: CurveInputs) -> tuple[GuidedSampler, Any]:
        subjects = self.subjects
        if subjects.cluster is not None or subjects.upper is not None or subjects.count is not None:
            return OnRows(), inputs
        if self.design is None:
            return OnNodes(), self._binned(inputs)
        fewest = self.layout.by_cause(subjects.num_events).reshape(self.layout.causes, -1).sum(1).min()
        if fewest >= EVENTS_TO_ALTERNATE * len(self.design.terms):
            return Alternating(), (inputs, self._binned(inputs))
        return OnRows(), inputs

    def _binned(self, inputs: CurveInputs) -> Binned:
        rows, (curve, tables) = inputs.rows, inputs.mixture

        def on_nodes(position: Host, values: Host) -> Host:
            shape = self.layout.num_groups, len(tables.values)
            return share_to_nodes(np.broadcast_to(position, values.shape), values, self.layout.group, shape).reshape(
                *self.groups, -1
            )

        ends = on_nodes(rows.time, rows.weights) - on_nodes(rows.entry, rows.weights)
        counts = on_nodes(rows.time, rows.weights * rows.event)
        return Binned(Smooth(curve, Separable(((tables.values,),))), counts, ends @ tables.integrals)


def _one_row_each(subjects: Subjects, design: Design | None) -> tuple[Subjects, Design | None]:
    """Weights as repeated rows."""
    require_memory(1000 * subjects.weights.sum(), "Repeating the weighted rows", 'Use method="auto".')
    rows = np.arange(len(subjects)).repeat(subjects.weights.astype(int))
    arrays = {
        field.name: values[rows]
        for field in fields(subjects)
        if isinstance(values := getattr(subjects, field.name), np.ndarray)
    }
    repeated = replace(subjects, **arrays | {"weights": np.ones(len(rows))})
    return repeated, design and replace(design, columns=take(design.columns, rows), matrix=design.matrix[rows])


def fit_hazard(
    data: Any = None,
    *,
    time: Any,
    event: Any = None,
    covariates: str | Sequence[str] | None = None,
    entry: Any = None,
    count: Any = None,
    mark: Any = None,
    strata: Any = None,
    frailty: Any = None,
    weights: Any = None,
    origin: Any = None,
    on_invalid: str = "raise",
    kernel: Any = None,
    prior: Any = None,
    prior_only: bool = False,
    method: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
    devices: Sequence[Any] | None = None,
) -> SurvivalFit:
    """Fit a smooth hazard, as a mixture of kernels over a completely random measure.

    The arguments are those of `fit_survival`, and these.

    Args:
        time: Also a pair `(lower, upper)`, for an event in (lower, upper]. A missing or infinite upper bound is right
            censoring, a missing or zero lower bound left censoring, and equal bounds an exact time.
        count: The number of events in (entry, time], for panel counts.
        kernel: One from `crmpp.kernels`, or a function that samples its parameters and returns one. By default, narrow
            bumps follow a random curve, so that the smoothness adapts.
        prior: A `MixturePrior`, an intensity, or a function that samples hyperparameters and returns either.
        method: `"auto"` takes the fastest valid sampler, `"nuts"` NumPyro's NUTS, and `"gibbs"` Proposition 2.
    """
    arguments, settings = locals(), read_settings(chains, draws, seed, progress, devices)
    check_method(method, ("auto", "nuts", "gibbs"))
    subjects, design = read_subjects(data, arguments)
    if not subjects.end.any():
        raise ValueError("Every time is 0, so there is no follow-up over which to estimate a hazard. Check the times.")
    if method == "gibbs" and subjects.upper is not None:
        subjects, design = _one_row_each(subjects, design)
    with jax.enable_x64(True):
        prior, kernel = read_prior(prior, MixturePrior), read_kernel(kernel)
        problem, method = _Problem(subjects, design, prior, settings), "prior" if prior_only else method
        is_smooth = kernel is None and subjects.mark is None and not needs_kernel(prior)
        fit = problem.fit_smooth(method) if is_smooth else problem.fit_chosen(kernel, method)
    if not prior_only:
        fit.warn_of_problems()
    return fit
