import os

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

# Tests spend most of their time compiling, which this cuts by a third. Their subprocesses inherit it.
flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=1"]
if jax.__version_info__ < (0, 11):
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(flags).strip()
# Each core already runs a worker, and BLAS's idle threads would spin against them.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
matplotlib.use("Agg")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
jax.config.update("jax_enable_x64", True)


@pytest.fixture(params=["float64", "float32"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def float32():
    """JAX as users find it."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """These modules compile much and run little, so optimising their code would take longer than it saves."""
    quick = "levy", "likelihoods", "measures", "shrinkage", "results.test_input", "test_contract"
    quick += "infer", "numerics", "results.test_arviz"
    jax.config.update(
        "jax_disable_most_optimizations", request.module.__name__.removeprefix("tests.").startswith(quick)
    )
