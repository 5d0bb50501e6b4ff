"""Every kind of call on awkward and large inputs: cold and warm time, effective draws a second, and peak memory.

Each case runs in a fresh process. A case prepares its input, and returns the call to time.
"""

import json
import resource
import subprocess
import sys
import time
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import crmpp
from benchmarks.support import real_data, show, simulate_cox
from crmpp.distributions import MixtureHazard, NeutralToTheRight


def fitting(function, frame, with_curve=True, **options):
    covariates = [name for name in frame if name.startswith("x")] or None

    def call(seed):
        fit = function(frame, time="time", event="event", covariates=covariates, seed=seed, progress=False, **options)
        if with_curve:  # which makes fit_survival draw its baseline
            fit.survival([1.0], log_risk=[0.0], stratum=0 if "strata" in options else None)
        return fit

    return call


def tied(rows):
    return simulate_cox(rows).assign(time=lambda f: np.ceil(20 * f.time))


def grouped(rows, groups):
    return simulate_cox(rows).assign(group=np.arange(rows) % groups)


def marked(rows):
    frame = simulate_cox(rows, 0)
    return frame.assign(size=np.random.default_rng(0).normal(2 * frame.time, 0.7))


def bootstrap(with_curves):
    lung = real_data("lung")

    def refit(seed):
        for index in range(100):
            rows = lung.sample(frac=1, replace=True, random_state=100 * seed + index)
            fit = crmpp.fit_survival(
                rows, time="time", event=rows.status == 2, covariates="age + sex", seed=index, progress=False
            )
            if with_curves:
                fit.survival([365])
        return fit

    return refit


def program(kind, rows):
    frame = simulate_cox(rows)
    x = frame.filter(like="x").to_numpy()
    times = frame.time.to_numpy() / frame.time.max()
    event = frame.event.to_numpy()
    data = crmpp.SurvivalData(times, event)

    def model():
        log_risk = x @ numpyro.sample("beta", dist.Normal().expand([5]).to_event(1))
        if kind == "neutral":
            numpyro.sample(
                "y",
                NeutralToTheRight(crmpp.levy.RelativeBetaProcess(), dist.Exponential(5.0), data, log_risk),
                obs=data.values,
            )
        else:
            mu = crmpp.sample_measure("mu", crmpp.levy.GammaProcess(3.0, 0.3), dist.Uniform(-0.2, 1.2), num_cells=32)
            numpyro.sample(
                "y", MixtureHazard(crmpp.kernels.Gaussian(0.1), mu, event=event, log_risk=log_risk), obs=times
            )

    def run(seed):
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        return crmpp.fit_from_mcmc(mcmc)

    return run


def after(function, rows, call):
    frame = simulate_cox(rows)
    fit = fitting(function, frame)(0)
    return lambda seed: call(fit, frame)


def pattern(points, window, **options):
    return lambda seed: crmpp.fit_intensity(points, window, seed=seed, progress=False, **options)


def bei(**options):
    return pattern(real_data("bei"), [(0, 1000), (0, 500)], **options)


def blobs(points):
    rng = np.random.default_rng(0)
    return (
        rng.random((40, 2))[rng.integers(40, size=points)]
        + rng.uniform(0.03, 0.2, (points, 1)) * rng.normal(size=(points, 2))
    ) % 1


