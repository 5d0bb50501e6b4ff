"""The matrix of covariates, for the fitted rows and for new ones."""

import ast
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from crmpp.frames.expressions import Evaluator, column_uses
from crmpp.frames.formula import Formula, parse, quote, quote_columns, refuse_lost_terms, spell, unknown_transforms
from crmpp.frames.operations import numbers
from crmpp.frames.table import Table, is_name
from crmpp.frames.transforms import plain
from crmpp.frames.values import Categories, as_categories, as_numbers, as_variable, match_levels, ordered_levels
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import Problem, listing, refuse, require_memory

Columns = dict[str, Host | Categories]

_BAD_ARGUMENTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)  # as a transform reports them


class Covariates(NamedTuple):
    """A formula, the columns that it uses, and all the levels of those that are ordered categories."""

    formula: str
    columns: Columns
    orders: dict[str, list[Any]]


def _as_formula(table: Table, covariates: Any) -> str:
    if isinstance(covariates, str):
        return quote_columns(covariates, table.names)
    names = list(covariates) if isinstance(covariates, list | tuple | range | pd.Index | np.ndarray) else [None]
    if not all(map(is_name, names)):
        raise TypeError('covariates must be a formula such as "age + C(sex)", or a list of column names.')
    return " + ".join(quote(str(name)) for name in names)


def read_covariates(table: Table, covariates: Any) -> Covariates:
    formula = _as_formula(table, covariates)
    for part in unknown_transforms(formula):
        raise ValueError(
            f"{part} is not among the known transforms, which give a row the same value whatever the other rows are. "
            "Use center() or scale() to standardise, C() for categories, and bs() or cr() for splines. Compute "
            "anything else, such as ranks or groups by quantile, as a column of the data."
        )
    refuse_lost_terms(formula, table.names)
    uses = [use for node in parse(formula).factors.values() for use in column_uses(node, table.names)]
    if not uses:
        raise ValueError(f"The formula {formula!r} uses no column. Leave covariates out, or check the names.")
    series = {name: table.column(name, "covariates") for name, _ in uses}
    as_they_are = {name for name, is_coded in uses if not is_coded}
    columns: Columns = {
        name: as_variable(each, table.labels) if name in as_they_are else as_categories(each)
        for name, each in series.items()
    }
    return Covariates(
        formula, columns, {name: order for name, each in series.items() if (order := ordered_levels(each))}
    )


def missing_values(name: str, column: Host | Categories) -> Problem:
    if isinstance(column, Categories):
        return Problem(column.codes < 0, f"{name} is missing", "Fill in its true values.", "covariate")
    return Problem(~np.isfinite(column), f"{name} is missing or infinite", "Fill in its true values.", "covariate")


def take(columns: Columns, rows: Host) -> Columns:
    return {
        name: column.take(rows) if isinstance(column, Categories) else column[rows] for name, column in columns.items()
    }


def _series(column: Host | Categories, order: list[Any] | None) -> pd.Series:
    if not isinstance(column, Categories):
        return pd.Series(column, copy=False)
    categories = pd.Categorical.from_codes(column.codes, column.levels)
    return pd.Series(categories if order is None else categories.set_categories(order, ordered=True))


def _where_undefined(values: Any) -> Host:
    if isinstance(values, pd.Series) and values.dtype.kind != "f":
        return values.isna().to_numpy()
    table = numbers(values)
    return ~np.isfinite(table).reshape(len(table), -1).all(1)


def _factor(node: ast.expr, evaluator: Evaluator) -> Any:
    """A factor's values, which every row must have."""
    from formulaic import FactorValues

    try:
        with np.errstate(all="ignore"):
            values = evaluator.value(node)
        if not evaluator.varies(node) or isinstance(values, list):
            raise ValueError("it does not have one value for each row")
        if not isinstance(values, FactorValues) and np.ndim(values) == 1:
            values = plain(values)
        undefined = _where_undefined(values.__wrapped__ if isinstance(values, FactorValues) else values)
    except _BAD_ARGUMENTS as error:
        raise ValueError(f"Cannot evaluate {spell(node)}: {str(error).rstrip('.')}.") from error
    if undefined.any():
        used = {name: evaluator.columns[name][undefined] for name, _ in column_uses(node, list(evaluator.columns))}
        where = " and ".join(f"{name} is {listing(list(each.unique()))}" for name, each in used.items())
        raise ValueError(
            f"{spell(node)} is undefined or infinite where {where}. Correct those values, or use a transform that "
            "is defined there, such as np.log1p or np.sqrt in place of the log of 0."
        )
    return values


