"""Running a functional over all draws and members, in pieces of bounded size and on every core."""

import math
from collections.abc import Callable

import numpy as np

from crmpp.infer.workers import gather, in_background
from crmpp.numerics.arrays import Host, Shape
from crmpp.observations.checks import require_memory
from crmpp.results.survival.baseline import Baseline, pick
from crmpp.results.survival.functionals import Curves, first_passage, full_polylines
from crmpp.results.survival.population import Effects, Members

VALUES_AT_ONCE = 2**19


def over_draws(
    baseline: Baseline, effects: Effects, shape: Shape, fill: Callable[[Baseline, Effects, Host, int], None], size: int
) -> Host:
    """An array of (draw, *shape), which `fill(baseline, effects, out, first draw)` fills `size` draws at a time."""
    require_memory(
        len(effects) * math.prod(shape), f"{len(effects)} draws of shape {shape}", "Ask for fewer rows or times."
    )
    out = np.zeros((len(effects), *shape))

    def run(draws: slice) -> None:
        fill(baseline.subset(draws), effects.subset(draws), out[draws], draws.start)

    gather([in_background(run, slice(start, start + size)) for start in range(0, len(effects), size)], lambda *_: None)
    return out


def average_curves(
    baseline: Baseline,
    effects: Effects,
    members: Members,
    functional: Callable[[Baseline, int], Curves],
    shape: Shape,
    size: int,
) -> Host:
    """Shaped (draw, curve, *shape). Frailty is integrated out."""
    strata = np.split(np.argsort(members.stratum, kind="stable"), np.flatnonzero(np.diff(np.sort(members.stratum))) + 1)

    def fill(baseline: Baseline, effects: Effects, out: Host, first: int) -> None:
        frailty, frailty_weights = effects.frailty_nodes()
        for rows in strata:
            curves, width = functional(baseline, members.stratum[rows[0]])
            step = max(1, VALUES_AT_ONCE // (len(out) * width))
            for start in range(0, len(rows), step):
                some = members.take(rows[start : start + step])
                risks, index = some.risks(effects.coefficients), np.unique(some.curve)
                values = (
                    curves(risks)
                    if len(frailty_weights) == 1
                    else sum(
                        weight * curves(risks * node[:, None, None])
                        for node, weight in zip(frailty.T, frailty_weights, strict=True)
                    )
                )
                contiguous = index[-1] - index[0] == len(index) - 1
                out[:, slice(index[0], index[-1] + 1) if contiguous else index] += some.summed(values)

    return over_draws(baseline, effects, (members.curve[-1] + 1, *shape), fill, size)


def _invert(baseline: Baseline, effects: Effects, members: Members, levels: Host) -> Host:
    strata, path = np.unique(members.stratum, return_inverse=True)
    curves, curve = np.unique(members.curve, return_inverse=True)
    lines, risks = full_polylines(baseline, strata), members.risks(effects.coefficients)
    paths, (frailty, frailty_weights) = np.stack([line.values for line in lines], 1), effects.frailty_nodes()

    def depth_at(index: Host) -> Host:
        depth = (risks * paths[np.arange(len(paths))[:, None], path, index[:, curve]]).sum(-1)
        alive = members.summed(np.exp(-depth[..., None] * frailty[:, None]) @ frailty_weights)
        return -np.log(np.maximum(alive, 1e-300))

    targets = (np.full((len(effects), len(curves)), -np.log1p(-level)) for level in levels)
    return np.stack([first_passage(lines[0].times, depth_at, target)[0] for target in targets], -1)


def quantiles(baseline: Baseline, effects: Effects, members: Members, levels: Host) -> Host:
    """The first time that each curve falls to 1 - level, shaped (draw, curve, level)."""
    pairs = np.unique(np.column_stack([members.curve, members.stratum]), axis=0)
    sharing: dict[tuple[int, ...], list[int]] = {}
    for curve, strata in enumerate(np.split(pairs[:, 1], np.flatnonzero(np.diff(pairs[:, 0])) + 1)):
        sharing.setdefault(tuple(strata), []).append(curve)
    most = max(map(len, sharing))
    require_memory(most**2 * 1000 * 16, f"A quantile of a curve averaged over {most} strata", "Ask for it by stratum.")

    def fill(baseline: Baseline, effects: Effects, out: Host, first: int) -> None:
        for curves in sharing.values():
            out[:, curves] = _invert(baseline, effects, members.take(np.isin(members.curve, curves)), levels)

    return over_draws(baseline, effects, (members.curve[-1] + 1, len(levels)), fill, max(1, 128 // most**2))


def sample_events(
    baseline: Baseline, effects: Effects, rows: Members, entry: Host, log_frailty: Host | None, marks: int, seed: int
) -> Host:
    """Shaped (draw, row, 2 + marks): the time of each row's next event, which measure caused it, and its marks."""

    def fill(baseline: Baseline, effects: Effects, out: Host, first: int) -> None:
        rng = np.random.default_rng([seed, first])
        risks = rows.risks(effects.coefficients)
        if log_frailty is not None:
            risks *= np.exp(log_frailty[first : first + len(out), :, None])
        for stratum in np.unique(rows.stratum):
            own = rows.stratum == stratum
            (line,), risk = full_polylines(baseline, np.array([stratum])), risks[:, own]
            passed = (risk * baseline.cumulative(entry[own], stratum)).sum(-1) * (entry[own] > 0)

            def depth_at(index: Host, risk: Host = risk, values: Host = line.values) -> Host:
                return (risk * pick(values, index)).sum(-1)

            times, end = first_passage(line.times, depth_at, passed + rng.exponential(size=passed.shape))
            rises = (risk * (pick(line.values, end) - pick(line.values, np.maximum(end - 1, 0)))).cumsum(-1)
            out[:, own, 0] = np.maximum(times, entry[own])
            out[:, own, 1] = (rises[..., :-1] < rng.random((*times.shape, 1)) * rises[..., -1:]).sum(-1)
            if marks:
                out[:, own, 2:] = baseline.sample_marks(rng, times, stratum)

    return over_draws(
        baseline, effects, (len(rows), 2 + marks), fill, int(np.clip(VALUES_AT_ONCE // len(rows), 1, 128))
    )
