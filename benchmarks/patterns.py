"""Intensities beside spatstat: fit half of each pattern, and score the other half by Poisson log-likelihood.

Needs R.
"""

import numpy as np
import pandas as pd
import shapely

import crmpp
from benchmarks.support import real_data, run_r, show


def patterns():
    ring = real_data("chorley_window")
    windows = {
        "redwoodfull": shapely.box(0, 0, 1, 1),
        "chorley": None if ring is None else shapely.Polygon(ring),
        "bei": shapely.box(0, 0, 1000, 500),
    }
    return {
        name: (frame[["x", "y"]].to_numpy(), window)
        for name, window in windows.items()
        if (frame := real_data(name)) is not None
    }


def halves(splits, seed):
    rng = np.random.default_rng(seed)
    return [
        (name, points, window, rng.permutation(len(points)) % 2 == 0)
        for name, (points, window) in patterns().items()
        for _ in range(splits)
    ]


def with_spatstat(cases):
    points = [
        pd.DataFrame({"case": i, "set": name, "x": p[:, 0], "y": p[:, 1], "fitted": 1 * half})
        for i, (name, p, _, half) in enumerate(cases)
    ]
    rings = {
        name: pd.DataFrame(shapely.get_coordinates(window)[:-1], columns=["x", "y"]).assign(set=name)
        for name, _, window, _ in cases
    }
    return run_r("spatstat.R", pd.concat(points), pd.concat(rings.values())).drop(columns="case")


def with_crmpp(points, window, half, **options):
    """The posterior mean intensity is scored, just as spatstat's estimates are."""
    fit = crmpp.fit_intensity(points[half], window, progress=False, **options)
    return float(np.log(fit.intensity(points[~half]).mean(("chain", "draw"))).sum() - fit.expected_count().mean())


def main():
    cases = halves(splits=5, seed=2027)
    table = with_spatstat(cases).assign(
        crmpp=[with_crmpp(*case[1:], chains=2, draws=300) for case in cases], set=[case[0] for case in cases]
    )
    table = table.groupby("set", sort=False).mean()
    table["crmpp less the best"] = table["crmpp"] - table[["ppl", "diggle", "adaptive"]].max(axis=1)
    show(
        "Held-out log-likelihood, averaged over five splits (target: at least the best)",
        table.round(1).astype(str).reset_index(),
    )
