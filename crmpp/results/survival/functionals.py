"""Curves of one stratum's members, given their risks w: survival is exp(-Σ w Z) over the causes.

Each function takes a baseline and a stratum, and returns a function of risks shaped (draw, member, cause).
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from crmpp.numerics.arrays import Host
from crmpp.results.survival.baseline import Baseline, Classes, Polyline, pick
from crmpp.results.survival.segments import Segments, Stretches
from crmpp.results.survival.smooth import MixtureBaseline

Curves: TypeAlias = tuple[Callable[[Host], Host], int]
"""The function, and how many values it works with for each draw and member."""


def weighted(risks: Host, values: Host) -> Host:
    """Σ w Z, shaped (draw, member, point)."""
    if risks.shape[-1] == 1:
        return risks * values.sum(-1)[:, None]
    return risks @ values.transpose(0, 2, 1)


def _by_class(risks: Host, values: Host) -> Host:
    """w Z, shaped (draw, member, class, point)."""
    return risks[..., None] * values.transpose(0, 2, 1)[:, None]


def mean_decay(drop: Host) -> Host:
    """(1 - e^-drop) / drop."""
    fall = np.minimum(-drop, -1e-300)
    return np.expm1(fall) / fall


def survival(baseline: Baseline, stratum: int, times: Host) -> Curves:
    values = -baseline.cumulative(times, stratum)

    def curves(risks: Host) -> Host:
        exponent = weighted(risks, values)
        return np.exp(exponent, out=exponent)

    return curves, len(times)


def hazard(baseline: Baseline, stratum: int, times: Host) -> Curves:
    assert isinstance(baseline, MixtureBaseline)
    values = baseline.rate(times, stratum)
    return lambda risks: _by_class(risks, values), values[0].size


def _summed(term: Callable[[Host, Stretches], Host], segments: Segments) -> Curves:
    return lambda risks: segments.total(partial(term, risks)), segments.size


def incidence(baseline: Baseline, stratum: int, times: Host, classes: Classes | None) -> Curves:
    """Those who leave in a stretch are shared among the classes in proportion to the rise of w Z."""

    def term(risks: Host, each: Stretches) -> Host:
        leaving = np.exp(weighted(risks, -each.start)) * mean_decay(weighted(risks, each.rise))
        return leaving[:, :, None] * _by_class(risks, each.rise)

    return _summed(term, Segments(baseline, stratum, times, classes))


def cumulative_hazard(baseline: Baseline, stratum: int, times: Host, classes: Classes | None) -> Curves:
    """Λ, in which a jump z of Z counts as 1 - e^(-wz)."""
    if isinstance(baseline, MixtureBaseline):
        values = baseline.cumulative(times, stratum, classes)
        return lambda risks: _by_class(risks, values), values[0].size

    def term(risks: Host, each: Stretches) -> Host:
        return mean_decay(weighted(risks, each.jump))[:, :, None] * _by_class(risks, each.rise)

    return _summed(term, Segments(baseline, stratum, times, classes))


def restricted_mean(baseline: Baseline, stratum: int, times: Host) -> Curves:
    """∫ S from 0."""

    def term(risks: Host, each: Stretches) -> Host:
        alive = np.exp(weighted(risks, -each.start_by_area)) * mean_decay(weighted(risks, each.rise))
        return each.duration[:, None, :, 0] * alive

    return _summed(term, Segments(baseline, stratum, times, None))


def first_passage(times: Host, depth_at: Callable[[Host], Host], target: Host) -> tuple[Host, Host]:
    """When a rising depth first reaches `target`, or inf, and the index of the point that ends that segment.

    `depth_at(index)` gives the depth at those points of a polyline with these `times`; it is linear between them.
    """
    size = times.shape[1]
    below = np.zeros(target.shape, np.intp)
    for bit in reversed(range(size.bit_length())):
        further = np.minimum(below + (1 << bit), size - 1)
        below = np.where(depth_at(further) < target, further, below)
    above = np.minimum(below + 1, size - 1)
    low, high = depth_at(below), depth_at(above)
    with np.errstate(invalid="ignore", over="ignore"):
        share = np.clip(np.nan_to_num((target - low) / np.maximum(high - low, 1e-300)), 0, 1)
    start = pick(times, below)
    return np.where(high < target, np.inf, start + share * (pick(times, above) - start)), above


def full_polylines(baseline: Baseline, strata: Host, classes: Classes | None = None) -> list[Polyline]:
    """The paths of several strata, through the same times."""
    nodes = np.sort(np.pad(np.concatenate([baseline.nodes(stratum) for stratum in strata], 1), ((0, 0), (1, 0))))
    return [baseline.polyline(nodes, stratum, classes) for stratum in strata]
