import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]


def test_code_blocks_run(float32):
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(block, scope)
    plt.close("all")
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
