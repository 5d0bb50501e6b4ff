"""Reading a column as numbers, times, yes-or-no or categories. Whatever is ambiguous is refused."""

import unicodedata
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from crmpp.frames.table import is_blank
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, listing, refuse

TimeKind = Literal["number", "timedelta", "datetime"]

_DAY = pd.Timedelta(days=1)
_WORDS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), 1.0) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n"), 0.0
)
_NUMBER_LIKE = r"[<>≤≥=~$€£(]*\s*[-+−]?[\d\s.,'’]*\d[\d\s.,]*[%)]?"
_MEASUREMENT = rf"^{_NUMBER_LIKE}\D*$|^\d+(?:[-/.:]\d+){{2}}"  # a number and its unit, or a date
_MOST_SILENT_LEVELS = 30
_MOST_CHOICES = 3


def _plain(series: pd.Series) -> pd.Series:
    return (
        series.astype(object).infer_objects()
        if isinstance(series.dtype, pd.CategoricalDtype)
        else series.infer_objects()
    )


def _text(series: pd.Series) -> pd.Series:
    return series.astype(str).str.strip()


def _parsed(series: pd.Series) -> tuple[Host, Host]:
    """The numbers in a column, and where something else stands."""
    series = _plain(series)
    if series.dtype.kind in "biuf":
        return series.to_numpy(float, na_value=np.nan), np.zeros(len(series), bool)
    text = _text(series).replace({"True": "1", "False": "0"})
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
    return numbers, np.isnan(numbers) & ~is_blank(series)


def as_numbers(series: pd.Series, labels: Host, other_fix: str = "") -> Host:
    numbers, unread = _parsed(series)
    fix = (
        "Write plain numbers such as 1200.5. For decimal commas or grouped digits, give read_csv decimal= or "
        "thousands=; for markers of unknown values, na_values=. A bound such as '<5' or '60+' is censored, not "
        f"unknown, so do not blank it. {other_fix}"
    )
    examples = listing(series[unread].unique()[:3].tolist())
    refuse([Problem(unread, f"{series.name} holds text that is not a plain number ({examples})", fix)], labels)
    return numbers


def as_times(series: pd.Series, labels: Host) -> tuple[Host, TimeKind]:
    """Numbers as they are; timedeltas in days; datetimes in days since 1970, in UTC if they carry a time zone."""
    series = _plain(series)
    kind = series.dtype.kind if series.dtype != object else pd.api.types.infer_dtype(series)
    if kind in ("m", "timedelta"):
        return (series.astype("timedelta64[us]") / _DAY).to_numpy(float), "timedelta"
    if kind in ("M", "datetime", "date"):
        instants = pd.to_datetime(series, utc=True).astype("datetime64[us, UTC]")
        return ((instants - pd.Timestamp(0, tz="UTC")) / _DAY).to_numpy(float), "datetime"
    return as_numbers(series, labels, "Convert dates with pandas.to_datetime, giving their format=."), "number"


def read_query(values: Any, kind: TimeKind, argument: str) -> Host:
    """Times that a user asks about, which must be of the kind that was fitted."""
    listed = pd.Series(
        list(values) if isinstance(values, list | tuple | range) else np.atleast_1d(values).ravel(), name=argument
    )
    if kind == "datetime" and pd.api.types.infer_dtype(listed) == "string":
        listed = pd.to_datetime(listed, format="ISO8601")
    numbers, found = as_times(listed, np.arange(len(listed)))
    if found != kind or np.isnan(numbers).any() or not len(numbers):
        raise ValueError(f"{argument} must be one or more {kind}s, like the fitted data, with none missing.")
    return numbers


def from_days(values: Host, kind: TimeKind) -> Host:
    """The reverse of `as_times`. An infinite time becomes NaT."""
    if kind == "number":
        return values
    micros = np.round(np.where(np.abs(values) < 1e8, values, np.nan) * 86_400e6).astype("timedelta64[us]")
    return micros if kind == "timedelta" else np.datetime64(0, "us") + micros


def _how_to_name_the_event(series: pd.Series) -> str:
    """Advice that takes no view of which value is the event."""
    seen = sorted(series[~is_blank(series)].unique().tolist(), key=str)
    column = f"df.{series.name}" if str(series.name).isidentifier() else f"df[{series.name!r}]"
    choices = " or ".join(f"event={column} == {value!r}" for value in seen[:_MOST_CHOICES])
    return (
        f"Its values are {listing(seen)}. Say which is the event, as in {choices}. For competing causes, say which "
        f"rows are not censored in the same way, and add mark={series.name!r}. Every other row will count as "
        "censored, so first see to any blank, code for an unknown outcome, or row of totals."
    )


