"""Finding a column, by name or as an array, in any kind of data frame."""

import difflib
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing


def _as_series(values: Any) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, np.ma.MaskedArray):
        return pd.Series(values)
    column = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(column, nw.Series):
        return pd.Series(values if isinstance(values, list | pd.api.extensions.ExtensionArray) else np.asarray(values))
    if zone := getattr(column.dtype, "time_zone", None):  # NumPy has no zones
        instants = pd.Series(column.dt.convert_time_zone("UTC").to_numpy(), name=column.name)
        return instants.dt.tz_localize("UTC").dt.tz_convert(zone)
    series = pd.Series(column.to_numpy(), name=column.name)
    if isinstance(column.dtype, nw.Enum):
        return series.astype(pd.CategoricalDtype(column.dtype.categories, ordered=True))
    return series.astype("category") if column.dtype == nw.Categorical else series


def is_name(given: Any) -> bool:
    """Whether this could name a column: text, or a number as in a frame read without a header."""
    return isinstance(given, str | int | float | np.number) and not isinstance(given, bool)


def is_blank(series: pd.Series) -> Host:
    blank = series.isna().to_numpy(bool)
    if series.dtype.kind == "f":  # nullable and Arrow floats can hold NaN besides their own null
        return np.isnan(series.to_numpy(float, na_value=np.nan))
    return blank | (series.astype(str).str.strip() == "").to_numpy(bool) if series.dtype.kind in "OU" else blank


class Table:
    """A pandas or polars frame (or any that narwhals reads), a dict of arrays, or None when all columns are arrays.

    A pandas Series is matched to the frame's index or, where the data have none, to that of the first Series met.
    """

    def __init__(self, data: Any, name: str = "data") -> None:
        self.name, self.index = name, data.index if isinstance(data, pd.DataFrame) else None
        if data is None or isinstance(data, Mapping | pd.DataFrame):
            pairs = [] if data is None else list(data.items())
        else:
            frame = nw.from_native(data, eager_only=True, pass_through=True)
            if not isinstance(frame, nw.DataFrame):
                raise TypeError(
                    f"{name} must be a data frame or a dict of arrays, but is a {type(data).__name__}. "
                    "Read a file with pandas.read_csv first, and collect a lazy frame."
                )
            pairs = [(column.name, column) for column in frame.iter_columns()]
        names = [str(key).strip() for key, _ in pairs]
        self._repeated = {key for key in names if names.count(key) > 1}
        self._columns = {
            key: np.atleast_1d(v) if np.isscalar(v) else v for key, (_, v) in zip(names, pairs, strict=True)
        }
        self.rows = len(next(iter(self._columns.values()))) if pairs else None
        self._index_source = name
        for key, values in self._columns.items():
            if self.index is None and isinstance(values, pd.Series) and len(values) == self.rows:
                self.index, self._index_source = values.index, key

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def has(self, given: Any) -> bool:
        return is_name(given) and str(given).strip() in self._columns

    def missing_column(self, name: str, argument: str) -> ValueError:
        names = self.names
        close = difflib.get_close_matches(name.lower(), [each.lower() for each in names], 1)
        if any(separator in each and name in each for each in names for separator in ";\t|,"):
            hint = "Several columns seem to be read as one: give read_csv the file's separator, such as sep=';'."
        elif close:
            hint = f"Did you mean {next(each for each in names if each.lower() == close[0])!r}?"
        else:
            hint = "If the file has a title above its header, give read_csv skiprows=." if names else "Pass an array."
        return ValueError(f"{argument} names {name!r}, but the columns of {self.name} are: {listing(names)}. {hint}")

    def column(self, given: Any, argument: str) -> pd.Series:
        """The column, on a plain index, and named as error messages should call it."""
        if isinstance(given, str) or self.has(given):
            title = str(given).strip()
            if title in self._repeated:
                raise ValueError(f"{self.name} has more than one column called {given!r}. Rename one.")
            if title not in self._columns:
                raise self.missing_column(str(given), argument)
            series = self._aligned(self._columns[title], title)
        elif not hasattr(given, "__len__") or len(getattr(given, "shape", (0,))) != 1:
            raise ValueError(f"{argument} must be a column name or a one-dimensional array, but got {str(given)[:60]}.")
        else:
            series, title = self._aligned(given, argument), argument
        self.rows = len(series) if self.rows is None else self.rows
        if len(series) != self.rows:
            raise ValueError(f"{argument} has {len(series)} values, but there are {self.rows} rows.")
        return series.reset_index(drop=True).rename(title)

    def several(self, given: Any, argument: str) -> list[Any]:
        """The columns of an argument that may be one column or a list of them.

        A list is one column if it has a value for every row, unless its values are distinct names of columns.
        """
        if not isinstance(given, list | tuple):
            return [given]
        if not given:
            raise ValueError(f"{argument} is an empty list. Name a column, or leave it out.")
        if not all(is_name(each) for each in given):
            return list(given) if all(is_name(each) or np.ndim(each) == 1 for each in given) else [given]
        are_names = all(map(self.has, given))
        if len(given) == self.rows:
            return list(given) if are_names and len(set(given)) == len(given) else [given]
        return list(dict.fromkeys(given)) if are_names or any(isinstance(each, str) for each in given) else [given]

    def _aligned(self, values: Any, title: str) -> pd.Series:
        if not isinstance(values, pd.Series):
            return _as_series(values)
        if self.index is None and self.rows in (None, len(values)):
            self.index, self._index_source = values.index, title
        if self.index is None or values.index.equals(self.index):
            return values
        if not values.index.is_unique or not self.index.isin(values.index).all():
            raise ValueError(
                f"The index of {title} does not match that of {self._index_source}. Take both from one frame or, if "
                "their rows are in the same order, pass its .to_numpy()."
            )
        return values.loc[self.index]

    def empty_rows(self, candidates: Host) -> Host:
        """Which of the `candidates` have nothing in any column."""
        empty = candidates & bool(self._columns)
        for name, values in self._columns.items():
            if empty.any() and len(values) == len(empty):
                empty[empty] = is_blank(self._aligned(values, name)[empty])
        return empty

    @property
    def labels(self) -> Host:
        """How error messages refer to the rows."""
        return np.arange(self.rows or 0) if self.index is None else self.index.to_numpy()
