"""The default smooth hazard beside mgcv's REML P-spline: squared error and coverage. Needs R."""

import numpy as np
import pandas as pd

import crmpp
from benchmarks.peers import hazard_shapes
from benchmarks.support import run_r, show

SHAPES = hazard_shapes.SHAPES | {
    "plateau": lambda t: 0.1 + 25 * np.exp(-30 * t),
    "waves": lambda t: 1.5 + np.sin(5 * np.pi * t),
    "hump": lambda t: 0.2 + 30 * t * np.exp(-5 * t),
    "two peaks": lambda t: (
        0.5 + 2.5 * np.exp(-0.5 * ((t - 0.2) / 0.06) ** 2) + 2 * np.exp(-0.5 * ((t - 0.65) / 0.1) ** 2)
    ),
}
GRID = hazard_shapes.GRID


def simulate(replicates, seed):
    rng = np.random.default_rng(seed)
    return [
        (name, rows, *hazard_shapes.simulate(SHAPES[name], rows, rng))
        for name in SHAPES
        for rows in (200, 2000)
        for _ in range(replicates)
    ]


def with_mgcv(cases):
    edges, tables = np.linspace(0, 1, 65), []
    for case, (_, _, time, event) in enumerate(cases):
        exposure = np.clip(time[:, None] - edges[:-1], 0, 1 / 64).sum(0)
        tables.append(
            pd.DataFrame(
                {
                    "case": case,
                    "t": edges[1:] - 1 / 128,
                    "events": np.histogram(time[event], edges)[0],
                    "exposure": exposure,
                }
            )
        )
    return run_r("mgcv.R", pd.concat(tables))[["mean", "lower", "upper"]].to_numpy().reshape(len(cases), -1, 3)


def with_crmpp(cases):
    fits = (crmpp.fit_hazard(time=time, event=event, progress=False) for _, _, time, event in cases)
    return np.array([crmpp.bands(fit.hazard(GRID))[["mean", "lower", "upper"]].to_dataarray().values.T for fit in fits])


def score(cases, estimates):
    truth = np.array([SHAPES[name](GRID) for name, *_ in cases])
    mean, lower, upper = estimates.transpose(2, 0, 1)
    table = pd.DataFrame([case[:2] for case in cases], columns=["shape", "rows"])
    table["error"], table["coverage"] = ((mean - truth) ** 2).mean(1), ((lower <= truth) & (truth <= upper)).mean(1)
    return table.groupby(["shape", "rows"], sort=False).mean()


def main():
    cases = simulate(replicates=30, seed=2027)
    ours, theirs = score(cases, with_crmpp(cases)), score(cases, with_mgcv(cases))
    ratio = ours["error"] / theirs["error"]
    show(
        "Smooth hazards",
        pd.DataFrame(
            {"error ratio": ratio, "coverage": ours["coverage"], "mgcv coverage": theirs["coverage"]}
        ).reset_index(),
    )
    print(
        f"Geometric mean of the error ratios: {np.exp(np.log(ratio).mean()):.3f} (target 1.0); "
        f"least coverage {ours['coverage'].min():.3f} (target 0.9)"
    )
