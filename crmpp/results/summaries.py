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


def _interval(values: Host, prob: float) -> tuple[Host, Host, Host]:
    """The lower limit, the median and the upper limit.

    An undefined draw, such as the difference of two times that are never reached, could lie anywhere. It counts
    against each limit in turn, and not in the median.
    """
    levels, undefined = _tails(prob), np.isnan(values)
    if not undefined.any():
        lower, median, upper = _quantiles(values, levels)
        return lower, median, upper
    lower = _quantiles(np.where(undefined, -np.inf, values), levels)[0]
    upper = _quantiles(np.where(undefined, np.inf, values), levels)[2]
    middle = np.maximum((~undefined).sum(0, keepdims=True) - 1, 0) // 2
    median = np.take_along_axis(np.sort(values, 0), middle, 0)[0]
    return np.where(np.isnan(median), np.nan, lower), median, np.where(np.isnan(median), np.nan, upper)


def _moments(values: Host) -> tuple[Host, Host]:
    """The mean and the s.d., which an infinite draw makes infinite."""
    with np.errstate(invalid="ignore"):
        return values.mean(0), np.where(np.isinf(values).any(0), np.inf, values.std(0))


def _widen(values: Host, lower: Host, median: Host, upper: Host, prob: float) -> tuple[Host, Host]:
    """Pointwise limits, stretched about the median until `prob` of the curves lie between them everywhere."""
    with np.errstate(invalid="ignore"):
        # Where most draws are equal, the limits would leave nothing to stretch.
        floor = 0.1 * np.where(np.isfinite(values), values - median, 0).std(0) + 1e-300
        below, above = np.fmax(median - lower, floor), np.fmax(upper - median, floor)
        distance = np.nan_to_num(np.fmax((median - values) / below, (values - median) / above), posinf=np.inf)
        stretch = _quantiles(distance.max(-1), [prob])[0][..., None]
        # The draws' own range keeps a probability below 1 and a hazard above 0, however they were transformed.
        least, most = (extreme.reduce(values, (0, -1))[..., None] for extreme in (np.fmin, np.fmax))
        return np.fmax(median - stretch * below, least), np.fmin(median + stretch * above, most)


def bands(draws: xr.DataArray, prob: float = 0.95, simultaneous: bool = False) -> xr.Dataset:
    """Credible bands for any array of draws.

    Args:
        draws: An array with the dimensions `chain` and `draw`, such as a fit's curve or a function of it.
        prob: The probability that the band holds.
        simultaneous: Whether the band holds whole curves, along the last dimension. Otherwise it is equal-tailed at
            each point.

    Returns:
        The `mean`, `median`, `lower` and `upper`, with the other dimensions of `draws`.

    Example:
        ```python
        crmpp.bands(-np.log(fit.survival([10, 20])), simultaneous=True)
        ```
    """
    values = _numbers(draws).reshape(-1, *draws.transpose(*SAMPLE, ...).shape[2:])
    lower, median, upper = _interval(values, prob)
    if simultaneous and values.ndim > 1:
        lower, upper = _widen(values, lower, median, upper, prob)
    template = draws.isel(chain=0, draw=0, drop=True)
    parts = {"mean": _moments(values)[0], "median": median, "lower": lower, "upper": upper}
    if draws.dtype.kind == "m":
        parts = {name: from_days(np.asarray(part), "timedelta") for name, part in parts.items()}
    return xr.Dataset({name: (template.dims, part) for name, part in parts.items()}, template.coords)


def contrast(draws: xr.DataArray, dim: str, reference: Any = None) -> xr.Dataset:
    """Each level of a dimension against one of them.

    Args:
        draws: An array with the dimensions `chain`, `draw` and `dim`.
        dim: The dimension whose levels are compared.
        reference: The level to compare with; the first by default.

    Returns:
        Draws of the `difference` and the `ratio`, and the `probability` that the difference is positive. A timedelta
        cannot be minus infinity, so where the reference is sometimes never reached, the difference is in days.

    Example:
        ```python
        crmpp.contrast(fit.rmst(23, by="treat"), "treat", reference="control")
        ```
    """
    if dim not in draws.dims:
        raise ValueError(f"The draws have no dimension {dim!r}, only {list(draws.dims)}. Ask the fit for by={dim!r}.")
    levels = draws.get_index(dim)
    matches = [place for place, level in enumerate(levels) if reference is None or level == reference]
    if not matches:
        raise ValueError(f"reference must be one of {levels.tolist()}, but got {reference!r}.")
    # By position, since a list of booleans would be taken for a mask.
    place, rest = matches[0], np.delete(np.arange(len(levels)), matches[0])
    numbers = draws.transpose(*SAMPLE, ...).copy(data=_numbers(draws))
    base, others = numbers.isel({dim: place}, drop=True), numbers.isel({dim: rest})
    difference = others - base
    if draws.dtype.kind == "m" and np.isfinite(base).all():
        difference = draws.isel({dim: rest}) - draws.isel({dim: place}, drop=True)
    return xr.Dataset({"difference": difference, "ratio": others / base, "probability": (others > base).mean(SAMPLE)})


def summarize(draws: xr.DataArray | xr.Dataset, prob: float = 0.95) -> pd.DataFrame:
    """A table of any draws.

    Args:
        draws: An array with the dimensions `chain` and `draw`, or a dataset of such arrays.
        prob: The probability that the interval holds.

    Returns:
        A row for each element: `mean`, `sd`, `median`, the equal-tailed `lower` and `upper`, the bulk `ess` and
        `r_hat`. Durations are in days. An infinite draw, such as a quantile beyond follow-up, makes the mean and s.d.
        infinite; the median and the limits still hold.

    Example:
        ```python
        crmpp.summarize(fit.quantile(0.5, by="treat"))
        ```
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
        (mean, sd), (lower, median, upper) = _moments(flat), _interval(flat, prob)
        table = {"mean": mean, "sd": sd, "median": median, "lower": lower, "upper": upper}
        table |= {"ess": ess.round(), "r_hat": r_hat}
        tables.append(pd.DataFrame(table, [f"{name}[{label}]" if label else str(name) for label in labels]))
    return pd.concat(tables)


def _label(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
