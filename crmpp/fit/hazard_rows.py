"""The rows that the programs of `fit_hazard` read, with tied events spread over their periods."""

from collections.abc import Callable

import jax
import numpy as np

from crmpp.fit.common import Layout
from crmpp.frames.ties import event_bounds
from crmpp.models.mixture import HazardRows
from crmpp.models.regression import Regression
from crmpp.numerics.arrays import Host, bucket, padded, replaced
from crmpp.observations.checks import require_memory
from crmpp.observations.risk_sets import rival_share
from crmpp.results.survival.empirical import sum_at_risk

IsWide = Callable[[Host, Host], Host]
"""Whether the hazard could change much between each pair of times."""

# A period's middle stands for it with a relative error of u² / 12, where u is a row's hazard over the period. That is
# under 0.05 posterior s.d. while u² √events is below this.
_SLIGHT_DEPTH = 0.6


def _assess_ties(layout: Layout, lower: Host, upper: Host, log_risk: Host, is_wide: IsWide) -> tuple[Host, Host]:
    """Whether each row needs its whole period, and the share of that for which it counts as at risk of other causes."""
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
    is_bracketed, shares = np.zeros(len(subjects), bool), np.zeros((len(subjects), layout.causes))
    is_bracketed[tied] = (is_deep | is_wide(lower[tied], upper[tied])) & (subjects.mark is None)  # marks need a time
    shares[tied] = ~is_own * rival_share(np.maximum(deaths, 1e-6), everyone - deaths, at_risk[:, :1] - everyone)
    return is_bracketed, shares


def _take(rows: HazardRows, regression: Regression, index: Host) -> tuple[HazardRows, Regression]:
    """The rows at `index` within each cause's block."""
    blocks = (index + len(rows.time) // regression.causes * np.arange(regression.causes)[:, None]).ravel()
    by_row = {name: part[..., index] for name in ("x", "cluster") if (part := getattr(regression, name)) is not None}
    return jax.tree.map(lambda leaf: leaf[blocks] if leaf.ndim else leaf, rows), replaced(regression, **by_row)


def _with_rivals(rows: HazardRows, regression: Regression, dead: Host, shares: Host) -> tuple[HazardRows, Regression]:
    """A further row for each of the `dead`, at risk of other causes through its period, with `shares` of its weight.

    Censoring it partway would instead tell of the hazard's shape within the period, of which the data say nothing.
    """
    size, more = len(rows.time) // regression.causes, bucket(len(dead), least=32, steps=2)
    rows = replaced(rows, entry=np.broadcast_to(rows.entry, rows.time.shape))
    rows, regression = _take(rows, regression, np.append(np.arange(size), padded(dead, more)))
    assert rows.upper is not None
    time, entry, event, weights, upper = (
        part.reshape(regression.causes, -1)[:, size:]
        for part in (rows.time, rows.entry, rows.event, rows.weights, rows.upper)
    )
    entry[:], time[:], event[:] = time, upper, False
    weights *= padded(shares[dead], more).T
    return rows, regression


def hazard_rows(
    layout: Layout, regression: Regression, is_wide: IsWide, log_risk: Host | None = None
) -> tuple[HazardRows, Regression]:
    """With each row's `log_risk`, shaped (row, cause), the effects are taken as known."""
    subjects, filler = layout.subjects, layout.subjects.start[0]

    rows = HazardRows(
        layout.column(subjects.time, filler),
        np.zeros(()) if subjects.entry is None else layout.column(subjects.start, filler),
        layout.by_cause(subjects.event),
        layout.column(subjects.weights),
        layout.group if layout.num_groups > 1 else None,
        upper=None if subjects.upper is None else layout.column(subjects.upper, np.inf),
        count=None if subjects.count is None else layout.column(subjects.count),
        mark=None if subjects.mark is None else layout.column(subjects.mark),
        offset=None if log_risk is None else padded(log_risk, layout.rows).T.ravel(),
    )
    lower, upper = event_bounds(subjects)
    if subjects.upper is not None or (lower == upper).all():
        return rows, regression
    log_risk = np.zeros((len(subjects), layout.causes)) if log_risk is None else log_risk
    is_bracketed, shares = _assess_ties(layout, lower, upper, log_risk, is_wide)
    lower, upper = (layout.column(np.where(is_bracketed, end, (lower + upper) / 2), filler) for end in (lower, upper))
    rows = replaced(rows, time=lower, upper=upper if is_bracketed.any() else None)
    if layout.causes == 1 or not is_bracketed.any():
        return rows, regression
    return _with_rivals(rows, regression, np.flatnonzero(is_bracketed), shares)


def one_row_each(rows: HazardRows, regression: Regression) -> tuple[HazardRows, Regression]:
    """Weighted intervals as repeated rows, since the Gibbs sampler imputes one time for each."""
    if rows.upper is None:
        return rows, regression
    copies = np.where(rows.event, rows.weights, 1).reshape(regression.causes, -1).max(0).astype(int)
    require_memory(1000 * copies.sum(), "Repeating the weighted rows", 'Use method="auto".')
    rows = replaced(rows, weights=rows.weights / np.tile(copies, regression.causes))
    return _take(rows, regression, np.arange(len(copies)).repeat(copies))
