"""Intervals, bands and contrasts of any array of draws."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from crmpp.frames.values import from_days
from crmpp.infer.diagnostics import convergence
from crmpp.numerics.arrays import Host

SAMPLE = ("chain", "draw")


def _tails(prob: float) -> list[float]:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.95, but got {prob}.")
    return [(1 - prob) / 2, 0.5, (1 + prob) / 2]


def _numbers(draws: xr.DataArray) -> Host:
    """Draws shaped (chain, draw, ...). Durations are in days, and one that is never reached is inf."""
    values = draws.transpose(*SAMPLE, ...).values
    return (
        np.where(np.isnat(values), np.inf, values / np.timedelta64(1, "D"))
        if values.dtype.kind == "m"
        else values.astype(float, copy=False)
    )


def _quantiles(values: Host, levels: list[float]) -> Host:
    """Over the first axis, without the interpolation that would turn infinite draws into NaN."""
    return np.quantile(values, levels, 0, method="inverted_cdf")


def bands(draws: xr.DataArray, prob: float = 0.95, simultaneous: bool = False) -> xr.Dataset:
    """The `mean`, `median`, `lower` and `upper` of draws.

    Pointwise bands are equal-tailed. A simultaneous band stretches them until it holds `prob` of the whole curves,
    along the last dimension.
    """
    values = _numbers(draws).reshape(-1, *draws.transpose(*SAMPLE, ...).shape[2:])
    lower, median, upper = _quantiles(values, _tails(prob))
    if simultaneous and values.ndim > 1:
        floor = 0.1 * values.std(0) + 1e-300
        below, above = np.maximum(median - lower, floor), np.maximum(upper - median, floor)
        stretch = _quantiles(np.maximum((median - values) / below, (values - median) / above).max(-1), [prob])[0][
            ..., None
        ]
        lower = np.maximum(median - stretch * below, 0 if values.min() >= 0 else -np.inf)
        upper = np.minimum(median + stretch * above, 1 if draws.name in ("survival", "incidence") else np.inf)
    template = draws.isel(chain=0, draw=0, drop=True)
    parts = {"mean": values.mean(0), "median": median, "lower": lower, "upper": upper}
    if draws.dtype.kind == "m":
        parts = {name: from_days(np.asarray(part), "timedelta") for name, part in parts.items()}
    return xr.Dataset({name: (template.dims, part) for name, part in parts.items()}, template.coords)


def contrast(draws: xr.DataArray, dim: str, reference: Any = None) -> xr.Dataset:
    """Each level of `dim` against `reference`, the first by default.

    It holds draws of the `difference` and the `ratio`, and the `probability` that the difference is positive.
    """
    if dim not in draws.dims:
        raise ValueError(f"The draws have no dimension {dim!r}, only {list(draws.dims)}. Ask the fit for by={dim!r}.")
    reference = draws[dim].values[0] if reference is None else reference
    if reference not in draws[dim].values.tolist():
        raise ValueError(f"reference must be one of {draws[dim].values.tolist()}, but got {reference!r}.")
    base, others = draws.sel({dim: reference}, drop=True), draws.drop_sel({dim: reference})
    numbers = draws.transpose(*SAMPLE, ...).copy(data=_numbers(draws))
    greater = numbers.drop_sel({dim: reference}) > numbers.sel({dim: reference}, drop=True)
    return xr.Dataset({"difference": others - base, "ratio": others / base, "probability": greater.mean(SAMPLE)})


def summarize(draws: xr.DataArray | xr.Dataset, prob: float = 0.95) -> pd.DataFrame:
    """A row for each element of the draws: mean, s.d., equal-tailed interval, bulk ESS and R-hat.

    Durations are in days.
    """
    tables = []
    for name, array in ({draws.name or "value": draws} if isinstance(draws, xr.DataArray) else draws.data_vars).items():
        if "draw" not in array.dims:
            continue
        values, dims = _numbers(array), [dim for dim in array.dims if dim not in SAMPLE]
        columns = values.reshape(*values.shape[:2], -1)
        flat, (r_hat, ess) = columns.reshape(-1, columns.shape[-1]), convergence(columns)
        labels = [
            ", ".join(_label(array.get_index(dim)[i]) for dim, i in zip(dims, index, strict=True))
            for index in np.ndindex(values.shape[2:])
        ]
        lower, _, upper = _quantiles(flat, _tails(prob))
        with np.errstate(invalid="ignore"):
            table = {
                "mean": flat.mean(0),
                "sd": flat.std(0),
                "lower": lower,
                "upper": upper,
                "ess": ess.round(),
                "r_hat": r_hat,
            }
        tables.append(pd.DataFrame(table, [f"{name}[{label}]" if label else str(name) for label in labels]))
    return pd.concat(tables)


def _label(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
