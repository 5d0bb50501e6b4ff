"""Strata from one column or from the combinations of several, for the fitted rows and for new ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from crmpp.frames.table import Table
from crmpp.frames.values import Categories, match_levels
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, listing, refuse


def cross(columns: dict[str, Categories]) -> tuple[Categories, dict[str, Categories]]:
    """The combinations that occur, labelled as "sex=F, site=2", and each column's level in each combination."""
    codes = np.column_stack([column.codes for column in columns.values()])
    combinations, stratum = np.unique(codes, axis=0, return_inverse=True)
    parts = {name: Categories(combinations[:, k], column.levels) for k, (name, column) in enumerate(columns.items())}
    labels = [
        ", ".join(f"{name}={part.levels[part.codes[code]]}" for name, part in parts.items())
        for code in range(len(combinations))
    ]
    return Categories(stratum.ravel(), labels), parts


@dataclass
class Strata:
    """`name` is the dimension of results that holds the `labels`. `parts` has each stratum's level of each column."""

    name: str
    labels: list[Any]
    parts: dict[str, Categories]

    @property
    def variables(self) -> dict[str, Categories]:
        """The names by which strata can be chosen, each with its level in every stratum."""
        return self.parts | {self.name: Categories(np.arange(len(self.labels)), self.labels)}

    def read(self, table: Table, skip: str | None = None) -> Host:
        """The stratum of each row. The variable `skip` is not read: `with_level` sets it afterwards."""
        codes = {
            name: match_levels(table.column(name, "strata"), part.levels, table.labels)
            for name, part in self.parts.items()
            if skip not in (name, self.name)
        }
        if not codes:
            return np.zeros(len(table.labels), int)
        stratum = self._find(codes)
        what = f"The fit has not seen the combination of {' and '.join(codes)}"
        refuse([Problem(stratum < 0, what, f"The fitted strata are {listing(self.labels)}.")], table.labels)
        return stratum

    def with_level(self, stratum: Host, name: str, level: Any) -> Host:
        """The strata that rows would be in, if their variable `name` were `level`."""
        code = match_levels(pd.Series([level], name=name), self.variables[name].levels, np.zeros(1, int))
        if name == self.name:
            return code.repeat(len(stratum))
        codes = {key: part.codes for key, part in self.parts.items()} | {name: code.repeat(len(self.labels))}
        moved = self._find(codes)[stratum]
        if (moved < 0).any():
            raise ValueError(
                f"The stratum {self.labels[stratum[moved < 0][0]]!r} has no counterpart in which {name} is {level!r}. "
                "Choose rows that have one with over=."
            )
        return moved

    def _find(self, codes: dict[str, Host]) -> Host:
        """The first stratum that has each row's levels, or -1."""
        fitted = pd.MultiIndex.from_arrays([self.parts[name].codes for name in codes])
        first = np.flatnonzero(~fitted.duplicated())
        return np.append(first, -1)[fitted[first].get_indexer(pd.MultiIndex.from_arrays(list(codes.values())))]
