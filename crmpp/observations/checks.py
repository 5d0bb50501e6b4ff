"""Finding the rows that cannot be used, and saying why."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host

TIE_TOLERANCE = 1e-10
_SHOWN = 5


class Problem(NamedTuple):
    rows: Host
    what: str
    fix: str


def listing(values: Sequence[Any] | Host) -> str:
    """The first few of `values`, for a message."""
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v)[:40] for v in values[:_SHOWN])
    return shown + (f" and {len(values) - _SHOWN} more" if len(values) > _SHOWN else "")


def describe(problem: Problem, labels: Host | None = None) -> str:
    positions = np.flatnonzero(problem.rows)
    rows = listing(positions if labels is None else labels[positions])
    return f"{problem.what} in row{'s' * (len(positions) > 1)} {rows}. {problem.fix}"


def refuse(problems: Sequence[Problem], labels: Host | None = None, advice: str = "") -> None:
    messages = [describe(problem, labels) for problem in problems if problem.rows.any()]
    if messages:
        raise ValueError("\n".join([*messages, advice]).strip())


def merge_rounding(*arrays: Host) -> tuple[Host, ...]:
    """Replace values that differ only by rounding error, such as 0.1 + 0.2 and 0.3, with the least of them."""
    joined = np.concatenate(arrays)
    ordered = np.sort(joined)
    with np.errstate(invalid="ignore"):
        gaps = np.diff(ordered)
        near = gaps <= TIE_TOLERANCE * np.abs(ordered[:-1])
    if not (near & (gaps > 0)).any():
        return arrays
    # Only the few values that move are looked up.
    leaders, moved = ordered[np.concatenate([[True], ~near])], np.isin(joined, ordered[1:][near & (gaps > 0)])
    joined[moved] = leaders[np.searchsorted(leaders, joined[moved], "right") - 1]
    return tuple(np.split(joined, np.cumsum([len(a) for a in arrays])[:-1]))


def time_problems(
    time: Host, event: Host, entry: Host | None, weights: Host, names: dict[str, str] | None = None
) -> list[Problem]:
    """What is wrong with times, entries and weights. `names` says what the user calls each."""
    name = {"time": "time", "entry": "entry", "weights": "weights"} | (names or {})
    problems = [
        Problem(
            (time < 0) | np.isinf(time),
            f"{name['time']} is negative or infinite",
            "Measure time from the start of follow-up, and give a censored row its last known time.",
        ),
        Problem(
            (weights < 0) | np.isinf(weights) | (np.abs(weights - np.round(weights)) > 0),
            f"{name['weights']} is not a whole number of at least 0",
            "Weights are frequencies: how many subjects a row stands for.",
        ),
    ]
    if entry is not None:
        problems += [
            Problem(
                (entry < 0) | np.isinf(entry),
                f"{name['entry']} is negative or infinite",
                "Use 0 for a subject followed from the start.",
            ),
            Problem(entry > time, f"{name['entry']} is after {name['time']}", "Check that the two are not swapped."),
            Problem(
                (entry == time) & event,
                f"An event is at its {name['entry']} time",
                "A row is at risk only after it enters, so move the entry earlier.",
            ),
        ]
    return problems


def require_memory(values: float, what: str, advice: str) -> None:
    """Refuse an array of so many float64 values if it would take over half of this machine's memory."""
    has_count = hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_count else 16e9
    if 8 * values > available / 2:
        raise MemoryError(
            f"{what} would take {8 * values / 1e9:,.1f} GB, and this machine has {available / 1e9:.0f}. {advice}"
        )
