"""What every route of `fit_hazard` shares: the rows that its programs read, and the fit that its draws become."""

from typing import Any

import numpy as np

from crmpp.fit.common import Layout, flat
from crmpp.frames.design import Design
from crmpp.frames.subjects import Subjects
from crmpp.infer.chains import Run, Settings
from crmpp.kernels import Kernel
from crmpp.measures.measure import Measure
from crmpp.models.mixture import HazardRows
from crmpp.numerics.arrays import Host
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline


class HazardProblem:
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
