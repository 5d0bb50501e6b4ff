"""Finding the rows that cannot be used, and saying why."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from crmpp.numerics.arrays import Host

TIE_TOLERANCE = 1e-10
_SHOWN = 5


class Problem(NamedTuple):
    """Rows that cannot be used. `kind` says what it would mean to drop them.

    - "covariate" or "outcome": where the fault is. Dropping is harmless if the fault strikes at random.
    - "selective": only events can have the fault, or only censored rows, so it never strikes at random.
    - "fatal": the column is not what the argument asks for, and its other rows are no better.
    """

    rows: Host
    what: str
    fix: str
    kind: Literal["covariate", "outcome", "selective", "fatal"] = "outcome"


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
        near = np.isfinite(gaps) & (gaps <= TIE_TOLERANCE * np.abs(ordered[:-1]))
    if not (near & (gaps > 0)).any():
        return arrays
    # Only the few values that move are looked up.
    leaders, moved = ordered[np.concatenate([[True], ~near])], np.isin(joined, ordered[1:][near & (gaps > 0)])
    joined[moved] = leaders[np.searchsorted(leaders, joined[moved], "right") - 1]
    return tuple(np.split(joined, np.cumsum([len(a) for a in arrays])[:-1]))


def is_not_count(values: Host) -> Host:
    """Where there is a value, and it is not a whole number of at least 0."""
    return ~np.isnan(values) & ((values < 0) | np.isinf(values) | (values != np.round(values)))


def time_problems(
    time: Host, event: Host, entry: Host | None, weights: Host, names: dict[str, str] | None = None
) -> list[Problem]:
    """What is wrong with times, entries and weights. `names` says what the user calls each."""
    name = {"time": "time", "entry": "entry", "weights": "weights"} | (names or {})
    problems = [
        Problem(time < 0, f"{name['time']} is negative or infinite", "Measure time from the start of follow-up."),
        Problem(
            time == np.inf,
            f"{name['time']} is negative or infinite",
            "Give a row without an event the time when it was last seen, and mark it as censored.",
            "selective",
        ),
        Problem(
            is_not_count(weights),
            f"{name['weights']} is not a whole number of at least 0",
            "weights are frequencies: how many subjects a row stands for. Sampling or propensity weights are not "
            "supported, and rounding or rescaling them would give wrong intervals.",
            "fatal",
        ),
    ]
    if entry is not None:
        problems += [
            Problem(
                (entry < 0) | np.isinf(entry),
                f"{name['entry']} is negative or infinite",
                "Use 0 for a subject followed from the start.",
            ),
            Problem(
                (entry > time) & (time >= 0),
                f"{name['entry']} is after {name['time']}",
                f"Measure both from the same start: {name['time']} is when the row ends, not how long it lasts.",
            ),
            Problem(
                (entry == time) & event,
                f"An event is at its {name['entry']} time",
                "A row is at risk only after it enters, so put the event a little later, such as half a time unit.",
                "selective",
            ),
        ]
    return problems


def container_memory(root: Path = Path("/")) -> float:
    """The least limit, in bytes, that this process's control groups and their ancestors put on memory."""
    limits, membership = [np.inf], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 names no controllers, and version 1 mounts each by itself.
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = root / "sys/fs/cgroup" / controllers, "memory.limit_in_bytes" if controllers else "memory.max"
        # A container sees its own group at the top of the mount, under whatever name the host gives it.
        own = Path(group.lstrip("/"))
        files = [mount / folder / name for folder in (own, *own.parents)]
        texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
        limits += [int(text) for text in texts if text != "max"]
    return min(limits)


def require_memory(values: float, what: str, advice: str) -> None:
    """Refuse an array of so many float64 values if it would take over half of the memory that this process may use."""
    has_count = hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_count else 16e9
    available = min(machine, container_memory())
    if 8 * values > available / 2:
        limit = "this machine has" if available == machine else "this container allows"
        raise MemoryError(f"{what} would take {8 * values / 1e9:,.1f} GB, and {limit} {available / 1e9:.1f}. {advice}")
