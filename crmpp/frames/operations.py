"""The operators and functions of a formula that treat each row by itself.

Conditions follow three-valued logic: one that tests a value outside a function's domain is unknown, not false.
"""

import ast
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing

Function = Callable[..., Any]

_ARITHMETIC: dict[type, Function] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
_LOGIC: dict[type, Function] = {
    ast.BitAnd: operator.and_,
    ast.And: operator.and_,
    ast.BitOr: operator.or_,
    ast.Or: operator.or_,
    ast.BitXor: operator.xor,
}
_COMPARISONS: dict[type, Function] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def numbers(values: Any) -> Host:
    """As floats, with true as 1. The columns of a spline stand side by side."""
    if isinstance(values, dict):
        return np.column_stack(list(values.values()))
    return values.to_numpy(float, na_value=np.nan) if isinstance(values, pd.Series) else np.asarray(values, float)


def _flags(values: Any) -> Any:
    flags = numbers(values)
    if not np.isin(flags[~np.isnan(flags)], (0, 1)).all():
        raise ValueError(
            "&, |, ^ and ~ take true or false. Put each comparison in brackets, as in (age > 60) & (sex == 1), "
            "and write a power with **"
        )
    return pd.Series(flags).astype("boolean") if flags.ndim else np.bool_(flags)


def unary(sign: ast.unaryop, value: Any) -> Any:
    if isinstance(sign, ast.Invert | ast.Not):
        return ~_flags(value)
    return binary(ast.Sub() if isinstance(sign, ast.USub) else ast.Add(), 0, value)


def binary(sign: ast.AST, left: Any, right: Any) -> Any:
    if type(sign) in _LOGIC:
        return _LOGIC[type(sign)](_flags(left), _flags(right))
    if type(sign) not in _ARITHMETIC:
        raise ValueError("its operator is not one of + - * / // % ** & | ^")
    result = _ARITHMETIC[type(sign)](numbers(left), numbers(right))
    stays_whole = isinstance(left, int) and isinstance(right, int) and result.is_integer()
    return int(result) if stays_whole else result


def _like(column: Any, value: Any) -> Any:
    """A constant spelled as the column's values are: "1" is read as 1 in the data, so it is in a formula too."""
    if not isinstance(value, str) or not np.ndim(column):
        return value
    column, text = pd.Series(column), value.strip()
    if isinstance(column.dtype, pd.CategoricalDtype):
        return {str(level): level for level in column.cat.categories}.get(text, text)
    return float({"True": "1", "False": "0"}.get(text, text)) if column.dtype.kind in "biuf" else value


def compare(sign: ast.cmpop, left: Any, right: Any) -> Any:
    if type(sign) not in _COMPARISONS:
        raise ValueError("its comparison is not one of == != < <= > >=. For membership, use .isin([...])")
    if not np.ndim(left) and not np.ndim(right):
        return _COMPARISONS[type(sign)](left, right)
    sides = [pd.Series(side) if np.ndim(side) else side for side in (_like(right, left), _like(left, right))]
    kinds = [side.dtype for side in sides if isinstance(getattr(side, "dtype", None), pd.CategoricalDtype)]
    if isinstance(sign, ast.Eq | ast.NotEq):
        sides = [side.astype(object) for side in sides] if len(kinds) == 2 else sides
    elif not all(kind.ordered for kind in kinds):
        raise ValueError("these categories have no order. Give them one with pandas.Categorical(..., ordered=True)")
    elif kinds and any(not np.ndim(side) and side not in kinds[0].categories for side in sides):
        raise ValueError(f"the levels to compare with are {listing(kinds[0].categories)}")
    return _COMPARISONS[type(sign)](*sides).astype("boolean").mask(pd.isna(sides[0]) | pd.isna(sides[1]))


def _is_in(column: Any, values: Any) -> pd.Series:
    if np.ndim(values) != 1:
        raise ValueError("isin takes a list of values")
    column = pd.Series(column)
    return column.isin([_like(column, value) for value in values]).astype("boolean").mask(column.isna())


def _between(column: Any, left: Any, right: Any, inclusive: str = "both") -> Any:
    closed = {"both": (True, True), "left": (True, False), "right": (False, True), "neither": (False, False)}[inclusive]
    low, high = (ast.LtE() if is_closed else ast.Lt() for is_closed in closed)
    return compare(low, left, column) & compare(high, column, right)


def _select(conditions: list[Any], choices: list[Any], default: Any = 0) -> Any:
    chosen = default
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        chosen = _where(condition, choice, chosen)
    return chosen


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    condition = numbers(condition)
    chosen = np.where(condition != 0, if_true, if_false)
    return pd.Series(chosen).infer_objects().mask(np.isnan(condition)) if condition.ndim else chosen


