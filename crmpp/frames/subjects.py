"""The rows of a survival data set, read, checked and put in an order that does not depend on the order they came in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crmpp.frames.design import (
    Columns,
    Design,
    build_design,
    check_identified,
    missing_values,
    read_covariates,
    take,
    warn_about_empty_groups,
)
from crmpp.frames.strata import Strata, cross
from crmpp.frames.table import Table, is_blank
from crmpp.frames.values import (
    Categories,
    TimeKind,
    as_categories,
    as_flags,
    as_numbers,
    as_times,
    as_variable,
    read_query,
)
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, listing, merge_rounding, refuse, time_problems

MOST_CAUSES = 20


@dataclass
class Subjects:
    """`cause` is -1 for a censored row, and 0 for an event if there are no `causes`.

    `row` is the position in the input. `subject` is each row's place in `ids`, or None if every row is a subject.
    Strata that cross several columns have each stratum's level of each in `strata_parts`.
    """

    time: Host
    cause: Host
    weights: Host
    stratum: Host
    row: Host
    entry: Host | None = None
    upper: Host | None = None
    count: Host | None = None
    mark: Host | None = None
    cluster: Host | None = None
    causes: list[Any] | None = None
    strata: list[Any] | None = None
    clusters: list[Any] | None = None
    strata_column: str = "strata"
    time_kind: TimeKind = "number"
    origin: float | None = None
    dropped: int = 0
    subject: Host | None = None
    ids: list[Any] | None = None
    strata_parts: dict[str, Categories] | None = None

    def __len__(self) -> int:
        return len(self.time)

    @property
    def event(self) -> Host:
        return self.cause >= 0

    @property
    def start(self) -> Host:
        return np.zeros(len(self)) if self.entry is None else self.entry

    @property
    def end(self) -> Host:
        """The last time that each row says anything about."""
        return self.time if self.upper is None else np.where(np.isfinite(self.upper), self.upper, self.time)

    @property
    def num_events(self) -> Host:
        return self.weights * (self.event if self.count is None else self.count)

    @property
    def event_times(self) -> Host:
        """Roughly when each row's events happened."""
        return (self.time + (self.end if self.count is None else self.start)) / 2

    @property
    def box(self) -> Host:
        """The range of follow-up, and then of each axis of any continuous marks."""
        marks = np.zeros((1, 0)) if self.mark is None else self.mark[self.event | (not self.event.any())]
        low, high = np.append(self.origins.min(), marks.min(0)), np.append(self.end.max(), marks.max(0))
        return np.column_stack([low, high + (high == low)])

    @property
    def num_strata(self) -> int:
        return 1 if self.strata is None else len(self.strata)

    @property
    def stratification(self) -> Strata | None:
        if self.strata is None:
            return None
        whole = {self.strata_column: Categories(np.arange(len(self.strata)), self.strata)}
        return Strata(self.strata_column, self.strata, self.strata_parts or whole)

    @property
    def origins(self) -> Host:
        """The time from which each stratum's curves start."""
        if self.origin is not None or self.entry is None:
            return np.full(self.num_strata, self.origin or 0.0)
        earliest = np.full(self.num_strata, self.entry.max())
        np.minimum.at(earliest, self.stratum, self.entry)
        return earliest


