"""The matrix of covariates, for the fitted rows and for new ones."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from crmpp.frames.formula import factors, quote_columns
from crmpp.frames.table import Table
from crmpp.frames.values import Categories, as_categories, as_numbers, as_variable, match_levels
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, listing, refuse, require_memory

Columns = dict[str, Host | Categories]


def read_covariates(table: Table, covariates: Any) -> tuple[str, Columns]:
    """The formula, and the columns that it uses."""
    if isinstance(covariates, list | tuple) and all(isinstance(name, str) for name in covariates):
        covariates = " + ".join(f"`{name}`" for name in covariates)
    if not isinstance(covariates, str):
        raise TypeError('covariates must be a formula such as "age + C(sex)", or a list of column names.')
    formula, names = quote_columns(covariates, table.names)
    for name in factors(formula, "lookup"):
        if name not in names:
            raise table.missing_column(name, "covariates")
    coded = [re.match(r"C\(`?([^`,)]*)", factor) for factor in factors(formula, "python")]
    categorical = {match[1] for match in coded if match}
    columns = {name: table.column(name, "covariates") for name in names}
    return formula, {
        name: as_categories(series) if name in categorical else as_variable(series, table.labels)
        for name, series in columns.items()
    }


def missing_values(name: str, column: Host | Categories) -> Problem:
    rows = column.codes < 0 if isinstance(column, Categories) else ~np.isfinite(column)
    return Problem(
        rows, f"{name} is missing" + ("" if isinstance(column, Categories) else " or infinite"), "Fill it in."
    )


def take(columns: Columns, rows: Host) -> Columns:
    return {
        name: column.take(rows) if isinstance(column, Categories) else column[rows] for name, column in columns.items()
    }


def _frame(columns: Columns) -> pd.DataFrame:
    def series(column: Host | Categories) -> Any:
        return pd.Categorical.from_codes(column.codes, column.levels) if isinstance(column, Categories) else column

    return pd.DataFrame({name: series(column) for name, column in columns.items()})


@dataclass
class Design:
    """`matrix` is centred, in the data's own units. The raw `columns` let a reloaded fit encode new rows."""

    formula: str
    columns: Columns
    terms: list[str]
    centre: Host
    matrix: Host

    @cached_property
    def _spec(self) -> Any:
        return _materialise(self.formula, self.columns).model_spec

    def encode(self, columns: Columns) -> Host:
        """The centred matrix of other rows."""
        matrix = _materialise(self._spec, columns)
        names = list(matrix.model_spec.column_names)
        return np.asarray(matrix, float)[:, [names.index(term) for term in self.terms]] - self.centre

    def read_column(self, series: pd.Series, labels: Host) -> Host | Categories:
        fitted = self.columns[str(series.name)]
        if isinstance(fitted, Categories):
            return Categories(match_levels(series, fitted.levels, labels), fitted.levels)
        numbers = as_numbers(series, labels)
        refuse([missing_values(str(series.name), numbers)], labels)
        return numbers


def _materialise(spec: Any, columns: Columns) -> Any:
    from formulaic import model_matrix  # it takes half a second to import
    from formulaic.errors import DataMismatchWarning, FormulaicError

    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            return model_matrix(spec, _frame(columns), context={}, output="numpy", na_action="ignore")
    except (FormulaicError, DataMismatchWarning) as error:
        raise ValueError(f"Cannot evaluate the covariates: {error}") from error


def build_design(formula: str, columns: Columns, weights: Host, labels: Host) -> Design:
    for name, column in columns.items():
        if isinstance(column, Categories):
            require_memory(
                4 * len(weights) * len(column.levels), f"{len(column.levels)} levels of {name}", "Use frailty=."
            )
            if len(column.levels) == 1:
                raise ValueError(f"{name} is constant, so its effect cannot be estimated. Leave it out of covariates.")
    if not columns:
        raise ValueError(
            f"The formula {formula!r} uses no column of the data. Leave covariates out, or check the names."
        )
    encoded = _materialise(formula, columns)
    names = list(encoded.model_spec.column_names)
    kept = [index for index, name in enumerate(names) if name != "Intercept"]
    matrix, terms = np.asarray(encoded, float)[:, kept], [names[index] for index in kept]
    refuse(
        [
            Problem(~np.isfinite(values), f"{term} is not finite", "Check for the log of 0.")
            for term, values in zip(terms, matrix.T, strict=True)
        ],
        labels,
    )
    centre = weights @ matrix / weights.sum()
    design = Design(formula, columns, terms, centre, matrix - centre)
    vars(design)["_spec"] = encoded.model_spec
    return design


def group_means(matrix: Host, group: Host, weights: Host, groups: int) -> Host:
    """The weighted mean of each column in each group, or 0 for a group without weight."""
    sums = np.stack([np.bincount(group, weights * column, groups) for column in matrix.T], 1)
    return sums / np.maximum(np.bincount(group, weights, groups), 1e-300)[:, None]


def check_identified(design: Design, stratum: Host) -> None:
    """Refuse terms that the baseline, or other terms, could stand in for."""
    within = design.matrix - group_means(design.matrix, stratum, np.ones(len(stratum)), stratum.max() + 1)[stratum]
    gram = within.T @ within
    spread = np.sqrt(np.diag(gram))
    constant = spread <= 1e-12 * np.sqrt(len(within)) * (np.abs(design.centre) + np.abs(design.matrix).max(0))
    if constant.any():
        raise ValueError(
            f"These terms are constant{' within strata' if stratum.any() else ''}, so their effects cannot "
            f"be estimated: {listing(np.array(design.terms)[constant])}. Leave them out of covariates."
        )
    eigenvalues, vectors = np.linalg.eigh(gram / np.outer(spread, spread))
    involved = (np.abs(vectors[:, eigenvalues < 1e-10]) > 1e-4).any(1)
    if involved.any():
        raise ValueError(
            f"These terms are collinear{' with the strata' if stratum.any() else ''}: "
            f"{listing(np.array(design.terms)[involved])}. Leave one of them out of covariates."
        )


def warn_about_empty_groups(design: Design, had_event: Host, what: str) -> None:
    for name, column in design.columns.items():
        if not isinstance(column, Categories):
            if len(pd.unique(column[:100])) > 2 or len(pd.unique(column)) > 2:
                continue
            column = as_categories(pd.Series(column))
        empty = [level for code, level in enumerate(column.levels) if not had_event[column.codes == code].any()]
        if empty:
            warnings.warn(
                f"There are no {what} where {name} is {listing(empty)}, so only the prior keeps that effect finite.",
                stacklevel=4,
            )