def as_flags(series: pd.Series, labels: Host) -> Host:
    """1 for an event, 0 for censoring and NaN for unknown."""
    flags, unread = _parsed(series)
    if unread.any():
        flags = _text(series).str.lower().map(_WORDS).to_numpy(float, na_value=np.nan)
    wrong = ~np.isin(flags, (0, 1)) & ~is_blank(series)
    if wrong.any():
        fix = _how_to_name_the_event(series)
        refuse([Problem(wrong, f"{series.name} is not 0/1, true/false or yes/no", fix)], labels)
    return flags


class Categories(NamedTuple):
    """Codes from 0, with -1 for a missing value."""

    codes: Host
    levels: list[Any]

    def take(self, rows: Host) -> "Categories":
        """The given rows, without the levels that they do not use."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Categories(codes - (used[:1] < 0).sum(), [self.levels[code] for code in used if code >= 0])


def _level(value: Any) -> Any:
    """One spelling for each level, so that 1, 1.0 and "1" agree however the file was read."""
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, bool | int | float) else str(value).strip()


def _levels(raw: list[Any]) -> list[Any]:
    levels = [_level(value) for value in raw]
    are_numerals = all(isinstance(level, str) and level.isdecimal() and str(int(level)) == level for level in levels)
    return [int(level) for level in levels] if are_numerals else levels


def _refuse_near_duplicates(raw: list[Any], name: Any) -> None:
    spellings: dict[str, Any] = {}
    for value in raw:
        other = spellings.setdefault("".join(unicodedata.normalize("NFKC", str(value)).split()).casefold(), value)
        if other is not value:
            raise ValueError(
                f"{name} has levels that differ only by case or spaces, or in how a letter is encoded: {other!r} and "
                f"{value!r}. If they are the same, spell them alike, for instance with "
                ".str.normalize('NFKC').str.strip().str.lower(). If not, rename or number them."
            )


def ordered_levels(series: pd.Series) -> list[Any] | None:
    """The levels of ordered categories from the lowest up, with those that no row has."""
    if not isinstance(series.dtype, pd.CategoricalDtype) or not series.dtype.ordered:
        return None
    used = {str(level): level for level in as_categories(series).levels}
    return list(dict.fromkeys(used.get(str(level), level) for level in map(_level, series.cat.categories)))


def as_categories(series: pd.Series) -> Categories:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iu":  # as a million ids may be
        levels, codes = np.unique(series, return_inverse=True)
        return Categories(codes, levels.tolist())
    series = series.mask(is_blank(series))
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.cat.remove_unused_categories()
        codes, raw = series.cat.codes.to_numpy(), series.cat.categories.tolist()
    else:
        codes, found = pd.factorize(series)
        raw = found.tolist()
    _refuse_near_duplicates(raw, series.name)
    levels = _levels(raw)
    if isinstance(series.dtype, pd.CategoricalDtype):
        return Categories(codes.astype(int), levels)
    order = sorted(range(len(levels)), key=lambda i: (isinstance(levels[i], str), levels[i]))
    return Categories(np.append(np.argsort(order), -1).astype(int)[codes], [levels[i] for i in order])


def _could_be_numbers(text: pd.Series) -> bool:
    """Whether text is as likely to be badly written numbers, such as "3,5" or "12 kg", as labels such as "site 12"."""
    distinct = pd.Series(text.unique())
    if distinct.str.fullmatch(_NUMBER_LIKE).mean() >= 0.5:
        return True
    seldom_repeats = len(distinct) > len(text) / 2
    has_number = distinct.str.contains(r"\d" if seldom_repeats else _MEASUREMENT)
    return len(distinct) > _MOST_SILENT_LEVELS and bool(has_number.mean() > 0.5)


def as_variable(series: pd.Series, labels: Host) -> Host | Categories:
    """Numbers if the column is meant to hold numbers, and categories otherwise."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return as_categories(series)
    if series.dtype.kind in "mM":
        raise ValueError(f"{series.name} holds dates or durations. Convert it to a number, in the unit you want.")
    numbers, unread = _parsed(series)
    if not unread.any():
        return numbers
    if _could_be_numbers(_text(series)[~is_blank(series)]):
        as_numbers(series, labels, "If these are categories, convert the column with .astype('category').")
    return as_categories(series)


def match_levels(series: pd.Series, levels: list[Any], labels: Host) -> Host:
    """The codes of a new column among the fitted `levels`."""
    given, known = as_categories(series), {str(level): code for code, level in enumerate(levels)}
    for number, flag in (("0", "False"), ("1", "True")):
        for name, twin in ((number, flag), (flag, number)):
            if name in known:
                known.setdefault(twin, known[name])
    codes = np.array([*(known.get(str(level), -1) for level in given.levels), -1])[given.codes]
    unseen = [level for level in given.levels if str(level) not in known]
    what = f"{series.name} is {listing(unseen) if unseen else 'missing'}, a level that the fit has not seen,"
    refuse([Problem(codes < 0, what, f"The fitted levels are {listing(levels)}.")], labels)
    return codes
