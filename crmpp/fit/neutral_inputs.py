"""From subjects to the inputs of the neutral-to-the-right program."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from crmpp.fit.centring import default_prior, fit_weibull
from crmpp.fit.common import Layout
from crmpp.frames.design import Design
from crmpp.frames.subjects import Subjects
from crmpp.levy import BetaProcess, BetaStacyProcess, Levy
from crmpp.models.neutral import NeutralInputs
from crmpp.models.priors import is_program
from crmpp.numerics.arrays import replaced
from crmpp.observations.deaths import MOST_EXACT_TIMES
from crmpp.observations.survival import SurvivalData


def _can_be_thinned(prior: Any) -> bool:
    """Whether a measure that carries the causes as marks is the sum of equal measures, one for each cause."""
    if is_program(prior) or prior.marks is not None or not isinstance(prior.levy, Levy | None):
        return False
    return all(part is None or not part.batch_shape for part in (prior.levy, prior.base))


def num_measures(subjects: Subjects, design: Design | None, prior: Any) -> int:
    """One for each cause if effects differ by cause, or if the times are so many that they must be pooled."""
    if subjects.causes is None:
        return 1
    if design is not None or subjects.cluster is not None:
        return len(subjects.causes)
    is_long = len(np.unique(subjects.time[subjects.event])) > 2 * MOST_EXACT_TIMES
    return len(subjects.causes) if is_long and _can_be_thinned(prior) else 1


def neutral_inputs(layout: Layout, prior: Any) -> NeutralInputs:
    subjects = layout.subjects
    marks = subjects.mark if subjects.causes is None or layout.causes > 1 else subjects.cause
    marks = marks[:, 0] if marks is not None and marks.shape[1:] == (1,) else marks
    data = SurvivalData(
        layout.column(subjects.time, subjects.time.max()),
        layout.by_cause(subjects.event),
        entry=None if subjects.entry is None else layout.column(subjects.entry),
        mark=None if marks is None else layout.column(marks),
        strata=layout.group,
        weights=layout.column(subjects.weights),
        origin=None if subjects.entry is None else subjects.origin,
        competing=layout.column(subjects.event),
    )
    is_beta = not is_program(prior) and isinstance(prior.levy, BetaProcess | BetaStacyProcess | None)
    if data.atoms is not None and is_beta:
        # Their order drops out, and its tables would only make every data set compile anew.
        data.atoms = replaced(data.atoms, orders=None, too_tangled=False)
    events = layout.by_cause(subjects.num_events).reshape(layout.causes, -1)[:, : len(subjects)]
    if layout.causes > 1 and layout.design is None and subjects.cluster is None:
        # This is still the prior of one marked measure: each cause has the whole base, and its share of the jumps.
        events = np.tile(subjects.num_events, (layout.causes, 1))
        prior = replace(prior, levy=(prior.levy or BetaProcess(1.0, 1.0)).scale(1 / layout.causes))
    weibull = fit_weibull(subjects.time, subjects.entry, events, subjects.weights, subjects.stratum)
    centring = weibull, default_prior(data, *weibull)
    centring = jax.tree.map(lambda part: part[0], centring) if layout.num_groups == 1 else centring
    return NeutralInputs(data, layout.regression(), prior, *centring)
