"""Both survival fits on random designs with fixed truths: beside the classical estimates, and against the truth."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import crmpp
from benchmarks.designs import FACTORS, FORMULAS, Design
from benchmarks.peers import classical
from benchmarks.support import show

EVENTS_A_TERM = 20
LEAST_COVERAGE = 0.92
# The largest gap to the classical estimate, in its standard errors, and the range of the ratio of s.d. to those.
LIMITS = {"fit_survival": (0.5, 0.8, 1.2), "fit_hazard": (1.0, 0.0, 1.2)}


def classical_estimates(design, data):
    """Shaped (term, cause); NaN for a cause with too few events, or for heavy ties in small strata, which have none."""
    x, estimates = design.terms(data), np.full((2, *design.truth.shape), np.nan)
    enough = np.bincount(data.cause, minlength=design.causes + 1)[1:] >= EVENTS_A_TERM * x.shape[1]
    if design.ties != "heavy":
        for k in np.flatnonzero(enough):
            estimates[..., k] = classical.cox(x, data.time, data.cause == k + 1, data.entry, data.stratum)
    elif enough.all() and design.strata != "small":
        estimates[:] = classical.grouped(x, data.time, data.cause, data.entry, data.stratum)
    return estimates


def covers(draws, truth):
    low, high = draws.quantile([0.025, 0.975], ("chain", "draw")).values
    return ((low <= truth) & (truth <= high)).ravel()


def curves_covered(fit, design, data):
    """For a person of middling risk in the first stratum and, without delayed entry, for that stratum's average."""
    people = data[data.stratum == 0]
    middling = people.iloc[[np.argsort(design.survival(people)[:, 0])[len(people) // 2]]]
    covered = [covers(fit.survival(design.times, new=middling), design.survival(middling))]
    if not design.entry:
        average = fit.survival(design.times)
        first = average if design.strata == "one" else average.isel(stratum=0)
        covered.append(covers(first, design.survival(people).mean(0)))
    return np.concatenate(covered)


def assess(design, replicate, functions=tuple(LIMITS)):
    """A record for each fit of one data set, or none if a cause is never seen."""
    data = design.simulate(replicate)
    if len(set(data.cause) - {0}) < design.causes:
        return []
    optional = {"entry": design.entry, "strata": design.strata != "one", "mark": design.causes > 1}
    columns = {name: {"strata": "stratum", "mark": "cause"}.get(name, name) for name, used in optional.items() if used}
    (estimate, error), records = classical_estimates(design, data), []
    for function in functions:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of groups without events; problems are counted below
            fit = getattr(crmpp, function)(
                data, time="time", event=data.cause > 0, covariates=FORMULAS[design.coding], **columns, progress=False
            )
        draws = fit.coefficients if design.causes > 1 else fit.coefficients.expand_dims("mark", -1)
        gaps = pd.Series(np.abs((draws.mean(("chain", "draw")).values - estimate) / error).ravel())
        ratios = pd.Series((draws.std(("chain", "draw")).values / error).ravel())
        records.append(
            {name: getattr(design, name) for name in ("seed", *FACTORS)}
            | {
                "fit": function,
                "replicate": replicate,
                "events": (data.cause > 0).sum(),
                "problems": len(fit.problems()),
            }
            | {"gap": gaps.max(), "least_ratio": ratios.min(), "most_ratio": ratios.max()}
            | {"coefficients": covers(draws, design.truth).mean()}
            | {"curves": np.nan if design.strata == "small" else curves_covered(fit, design, data).mean()}
        )
    return records


def misses(records):
    """The fits that stray too far from the classical estimate."""
    gap, least, most = np.transpose([LIMITS[fit] for fit in records.fit])
    return records[(records.gap > gap) | (records.least_ratio < least) | (records.most_ratio > most)]


def coverage_by_group(records):
    """Standard errors treat each data set as one observation."""
    rows = []
    for factor in FACTORS:
        for (fit, level), group in records.groupby(["fit", factor]):
            row = {"fit": fit, "group": f"{factor}: {level}", "fits": len(group)}
            for name in "coefficients", "curves":
                row |= {name: group[name].mean(), f"{name} s.e.": group[name].sem()}
            short = any(row[name] + 2 * row[f"{name} s.e."] < LEAST_COVERAGE for name in ("coefficients", "curves"))
            rows.append(row | {"short": short})
    return pd.DataFrame(rows).sort_values("fit", kind="stable")


def _study(seed, replicates):
    design = Design.random(seed)
    records = [record for replicate in range(replicates) for record in assess(design, replicate)]
    jax.clear_caches()
    return records


def main(designs=200, replicates=4):
    seeds, context = range(int(designs)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context, max_tasks_per_child=20) as pool:
        studies = pool.map(_study, seeds, [int(replicates)] * len(seeds))
        records = pd.DataFrame([record for study in tqdm(studies, total=len(seeds)) for record in study])
    report(records)


def report(records):
    agreement = records.groupby("fit").agg(
        fits=("gap", "size"),
        with_problems=("problems", np.count_nonzero),
        compared=("gap", "count"),
        largest_gap=("gap", "max"),
        least_ratio=("least_ratio", "min"),
        most_ratio=("most_ratio", "max"),
    )
    groups = coverage_by_group(records)
    show("Beside the classical estimates", agreement.reset_index())
    show("Fits outside the limits", misses(records))
    show("Coverage of 95% intervals", groups)
    if len(misses(records)) or groups.short.any():
        raise SystemExit("Some fits or groups miss their targets.")
