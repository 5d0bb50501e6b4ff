"""Cox regression beside the models that a skilled user writes by hand, each in a process of its own."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import crmpp
from benchmarks.support import PEERS, real_data, show, simulate_cox


def data_sets(large):
    sets = {}
    if (lung := real_data("lung")) is not None:
        sets["lung"] = pd.DataFrame({"time": lung.time, "event": lung.status - 1, "age": lung.age, "sex": lung.sex})
    else:
        sets["veteran"] = crmpp.datasets.veteran()[["time", "event", "karno", "age"]]
    if (flchain := real_data("flchain")) is not None:
        columns = {"time": flchain.futime, "event": flchain.death, "sex": 1 * (flchain.sex == "M")}
        sets["flchain"] = pd.DataFrame(columns).join(flchain[["age", "kappa", "lambda"]])
    return sets | ({"100,000 rows": simulate_cox(100_000)} if large else {})


def measure(script, engine, file):
    """Effective draws a second once compiled, and seconds from the start of the process to the first draws."""
    start = time.time()
    output = subprocess.run([sys.executable, script, engine, file], check=True, capture_output=True, text=True).stdout
    figures = {"ready": time.time()}
    for line in output.splitlines():
        figures |= json.loads(line)
    return {"engine": engine, "ESS/s": figures["ess"] / figures["sampling_seconds"], "cold s": figures["ready"] - start}


def compare(function, engines, targets, large):
    rows = []
    for name, frame in data_sets(large).items():
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(file := Path(folder, "data.csv"), index=False)
            if "pymc" in engines and not rows:
                measure(PEERS / "cox.py", "pymc", file)  # fills its cache on disk
            peers = [measure(PEERS / "cox.py", engine, file) for engine in engines]
            ours = measure(Path(__file__).with_name("cox_run.py"), function, file)
        ratios = ours["ESS/s"] / max(p["ESS/s"] for p in peers), ours["cold s"] / min(p["cold s"] for p in peers)
        rows += [{"data": name} | peer for peer in peers] + [
            {"data": name} | ours | dict(zip(targets, ratios, strict=True))
        ]
    show(f"{function} beside hand-written models, two chains", rows)


def main(large=True):
    engines = ["numpyro", "pymc"] if importlib.util.find_spec("nutpie") else ["numpyro"]
    compare("fit_survival", engines, ("speed ratio (≥ 3)", "cold ratio (≤ 0.5)"), large)


def hazard(*sizes):
    compare("fit_hazard", ["centred", "noncentred"], ("speed ratio (≥ 2)", "cold ratio (≤ 1)"), "small" not in sizes)
