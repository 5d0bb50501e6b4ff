"""Plots of a survival fit."""

from typing import TYPE_CHECKING, Any

import numpy as np

from crmpp.frames.values import Categories, from_days, read_query
from crmpp.numerics.arrays import Host
from crmpp.results.plots import axes, legend, literal, plot_bands, plot_forest, positions, say_whose
from crmpp.results.survival.empirical import kaplan_meier, sum_at_risk
from crmpp.results.survival.steps import StepBaseline

if TYPE_CHECKING:
    from crmpp.results.survival.fit import SurvivalFit

_CURVES = ("survival", "cumulative_hazard", "mean_count", "hazard")
_MOST_GROUPS = 12


def _grid(fit: "SurvivalFit", times: Any) -> Host:
    subjects = fit.sample.subjects
    if times is not None:
        return np.sort(read_query(times, subjects.time_kind, "times"))
    steps = np.unique(subjects.time[subjects.event])
    even = np.linspace(subjects.origins.min(), subjects.end.max(), 150)
    return np.union1d(even, steps if len(steps) <= 300 else np.quantile(steps, np.linspace(0, 1, 150)))


def _groups(fit: "SurvivalFit", who: dict[str, Any]) -> list[Host] | None:
    """The fitted rows behind each curve, where there are such rows."""
    sample, subjects = fit.sample, fit.sample.subjects
    if set(who) - {"by"} or subjects.upper is not None or subjects.count is not None or fit.notes.get("prior_only"):
        return None
    name = who.get("by", subjects.strata_column)
    if name == subjects.strata_column:
        codes = subjects.stratum
    elif isinstance(name, str) and name in (subjects.strata_parts or {}):
        codes = (subjects.strata_parts or {})[name].codes[subjects.stratum]
    elif isinstance(name, str) and sample.design is not None:
        column = sample.design.columns[name]
        codes = column.codes if isinstance(column, Categories) else np.unique(column, return_inverse=True)[1]
    else:
        return None
    return [codes == code for code in range(codes.max() + 1)] if codes.max() < _MOST_GROUPS else None


def _at_risk_table(ax: Any, counts: list[Host], ticks: Host, lines: list[Any]) -> None:
    place = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "va": "top", "fontsize": "small"}
    ax.annotate("at risk", (ax.get_xlim()[0], 0), (-14, -38), ha="right", annotation_clip=False, **place)
    for row, (values, line) in enumerate(zip(counts, lines, strict=True)):
        for tick, value in zip(ticks, values, strict=True):
            ax.annotate(
                f"{value:.0f}",
                (tick, 0),
                (0, -38 - 12 * row),
                ha="center",
                color=line.get_color(),
                annotation_clip=False,
                **place,
            )


def _overlay(fit: "SurvivalFit", ax: Any, groups: list[Host], grid: Host, curve: bool, table: bool) -> None:
    subjects, lines, ticks = fit.sample.subjects, list(ax.lines[-len(groups) :]), ax.get_xticks()
    ticks, counts = ticks[(ticks >= grid[0]) & (ticks <= grid[-1])], []
    for rows, line in zip(groups, lines, strict=True):
        time = subjects.time[rows]
        weights = subjects.weights[rows]
        entry = None if subjects.entry is None else subjects.entry[rows]
        counts.append(
            sum_at_risk(
                weights, entry, time, np.where(ticks == subjects.origins.min(), np.nextafter(ticks, np.inf), ticks)
            )
        )
        if curve:
            seen = grid[grid <= time.max()]
            estimate = kaplan_meier(time, subjects.event[rows], entry, weights, seen)
            ax.step(seen, estimate, where="post", color=line.get_color(), linestyle=":", linewidth=1.2)
    if curve:
        ax.set_title("dotted: Kaplan-Meier", loc="right", fontsize="x-small", color="0.4")
    if table:
        _at_risk_table(ax, counts, ticks, lines)


