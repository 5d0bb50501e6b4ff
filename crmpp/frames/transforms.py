"""The parts of a formula that learn from the fitted rows: statistics, scalings, polynomials, splines and codings.

A row counts as often as its frequency weight says, as if it were repeated.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from crmpp.frames.operations import numbers
from crmpp.numerics.arrays import Host

_CUBIC_SPLINES = ("cr", "cs", "cc")


def _mean(x: Host, counts: Host) -> Any:
    return counts @ x / counts.sum()


def _variance(x: Host, counts: Host, *, ddof: float = 0) -> Any:
    return counts @ (x - _mean(x, counts)) ** 2 / (counts.sum() - ddof)


def _quantile(x: Host, counts: Host, q: Any = 0.5) -> Any:
    """NumPy's default quantile of the repeated values, which interpolates between two of them."""
    levels, order = np.asarray(q, float), np.argsort(x)
    if ((levels < 0) | (levels > 1)).any():
        raise ValueError("a quantile's level lies between 0 and 1")
    place, ends = levels * (counts.sum() - 1), counts[order].cumsum()
    below, above = (x[order][np.searchsorted(ends, side(place), "right")] for side in (np.floor, np.ceil))
    return below + (place - np.floor(place)) * (above - below)


_SUMMARIES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _variance,
    "std": lambda x, counts, *, ddof=0: np.sqrt(_variance(x, counts, ddof=ddof)),
    "median": lambda x, counts: _quantile(x, counts),
    "quantile": _quantile,
    "percentile": lambda x, counts, q: _quantile(x, counts, np.divide(q, 100)),
    "min": lambda x, counts: x.min(),
    "max": lambda x, counts: x.max(),
    "sum": lambda x, counts: counts @ x,
}
STATISTICS: dict[str, Callable[..., Any]] = {
    **{prefix + name: summary for name, summary in _SUMMARIES.items() for prefix in ("np.", "np.nan", ".")},
    **{name: _SUMMARIES[name] for name in ("min", "max", "sum")},
    # pandas divides by n - 1, and NumPy by n.
    **{f".{name}": partial(_SUMMARIES[name], ddof=1) for name in ("var", "std")},
    "np.ptp": lambda x, counts: np.ptp(x),
    "len": lambda x, counts: counts.sum(),
}


def statistic(name: str, x: Host, counts: Host, /, *args: Any, **options: Any) -> Any:
    if x.shape != counts.shape or np.isnan(x).any():
        raise ValueError(f"{name.strip('.')} takes one column, with a value in every row")
    return np.asarray(STATISTICS[name](x, counts, *args, **options)).tolist()


def _scaling(x: Host, counts: Host, given: dict[str, Any]) -> dict[str, Any]:
    centre, scale = given.get("center", True), given.get("scale", given.get("rescale", False))
    centre = _mean(x, counts) if centre is True else float(centre)
    if scale is True:
        scale = np.sqrt(counts @ (x - centre) ** 2 / (counts.sum() - given["ddof"]))
    return {"center": centre, "scale": None if scale is False else scale}


def _orthogonal_polynomials(x: Host, counts: Host, given: dict[str, Any]) -> dict[str, Any]:
    """The coefficients of their three-term recurrence."""
    alpha, norms, previous, current = list[float](), list[float](), np.zeros(len(x)), np.ones(len(x))
    for degree in range(min(given["degree"], len(x)) + 1):
        norms.append(counts @ current**2)
        alpha.append(counts @ (x * current**2) / norms[-1])
        beta = norms[-1] / norms[-2] if degree else 0.0
        previous, current = current, (x - alpha[-1]) * current - beta * previous
    return {"alpha": alpha, "norms2": norms}


def _b_spline_knots(x: Host, counts: Host, given: dict[str, Any]) -> dict[str, Any]:
    inner = (given["df"] or 0) - given["degree"] - given["include_intercept"]
    if inner <= 0:
        return {}
    low = x.min() if given["lower_bound"] is None else given["lower_bound"]
    high = x.max() if given["upper_bound"] is None else given["upper_bound"]
    inside = ((x >= low) & (x <= high)) | (given["extrapolation"] == "extend")
    knots = _quantile(x[inside], counts[inside], np.linspace(0, 1, inner + 2)[1:-1])
    return {"knots": np.pad([low, *knots, high], given["degree"], "edge").tolist()}


def _cubic_spline_centring(name: str, x: Host, counts: Host, given: dict[str, Any]) -> dict[str, Any]:
    """The knots lie among the distinct values, so only a constraint to centre depends on the counts."""
    if not isinstance(given["constraints"], str) or given["constraints"] != "center":
        return {}
    state: dict[str, Any] = {}
    options = {key: given[key] for key in ("knots", "lower_bound", "upper_bound", "extrapolation")}
    basis = numbers(apply(name, x, counts, state, df=given["df"] and given["df"] + 1, **options))
    return state | {"constraints": _mean(basis, counts)[None]}


# The state that each of formulaic's transforms would learn from repeated rows.
LEARNING: dict[str, Callable[[Host, Host, dict[str, Any]], dict[str, Any]]] = {
    **dict.fromkeys(("center", "scale", "standardize"), _scaling),
    **{name: partial(_cubic_spline_centring, name) for name in _CUBIC_SPLINES},
    "poly": _orthogonal_polynomials,
    "bs": _b_spline_knots,
}
CODINGS = {"C", "hashed"}
CONTRASTS = {"Treatment", "Sum", "Poly", "Helmert", "Diff"}
CONTRASTS |= {f"contr.{name}" for name in ("treatment", "sum", "poly", "helmert", "diff", "SAS", "custom")}


def apply(name: str, x: Host, counts: Host, state: dict[str, Any], /, *args: Any, **options: Any) -> Any:
    """formulaic's transform `name` of x. An empty `state` is first filled from x."""
    from formulaic import FactorValues
    from formulaic.transforms import TRANSFORMS

    transform, learn = TRANSFORMS[name], LEARNING[name]
    given = inspect.signature(transform).bind(x, *args, **options)
    given.apply_defaults()
    if not np.isfinite(x).all():
        return np.where(np.isfinite(x), 0.0, np.nan)  # so that the rows at fault are the ones named
    if not state:
        state.update(learn(x, counts, given.arguments))
    values = transform(x, *args, **options, _state=state)
    if name in _CUBIC_SPLINES and given.arguments["constraints"] is None:
        # The columns of a cubic spline sum to 1, so one is left out, as a factor's first level is.
        return FactorValues(values, spans_intercept=True, drop_field=1)
    return values


def contrast(name: str) -> Any:
    from formulaic.transforms import TRANSFORMS

    return getattr(TRANSFORMS["contr"], name.removeprefix("contr.")) if "." in name else TRANSFORMS[name]


def plain(values: Any) -> pd.Series:
    """A column as formulaic should meet it, without levels that are out of use."""
    series = pd.Series(values)
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.cat.remove_unused_categories()
    return series.astype(float if series.hasnans else bool) if series.dtype == "boolean" else series


def code(name: str, values: Any, is_column: bool, /, *args: Any, **options: Any) -> Any:
    """`C` or `hashed` of the values. A column of whole numbers has the levels 1 and 2, not 1.0 and 2.0."""
    from formulaic.transforms import TRANSFORMS

    series = plain(values)
    if name == "C" and is_column and series.dtype.kind == "f" and not (series % 1).any():
        series = series.astype(int)
    return TRANSFORMS[name](series, *args, **options)
