"""The rows that the programs of `fit_hazard` read, with tied events spread over their periods."""

from collections.abc import Callable

import jax
import numpy as np

from crmpp.fit.common import Layout
from crmpp.frames.ties import event_bounds
from crmpp.models.mixture import HazardRows
from crmpp.models.regression import Regression
from crmpp.numerics.arrays import Host, padded, replaced
from crmpp.observations.checks import require_memory
from crmpp.observations.risk_sets import rival_share
from crmpp.results.survival.empirical import sum_at_risk

IsWide = Callable[[Host, Host], Host]
"""Whether the hazard could change much between each pair of times."""

# A period's middle stands for it with a relative error of u² / 12, where u is a row's hazard over the period. That is
# under 0.05 posterior s.d. while u² √events is below this.
_SLIGHT_DEPTH = 0.6


def _tied_rows(layout: Layout, lower: Host, upper: Host, log_risk: Host, is_wide: IsWide) -> tuple[Host, Host]:
    """For each row and cause, how long it is known to have survived, and the end of any interval for its event."""
    subjects, tied = layout.subjects, np.flatnonzero(upper > lower)
    # Ranks of times, offset by stratum, let one pass find every stratum's risk sets.
    ranks = np.unique(np.append(subjects.time, subjects.start), return_inverse=True)[1].reshape(2, -1)
    end, start = ranks + subjects.stratum * (ranks.max() + 2)
    moments, moment = np.unique(end[tied], return_inverse=True)
    risks = np.exp(log_risk)
    sums = np.column_stack([subjects.weights, subjects.weights[:, None] * risks])
    at_risk = sum_at_risk(sums, start - (subjects.entry is None), end, moments)[moment]

    is_own = subjects.cause[tied, None] == np.arange(layout.causes)
    deaths = np.column_stack([np.bincount(moment, subjects.weights[tied] * own)[moment] for own in is_own.T])
    everyone = deaths.sum(1, keepdims=True)
    depth = deaths * risks[tied] / np.maximum(at_risk[:, 1:], risks[tied])
    is_deep = np.bincount(moment, depth.max(1) ** 2 * np.sqrt(subjects.num_events.sum()) > _SLIGHT_DEPTH)[moment] > 0
    # Marks need an exact time.
    is_bracketed = (is_deep | is_wide(lower[tied], upper[tied]))[:, None] & (subjects.mark is None)
    rivals = rival_share(np.maximum(deaths, 1e-6), everyone - deaths, at_risk[:, :1] - everyone)
    lived = np.where(is_bracketed, np.where(is_own, 0.0, rivals), 0.5)

    survived = np.tile(lower[:, None], layout.causes)
    survived[tied] += lived * (upper - lower)[tied, None]
    bound = survived.copy()
    bound[tied] = np.where(is_bracketed & is_own, upper[tied, None], survived[tied])
    return survived, bound


def hazard_rows(layout: Layout, is_wide: IsWide, log_risk: Host | None = None) -> HazardRows:
    """With each row's `log_risk`, shaped (row, cause), the effects are taken as known."""
    subjects, filler = layout.subjects, layout.subjects.start[0]

    def in_blocks(values: Host, fill: float) -> Host:
        return padded(values, layout.rows, fill).T.ravel()

    rows = HazardRows(
        layout.column(subjects.time, filler),
        np.zeros(()) if subjects.entry is None else layout.column(subjects.start, filler),
        layout.by_cause(subjects.event),
        layout.column(subjects.weights),
        layout.group if layout.num_groups > 1 else None,
        upper=None if subjects.upper is None else layout.column(subjects.upper, np.inf),
        count=None if subjects.count is None else layout.column(subjects.count),
        mark=None if subjects.mark is None else layout.column(subjects.mark),
        offset=None if log_risk is None else in_blocks(log_risk, 0.0),
    )
    lower, upper = event_bounds(subjects)
    if subjects.upper is not None or (lower == upper).all():
        return rows
    log_risk = np.zeros((len(subjects), layout.causes)) if log_risk is None else log_risk
    survived, bound = _tied_rows(layout, lower, upper, log_risk, is_wide)
    has_intervals = (bound > survived).any()
    return replaced(rows, time=in_blocks(survived, filler), upper=in_blocks(bound, filler) if has_intervals else None)


def one_row_each(rows: HazardRows, regression: Regression) -> tuple[HazardRows, Regression]:
    """Weighted intervals as repeated rows, since the Gibbs sampler imputes one time for each."""
    if rows.upper is None:
        return rows, regression
    weights = rows.weights.reshape(regression.causes, -1)[0]
    is_repeated = rows.event.reshape(regression.causes, -1).any(0)
    copies = np.where(is_repeated, weights, 1).astype(int)
    require_memory(1000 * copies.sum(), "Repeating the weighted rows", 'Use method="auto".')
    index = np.arange(len(weights)).repeat(copies)
    blocks = (index + len(weights) * np.arange(regression.causes)[:, None]).ravel()
    rows = replaced(rows, weights=np.tile(weights / np.maximum(copies, 1), regression.causes))
    by_row = {name: part[..., index] for name in ("x", "cluster") if (part := getattr(regression, name)) is not None}
    return jax.tree.map(lambda leaf: leaf[blocks] if leaf.ndim else leaf, rows), replaced(regression, **by_row)
