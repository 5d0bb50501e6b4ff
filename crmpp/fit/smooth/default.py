"""`fit_hazard` under its default prior: the bumps, the nodes, and the fastest sampler that the data allow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from crmpp.fit.chosen import sample_by
from crmpp.fit.common import flat, labelled
from crmpp.fit.hazard_problem import HazardProblem
from crmpp.fit.hazard_rows import hazard_rows, one_row_each
from crmpp.fit.smooth import bumps, profiled
from crmpp.fit.smooth.binned import bin_rows
from crmpp.fit.smooth.nodes import choose_nodes, tabulate
from crmpp.fit.smooth.samplers import OnNodes, OnRows, run_guided
from crmpp.infer.chains import Run, Settings
from crmpp.kernels import Kernel
from crmpp.models.mixture import HazardInputs, HazardRows, Smooth, hazard_model
from crmpp.models.priors import MixturePrior, is_program
from crmpp.models.regression import Regression
from crmpp.numerics.arrays import Host, replaced
from crmpp.observations.checks import require_memory
from crmpp.results.mixtures import fixed_mixture
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.population import Effects
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline

_SECOND_STAGE = 2**63  # added to the seed, so that the curve's random numbers are not the effects'


class _Smooth:
    def __init__(self, problem: HazardProblem, method: str) -> None:
        self.problem, self.method, self.warp = problem, method, bumps.choose_warp(problem.subjects)
        self.cells, draws = bumps.place_bumps(self.warp), problem.settings.chains * problem.settings.draws
        require_memory(4 * problem.layout.num_groups * bumps.NUM_BUMPS * draws, "The draws", "Ask for fewer draws.")

    def _tabulated(self, rows: HazardRows) -> tuple[HazardRows, Kernel, dict[str, Any]]:
        """The rows with their times as node numbers, the kernel's tables, and what a fit should record of them."""
        times = {
            name: t - self.warp.offset for name in ("time", "entry", "upper") if (t := getattr(rows, name)) is not None
        }
        if self.method == "gibbs":
            return replaced(rows, **times), self.cells.kernel, {}
        every = np.concatenate([t[np.isfinite(t)] for t in times.values()])
        nodes = choose_nodes(self.warp, every, self.problem.events)
        positions = {
            name: np.where(np.isfinite(t), np.interp(t, nodes, np.arange(len(nodes))), t) for name, t in times.items()
        }
        return replaced(rows, **positions), tabulate(self.cells, nodes), {"num_nodes": len(nodes)}

    def _baseline(self, log_weights: Host) -> MixtureBaseline:
        mixture = fixed_mixture(self.cells.kernel, self.cells.locations, log_weights)
        return self.problem.baseline(*mixture, self.warp.offset)

    def _sample(
        self,
        rows: HazardRows,
        regression: Regression,
        prior: Any,
        settings: Settings,
        watch: Callable[[dict[str, Host]], Host],
    ) -> Run:
        problem, subjects = self.problem, self.problem.subjects
        curve = bumps.prior_curve(self.warp, self.cells, *problem.totals(rows), subjects)
        rows, kernel, notes = self._tabulated(rows)
        if self.method == "gibbs":
            rows, regression = one_row_each(rows, regression)
        inputs = HazardInputs(rows, regression, prior, Smooth(curve, kernel))
        if self.method != "auto":
            run = sample_by(self.method, hazard_model, inputs, settings, problem.events, watch)
        elif subjects.upper is None and subjects.count is None:
            run = run_guided(OnNodes(), bin_rows(inputs), inputs, settings, watch)
        else:
            run = run_guided(OnRows(), inputs, inputs, settings, watch)
        return run._replace(notes={"method": "hmc"} | notes | run.notes)

    def fit_jointly(self) -> SurvivalFit:
        problem, layout = self.problem, self.problem.layout
        # Centring on the events keeps the coefficients from being correlated with the baseline's level.
        centres = None if problem.design is None else layout.event_centres()

        def build(run: Run) -> SurvivalFit:
            log_weights = flat(run.sites["_mixture"])
            if centres is not None:
                shift = np.einsum("dpc,csp->dcs", problem.sample(run).effects.coefficients, centres)
                log_weights = log_weights - shift.reshape(-1, *problem.groups, 1)
            return problem.result(run, self._baseline(log_weights))

        def watch(sites: dict[str, Host]) -> Host:
            return build(Run(sites, {}, {})).monitored()

        rows, regression = hazard_rows(layout, layout.regression(centres), self.warp.is_wide)
        return build(self._sample(rows, regression, problem.prior, problem.settings, watch))

    def fit_in_stages(self) -> SurvivalFit:
        problem, layout, settings = self.problem, self.problem.layout, self.problem.settings
        effects = profiled.sample_by_risk_sets(problem, self.method)
        sample = problem.sample(effects)
        known = Regression(None, None, 1.0, layout.causes, 0, None)
        rows, known = hazard_rows(layout, known, self.warp.is_wide, sample.mean_log_risks())
        no_effects = Sample(problem.subjects, Effects(sample.effects.coefficients[:, :0]))
        unlabelled = labelled(Run({}, {}, {}), settings, {}, {}, {})

        def watch(sites: dict[str, Host]) -> Host:
            return SurvivalFit(*unlabelled, no_effects, self._baseline(flat(sites["_mixture"]))).monitored()

        curve = self._sample(rows, known, MixturePrior(), settings._replace(seed=settings.seed + _SECOND_STAGE), watch)
        log_weights = flat(curve.sites["_mixture"])
        changes = profiled.log_risk_changes(sample, self._baseline(log_weights), self.warp.edges())
        return problem.result(
            profiled.joined(effects, curve), self._baseline(log_weights - changes.reshape(log_weights.shape))
        )


def fit_smooth(problem: HazardProblem, method: str) -> SurvivalFit:
    subjects, smooth = problem.subjects, _Smooth(problem, method)
    has_effects = problem.design is not None or subjects.cluster is not None or is_program(problem.prior)
    has_risk_sets = subjects.upper is None and subjects.count is None
    return smooth.fit_in_stages() if has_effects and has_risk_sets and method != "prior" else smooth.fit_jointly()