class _Reader:
    """Reads the arguments' columns, and collects the problems that `on_invalid="drop"` may skip."""

    def __init__(self, table: Table) -> None:
        self.table, self.problems, self.names = table, list[Problem](), dict[str, str]()
        self.kinds: set[TimeKind] = set()

    def note_missing(self, argument: str, rows: Host) -> None:
        self.problems.append(Problem(rows, f"{self.names[argument]} is missing", "Fill it in."))

    def series(self, given: Any, argument: str) -> Any:
        series = self.table.column(given, argument)
        self.names[argument] = str(series.name)
        return series

    def times(self, given: Any, argument: str, may_be_missing: bool = False) -> Host:
        values, kind = as_times(self.series(given, argument), self.table.labels)
        self.kinds |= {kind} if np.isfinite(values).any() else set()
        if kind == "datetime" or len(self.kinds) > 1:
            raise ValueError(
                f"{self.names[argument]} holds {kind}s, but times must be all numbers or all timedeltas. "
                "To turn dates into durations, subtract each subject's starting date."
            )
        self.note_missing(argument, np.isnan(values) & (not may_be_missing))
        return values

    def numbers(self, given: Any, argument: str) -> Host:
        values = as_numbers(self.series(given, argument), self.table.labels)
        self.note_missing(argument, np.isnan(values))
        return values

    def categories(self, given: Any, argument: str) -> Categories | None:
        if given is None:
            return None
        found = as_categories(self.series(given, argument))
        self.note_missing(argument, found.codes < 0)
        return found

    def strata(self, given: Any) -> dict[str, Categories]:
        """Each column of the strata, by name."""
        columns: dict[str, Categories] = {}
        for place, each in enumerate([] if given is None else self.table.several(given, "strata"), 1):
            series = self.series(each, "strata")
            name = str(series.name) if series.name not in columns else f"{series.name} {place}"
            columns[name] = as_categories(series)
            self.note_missing("strata", columns[name].codes < 0)
        return columns

    def outcome(self, time: Any, event: Any, count: Any, mark: Any) -> dict[str, Host]:
        if is_interval(time):
            lower, upper = self.times(time[0], "time", True), self.times(time[1], "upper", True)
            if event is not None or count is not None or mark is not None:
                raise ValueError("With time=(lower, upper) the bounds say it all, so leave out event, count and mark.")
            self.note_missing("time", np.isnan(lower) & np.isnan(upper))
            self.problems.append(
                Problem(upper < lower, f"{self.names['upper']} is below {self.names['time']}", "Swap them.")
            )
            return {
                "time": np.where(np.isnan(lower), 0.0, lower),
                "upper": np.where(np.isnan(upper), np.inf, upper),
                "event": np.isfinite(upper),
            }
        stop = self.times(time, "time")
        if count is not None:
            if event is not None or mark is not None:
                raise ValueError("With count=, leave out event and mark.")
            counts = self.numbers(count, "count")
            wrong = (counts < 0) | np.isinf(counts) | (np.abs(counts - np.round(counts)) > 0)
            self.problems.append(
                Problem(wrong, f"{self.names['count']} is not a whole number of at least 0", "Fix it.")
            )
            return {"time": stop, "count": counts, "event": counts > 0}
        if event is None:
            raise ValueError(
                'Say which rows end in an event, as in event="dead" or event=df.status == 2. '
                "If none is censored, pass event=True."
            )
        flags = np.ones(len(stop)) if event is True else as_flags(self.series(event, "event"), self.table.labels)
        if event is not True:
            self.note_missing("event", np.isnan(flags))
        return {"time": stop, "event": flags == 1}

    def marks(self, mark: Any, event: Host) -> Host | Categories:
        """Causes, or rows of numbers. Whatever stands in a censored row is ignored."""
        several = isinstance(mark, list | tuple) and all(isinstance(name, str) for name in mark)
        given = list(mark) if several else list(np.asarray(mark).T) if np.ndim(mark) == 2 else [mark]
        columns = [self.series(each, "mark") for each in given]
        self.note_missing("mark", event & np.any([is_blank(column) for column in columns], 0))
        columns = [column.where(event) for column in columns]
        values = (
            [as_variable(columns[0], self.table.labels)]
            if len(columns) == 1
            else [as_numbers(c, self.table.labels) for c in columns]
        )
        if isinstance(values[0], Categories):
            return values[0]
        numbers = np.column_stack(values)
        self.problems.append(Problem(np.isinf(numbers).any(1), f"{self.names['mark']} is infinite", "Fix it."))
        seen = np.unique(numbers[np.isfinite(numbers)])
        few_whole = len(values) == 1 and len(seen) <= MOST_CAUSES and not (seen % 1).any()
        return as_categories(columns[0]) if few_whole else np.nan_to_num(numbers)


def is_interval(time: Any) -> bool:
    return (
        isinstance(time, list | tuple) and len(time) == 2 and all(isinstance(t, str) or np.ndim(t) == 1 for t in time)
    )


