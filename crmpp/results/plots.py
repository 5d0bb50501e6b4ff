"""Plots of draws. Each takes matplotlib axes, or makes them, and returns them."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from crmpp.numerics.arrays import Host
from crmpp.results.summaries import SAMPLE, bands


def axes(ax: Any, size: tuple[float, float] = (6.4, 4.2)) -> Any:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib, or install crmpp's plot extra.") from error
    ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _spelled(label: Any) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)


def literal(label: Any) -> str:
    """Users' text, kept from being read as mathematics. Every label that comes from the data goes through this."""
    return _spelled(label).replace("$", r"\$")


def _axis_label(name: Any, values: xr.DataArray) -> str:
    return literal(name) + " (days)" * (values.dtype.kind == "m")


def positions(values: Host) -> Host:
    """Values as an axis takes them: durations in days, and text as it stands."""
    if values.dtype.kind in "OU":
        return np.array([literal(value) if isinstance(value, str) else value for value in values])
    return values / np.timedelta64(1, "D") if values.dtype.kind == "m" else values


def legend(ax: Any, handles: list[Any], labels: list[Any], title: Any = None) -> None:
    # matplotlib hides labels that start with an underscore, so the text goes in afterwards.
    box = ax.legend(handles, [" "] * len(handles), title=title and literal(title), frameon=False)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(literal(label))


def say_whose(ax: Any, draws: xr.DataArray) -> None:
    if "population" in draws.attrs:
        ax.set_title(literal(draws.attrs["population"]), loc="left", fontsize="x-small", color="0.4")


def plot_bands(
    draws: xr.DataArray, ax: Any = None, prob: float = 0.95, simultaneous: bool = False, steps: bool = False
) -> Any:
    """Draw curves with their credible bands, in a colour for each.

    The line is the mean. It is the median for hazards, where a few huge draws would set the mean, and wherever some
    draws are infinite.

    Args:
        draws: An array with the dimensions `chain` and `draw`. Curves run along the last of the others.
        ax: The matplotlib axes to draw on; new ones by default.
        prob: The probability that the band holds.
        simultaneous: Whether the band holds whole curves.
        steps: Whether to draw step functions.

    Returns:
        The axes.

    Example:
        ```python
        crmpp.plot_bands(fit.survival(range(25), by="treat"), steps=True)
        ```
    """
    *others, along = (dim for dim in draws.dims if dim not in SAMPLE)
    ax, summary, x = axes(ax), bands(draws, prob, simultaneous), positions(draws[along].values)
    summary = summary.map(lambda part: part.copy(data=positions(part.values)))
    is_skewed = draws.name in ("hazard", "cumulative_hazard", "mean_count") or not np.isfinite(summary["mean"]).all()
    handles, labels, centre = [], [], "median" if is_skewed else "mean"
    for index in np.ndindex(*(draws.sizes[dim] for dim in others)):
        curve = summary.isel(dict(zip(others, index, strict=True)))
        (line,) = ax.plot(x, curve[centre], drawstyle="steps-post" if steps else "default")
        ax.fill_between(
            x,
            curve["lower"],
            curve["upper"],
            step="post" if steps else None,
            color=line.get_color(),
            alpha=0.2,
            linewidth=0,
        )
        handles.append(line)
        labels.append(", ".join(_spelled(draws.get_index(dim)[i]) for dim, i in zip(others, index, strict=True)))
    if others and len(handles) <= 12:
        legend(ax, handles, labels, ", ".join(map(str, others)))
    ax.set(xlabel=_axis_label(along, draws[along]), ylabel=_axis_label(str(draws.name or "").replace("_", " "), draws))
    ax.margins(x=0)
    say_whose(ax, draws)
    return ax


def plot_forest(coefficients: xr.DataArray, ax: Any = None, prob: float = 0.95, ratio: str = "hazard ratio") -> Any:
    """Each coefficient's ratio and interval, on a log scale."""
    table = np.exp(bands(coefficients, prob).to_dataframe()[["median", "lower", "upper"]])
    ax, rows = axes(ax, (6.4, 1.2 + 0.35 * len(table))), np.arange(len(table))
    ax.axvline(1, color="0.6", linewidth=0.8)
    ax.errorbar(
        table["median"], rows, xerr=np.abs(table[["lower", "upper"]].to_numpy().T - table["median"].to_numpy()), fmt="o"
    )
    labels = (
        table.index.map(lambda parts: ", ".join(map(str, parts)))
        if isinstance(table.index, pd.MultiIndex)
        else table.index
    )
    ax.set_yticks(rows, [literal(label) for label in labels])
    ax.set(xscale="log", xlabel=f"{literal(ratio)}, with {prob:.0%} interval", ylim=(len(table) - 0.5, -0.5))
    from matplotlib.ticker import LogLocator, NullFormatter

    decades = np.ptp(np.log10(ax.get_xlim()))
    ax.xaxis.set_major_locator(LogLocator(subs=(1.0,) if decades > 3 else (1.0, 2.0, 5.0) if decades > 0.8 else "all"))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    return ax


def plot_prior_posterior(prior: xr.DataArray, posterior: xr.DataArray, ax: Any = None, prob: float = 0.95) -> Any:
    """Draw one quantity before and after the data: bands for a curve, or histograms for a number.

    Args:
        prior: Its draws from a fit with `prior_only=True`.
        posterior: Its draws from the real fit.
        ax: The matplotlib axes to draw on; new ones by default.
        prob: The probability that the bands hold.

    Returns:
        The axes.

    Example:
        ```python
        crmpp.plot_prior_posterior(prior.rmst(23), fit.rmst(23))
        ```
    """
    ax, names = axes(ax), ["prior", "posterior"]
    if prior.dims != posterior.dims or prior.ndim > 3:
        raise ValueError("Pass the same number or single curve from both fits; .sel() picks one out of several.")
    if prior.ndim == 3:
        plot_bands(posterior, plot_bands(prior, ax, prob), prob)
        legend(ax, ax.lines[-2:], names)
        return ax
    values = [positions(draws.values).ravel() for draws in (prior, posterior)]
    finite = [each[np.isfinite(each)] for each in values]
    handles = [
        ax.hist(each, 50, range=tuple(np.quantile(each, [0.005, 0.995])), density=True, alpha=0.5)[2][0]
        for each in finite
    ]
    legend(ax, handles, names)
    ax.set(xlabel=literal(posterior.name or ""), ylabel="density")
    return ax
