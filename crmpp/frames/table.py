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
    series = pd.Series(column.to_numpy(), name=column.name)
    if column.dtype == nw.Enum:
        return series.astype(pd.CategoricalDtype(column.cat.get_categories().to_list()))
    return series.astype("category") if column.dtype == nw.Categorical else series


def is_blank(series: pd.Series) -> Host:
    blank = series.isna().to_numpy(bool)
    if series.dtype.kind == "f":  # nullable and Arrow floats can hold NaN besides their own null
        return np.isnan(series.to_numpy(float, na_value=np.nan))
    return blank | (series.astype(str).str.strip() == "").to_numpy(bool) if series.dtype.kind in "OU" else blank


class Table:
    """A pandas or polars frame (or any that narwhals reads), a dict of arrays, or None when all columns are arrays."""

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

    @property
    def names(self) -> list[str]:
        return list(self._columns)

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
        if isinstance(given, str):
            if given.strip() in self._repeated:
                raise ValueError(f"{self.name} has more than one column called {given!r}. Rename one.")
            if given.strip() not in self._columns:
                raise self.missing_column(given, argument)
            series, title = _as_series(self._columns[given.strip()]), given.strip()
        elif not hasattr(given, "__len__") or len(getattr(given, "shape", (0,))) != 1:
            raise ValueError(f"{argument} must be a column name or a one-dimensional array, but got {str(given)[:60]}.")
        else:
            series, title = self._aligned(_as_series(given), isinstance(given, pd.Series), argument), argument
        self.rows = len(series) if self.rows is None else self.rows
        if len(series) != self.rows:
            raise ValueError(f"{argument} has {len(series)} values, but there are {self.rows} rows.")
        return series.reset_index(drop=True).rename(title)

    def several(self, given: Any, argument: str) -> list[Any]:
        """The columns of an argument that may be one column or a list of them.

        A list of text is a list of names, unless it has a value for every row and not all of them are names.
        """
        if not isinstance(given, list | tuple):
            return [given]
        if not given:
            raise ValueError(f"{argument} is an empty list. Name a column, or leave it out.")
        if all(isinstance(each, str) for each in given):
            are_names = len(given) != self.rows or all(each.strip() in self._columns for each in given)
            return list(dict.fromkeys(given)) if are_names else [given]
        return list(given) if all(isinstance(each, str) or np.ndim(each) == 1 for each in given) else [given]

    def _aligned(self, series: pd.Series, has_index: bool, argument: str) -> pd.Series:
        if has_index and self.index is not None and not series.index.equals(self.index):
            if not series.index.is_unique or not self.index.isin(series.index).all():
                raise ValueError(
                    f"The index of {argument} does not match that of {self.name}. Take it from the same "
                    "frame, or pass its .to_numpy() to match rows by position."
                )
            series = series.loc[self.index]
        if series.dtype == bool and series.name in self._columns and len(series) == self.rows:
            # `df.status == 2` is False where status is missing, which would pass for censoring.
            unknown = is_blank(_as_series(self._columns[series.name]))
            return series.astype("boolean").mask(unknown) if unknown.any() else series
        return series

    def empty_rows(self, candidates: Host) -> Host:
        """Which of the `candidates` have nothing in any column."""
        empty = candidates & bool(self._columns)
        for values in self._columns.values() if empty.any() else ():
            empty[empty] = is_blank(_as_series(values)[empty])
        return empty

    @property
    def labels(self) -> Host:
        """How error messages refer to the rows."""
        return np.arange(self.rows or 0) if self.index is None else self.index.to_numpy()