SURVIVAL, HAZARD = crmpp.fit_survival, crmpp.fit_hazard
CASES = {
    "survival 1,000": lambda: fitting(SURVIVAL, simulate_cox(1000)),
    "survival 10,000 skewed, 90% censored": lambda: fitting(SURVIVAL, simulate_cox(10_000, censoring=0.9, skewed=True)),
    "survival 100,000 tied": lambda: fitting(SURVIVAL, tied(100_000)),
    "survival 10,000, 50 terms": lambda: fitting(SURVIVAL, simulate_cox(10_000, 50)),
    "survival 2,000, 100 strata": lambda: fitting(SURVIVAL, grouped(2000, 100), strata="group"),
    "survival 20,000, 1,000 strata, coefficients alone": lambda: fitting(
        SURVIVAL, grouped(20_000, 1000), False, strata="group"
    ),
    "survival 5,000, 1,000 frailties": lambda: fitting(SURVIVAL, grouped(5000, 1000), frailty="group"),
    "survival 1,000,000": lambda: fitting(SURVIVAL, simulate_cox(10**6)),
    "survival 1,000,000, coefficients alone": lambda: fitting(SURVIVAL, simulate_cox(10**6), False),
    "survival lung, 100 bootstraps": lambda: bootstrap(False),
    "survival lung, the same with curves": lambda: bootstrap(True),
    "survival program 1,000": lambda: program("neutral", 1000),
    "survival program 10,000": lambda: program("neutral", 10_000),
    "hazard 1,000": lambda: fitting(HAZARD, simulate_cox(1000)),
    "hazard 10,000 tied": lambda: fitting(HAZARD, tied(10_000)),
    "hazard 10,000 skewed, 90% censored": lambda: fitting(HAZARD, simulate_cox(10_000, censoring=0.9, skewed=True)),
    "hazard 100,000": lambda: fitting(HAZARD, simulate_cox(100_000)),
    "hazard 5,000, 50 strata": lambda: fitting(HAZARD, grouped(5000, 50), strata="group"),
    "hazard 5,000, 1,000 frailties": lambda: fitting(HAZARD, grouped(5000, 1000), frailty="group"),
    "hazard 10,000, no terms": lambda: fitting(HAZARD, simulate_cox(10_000, 0)),
    "hazard 1,000,000, no terms": lambda: fitting(HAZARD, simulate_cox(10**6, 0)),
    "hazard 1,000, chosen kernel": lambda: fitting(HAZARD, simulate_cox(1000), kernel=crmpp.kernels.Gaussian(0.7)),
    "hazard 150, continuous marks": lambda: fitting(HAZARD, marked(150), mark="size"),
    "hazard program 1,000": lambda: program("mixture", 1000),
    "results loo, 100,000": lambda: after(SURVIVAL, 100_000, lambda fit, frame: fit.loo()),
    "results 1,000 rows at 100 times": lambda: after(
        SURVIVAL, 10_000, lambda fit, frame: fit.survival(np.linspace(0, 2, 100), new=frame[:1000])
    ),
    "results rmst, 10,000": lambda: after(SURVIVAL, 10_000, lambda fit, frame: fit.rmst(2.0)),
    "intensity coal": lambda: pattern(crmpp.datasets.coal().date, (1851, 1963)),
    "intensity bei": lambda: bei(chains=2, draws=600),
    "intensity bei, default length": bei,
    "intensity 1,000,000": lambda: pattern(blobs(10**6), [(0, 1), (0, 1)], chains=2, draws=500),
}


def least_ess(result):
    if isinstance(result, crmpp.IntensityFit):
        low, high = result.pattern.region.bounds.T
        return crmpp.summarize(result.intensity(np.random.default_rng(0).uniform(low, high, (20, len(low)))))[
            "ess"
        ].min()
    return result.summary()["ess"].min() if isinstance(result, crmpp.SurvivalFit) else np.nan


def gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def run_case(name, launched):
    """Cold time counts the imports, but not the making of the input."""
    warnings.simplefilter("ignore")
    imports, call = time.time() - launched, CASES[name]()
    before, seconds = gigabytes(), []
    for seed in (0, 1):
        start = time.perf_counter()
        result = call(seed)
        seconds.append(time.perf_counter() - start)
        if seed == 0:
            peak, ess, problems = gigabytes(), least_ess(result), getattr(result, "problems", list)()
        if seconds[0] > 12:
            break
        del result
    cold = seconds[0] + imports * (not name.startswith("results"))
    warm = seconds[1] if len(seconds) > 1 else np.nan
    figures = {
        "cold s": cold,
        "warm s": warm,
        "ESS": ess,
        "ESS/s": ess / seconds[-1],
        "peak GB": peak,
        "extra GB": peak - before,
    }
    print(json.dumps({"case": name} | figures | {"problems": "; ".join(problems)[:30]}))


def main(*prefixes):
    rows = []
    for name in CASES:
        if name.startswith(prefixes or ""):
            command = [sys.executable, "-m", "benchmarks.breadth", name, str(time.time())]
            rows.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]))
            print(rows[-1], file=sys.stderr, flush=True)
    show("Cold and warm calls (those over 12 s run once)", rows)


if __name__ == "__main__":
    run_case(sys.argv[1], float(sys.argv[2]))
