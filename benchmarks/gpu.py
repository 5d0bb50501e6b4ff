"""Checks and timings on an accelerator, beside the same machine's CPU. It needs neither ArviZ nor R."""

import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import crmpp
from benchmarks.jumps import HEADLINE
from benchmarks.support import best_time, show, simulate_cox, timed
from crmpp.distributions import FergusonKlass, MixtureHazard
from crmpp.infer import JitteredHMC

VETERAN = {"data": crmpp.datasets.veteran(), "time": "time", "event": "event", "covariates": "karno", "progress": False}


def series():
    family, parameters = HEADLINE["generalized_gamma"]
    draw = jax.jit(lambda key, *p: FergusonKlass(family(*p), 100).sample(key, (200_000,)))
    key = jax.random.key(0)
    return best_time(lambda: draw(key, *parameters), 3), np.asarray(draw(key, *parameters)[:4000, ::33]).reshape(
        1, 4000, -1
    )


def million_rows():
    frame = simulate_cox(10**6)

    def fit(seed):
        """With a curve, so that the baseline is drawn too."""
        result = crmpp.fit_survival(
            frame, time="time", event="event", covariates=list(frame.columns[2:]), seed=seed, progress=False
        )
        return np.concatenate([result.coefficients, result.survival([0.5], log_risk=[0.0])[:, :, 0]], -1)

    fit(0)
    return timed(lambda: fit(1))[::-1]


def many_chains():
    frame = simulate_cox(2000, 0)
    times, event = frame.time.to_numpy() / frame.time.max(), frame.event.to_numpy()

    def model():
        mu = crmpp.sample_measure("mu", crmpp.levy.GammaProcess(3.0, 0.3), dist.Uniform(-0.2, 1.2), num_cells=32)
        numpyro.deterministic("early", mu.integrate(lambda y: crmpp.kernels.Gaussian(0.1)(0.1, y)))
        numpyro.sample("y", MixtureHazard(crmpp.kernels.Gaussian(0.1), mu, event=event), obs=times)

    @jax.jit
    def run(key):
        kernel = JitteredHMC(model, max_steps=32)
        mcmc = MCMC(
            kernel, num_warmup=150, num_samples=50, num_chains=256, chain_method="vectorized", progress_bar=False
        )
        mcmc.run(key)
        return mcmc.get_samples(group_by_chain=True)["early"]

    compiled = run.lower(jax.random.key(0)).compile()
    draws, seconds = timed(lambda: np.asarray(compiled(jax.random.key(0))))
    return seconds, draws.mean(1).reshape(1, -1, 1)


def small(function, *arguments, **options):
    def run():
        function(*arguments, **options).monitored()
        return timed(lambda: function(*arguments, **options, seed=1).monitored())[::-1]

    return run


CASES = {
    "Ferguson-Klass, 200,000 × 100": series,
    "Cox, 1,000,000 rows": million_rows,
    "mixture hazard, 256 chains": many_chains,
    "fit_survival, veteran": small(crmpp.fit_survival, **VETERAN),
    "fit_hazard, veteran": small(crmpp.fit_hazard, **VETERAN, draws=300),
    "fit_intensity, coal": small(
        crmpp.fit_intensity, crmpp.datasets.coal().date, (1851, 1963), draws=300, progress=False
    ),
}


def largest_gap(first, second):
    """Between two sets of draws' means, in Monte Carlo standard errors."""
    errors = [draws.var((0, 1)) / numpyro.diagnostics.effective_sample_size(draws) for draws in (first, second)]
    return np.abs((first.mean((0, 1)) - second.mean((0, 1))) / np.sqrt(sum(errors))).max()


def main():
    accelerator, rows = jax.devices()[0], []
    if accelerator.platform == "cpu":
        raise SystemExit("JAX sees no accelerator here. The test suite checks that the samplers lower for CUDA.")
    warnings.simplefilter("ignore", crmpp.ConvergenceWarning)
    for name, case in CASES.items():
        with jax.enable_x64(True):
            fast, fast_draws = case()
            with jax.default_device(jax.devices("cpu")[0]):
                slow, slow_draws = case()
        rows.append(
            {
                "case": name,
                "accelerator s": fast,
                "CPU s": slow,
                "ratio": slow / fast,
                "gap in s.e.": largest_gap(fast_draws, slow_draws),
            }
        )
        print(rows[-1], flush=True)
    show(f"{accelerator.device_kind} beside its host, once compiled (target: 20 times for the first three)", rows)
    if not all(row["gap in s.e."] < 4.5 for row in rows):
        raise SystemExit("The accelerator and the CPU disagree.")