def _canonical_order(stratum: Host, time: Host, others: Columns) -> Host:
    """By stratum and falling time, and then by everything else that is known of a row."""
    order = np.argsort(-time)
    order = order[np.argsort(stratum[order], kind="stable")]
    same = (np.diff(time[order]) == 0) & (np.diff(stratum[order]) == 0)
    tied = np.append(same, False) | np.append(False, same)
    rows, others = order[tied], take(others, order[tied])
    # The ids only settle the order of rows that are otherwise alike, so that naming subjects changes no draw.
    subject = others.pop("id", None)
    last = subject.codes if isinstance(subject, Categories) else rows
    fingerprint = np.zeros(len(rows), np.uint64)
    for column in others.values() if len(rows) else ():
        values = (
            np.asarray(column.codes if isinstance(column, Categories) else column, float).reshape(len(rows), -1) + 0.0
        )
        for bits in values.view(np.uint64).T:
            fingerprint = (fingerprint ^ bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
            fingerprint ^= fingerprint >> np.uint64(29)
    order[tied] = rows[np.lexsort((last, fingerprint, -time[rows], stratum[rows]))]
    return order


def usable_rows(table: Table, problems: list[Problem], on_invalid: str) -> tuple[Host, int]:
    """The rows to keep, and how many invalid ones were dropped. Wholly empty rows are not counted."""
    if on_invalid not in ("raise", "drop"):
        raise ValueError(f'on_invalid must be "raise" or "drop", but got {on_invalid!r}.')
    invalid = np.any([problem.rows for problem in problems], 0)
    empty = table.empty_rows(invalid)
    if on_invalid == "raise":
        remaining = [problem._replace(rows=problem.rows & ~empty) for problem in problems]
        refuse(remaining, table.labels, 'To fit without these rows, pass on_invalid="drop".')
    return ~invalid, int((invalid & ~empty).sum())


def read_subjects(data: Any, arguments: dict[str, Any]) -> tuple[Subjects, Design | None]:
    """`arguments` holds the data arguments of `fit_survival` or `fit_hazard`, by name."""
    reader, given = _Reader(Table(data)), arguments.get
    outcome = reader.outcome(given("time"), given("event"), given("count"), given("mark"))
    event, rows = outcome["event"], len(outcome["event"])
    outcome["weights"] = np.ones(rows) if given("weights") is None else reader.numbers(given("weights"), "weights")
    if given("entry") is not None:
        outcome["entry"] = reader.times(given("entry"), "entry")
    timed = [name for name in ("time", "entry", "upper") if name in outcome]
    outcome.update(zip(timed, merge_rounding(*(outcome[name] for name in timed)), strict=True))
    groups = {name: found for name in ("frailty", "id") if (found := reader.categories(given(name), name))}
    strata = reader.strata(given("strata"))
    marks = {} if given("mark") is None else {"mark": reader.marks(given("mark"), event)}
    formula, columns = ("", {}) if given("covariates") is None else read_covariates(reader.table, given("covariates"))

    time, entry = outcome["time"], outcome.get("entry", np.zeros(rows) if "count" in outcome else None)
    is_open = outcome["upper"] > time if "upper" in outcome else np.zeros(rows, bool)
    problems = reader.problems + time_problems(time, event & ~is_open, entry, outcome["weights"], reader.names)
    keep, dropped = usable_rows(
        reader.table, problems + [missing_values(*pair) for pair in columns.items()], given("on_invalid", "raise")
    )
    kind: TimeKind = reader.kinds.pop() if reader.kinds else "number"
    origin = None if given("origin") is None else float(read_query(given("origin"), kind, "origin")[0])
    if origin or (origin == 0 and entry is not None):
        entry = outcome["entry"] = _entry_from(origin, outcome, keep)
    keep &= outcome["weights"] > 0
    if entry is not None:
        keep &= (entry < time) | ((entry == time) & event & is_open)
    if not keep.any():
        raise ValueError(f"None of the {rows} rows can be used: they are invalid, of weight 0, or never at risk.")

    kept = np.flatnonzero(keep)
    own: dict[str, Any] = take({**outcome, **groups, **marks}, kept)
    crossed = take(strata, kept)
    parts = None
    if len(strata) > 1:
        own["strata"], parts = cross(crossed)
    elif strata:
        (own["strata"],) = crossed.values()
    everything = own | {f"column {name}": each for name, each in take(columns, kept).items()}
    places = _canonical_order(own["strata"].codes if strata else np.zeros(len(kept), int), time[kept], everything)
    order = kept[places]
    subjects = _assemble(take(own, places), order)
    subjects.strata_parts = parts
    _check_subjects(subjects, reader.table.labels[order], reader.names)
    subjects.time_kind, subjects.origin, subjects.dropped = kind, origin, dropped
    subjects.strata_column = next(iter(strata)) if len(strata) == 1 else "strata"
    for name in set(strata) & {"chain", "draw", "time", "mark", "term", "p"}:
        raise ValueError(f"Results have their own dimension {name!r}, so rename the strata's column.")
    if given("covariates") is None:
        return subjects, None
    design = build_design(formula, take(columns, order), subjects.weights, reader.table.labels[order])
    check_identified(design, subjects.stratum)
    for code, cause in enumerate(subjects.causes or [None]):
        warn_about_empty_groups(
            design, subjects.cause == code, "events" if cause is None else f"events of cause {cause!r}"
        )
    return subjects, design


def _check_subjects(subjects: Subjects, labels: Host, names: dict[str, str]) -> None:
    """Refuse rows that cannot belong to one subject: those that differ in weight, or overlap in a stratum."""
    if subjects.subject is None or subjects.ids is None:
        return
    order = np.lexsort((subjects.end, subjects.start, subjects.stratum, subjects.subject))
    earlier, later = order[:-1], order[1:]
    same = subjects.subject[earlier] == subjects.subject[later]
    faults = {
        "differ in weight. A weight says how many subjects have that whole history, so give each of the rows the "
        "same one": subjects.weights[earlier] != subjects.weights[later]
    }
    if "entry" in names:
        overlap = (subjects.start[later] < subjects.end[earlier]) & (
            subjects.stratum[later] == subjects.stratum[earlier]
        )
        faults[
            f"overlap in time. Start each row where the one before it stops, or later. If they are different "
            f"subjects, give each its own {names['id']}; if they are at risk side by side, like a pair of eyes, use "
            "frailty= in place of id="
        ] = overlap
    for fault, pairs in faults.items():
        for first, second in zip(earlier[same & pairs][:1], later[same & pairs], strict=False):
            subject = subjects.ids[subjects.subject[first]]
            raise ValueError(f"Rows {listing(labels[[first, second]])} have {names['id']} {subject!r}, but {fault}.")


def _entry_from(origin: float, outcome: dict[str, Host], keep: Host) -> Host:
    time = outcome["time"]
    if not 0 <= origin < time[keep].max(initial=0):
        raise ValueError(f"origin must be at least 0 and before the last time, but got {origin:g}.")
    if "upper" in outcome or "count" in outcome:
        raise ValueError("origin needs exact times. Ask the fit for survival(times, given=origin) instead.")
    return np.maximum(outcome.get("entry", np.zeros(len(time))), origin)


def _assemble(columns: dict[str, Any], order: Host) -> Subjects:
    plain: dict[str, Any] = {name: columns.get(name) for name in ("entry", "upper", "count")}
    subjects = Subjects(
        columns["time"], columns["event"] - 1, columns["weights"], np.zeros(len(order), int), order, **plain
    )
    if "strata" in columns:
        subjects.stratum, subjects.strata = columns["strata"]
    if "id" in columns:
        subjects.subject, subjects.ids = columns["id"]
    if "frailty" in columns:
        subjects.cluster, subjects.clusters = columns["frailty"]
    if isinstance(columns.get("mark"), Categories):
        if columns["mark"].levels:
            subjects.cause, subjects.causes = columns["mark"]
    elif "mark" in columns:
        subjects.mark = columns["mark"]
    return subjects
