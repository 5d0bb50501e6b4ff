"""python -m benchmarks [NAME [CASE ...]].

Run it on a quiet machine. With no name, it runs `cox` on the smaller data.
"""

import argparse
import importlib

NAMES = ("jumps", "cox", "hazard", "smoothness", "patterns", "breadth", "calibration", "coverage", "checks", "gpu")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", nargs="?", choices=NAMES)
parser.add_argument(
    "cases",
    nargs="*",
    help="breadth: how the wanted cases start; calibration: the families; hazard: small; coverage: designs, replicates",
)
arguments = parser.parse_args()
module = importlib.import_module(f"benchmarks.{'cox' if arguments.name in (None, 'hazard') else arguments.name}")
if arguments.name is None:
    module.main(large=False)
else:
    (module.hazard if arguments.name == "hazard" else module.main)(*arguments.cases)
