"""crmpp's side of the Cox benchmark. It takes the arguments of peers/cox.py, and prints the same figures.

usage: cox_run.py {fit_survival,fit_hazard} FILE.csv
The first line is printed when the first fit's draws are ready. The timed fit is the whole call, repeated once compiled.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size

import crmpp

frame = pd.read_csv(sys.argv[2])
times = np.quantile(frame.time[frame.event == 1], [0.1, 0.3, 0.5, 0.7, 0.9])


def run(seed):
    start = time.perf_counter()
    fit = getattr(crmpp, sys.argv[1])(
        frame, time="time", event="event", covariates=list(frame.columns[2:]), chains=2, seed=seed, progress=False
    )
    survival = fit.survival(times, log_risk=[0.0])[:, :, 0]  # at the mean covariates, as the peer's is
    draws = np.concatenate([fit.coefficients, survival], -1)
    return {"sampling_seconds": time.perf_counter() - start, "ess": float(effective_sample_size(draws).min())}


run(0)
print(json.dumps({"ready": time.time()}))
print(
    json.dumps(
        sorted(
            (run(seed) for seed in (1, 2, 3)[: 3 if len(frame) < 50_000 else 1]), key=lambda r: r["sampling_seconds"]
        )[len(frame) < 50_000]
    )
)
