"""Rows whose risks are known, reduced to sums by node, so that sampling costs the same for any number of them."""

import numpy as np

from crmpp.fit.smooth.nodes import share_to_nodes
from crmpp.kernels.tabulated import Separable
from crmpp.models.mixture import Binned, CurveInputs, HazardRows, Intervals, Smooth
from crmpp.numerics.arrays import Host, bucket, padded
from crmpp.results.survival.risk_totals import Spans

# Over the fourth root of the events, the range of log risks that one row stands for, within the accuracy rule.
_RISK_BIN = 1.0


def _merged(rows: HazardRows, within: Host) -> HazardRows:
    """The rows `within`, each from the start of its interval, with those alike in interval and risk as one."""
    assert rows.upper is not None
    log_risk, weights = np.zeros(within.sum()) if rows.offset is None else rows.offset[within], rows.weights[within]
    risk_bin = np.round(log_risk * weights.sum() ** 0.25 / _RISK_BIN)
    keys = np.column_stack([rows.member[within], rows.time[within], rows.upper[within], risk_bin])
    distinct, kind = np.unique(keys, axis=0, return_inverse=True)
    totals, size = np.bincount(kind, weights), bucket(len(distinct), least=32, steps=1)
    member, lower, upper, _ = padded(distinct, size).T
    return HazardRows(
        lower,
        lower,
        upper > lower,
        padded(totals, size),
        None if rows.group is None else member.astype(np.int32),
        upper=upper,
        offset=padded(np.bincount(kind, weights * log_risk) / totals, size),
    )


def bin_rows(inputs: CurveInputs) -> Binned:
    """For rows whose times are node numbers."""
    rows, (curve, tables) = inputs.rows, inputs.mixture
    nodes, groups, group = len(tables.values), curve.mean.shape[:-1], rows.member.astype(np.intp)
    within = np.zeros(len(group), bool) if rows.upper is None else rows.event & (rows.upper > rows.time)
    exact = rows.event & ~within
    counts = share_to_nodes(rows.time[exact], rows.weights[exact], group[exact], (group.max() + 1, nodes))
    spans = Spans(group * nodes + rows.entry, group * nodes + rows.time, rows.weights, counts.size)
    at_risk = spans.totals(np.ones(len(group)) if rows.offset is None else np.exp(rows.offset))
    exposure = at_risk.reshape(*groups, nodes)[..., :-1] @ np.maximum(np.diff(tables.integrals, axis=0), 0)
    intervals = Intervals(_merged(rows, within), tables) if within.any() else None
    return Binned(Smooth(curve, Separable(((tables.values,),))), counts.reshape(*groups, nodes), exposure, intervals)
