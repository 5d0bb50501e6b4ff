"""Which invalid rows `on_invalid="drop"` may leave out.

Leaving rows out is harmless when their faults have nothing to do with their outcomes. The data cannot prove that, but
they can refute it, and then dropping is neither advised nor done.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from crmpp.frames.table import Table
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, refuse

_LEVEL = 0.002  # of each of five tests, so that faults which strike at random are refused under once in 100 times
_CUTS = (0.1, 0.25, 0.5, 0.75)  # quantiles that divide early times from late ones
_NEGLIGIBLE = 0.25  # a shift in standard errors
_LOPSIDED = 0.5  # a gap between the shares of events and of censored rows lost that is refused even in few rows
# Missing covariates often go with the outcome only through the other covariates, which leaves coefficients unbiased.
# So below this gap between the shares lost, they are dropped with a warning.
_TOLERATED_FOR_COVARIATES = 0.25


class Outcomes(NamedTuple):
    """What is known of each row, with NaN for the rest."""

    time: Host
    event: Host
    weights: Host


class _Loss(NamedTuple):
    """How many subjects would be lost from each of two groups, out of how many."""

    names: tuple[str, str]
    lost: Host
    size: Host

    @property
    def gap(self) -> float:
        return float(np.ptp(self.lost / self.size))

    @property
    def is_systematic(self) -> bool:
        """Whether the loss falls on one group more than chance explains, and by enough to matter."""
        worse = np.argmax(self.lost / self.size)
        tail = betainc(self.lost[worse], self.lost[1 - worse] + 1, self.size[worse] / self.size.sum())
        return bool(2 * tail < _LEVEL and self.gap > _NEGLIGIBLE * np.sqrt((1 / self.size).sum()))

    def __str__(self) -> str:
        parts = [
            f"{a:,.0f} of the {b:,.0f} {name}" for name, a, b in zip(self.names, self.lost, self.size, strict=True)
        ]
        return f"they are {parts[0]} and {parts[1]}"


def _losses(rows: Host, known: Outcomes) -> Iterator[_Loss]:
    """The loss from events against censored rows, and then from early times against late ones."""
    time, event, weights = known
    splits = {("censored rows", "events"): (event == 0, event == 1)}
    timed = np.isfinite(time) & (time >= 0) & (weights > 0)
    if (rows & timed).any():
        for cut in np.quantile(time[timed], _CUTS, weights=weights[timed], method="inverted_cdf"):
            splits[f"rows that end by {cut:g}", "that end later"] = timed & (time <= cut), timed & (time > cut)
    for names, groups in splits.items():
        lost, size = (np.array([weights[group & among].sum() for group in groups]) for among in (rows, True))
        if size.all() and lost.any():
            yield _Loss(names, lost, size)


def _objection(problems: list[Problem], known: Outcomes, tolerated: float) -> str | None:
    """Why dropping these rows would bias the fit, if the data show that it would.

    `tolerated` is the largest gap between the shares lost that missing covariates may cause.
    """
    time, event, weights = known

    def rows_of(*kinds: str) -> Host:
        return np.any([np.zeros(len(time), bool), *(each.rows for each in problems if each.kind in kinds)], 0)

    faulty, selected = rows_of("outcome", "selective"), rows_of("selective")
    kept = ~rows_of("outcome", "selective", "covariate") & (weights > 0)
    is_unknown = faulty & (np.isnan(event) | ~np.isfinite(time) | (time < 0))
    for flag, name in enumerate(("censored row", "event")):
        if is_unknown.any() and kept.any() and not (event[kept] == flag).any():
            return f"no {name} would be left, so they may be just those"
        lost, size = weights[selected & (event == flag)].sum(), weights[event == flag].sum()
        if lost > max(1, _NEGLIGIBLE * np.sqrt(size)):
            return f"they are {lost:,.0f} of the {size:,.0f} {name}s, picked out by their outcome"
    # Each fault is judged alone too, as two that lean opposite ways do not cancel.
    suspects = [(each.rows, each.kind == "covariate") for each in problems]
    suspects += [(faulty, False), (~kept, True)] if len(problems) > 1 else []
    for rows, is_covariate in suspects:
        for loss in _losses(rows, known):
            is_lopsided = loss.names[1] == "events" and loss.gap > _LOPSIDED and not is_covariate
            is_tolerated = is_covariate and loss.gap <= tolerated
            if is_lopsided or (loss.is_systematic and not is_tolerated):
                return str(loss)
    return None


def usable_rows(
    table: Table, problems: list[Problem], on_invalid: str, known: Outcomes | None = None
) -> tuple[Host, int]:
    """The rows to keep, and how many invalid ones were dropped. Rows that are empty or of weight 0 are not counted."""
    if on_invalid not in ("raise", "drop"):
        raise ValueError(f'on_invalid must be "raise" or "drop", but got {on_invalid!r}.')
    invalid = np.any([problem.rows for problem in problems], 0)
    if known is None:
        ignored = table.empty_rows(invalid)
    else:
        # An array can say something of a row that is empty in the frame.
        ignored = table.empty_rows(invalid & np.isnan(known.time))
        ignored |= known.weights == 0
    problems = [each._replace(rows=each.rows & ~ignored) for each in problems if (each.rows & ~ignored).any()]
    if any(problem.kind == "fatal" for problem in problems):
        refuse([each for each in problems if each.kind == "fatal" or on_invalid == "raise"], table.labels)
    doubt = objection = None
    if problems and known is not None:
        weights = np.where(ignored, 0.0, np.nan_to_num(known.weights, nan=1.0))
        doubt = _objection(problems, known._replace(weights=weights), 0.0)
        objection = doubt and _objection(problems, known._replace(weights=weights), _TOLERATED_FOR_COVARIATES)
    if objection:
        refuse(problems, table.labels, f"Leaving these rows out would bias the result: {objection}.")
    if on_invalid == "raise":
        is_advisable = not doubt and not invalid.all() and all(problem.kind != "selective" for problem in problems)
        advice = 'If these faults have nothing to do with the outcome, on_invalid="drop" fits without the rows.'
        refuse(problems, table.labels, advice if is_advisable else "")
    if doubt:
        faults = "; ".join(problem.what for problem in problems)
        warnings.warn(f"The dropped rows ({faults}) are unlike the rest: {doubt}. Curves may be biased.", stacklevel=4)
    return ~invalid, int((invalid & ~ignored).sum())
