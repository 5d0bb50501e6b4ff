"""The column arguments of the survival fits, read one by one, with what is wrong in their rows."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from crmpp.frames.table import Table, is_blank
from crmpp.frames.values import Categories, TimeKind, as_categories, as_flags, as_numbers, as_times, as_variable
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, describe, is_not_count, merge_rounding, time_problems

MOST_CAUSES = 20

# For each argument, how to mend a blank and what kind of problem it is.
_IF_MISSING: dict[str, tuple[str, Any]] = {
    "time": ("Give each row its time. For a censored row, that is when it was last seen.", "outcome"),
    "event": ("Fill in 1 for an event, and 0 for a row that was censored.", "outcome"),
    "count": ("Fill it in, with 0 where there were no events.", "outcome"),
    "entry": ("Fill it in, with 0 for a subject followed from the start.", "outcome"),
    "weights": ("Fill in how many subjects the row stands for.", "outcome"),
    "mark": ("Fill it in. An unknown cause can be a cause of its own, such as 'unknown'.", "selective"),
    "strata": ("Fill in its true values.", "covariate"),
    "frailty": ("Fill in its true values.", "covariate"),
    "id": ("Every row needs its subject's id. Give a row that stands alone an id of its own.", "fatal"),
}


def is_interval(time: Any) -> bool:
    return (
        isinstance(time, list | tuple) and len(time) == 2 and all(isinstance(t, str) or np.ndim(t) == 1 for t in time)
    )


class Reader:
    """`names` says what the user calls each argument, and `problems` collects the rows that cannot be used."""

    def __init__(self, table: Table) -> None:
        self.table, self.problems, self.names = table, list[Problem](), dict[str, str]()
        self._kinds: set[TimeKind] = set()

    @property
    def kind(self) -> TimeKind:
        return next(iter(self._kinds), "number")

    def _series(self, given: Any, argument: str) -> pd.Series:
        series = self.table.column(given, argument)
        self.names[argument] = str(series.name)
        return series

    def _note_missing(self, argument: str, rows: Host) -> None:
        self.problems.append(Problem(rows, f"{self.names[argument]} is missing", *_IF_MISSING[argument]))

    def _times(self, given: Any, argument: str) -> Host:
        values, kind = as_times(self._series(given, argument), self.table.labels)
        self._kinds |= {kind} if np.isfinite(values).any() else set()
        if kind == "datetime" or len(self._kinds) > 1:
            raise ValueError(
                f"{self.names[argument]} holds {kind}s, but times must be all numbers or all timedeltas. To turn dates "
                "into durations, give those still followed the date when they were last seen, and subtract each "
                "subject's starting date."
            )
        return values

    def _numbers(self, given: Any, argument: str) -> Host:
        values = as_numbers(self._series(given, argument), self.table.labels)
        self._note_missing(argument, np.isnan(values))
        return values

    def _categories(self, given: Any, argument: str) -> Categories:
        found = as_categories(self._series(given, argument))
        self._note_missing(argument, found.codes < 0)
        return found

    def groups(self, frailty: Any, subject: Any) -> dict[str, Categories]:
        given = {"frailty": frailty, "id": subject}
        return {argument: self._categories(each, argument) for argument, each in given.items() if each is not None}

    def strata(self, given: Any) -> dict[str, Categories]:
        """Each column of the strata, by name. Among several, an array is called by its place."""
        several, columns = [] if given is None else self.table.several(given, "strata"), {}
        for place, each in enumerate(several, 1):
            found = self._categories(each, "strata")
            columns[self.names["strata"] if len(several) == 1 or self.table.has(each) else f"strata_{place}"] = found
        return columns

    def outcome(self, time: Any, event: Any, count: Any, mark: Any, entry: Any, weights: Any) -> dict[str, Host]:
        """`time`, `event` and `weights`, and any `upper`, `count` and `entry`. An unknown event is NaN."""
        if is_interval(time):
            if event is not None or count is not None or mark is not None:
                raise ValueError("With time=(lower, upper) the bounds say it all, so leave out event, count and mark.")
            columns = {"time": self._times(time[0], "time"), "upper": self._times(time[1], "upper")}
        else:
            columns = {"time": self._times(time, "time")}
            self._note_missing("time", np.isnan(columns["time"]))
        if entry is not None:
            columns["entry"] = self._times(entry, "entry")
            self._note_missing("entry", np.isnan(columns["entry"]))
        columns = dict(zip(columns, merge_rounding(*columns.values()), strict=True))
        rows = len(columns["time"])
        if "upper" in columns:
            columns |= self._interval(columns["time"], columns["upper"], columns.get("entry", np.zeros(rows)))
        elif count is not None:
            if event is not None or mark is not None:
                raise ValueError("With count=, leave out event and mark.")
            columns |= self._counts(count)
        else:
            columns["event"] = np.ones(rows) if event is True else self._events(event)
        columns["weights"] = np.ones(rows) if weights is None else self._numbers(weights, "weights")
        is_exact = (columns["event"] == 1) & (columns.get("upper", columns["time"]) == columns["time"])
        start = columns.get("entry", np.zeros(rows) if count is not None else None)
        self.problems += time_problems(columns["time"], is_exact, start, columns["weights"], self.names)
        return columns

    def _interval(self, lower: Host, upper: Host, entry: Host) -> dict[str, Host]:
        """An event without a lower bound came after the row's entry."""
        no_lower, upper = np.isnan(lower) | (lower == -np.inf), np.where(np.isnan(upper), np.inf, upper)
        unknown = no_lower & (upper == np.inf)
        is_left_censored = (no_lower | (lower == 0)) & np.isfinite(upper)
        self._note_missing("time", unknown)
        self.problems += [
            Problem(
                ~no_lower & (upper < lower),
                f"{self.names['upper']} is below {self.names['time']}",
                "Correct the bounds. For a row without an event, leave the upper one blank.",
            )
        ]
        lower = np.where(is_left_censored, np.minimum(np.fmax(entry, 0), upper), np.where(unknown, np.nan, lower))
        return {"time": lower, "upper": upper, "event": np.where(unknown, np.nan, np.isfinite(upper))}

    def _counts(self, count: Any) -> dict[str, Host]:
        counts = self._numbers(count, "count")
        what = f"{self.names['count']} is not a whole number of at least 0"
        self.problems.append(Problem(is_not_count(counts), what, "Give the number of events, not a rate.", "fatal"))
        return {"count": counts, "event": np.sign(counts)}

    def _events(self, event: Any) -> Host:
        if event is None:
            raise ValueError(
                'Say which rows end in an event, as in event="dead" or event=df.status == 2. '
                "If none is censored, pass event=True."
            )
        flags = as_flags(self._series(event, "event"), self.table.labels)
        self._note_missing("event", np.isnan(flags))
        if isinstance(event, pd.Series) and event.dtype == bool and self.table.has(event.name):
            self._warn_of_blanks(str(event.name), flags == 1)
        return flags

    def _warn_of_blanks(self, name: str, event: Host) -> None:
        """`df.status == 2` is false where status is blank, which the user may not have meant."""
        blank = is_blank(self.table.column(name, "event"))
        only_asks_for_blanks = (event == ~blank).all() or event[blank].any()
        blank = blank & ~self.table.empty_rows(blank)
        if blank.any() and not only_asks_for_blanks:
            fix = (
                "Those rows count as censored. If their outcome is unknown, pass event=(...).where(column.notna()); "
                "if they are censored, event=(...).to_numpy() says so without this warning."
            )
            problem = Problem(blank, f"event is false, and the column {name!r} is blank,", fix)
            warnings.warn(describe(problem, self.table.labels), stacklevel=6)

    def marks(self, mark: Any, event: Host) -> Host | Categories:
        """Causes, or rows of numbers. Whatever stands in a censored row is ignored."""
        is_matrix = not isinstance(mark, list | tuple) or (len(mark) == len(event) and not isinstance(mark[0], str))
        if is_matrix and np.ndim(mark) == 2:
            given = [each for _, each in mark.items()] if isinstance(mark, pd.DataFrame) else list(np.asarray(mark).T)
        else:
            given = self.table.several(mark, "mark")
        columns = [self._series(each, "mark") for each in given]
        self._note_missing("mark", event & np.any([is_blank(column) for column in columns], 0))
        columns = [column.where(event) for column in columns]
        read = as_variable if len(columns) == 1 else as_numbers
        values = [read(column, self.table.labels) for column in columns]
        if isinstance(values[0], Categories):
            return values[0]
        numbers = np.column_stack(values)
        what = f"{self.names['mark']} is infinite"
        self.problems.append(Problem(np.isinf(numbers).any(1), what, "Give the event's true mark.", "selective"))
        seen = np.unique(numbers[np.isfinite(numbers)])
        few_whole = len(values) == 1 and len(seen) <= MOST_CAUSES and not (seen % 1).any()
        return as_categories(columns[0]) if few_whole else np.nan_to_num(numbers)
