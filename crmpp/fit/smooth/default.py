"""`fit_hazard` under its default prior: the bumps, the nodes, and the fastest sampler that the data allow."""

from typing import Any

import numpy as np

from crmpp.fit.chosen import sample_by
from crmpp.fit.common import flat
from crmpp.fit.hazard_problem import HazardProblem
from crmpp.fit.smooth import bumps
from crmpp.fit.smooth.alternating import Alternating
from crmpp.fit.smooth.nodes import choose_nodes, rounding_step, share_to_nodes, tabulate, tabulate_rounded
from crmpp.fit.smooth.samplers import GuidedSampler, OnNodes, OnRows, run_guided
from crmpp.infer.chains import Run
from crmpp.kernels import Kernel
from crmpp.kernels.tabulated import Separable
from crmpp.models.mixture import Binned, CurveInputs, HazardInputs, HazardRows, Smooth, hazard_model
from crmpp.numerics.arrays import Host, replaced
from crmpp.observations.checks import require_memory
from crmpp.results.mixtures import fixed_mixture
from crmpp.results.survival.fit import SurvivalFit

EVENTS_TO_ALTERNATE = 30  # for each term; with fewer, a coefficient's conditional law is too far from normal


def _tabulated(
    problem: HazardProblem, warp: bumps.Warp, cells: bumps.Bumps, step: float | None, wants_exact: bool
) -> tuple[HazardRows, Kernel, dict[str, Any]]:
    """The rows with their times as node numbers, the kernel's tables, and what a fit should record of them."""
    subjects = problem.subjects
    times = {
        name: t - warp.offset for name in ("time", "entry", "upper") if (t := getattr(problem.rows, name)) is not None
    }
    if wants_exact and step is None:
        return replaced(problem.rows, **times), cells.kernel, {}
    nodes = choose_nodes(warp, np.concatenate([t[np.isfinite(t)] for t in times.values()]), problem.events)
    positions = {
        name: np.where(np.isfinite(t), np.interp(t, nodes, np.arange(len(nodes))), t) for name, t in times.items()
    }
    rows, notes = replaced(problem.rows, **positions), {"num_nodes": len(nodes)}
    if step is None:
        return rows, tabulate(cells, nodes), notes
    tables = tabulate_rounded(cells, nodes, subjects.time[subjects.event] - warp.offset, step, times["time"].max())
    return rows, tables, notes | {"rounding_step": step}


def _fastest(problem: HazardProblem, inputs: CurveInputs) -> tuple[GuidedSampler, Any]:
    subjects = problem.subjects
    if subjects.cluster is not None or subjects.upper is not None or subjects.count is not None:
        return OnRows(), inputs
    if problem.design is None:
        return OnNodes(), _binned(problem, inputs)
    fewest = problem.layout.by_cause(subjects.num_events).reshape(problem.layout.causes, -1).sum(1).min()
    if fewest >= EVENTS_TO_ALTERNATE * len(problem.design.terms):
        return Alternating(), (inputs, _binned(problem, inputs))
    return OnRows(), inputs


def _binned(problem: HazardProblem, inputs: CurveInputs) -> Binned:
    rows, (curve, tables) = inputs.rows, inputs.mixture

    def on_nodes(position: Host, values: Host) -> Host:
        shape = problem.layout.num_groups, len(tables.values)
        return share_to_nodes(np.broadcast_to(position, values.shape), values, problem.layout.group, shape).reshape(
            *problem.groups, -1
        )

    ends = on_nodes(rows.time, rows.weights) - on_nodes(rows.entry, rows.weights)
    counts = on_nodes(rows.time, rows.weights * rows.event)
    return Binned(Smooth(curve, Separable(((tables.values,),))), counts, ends @ tables.integrals)


def fit_smooth(problem: HazardProblem, method: str) -> SurvivalFit:
    layout, warp = problem.layout, bumps.choose_warp(problem.subjects)
    cells, draws = bumps.place_bumps(warp), problem.settings.chains * problem.settings.draws
    require_memory(3 * layout.num_groups * len(cells.locations) * draws, "The draws", "Merge strata.")
    step = rounding_step(warp, problem.subjects)
    curve = bumps.prior_curve(cells, *problem.totals(), warp.place(step or 0.0))
    rows, kernel, notes = _tabulated(problem, warp, cells, step, wants_exact=method == "gibbs")
    # Centring on the events keeps the coefficients from being correlated with the baseline's level.
    centres = None if problem.design is None else layout.event_centres()

    def build(run: Run) -> SurvivalFit:
        log_weights = flat(run.sites["_mixture"])
        if centres is not None:
            shift = np.einsum("dpc,csp->dcs", layout.effects(flat(run.sites), len(log_weights)).coefficients, centres)
            log_weights = log_weights - shift.reshape(-1, *problem.groups, 1)
        return problem.result(run, *fixed_mixture(cells.kernel, cells.locations, log_weights), warp.offset)[0]

    def watch(sites: dict[str, Host]) -> Host:
        return build(Run(sites, {}, {})).monitored()

    inputs = HazardInputs(rows, layout.regression(centres), problem.prior, Smooth(curve, kernel))
    if method == "auto":
        run = run_guided(*_fastest(problem, inputs), inputs, problem.settings, watch)
    else:
        run = sample_by(method, hazard_model, inputs, problem.settings, problem.events, watch)
    return build(run._replace(notes={"method": "hmc"} | notes | run.notes))
