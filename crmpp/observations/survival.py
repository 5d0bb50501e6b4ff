"""Right-censored, left-truncated and marked survival data, sorted once."""

from typing import Any

import numpy as np

from crmpp.numerics.arrays import Host, pytree, static
from crmpp.observations.checks import Problem, merge_rounding, refuse, time_problems
from crmpp.observations.deaths import Deaths, index_deaths
from crmpp.observations.marks import MarkedAtoms, index_marks
from crmpp.observations.risk_sets import RiskSets, index_risk_sets

_ADVICE = {
    "time": "Give a censored row the time when it was last seen.",
    "mark": "Fill it in, or give an unknown cause a number of its own.",
}


def _column(name: str, values: Any, rows: int | None = None, matrix: bool = False) -> Host:
    try:
        array = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold concrete numbers. Build SurvivalData once, outside the model and outside jit; "
            "crmpp.fit_survival reads text and data frames."
        ) from error
    if array.ndim not in (1, 1 + matrix) or len(array) != (rows or len(array)) or not len(array):
        raise ValueError(
            f"{name} must have one value for each of {rows or 'one or more'} rows, but has shape {array.shape}."
        )
    return array


@pytree
class SurvivalData:
    """Rows at risk on (entry, time], with their risk sets indexed. It is a pytree, so it can be an argument of `jit`.

    Args:
        time: When each row ends.
        event: Whether it ends in an event rather than censoring. By default all do.
        entry: When each row starts to be at risk. Without it, all are at risk from 0, that instant included.
        mark: What is seen at an event: a cause numbered from 0, a number, or a row of numbers. Ignored if censored.
        strata: Each row's baseline, numbered from 0.
        weights: How many subjects each row stands for.
        origin: Condition on survival to this time. By default it is each stratum's earliest entry.
        competing: Whether a row without an event ends in one of another cause. Unlike a censored row, it does not
            outlast the events tied with it, and counts as at risk for part of that time. `for_cause` sets this.
    """

    values: Host
    entry: Host
    strata: Host
    weights: Host
    competing: Host
    risk_sets: RiskSets
    deaths: Deaths
    atoms: MarkedAtoms | None
    mark_shape: tuple[int, ...] | None = static()
    has_entry: bool = static()

    def __init__(
        self,
        time: Any,
        event: Any = None,
        *,
        entry: Any = None,
        mark: Any = None,
        strata: Any = None,
        weights: Any = None,
        origin: float | None = None,
        competing: Any = None,
    ) -> None:
        time = _column("time", time)
        rows = len(time)
        given = {
            "event": (event, 1),
            "entry": (entry, 0),
            "strata": (strata, 0),
            "weights": (weights, 1),
            "competing": (competing, 0),
        }
        columns = {
            k: np.full(rows, float(fill)) if v is None else _column(k, v, rows) for k, (v, fill) in given.items()
        }
        died = columns["event"] == 1
        marks = None if mark is None else _column("mark", mark, rows, matrix=True)
        time, start = merge_rounding(time, columns["entry"])
        problems = [
            Problem(np.isnan(v), f"{k} is missing", _ADVICE.get(k, "Fill it in."))
            for k, v in {"time": time, **columns}.items()
        ]
        problems += time_problems(time, died, None if entry is None else start, columns["weights"])
        problems += [
            Problem(
                ~died & (columns["event"] != 0), "event is neither 0 nor 1", "Pass a condition such as status == 2."
            ),
            Problem(
                (columns["strata"] < 0) | (columns["strata"] >= rows) | (columns["strata"] % 1 > 0),
                "strata is not a number from 0 up",
                "Use numpy.unique(strata, return_inverse=True)[1].",
            ),
        ]
        flat_marks = np.empty((rows, 0)) if marks is None else marks.reshape(rows, -1)
        problems.append(Problem(died & ~np.isfinite(flat_marks).all(1), "An event has no mark", _ADVICE["mark"]))
        refuse(problems)
        if origin is not None and not 0 <= origin < time.max():
            raise ValueError(f"origin must be at least 0 and before the last time, {time.max():g}, but got {origin}.")

        self.has_entry = entry is not None or bool(origin)
        self.entry = np.maximum(start, origin or 0.0)
        self.strata, self.weights = columns["strata"].astype(np.int32), columns["weights"]
        self.competing = (columns["competing"] != 0) & ~died
        self.values = np.column_stack([time, died, np.where(died[:, None], flat_marks, 0.0)])
        self.mark_shape = None if marks is None else marks.shape[1:]
        used = (self.weights > 0) & ((self.entry < time) | (not self.has_entry))
        if not used.any():
            raise ValueError("No row is ever at risk: each has weight 0, or enters as it ends.")
        entries = self.entry if self.has_entry else None
        self.risk_sets, dead = index_risk_sets(
            time, died, self.competing, entries, self.strata, np.where(used, self.weights, 0), origin
        )
        self.deaths = index_deaths(dead, rows, pool=marks is None)
        self.atoms = None if marks is None else index_marks(dead, flat_marks[dead.row], len(self.deaths.times.time))

    def __len__(self) -> int:
        return len(self.entry)

    @property
    def time(self) -> Host:
        return self.values[:, 0]

    @property
    def event(self) -> Host:
        return self.values[:, 1] == 1

    @property
    def mark(self) -> Host | None:
        return None if self.mark_shape is None else self.values[:, 2:].reshape(len(self), *self.mark_shape)

    @property
    def num_strata(self) -> int:
        return len(self.risk_sets.origin)

    def _rebuilt(
        self,
        time: Host,
        event: Host,
        mark: Host | None,
        competing: Host,
        survivors: tuple[float, int, int] | None = None,
    ) -> "SurvivalData":
        origins, entry, strata, weights = (
            np.asarray(a) for a in (self.risk_sets.origin, self.entry, self.strata, self.weights)
        )
        if survivors is not None:
            extra = survivors[0], False, False, origins[survivors[2]], survivors[2], survivors[1]
            columns = zip((time, event, competing, entry, strata, weights), extra, strict=True)
            time, event, competing, entry, strata, weights = (np.append(column, [value]) for column, value in columns)
            mark = None if mark is None else np.concatenate([mark, mark[:1]])
        shared: dict[str, Any] = {"mark": mark, "strata": strata, "weights": weights, "competing": competing}
        if not self.has_entry:
            return SurvivalData(time, event, **shared)
        origin = float(origins[0]) if (origins == origins[0]).all() else None
        # Rows that end before the origin are never at risk.
        return SurvivalData(time, event & (entry < time), entry=np.minimum(entry, time), origin=origin, **shared)

    def with_survivors(self, time: float, count: int, stratum: int) -> "SurvivalData":
        """The data with one more row, for `count` subjects who are followed from the origin and censored at `time`."""
        return self._rebuilt(self.time, self.event, self.mark, self.competing, (time, count, stratum))

    def with_values(self, values: Any) -> "SurvivalData":
        """The same subjects with other outcomes, laid out like `values`."""
        values = np.asarray(values, float)
        marks = None if self.mark_shape is None else values[:, 2:].reshape(len(self), *self.mark_shape)
        return self._rebuilt(values[:, 0], values[:, 1] == 1, marks, np.zeros(len(self), bool))

    def for_cause(self, cause: int) -> "SurvivalData":
        """The data for one cause's own baseline, in which events of other causes end a row's time at risk."""
        if self.mark_shape != ():
            raise ValueError("for_cause needs data whose mark is a cause number.")
        return self._rebuilt(self.time, self.event & (self.mark == cause), None, self.event | self.competing)
