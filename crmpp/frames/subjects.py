"""The rows of a survival data set, read, checked and put in an order that does not depend on the order they came in."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from crmpp.frames.arguments import MOST_CAUSES, Reader, is_interval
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
from crmpp.frames.dropping import Outcomes, usable_rows
from crmpp.frames.strata import Strata, cross
from crmpp.frames.table import Table
from crmpp.frames.values import Categories, TimeKind, read_query
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing

__all__ = ["MOST_CAUSES", "Subjects", "is_interval", "read_subjects", "usable_rows"]

_RESULT_DIMENSIONS = ("chain", "draw", "time", "mark", "term", "p")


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


def read_subjects(data: Any, arguments: dict[str, Any]) -> tuple[Subjects, Design | None]:
    """`arguments` holds the data arguments of `fit_survival` or `fit_hazard`, by name."""
    reader, given = Reader(Table(data)), arguments.get
    outcome = reader.outcome(*map(given, ("time", "event", "count", "mark", "entry", "weights")))
    groups = reader.groups(given("frailty"), given("id"))
    strata = reader.strata(given("strata"))
    marks = {} if given("mark") is None else {"mark": reader.marks(given("mark"), outcome["event"] == 1)}
    covariates = None if given("covariates") is None else read_covariates(reader.table, given("covariates"))
    columns = {} if covariates is None else covariates.columns

    problems = reader.problems + [missing_values(*pair) for pair in columns.items()]
    known = Outcomes(outcome["time"], outcome["event"], outcome["weights"])
    valid, dropped = usable_rows(reader.table, problems, given("on_invalid", "raise"), known)
    outcome["event"] = outcome["event"] == 1
    if "id" in groups:
        _check_subjects(reader, groups["id"], outcome, strata, valid)
    origin = None if given("origin") is None else float(read_query(given("origin"), reader.kind, "origin")[0])
    if origin or (origin == 0 and ("entry" in outcome or "count" in outcome)):
        outcome["entry"] = _entry_from(origin, outcome, valid)
    kept = np.flatnonzero(valid & _is_at_risk(outcome))
    if not len(kept):
        raise ValueError(f"None of the {len(valid)} rows can be used: they are invalid, of weight 0, or never at risk.")

    subjects = _assemble(take(outcome | groups | marks, kept), take(strata, kept), take(columns, kept), kept)
    subjects.time_kind, subjects.origin, subjects.dropped = reader.kind, origin, dropped
    if covariates is None:
        return subjects, None
    design = build_design(covariates._replace(columns=take(columns, subjects.row)), subjects.weights, subjects.subject)
    check_identified(design, subjects.stratum)
    for code, cause in enumerate(subjects.causes or [None]):
        warn_about_empty_groups(
            design, subjects.cause == code, "events" if cause is None else f"events of cause {cause!r}"
        )
    return subjects, design


def _is_at_risk(outcome: dict[str, Host]) -> Host:
    """Whether each row stands for anyone, and for any stretch of time."""
    has_weight, time = outcome["weights"] > 0, outcome["time"]
    if "entry" not in outcome and "count" not in outcome:
        return has_weight
    end = np.where(outcome["event"], outcome.get("upper", time), time)
    return has_weight & (outcome.get("entry", 0.0) < end)


def _check_subjects(
    reader: Reader, ids: Categories, outcome: dict[str, Host], strata: dict[str, Categories], valid: Host
) -> None:
    """Refuse rows that cannot belong to one subject: those that differ in weight, or overlap in a stratum."""

    def refuse_neighbours(rows: Host, clash: Host, fault: str) -> None:
        for place in np.flatnonzero(clash & (np.diff(ids.codes[rows]) == 0))[:1]:
            pair = listing(reader.table.labels[rows[place : place + 2]])
            raise ValueError(f"Rows {pair} have {reader.names['id']} {ids.levels[ids.codes[rows[place]]]!r}, {fault}")

    rows = np.flatnonzero(valid & (ids.codes >= 0))
    rows = rows[np.argsort(ids.codes[rows], kind="stable")]
    refuse_neighbours(
        rows,
        np.diff(outcome["weights"][rows]) != 0,
        "but differ in weight. A weight says how many subjects have that whole history, so give its rows the same one.",
    )
    if "entry" not in outcome:
        return
    start, end = outcome["entry"], np.where(outcome["event"], outcome.get("upper", outcome["time"]), outcome["time"])
    rows = rows[_is_at_risk(outcome)[rows]]
    rows = rows[np.lexsort([key[rows] for key in (start, *(each.codes for each in strata.values()), ids.codes)])]
    same_stratum = np.all([np.diff(each.codes[rows]) == 0 for each in strata.values()], 0)
    refuse_neighbours(
        rows,
        same_stratum & (start[rows[1:]] < end[rows[:-1]]),
        "but overlap in time. Start each row where the one before it stops, or later. If they are different "
        "subjects, give each its own id; if they are at risk side by side, like two eyes, use frailty= instead.",
    )


def _entry_from(origin: float, outcome: dict[str, Host], keep: Host) -> Host:
    time = outcome["time"]
    if not 0 <= origin < time[keep].max(initial=0):
        raise ValueError(f"origin must be at least 0 and before the last time, but got {origin:g}.")
    if "upper" in outcome or "count" in outcome:
        raise ValueError("origin needs exact times. Ask the fit for survival(times, given=origin) instead.")
    return np.maximum(outcome.get("entry", np.zeros(len(time))), origin)


def _assemble(columns: dict[str, Any], strata: Columns, covariates: Columns, row: Host) -> Subjects:
    """The rows in their canonical order. `row` is where each stood in the input."""
    for name in strata.keys() & _RESULT_DIMENSIONS:
        raise ValueError(f"Results have their own dimension {name!r}, so rename the strata's column.")
    dimension, parts = "strata", None
    if len(strata) == 1:
        ((dimension, columns["strata"]),) = strata.items()
    elif strata:
        dimension = "stratum" if "strata" in strata else "strata"
        columns["strata"], parts = cross(cast(dict[str, Categories], strata))
    stratum = columns["strata"].codes if strata else np.zeros(len(row), int)
    everything = columns | {f"column {name}": each for name, each in covariates.items()}
    order = _canonical_order(stratum, columns["time"], everything)
    columns = take(columns, order)
    plain: dict[str, Any] = {name: columns.get(name) for name in ("entry", "upper", "count")}
    subjects = Subjects(columns["time"], columns["event"] - 1, columns["weights"], stratum[order], row[order], **plain)
    subjects.strata_column, subjects.strata_parts = dimension, parts
    if "strata" in columns:
        subjects.strata = columns["strata"].levels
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
