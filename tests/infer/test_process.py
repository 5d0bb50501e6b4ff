"""crmpp among its neighbours in a process: imported in any order, and in forked workers."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import some_further

USE_NUMPYRO = """
import jax, numpyro
assert numpyro.handlers.trace(numpyro.factor).get_trace("term", 1.0)["term"]["is_observed"]
assert jax.numpy.linalg.norm and jax.scipy.special.gammaln and numpyro.infer.util.log_density
"""
ORDERS = [
    "import arviz, crmpp",
    "import arviz, numpyro.distributions, crmpp",
    "import arviz, jax.scipy.special, numpyro.infer, crmpp",
    "import arviz, crmpp.distributions",
    "import crmpp, arviz",
]
FORKS = """
import multiprocessing, sys

def attempt(call):
    import crmpp
    saved = {name: crmpp.load(f"tests/results/saved/{name}.nc") for name in ("survival", "hazard", "intensity")}
    rows = {"time": [1.0, 2, 3], "event": True}
    try:
        eval(call, vars(crmpp) | saved | {"rows": rows})
    except RuntimeError as refusal:
        return "refused" if "spawn" in str(refusal) else repr(refusal)
    return "answered"

def in_a_fork(*calls):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map_async(attempt, calls).get(100))
"""


def python(code):
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, cwd=root)
    assert run.returncode == 0, run.stderr[-2000:]
    return run.stdout.splitlines()


@pytest.mark.parametrize("order", some_further(ORDERS, ORDERS[1]))
def test_any_order_of_imports(order):
    python(order + USE_NUMPYRO)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems start workers by spawn")
def test_a_forked_worker_answers_or_says_to_spawn():
    steps = """
import crmpp
in_a_fork("hazard.hazard([9])")
attempt("hazard.hazard([9])")
in_a_fork("survival.summary(), survival.loo()", "hazard.hazard([9])", "hazard.loo()", "intensity.summary()",
          "fit_survival(**rows)", "fit_hazard(**rows)", "fit_intensity([0.5], (0, 1))")
"""
    assert python(FORKS + steps) == ["answered", "answered" + 6 * " refused"]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a process's threads")
def test_a_worker_that_imports_crmpp_after_the_fork():
    steps = "import jax; jax.numpy.ones(3); in_a_fork('fit_survival(**rows)')"
    assert python(FORKS + steps) == ["refused"]
