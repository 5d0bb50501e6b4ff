"""The total risk of those at risk in each cell of time, for every draw of the effects."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from crmpp.infer.workers import gather, in_background
from crmpp.numerics.arrays import Host

if TYPE_CHECKING:
    from crmpp.results.survival.selection import Sample

_VALUES_AT_ONCE = 2**21
# Of a row's log risk over the draws. The second-order expansion then errs by well under 0.05 posterior s.d.
_SLIGHT_SPREAD = 0.4


class Spans:
    """Rows that each cover the cells from `start` to `end`, which are fractional cell numbers, with some weight.

    Risks can differ by many orders of magnitude, so totals must not come from subtracting those who have left. Each
    run of whole cells is instead cut at a multiple of a power of 2, and its two parts are summed towards that cut.
    """

    def __init__(self, start: Host, end: Host, weights: Host, cells: int) -> None:
        self.cells, self.size = cells, 2 ** int(cells).bit_length()
        first, last = np.ceil(start).astype(int), np.floor(end).astype(int) - 1
        whole, two_parts = first <= last, first < last
        level = np.maximum(np.frexp((first ^ last) * whole)[1] - 1, 0)
        self.levels = np.flatnonzero(np.bincount(level))
        table = (1 + 2 * np.searchsorted(self.levels, level)) * self.size
        # The parts of a cell at each end, and then the two parts of the run.
        places = np.column_stack([np.maximum(first - 1, 0), last + 1, table + first, table + self.size + last])
        shares = np.column_stack(
            [np.minimum(first, end) - start, (end - last - 1) * (first <= last + 1), whole, two_parts]
        )
        entries = (
            (np.maximum(shares, 0) * weights[:, None]).ravel(),
            (places * (shares > 0)).ravel(),
            4 * np.arange(len(start) + 1),
        )
        self.matrix = sparse.csc_array(entries, ((1 + 2 * len(self.levels)) * self.size, len(start)))
        self.matrix.eliminate_zeros()

    def totals(self, values: Host) -> Host:
        """For each cell, the sum over the rows of `values`, times each row's weight and its share of the cell."""
        tables = (self.matrix @ values.reshape(len(values), -1)).reshape(-1, self.size, values[0].size)
        totals = tables[0]
        for level, onwards, backwards in zip(self.levels, tables[1::2], tables[2::2], strict=True):
            blocks = (-1, 2**level, totals.shape[1])
            totals += onwards.reshape(blocks).cumsum(1).reshape(totals.shape)
            totals += backwards.reshape(blocks)[:, ::-1].cumsum(1)[:, ::-1].reshape(totals.shape)
        return totals[: self.cells].reshape(self.cells, *values.shape[1:])

    @classmethod
    def in_time(cls, start: Host, end: Host, weights: Host, edges: Host) -> "Spans":
        numbers = np.arange(len(edges))
        return cls(np.interp(start, edges, numbers), np.interp(end, edges, numbers), weights, len(edges) - 1)


def fill_empty(values: Host, is_empty: Host) -> Host:
    """Along the second axis, give each empty cell the value of the last that is not, or else of the first."""
    latest = np.maximum.accumulate(np.where(is_empty, np.argmin(is_empty), np.arange(len(is_empty))))
    return values[:, np.maximum(latest, np.argmin(is_empty))]


def _by_expansion(x: Host, coefficients: Host, risks: Host, spans: Spans) -> Host:
    """From each cell's mean and covariance of the terms, weighted by the risks at the mean coefficients."""
    total = spans.totals(risks)
    weighted, safe_total = risks[:, None] * x, np.maximum(total, 1e-300)[:, None]
    mean = spans.totals(weighted) / safe_total
    change = coefficients - coefficients.mean(0)
    shift = change @ mean.T
    square = sum(
        each[:, None] * (change @ (spans.totals(weighted * term[:, None]) / safe_total).T)
        for each, term in zip(change.T, x.T, strict=True)
    )
    return total * np.exp(shift + (square - shift**2) / 2)


def total_risks(sample: "Sample", rows: Host, spans: Spans, cause: int) -> Host:
    """`spans.totals` of the risks of `rows` for one cause, with their own frailties. It is shaped (draw, cell)."""
    effects, x = sample.effects, sample.x[rows]
    cause = min(cause, effects.coefficients.shape[2] - 1)
    coefficients = effects.coefficients[..., cause]
    if effects.log_frailty is None and x.shape[1] ** 2 < min(len(effects), len(rows)) / 8:
        variances = ((x @ np.atleast_2d(np.cov(coefficients.T))) * x).sum(1)
        if variances.max() < _SLIGHT_SPREAD**2:
            return _by_expansion(x, coefficients, np.exp(sample.mean_log_risks(rows)[:, cause]), spans)

    def exactly(draws: slice) -> None:
        some = replace(effects.subset(draws), coefficients=coefficients[draws, :, None])
        totals[draws] = spans.totals(replace(sample, effects=some).fitted_risks(rows)[..., 0].T).T

    totals, size = np.empty((len(effects), spans.cells)), max(1, _VALUES_AT_ONCE // max(spans.matrix.shape))
    gather([in_background(exactly, slice(at, at + size)) for at in range(0, len(effects), size)], lambda *_: None)
    return totals