def _materialise(formula: Formula, spec: Any, evaluator: Evaluator) -> tuple[Host, list[str], Any]:
    """The matrix without its intercept, its columns' names, and formulaic's record of how factors were coded."""
    from formulaic import model_matrix  # it takes half a second to import
    from formulaic.errors import DataMismatchWarning, FormulaicError

    factors = {symbol: _factor(node, evaluator) for symbol, node in formula.factors.items()}
    rows = pd.DataFrame(index=range(len(evaluator.counts)))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            matrix = model_matrix(spec, rows, context=factors, output="numpy", na_action="ignore")
    except DataMismatchWarning as error:
        coded = [spell(node) for symbol, node in formula.factors.items() if _is_coded(factors[symbol])]
        unknown = str(error).partition("): ")[2].partition(". They")[0]
        raise ValueError(f"{' or '.join(coded)} has no level {unknown}. Use only levels that were fitted.") from error
    except (FormulaicError, *_BAD_ARGUMENTS) as error:
        raise ValueError(f"Cannot evaluate the covariates: {formula.spell(str(error))}") from error
    intercept, *names = matrix.model_spec.column_names
    assert intercept == "Intercept"
    return np.asarray(matrix, float)[:, 1:], [formula.spell(name) for name in names], matrix.model_spec


def _is_coded(values: Any) -> bool:
    metadata = getattr(values, "__formulaic_metadata__", None)
    return values.dtype.kind == "O" if metadata is None else metadata.kind.value == "categorical"


def _evaluator(columns: Columns, orders: dict[str, list[Any]], learned: dict[str, Any], counts: Any = 1.0) -> Evaluator:
    series = {name: _series(column, orders.get(name)) for name, column in columns.items()}
    return Evaluator(series, learned, np.broadcast_to(counts, len(next(iter(series.values())))))


@dataclass
class Design:
    """`matrix` is centred, in the data's own units.

    The raw `columns`, their `orders` and the constants that the formula `learned` let a fit encode new rows.
    """

    formula: str
    columns: Columns
    terms: list[str]
    centre: Host
    matrix: Host
    orders: dict[str, list[Any]] | None = None
    learned: dict[str, Any] | None = None

    @cached_property
    def _coding(self) -> tuple[Formula, Any, dict[str, Any]]:
        formula, learned = parse(self.formula), dict(self.learned or {})
        matrix, _, spec = _materialise(formula, formula.terms, _evaluator(self.columns, self.orders or {}, learned))
        tolerance = 1e-8 * (np.abs(self.centre) + np.abs(self.matrix).max(0))
        if matrix.shape != self.matrix.shape or (np.abs(matrix - self.centre - self.matrix) > tolerance).any():
            raise ValueError(f"The formula {self.formula!r} does not give the terms that were fitted. Fit it again.")
        return formula, spec, learned

    def encode(self, columns: Columns) -> Host:
        """The centred matrix of other rows."""
        formula, spec, learned = self._coding
        return _materialise(formula, spec, _evaluator(columns, self.orders or {}, learned))[0] - self.centre

    def read_column(self, series: pd.Series, labels: Host) -> Host | Categories:
        fitted = self.columns[str(series.name)]
        if isinstance(fitted, Categories):
            return Categories(match_levels(series, fitted.levels, labels), fitted.levels)
        values = as_numbers(series, labels)
        refuse([missing_values(str(series.name), values)], labels)
        return values


def _counts(columns: Columns, weights: Host, subject: Host | None) -> Host:
    """How often each row counts in a formula's statistics. A row that repeats its subject's values does not."""
    if subject is None:
        return weights
    values = [column.codes if isinstance(column, Categories) else column for column in columns.values()]
    return weights * ~pd.DataFrame(dict(enumerate([subject, *values]))).duplicated().to_numpy()


def build_design(covariates: Covariates, weights: Host, subject: Host | None) -> Design:
    text, columns, orders = covariates
    for name, column in columns.items():
        if isinstance(column, Categories):
            require_memory(
                4 * len(weights) * len(column.levels), f"{len(column.levels)} levels of {name}", "Use frailty=."
            )
            if len(column.levels) == 1:
                raise ValueError(f"{name} is constant, so its effect cannot be estimated. Leave it out of covariates.")
    formula, learned = parse(text), dict[str, Any]()
    evaluator = _evaluator(columns, orders, learned, _counts(columns, weights, subject))
    matrix, terms, spec = _materialise(formula, formula.terms, evaluator)
    # A factor with one level has no column, and would vanish without a word.
    for term in spec.structure:
        if term.scoped_terms and not term.columns:
            name = formula.spell(":".join(factor.expr for factor in term.term.factors))
            raise ValueError(f"{name} is constant, so its effect cannot be estimated. Leave it out of covariates.")
    centre = weights @ matrix / weights.sum()
    design = Design(text, columns, terms, centre, matrix - centre, orders, learned)
    vars(design)["_coding"] = formula, spec, learned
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
            f"{listing(np.array(design.terms)[involved])}. Leave one of them out of covariates. If they are high "
            "powers of a large number, such as a year, use poly() or center()."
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