def _map(column: Any, values: dict[Any, Any], keeps_others: bool = False) -> pd.Series:
    column = pd.Series(column)
    table = {_like(column, key): value for key, value in values.items()}
    return column.astype(object).map(lambda value: table.get(value, value if keeps_others else np.nan))


def _as_type(column: Any, dtype: Any) -> pd.Series:
    name = getattr(dtype, "__name__", dtype)
    if name not in ("float", "float32", "float64", "int", "int8", "int32", "int64", "bool", "str"):
        raise ValueError("astype takes float, int, bool or str. For categories, use C()")
    converted = pd.Series(column).astype(name)
    # Whole numbers are held as floats, but were written without a point.
    return converted.str.removesuffix(".0") if name == "str" and pd.Series(column).dtype.kind == "f" else converted


def _digitize(column: Any, bins: Any, right: bool = False) -> pd.Series:
    column = numbers(column)
    return pd.Series(np.digitize(column, bins, right)).mask(np.isnan(column))


def _clip(column: Any, lower: Any = None, upper: Any = None, *, a_min: Any = None, a_max: Any = None) -> Host:
    low, high = (a_min if lower is None else lower), (a_max if upper is None else upper)
    return np.clip(numbers(column), *(None if bound is None else numbers(bound) for bound in (low, high)))


def _numeric(function: Function, *operands: Any) -> Any:
    """NumPy's function of exactly its inputs, since it would write into a further one."""
    if len(operands) != getattr(function, "nin", 1):
        raise ValueError(f"{function.__name__} takes {getattr(function, 'nin', 1)} argument(s)")
    return function(*map(numbers, operands))


def _round(column: Any, decimals: int = 0) -> Host:
    return np.round(numbers(column), decimals)


def _text(method: str, column: Any, *args: Any, **options: Any) -> pd.Series:
    args = tuple(tuple(each) if isinstance(each, list) else each for each in args)
    return getattr(pd.Series(column).astype(str).str, method)(*args, **options)


_UFUNCS = {name: each for name, each in vars(np).items() if isinstance(each, np.ufunc)}
_SIGNS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div, "pow": ast.Pow}
_TESTS = {"eq": ast.Eq, "ne": ast.NotEq, "lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE}

# A name that starts with a dot is a method, whose owner is the first argument.
ELEMENTWISE: dict[str, Function] = {
    **{
        f"np.{name}": partial(_numeric, each) for name, each in _UFUNCS.items() if each.nout == 1 and not each.signature
    },
    **{name: partial(_numeric, _UFUNCS[name]) for name in ("log", "log2", "log10", "exp", "exp2", "abs", "pow")},
    **{f".{name}": partial(binary, sign()) for name, sign in _SIGNS.items()},
    **{f".{name}": partial(compare, sign()) for name, sign in _TESTS.items()},
    "exp10": partial(binary, ast.Pow(), 10.0),
    "np.sinc": partial(_numeric, np.sinc),
    "np.where": _where,
    "np.select": _select,
    "np.column_stack": lambda columns: np.column_stack([numbers(column) for column in columns]),
    "np.clip": _clip,
    ".clip": _clip,
    ".abs": partial(_numeric, np.abs),
    ".between": _between,
    ".where": lambda column, condition, other: _where(condition, column, other),
    ".mask": lambda column, condition, other: _where(condition, other, column),
}

# Their other arguments are constants.
OF_ONE_COLUMN: dict[str, Function] = {
    **dict.fromkeys(("I", ".values", ".to_numpy"), lambda column: column),
    **dict.fromkeys(("round", "np.round", "np.around", ".round"), _round),
    **dict.fromkeys(("np.isin", ".isin"), _is_in),
    **dict.fromkeys(("np.array", "np.asarray"), lambda values: np.asarray(values)),
    **{f".str.{name}": partial(_text, name) for name in "startswith endswith contains lower upper len slice".split()},
    "np.digitize": _digitize,
    "np.interp": lambda column, xp, fp: np.interp(numbers(column), xp, fp),
    "np.nan_to_num": lambda column, **fills: np.nan_to_num(numbers(column), copy=True, **fills),
    ".fillna": lambda column, value: pd.Series(column).astype(object).fillna(value).infer_objects(),
    ".map": _map,
    ".replace": lambda column, old, new=None: _map(column, old if new is None else {old: new}, True),
    ".astype": _as_type,
    ".cat.codes": lambda column: column.cat.codes,
}

OF_CONSTANTS: dict[str, Function] = {"np.arange": np.arange, "np.linspace": np.linspace}

CONSTANTS: dict[str, Any] = {
    **{"np.pi": np.pi, "np.e": np.e, "np.inf": np.inf, "np.nan": np.nan, "np.float64": float, "np.int64": int},
    **{kind.__name__: kind for kind in (float, int, bool, str)},
}
