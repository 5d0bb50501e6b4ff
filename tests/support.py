"""Yardsticks that several test modules share."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def shared_file(name):
    if not SHARED.is_dir():
        pytest.skip("the folder of reference data is absent")
    return SHARED / name


def reference(section, case):
    """R's answers for a case, and the rows they came from."""
    answers = json.loads(shared_file("reference.json").read_text())[section][case]
    frame = pd.read_csv(shared_file(answers["file"])) if "file" in answers else None
    return answers, frame.query(answers["subset"]) if answers.get("subset") else frame


def standard_error(draws, chains=False):
    """The Monte Carlo standard error of a mean, over the first axis or, for `chains`, the first two."""
    draws = np.asarray(draws, float)
    if not chains:
        return draws.std(0) / np.sqrt(len(draws))
    with np.errstate(invalid="ignore", divide="ignore"):
        return draws.std((0, 1)) / np.sqrt(np.nan_to_num(effective_sample_size(draws), nan=1.0))


def assert_mean(draws, expected, chains=False, expected_error=0.0):
    """The draws average to `expected`, within four standard errors."""
    mean = np.asarray(draws, float).mean((0, 1) if chains else 0)
    error = np.hypot(standard_error(draws, chains), expected_error) + 1e-12
    scores = (mean - np.asarray(expected, float)) / error
    assert np.all(np.abs(scores) < 4), f"mean {mean}, expected {expected}, in standard errors {scores}"


def run_mcmc(kernel, *args, warmup=400, samples=2000, seed=0, **options):
    """A finished run. The whole of it is compiled once, which is several times quicker than NumPyro's own start."""
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=samples, progress_bar=False, **options)

    def run(key):
        mcmc.run(key, *args)
        return mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()

    return jax.tree.map(np.asarray, jax.jit(run)(jax.random.key(seed)))


def finished_mcmc(kernel, *args, warmup, samples, **keywords):
    """The `MCMC` object itself, after a run that was compiled as a whole."""
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=samples, progress_bar=False)

    def run(key):
        mcmc.run(key, *args, **keywords)
        return mcmc._states, mcmc.last_state

    mcmc._states, mcmc._last_state = jax.jit(run)(jax.random.key(0))
    return mcmc


def _marked(mark, cases, kept):
    return [
        pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=() if case in kept else mark)
        for case in cases
    ]


def some_long(cases, *kept):
    """The cases as parameters, of which all but `kept` run only in CI."""
    return _marked(pytest.mark.long, cases, kept)


def some_further(cases, *kept):
    """The cases as parameters, of which all but `kept` are left to the benchmarks' `checks`."""
    return _marked(pytest.mark.further, cases, kept)
