"""R's reference cases, as arguments of the one-call functions."""

import re

import numpy as np
import pandas as pd

from tests.support import assert_mean, reference, standard_error

SURVIVAL = """gehan gehan_6mp gehan_control lung veteran stanford2 mgus2 flchain channing channing_from_816
    channing_male_from_816 heart kidney cgd_first bladder_first""".split()
COX = """gehan lung lung_missing veteran stanford2 mgus2_cause1 mgus2_cause2 flchain channing heart kidney cgd
    bladder_exact""".split()


def arguments(section, case):
    answers, frame = reference(section, case)
    *times, event = re.fullmatch(r"Surv\((.*)\)", answers["response"])[1].split(", ")
    options = {"data": frame, "time": times[-1], "event": frame.eval(event).rename(None), "progress": False}
    options |= {"entry": times[0]} if len(times) == 2 else {}
    options |= {"origin": answers["origin"]} if answers.get("origin") else {}
    if "covariates" in answers:
        options |= {"covariates": answers["covariates"], "on_invalid": "drop"}
    return answers, options


def competing(case):
    answers, frame = reference("competing_risks", case)
    if case == "flchain":
        causes = frame.chapter.map({"Circulatory": 1, "Neoplasms": 2}).fillna(3) * frame.death
        frame = pd.DataFrame({"time": frame.futime, "cause": causes})
    return answers, {"data": frame, "time": "time", "event": frame.cause > 0, "mark": "cause", "progress": False}


def moments(draws):
    return draws.mean(("chain", "draw")).values, draws.std(("chain", "draw")).values


def in_r_order(fit, answers):
    """The coefficients' means and s.d.s. R writes a level straight after its column's name."""
    names = [re.sub(r"\[T\.(.*)\]", r"\1", term) for term in fit.coefficients.term.values]
    order = [names.index(term) if len(names) > 1 else 0 for term in np.atleast_1d(answers["terms"])]
    return tuple(part[order] for part in moments(fit.coefficients))


def converged(fit):
    """A fit that has not converged also warns, which fails any test."""
    table = fit.summary()
    assert table["r_hat"].max() < 1.01
    assert table["ess"].min() > 400
    assert not fit.sample_stats["diverging"].any()
    return fit


def assert_agree(first, second):
    """Within Monte Carlo error and the accuracy rule."""
    (mean, sd), error = moments(second), standard_error(second, chains=True)
    assert_mean(first, mean, chains=True, expected_error=np.hypot(error, 0.0125 * sd))
    assert_mean(
        (first - mean) ** 2,
        sd**2,
        chains=True,
        expected_error=np.hypot(standard_error((second - mean) ** 2, chains=True), 0.025 * sd**2),
    )
