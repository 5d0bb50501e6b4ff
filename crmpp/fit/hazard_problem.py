"""What every route of `fit_hazard` shares: its data and settings, and the fit that its draws become."""

from typing import Any

import numpy as np

from crmpp.fit.common import Layout, flat
from crmpp.fit.priors import outline
from crmpp.frames.design import Design
from crmpp.frames.subjects import Subjects
from crmpp.infer.chains import Run, Settings
from crmpp.kernels import Kernel
from crmpp.measures.measure import Measure
from crmpp.models.mixture import HazardRows
from crmpp.models.priors import MixturePrior
from crmpp.numerics.arrays import Host
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline

_TAIL_STREAM = 5


class HazardProblem:
    def __init__(self, subjects: Subjects, design: Design | None, prior: Any, settings: Settings) -> None:
        self.subjects, self.design, self.prior, self.settings = subjects, design, prior, settings
        self.layout = layout = Layout(subjects, design, len(subjects.causes or [0]))
        self.groups = (layout.num_groups,) if layout.num_groups > 1 else ()
        self.events = int(subjects.num_events.sum())
        self._has_own_base = outline(prior, MixturePrior).base is not None

    def baseline(self, kernel: Kernel, measure: Measure, offset: float = 0.0) -> MixtureBaseline:
        """A base of the user's own says what comes after follow-up. The default ones stop there, so they get a tail."""
        mixtures, strata = MixtureDraws.of_members(kernel, measure), self.subjects.num_strata
        by_stratum = [mixtures[stratum::strata] for stratum in range(strata)]
        baseline = MixtureBaseline.for_subjects(by_stratum, self.subjects, offset)
        if self._has_own_base:
            return baseline
        return baseline.with_tail(self.subjects.end.max(), np.random.default_rng([self.settings.seed, _TAIL_STREAM]))

    def sample(self, run: Run) -> Sample:
        effects = self.layout.effects(flat(run.sites), self.settings.chains * self.settings.draws)
        return Sample(self.subjects, effects, self.design)

    def result(self, run: Run, baseline: MixtureBaseline) -> SurvivalFit:
        sample = self.sample(run)
        return SurvivalFit(*self.layout.label(run, self.settings, sample.effects), sample, baseline)

    def totals(self, rows: HazardRows) -> tuple[Host, Host]:
        """Each group's events and time at risk, with floors that keep their ratio positive and finite."""
        events, ends = (
            np.bincount(rows.member, rows.weights * (rows.event if rows.count is None else rows.count)),
            rows.time,
        )
        if rows.upper is not None:
            ends = np.where(rows.event, (rows.time + rows.upper) / 2, rows.time)
        risks = rows.weights if rows.offset is None else rows.weights * np.exp(rows.offset)
        at_risk = np.bincount(rows.member, risks * np.maximum(ends - rows.entry, 0))
        at_risk = np.where(at_risk > 0, at_risk, np.ptp(self.subjects.box[0]))
        return np.maximum(events, 0.5).reshape(self.groups), at_risk.reshape(self.groups)
