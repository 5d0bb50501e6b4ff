import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import crmpp

ROOT = Path(__file__).parents[1]


def run_blocks(page):
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, scope)
    plt.close("all")
    return scope


def test_code_blocks_run(float32):
    scope = run_blocks(ROOT / "README.md")
    # R's coxph gives -1.572, with standard error 0.412.
    assert scope["mcmc"].get_samples()["beta"].mean() == pytest.approx(-1.572, abs=0.2)
    assert scope["gain"]["probability"] > 0.99


def test_importing_changes_no_setting_and_makes_no_array():
    script = """
import jax
before = dict(jax.config.values)
import crmpp
assert before == jax.config.values
jax.config.update("jax_num_cpu_devices", 3)  # it raises once an array exists
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.long
@pytest.mark.parametrize("page", ["index", "priors", "programs", "results"])
def test_the_manual_runs(page, float32):
    scope = run_blocks(ROOT / "docs" / f"{page}.md")
    fits = [value for value in scope.values() if isinstance(value, crmpp.SurvivalFit | crmpp.IntensityFit)]
    assert fits
    assert not any(fit.problems() for fit in fits)
