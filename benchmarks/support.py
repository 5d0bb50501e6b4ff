"""What the benchmarks share."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

PEERS = Path(__file__).parent / "peers"
DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def best_time(function, repeats=7):
    """The least seconds that a call takes, after one that compiles it."""
    jax.block_until_ready(function())
    return min(timed(lambda: jax.block_until_ready(function()))[1] for _ in range(repeats))


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def show(title, rows):
    print(
        f"\n{title}\n{pd.DataFrame(rows).to_string(index=False, float_format='{:.4g}'.format, na_rep='')}", flush=True
    )


def real_data(name):
    """A data set that is known only through a copyleft R package, and so is not shipped; or None."""
    if (DATA / f"{name}.csv").exists():
        return pd.read_csv(DATA / f"{name}.csv")
    print(f"Skipping {name}: put {name}.csv in ../shared/data (see docs/benchmarks.md).")
    return None


def run_r(script, *frames):
    """Run a peer's script on data frames, and read the frame that it writes."""
    if shutil.which("Rscript") is None:
        raise SystemExit(
            "This benchmark needs R with mgcv and spatstat, such as Debian's r-cran-mgcv and r-cran-spatstat."
        )
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.csv") for index in range(len(frames) + 1)]
        for frame, file in zip(frames, files, strict=False):
            frame.to_csv(file, index=False)
        subprocess.run(["Rscript", PEERS / script, *files], check=True)
        return pd.read_csv(files[-1])


def simulate_cox(rows, terms=5, seed=0, censoring=0.3, skewed=False):
    """Weibull proportional hazards, with the columns time, event and x0, x1 and so on."""
    rng = np.random.default_rng(seed)
    x = rng.lognormal(size=(rows, terms)) / 2 if skewed else rng.normal(size=(rows, terms))
    risk = (
        np.exp(np.minimum(x @ (np.resize([0.5, -0.3, 0.2, 0.0, 0.1], terms) * min(1, (5 / terms) ** 0.5)), 20))
        if terms
        else 1
    )
    event_time = (rng.exponential(size=rows) / risk) ** (1 / 1.3)
    waits = rng.exponential(size=rows)
    censor_time = waits * np.quantile(event_time / waits, 1 - censoring)
    columns = {"time": np.minimum(event_time, censor_time), "event": (event_time <= censor_time).astype(int)}
    return pd.DataFrame(columns | {f"x{index}": column for index, column in enumerate(x.T)})