def _mark_prior_region(ax: Any, curves: list[Any], limits: Host, end: float) -> None:
    """A curve turns dashed past its own follow-up, and the plot is shaded past everyone's."""
    if end > limits.max():
        ax.axvspan(limits.max(), end, color="0.5", alpha=0.12, linewidth=0)
        ax.annotate(
            "prior only",
            (end, 1),
            (-4, -4),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="right",
            va="top",
            color="0.4",
        )
    for limit, line in zip(limits, curves, strict=False):
        x, y = line.get_xydata().T
        if limit < end:
            ax.plot(
                x[x >= limit],
                y[x >= limit],
                color="white",
                linestyle=(0, (2, 2)),
                linewidth=2,
                drawstyle=line.get_drawstyle(),
            )


def _plot_curves(
    fit: "SurvivalFit",
    kind: str,
    ax: Any,
    times: Any = None,
    prob: float = 0.95,
    simultaneous: bool = False,
    kaplan_meier: bool = True,
    at_risk: bool = True,
    **who: Any,
) -> Any:
    grid, steps = _grid(fit, times), isinstance(fit.baseline, StepBaseline)
    draws = getattr(fit, kind)(from_days(grid, fit.sample.subjects.time_kind), **who)
    ax = plot_bands(draws, ax, prob, simultaneous, steps)
    who = {key: value for key, value in who.items() if key != "by_mark"}
    limits = fit.sample.follow_up(fit._population(who).members).repeat(draws.sizes.get("mark", 1))
    curves = list(ax.lines[-len(limits) :])
    groups = _groups(fit, who) if kind == "survival" else None
    if groups is not None:
        _overlay(fit, ax, groups, grid, kaplan_meier, at_risk)
    if not fit.notes.get("prior_only"):
        _mark_prior_region(ax, curves, limits, grid[-1])
    ax.set_ylim(0, 1.02 if kind == "survival" else None)
    return ax


def _plot_incidence(fit: "SurvivalFit", ax: Any, times: Any = None, **who: Any) -> Any:
    grid, subjects = _grid(fit, times), fit.sample.subjects
    draws = fit.incidence(from_days(grid, subjects.time_kind), **who)
    means = draws.mean(("chain", "draw"))
    if means.size != means.sizes["mark"] * len(grid):
        raise ValueError("Stacked incidence shows one group. Choose it with new= (one row) or over=.")
    ax = axes(ax)
    layers = ax.stackplot(
        grid,
        means.values.reshape(-1, len(grid)),
        alpha=0.8,
        step="post" if isinstance(fit.baseline, StepBaseline) else None,
    )
    legend(ax, layers[::-1], means["mark"].values.tolist()[::-1], "cause")
    _mark_prior_region(ax, [], subjects.end.max(keepdims=True), grid[-1])
    say_whose(ax, draws)
    ax.set(xlabel="time", ylabel="cumulative incidence", ylim=(0, 1), xlim=(grid[0], grid[-1]))
    return ax


def _plot_check(fit: "SurvivalFit", ax: Any, times: Any = None, **options: Any) -> Any:
    check, ax = fit.predictive_check(times, **options), axes(ax)
    x = positions(check["time"].values)
    replicated = ax.step(x, check["replicated"].values[:60].T, where="post", color="C0", alpha=0.25, linewidth=0.7)
    legend(ax, [*ax.step(x, check["observed"], where="post", color="black"), replicated[0]], ["observed", "replicated"])
    ax.set(xlabel="time", ylabel="Kaplan-Meier survival", ylim=(0, 1.02), xlim=(x[0], x[-1]))
    return ax


def plot_fit(fit: "SurvivalFit", kind: str | None, ax: Any, **options: Any) -> Any:
    subjects = fit.sample.subjects
    stackable = subjects.causes is not None and subjects.strata is None and not options
    kind = kind or ("incidence" if stackable else "cumulative_hazard" if fit.sample.is_recurrent else "survival")
    if kind in _CURVES:
        return _plot_curves(fit, kind, ax, **options)
    if kind == "forest":
        return plot_forest(fit.coefficients, ax, **options)
    if kind not in ("incidence", "check"):
        raise ValueError(
            f"kind must be one of {', '.join(_CURVES)}, incidence, forest or check, but got {literal(kind)}."
        )
    return (_plot_incidence if kind == "incidence" else _plot_check)(fit, ax, **options)
