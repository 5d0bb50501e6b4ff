"""How the one-call fits run: on which devices, how often they compile, and whether they can be stopped."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import crmpp
from crmpp.infer import chains, workers
from tests.support import some_further

VETERAN = {"data": crmpp.datasets.veteran(), "time": "time", "event": "event", "progress": False}
SCRIPT = """
import json, sys, jax
port, process = sys.argv[1:]
if port:
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(process), coordinator_bind_address=f"127.0.0.1:{port}")
else:
    jax.config.update("jax_num_cpu_devices", 4)
from tests.infer.test_running import summaries
print(json.dumps([len(jax.devices()), *summaries(jax.devices())]))
"""


def summaries(devices):
    """The other tests here make the same fits, so that they compile once."""
    options = VETERAN | {"covariates": "karno", "draws": 300, "devices": devices}
    cox = crmpp.fit_survival(**options, prior=crmpp.SurvivalPrior(coefficient_scale=2.0))
    smooth = crmpp.fit_hazard(**options, prior=crmpp.MixturePrior(coefficient_scale=2.0))
    return cox.survival(10).values.ravel().tolist(), smooth.summary()[["mean", "sd", "ess"]].values.T.tolist()


@pytest.mark.parametrize("processes", some_further([1, 2], 2), ids=["four devices", "two processes"])
def test_devices_give_the_single_device_posterior(processes):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1]) if processes > 1 else ""
    options = {
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
    }
    with ExitStack() as stack:
        runs = []
        for index in range(processes):
            runs.append(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", SCRIPT, port, str(index)], **options))
            )
            stack.callback(runs[-1].kill)  # before the context waits for it, and closes its pipe
        outputs = [json.loads(run.communicate(timeout=300)[0].splitlines()[-1]) for run in runs]
    draws, (mean, sd, ess) = summaries(None)
    for devices, their_draws, (their_mean, _, their_ess) in outputs:
        assert devices == (4 if processes == 1 else 2)
        np.testing.assert_allclose(their_draws, draws, rtol=1e-6)
        np.testing.assert_array_less(
            np.abs(np.subtract(their_mean, mean)),
            4 * np.array(sd) * np.sqrt(1 / np.array(ess) + 1 / np.array(their_ess)),
        )


@pytest.mark.parametrize("function", [crmpp.fit_survival, crmpp.fit_hazard])
def test_similar_fits_share_compiled_code_that_lowers_for_cuda(function, monkeypatch):
    prior = crmpp.SurvivalPrior if function is crmpp.fit_survival else crmpp.MixturePrior
    calls = {}
    run = workers.Workers._run

    def spy(self, function, *arguments):
        calls[function] = arguments
        return run(self, function, *arguments)

    monkeypatch.setattr(workers.Workers, "_run", spy)
    function(**VETERAN, covariates="karno", draws=300, prior=prior(coefficient_scale=2.0))
    compiled = workers._mapped._cache_size()
    function(
        **VETERAN | {"data": VETERAN["data"][:-3]},
        covariates="karno",
        draws=300,
        seed=1,
        prior=prior(coefficient_scale=1.0),
    )
    assert workers._mapped._cache_size() == compiled
    for each, (rounds, *arguments) in calls.items():
        lowered = workers._mapped.trace(each, None, rounds, *arguments).lower(lowering_platforms=("cuda",))
        assert "callback" not in lowered.as_text()


def test_ctrl_c_stops_a_long_fit(monkeypatch, request):
    run, seen = chains._Chains.run, []

    def interrupted(self, iterations, keep_every, description):
        if keep_every:
            seen.append(self)
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        return run(self, iterations, keep_every, description)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setattr(chains._Chains, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        crmpp.fit_hazard(**VETERAN, covariates="karno", draws=200_000, prior=crmpp.MixturePrior(coefficient_scale=2.0))
    assert seen[0].done < 20_000
