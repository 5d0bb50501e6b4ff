"""What every fit offers."""

import copy
import hashlib
import html
import os
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from crmpp.infer.diagnostics import has_converged
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import require_memory
from crmpp.results import arviz_lines, storage
from crmpp.results.loo import Scoring
from crmpp.results.summaries import SAMPLE, summarize


class ConvergenceWarning(UserWarning):
    """The draws should not be trusted as they are."""


def fingerprint(*arrays: Host | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(b"none" if array is None else np.ascontiguousarray(array, float).tobytes())
    return digest.hexdigest()[:12]


def as_dataset(
    arrays: dict[str, Host], dims: dict[str, list[str]] | None = None, coords: dict[str, Any] | None = None
) -> xr.Dataset:
    """Arrays shaped (chain, draw, ...), whose further axes are numbered unless `dims` names them."""
    named = {
        name: ((*SAMPLE, *(dims or {}).get(name, [f"{name}_dim_{axis}" for axis in range(array.ndim - 2)])), array)
        for name, array in arrays.items()
    }
    return xr.Dataset(named, coords)


@dataclass(repr=False, eq=False)
class Fit(ABC):
    """`posterior` holds the parameters, `sample_stats` the sampler's figures, and `notes` how the draws were made.

    Every array that a fit returns is a copy, so changing one leaves the fit alone.
    """

    posterior: xr.Dataset
    sample_stats: xr.Dataset
    notes: dict[str, Any]

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value.copy(deep=True) if name in ("posterior", "sample_stats") else value

    @abstractmethod
    def quantities(self) -> xr.Dataset:
        """Draws of what users read: the parameters of interest, and the curve at a few points."""

    @abstractmethod
    def _describe_data(self) -> str: ...

    @abstractmethod
    def _observed(self) -> xr.Dataset: ...

    @property
    def shape(self) -> tuple[int, int]:
        return self.notes["chains"], self.notes["draws"]

    def _draws(self, name: str, values: Host, coords: dict[str, Any]) -> xr.DataArray:
        """Label values whose first axis runs over all chains' draws."""
        sample = {dim: np.arange(size) for dim, size in zip(SAMPLE, self.shape, strict=True)}
        labels = sample | copy.deepcopy(coords)
        return xr.DataArray(values.reshape(*self.shape, *values.shape[1:]), labels, (*SAMPLE, *coords), name)

    def _parameter(self, name: str, advice: str) -> xr.DataArray:
        posterior = vars(self)["posterior"]  # only the one parameter needs copying
        if name not in posterior:
            raise AttributeError(f"This fit has no {name.replace('_', ' ')}. {advice}")
        draws: xr.DataArray = posterior[name].copy(deep=True)
        return draws

    @property
    def coefficients(self) -> xr.DataArray:
        """Log hazard or intensity ratios, for one unit of each term."""
        return self._parameter("coefficients", "Give it covariates, or look in fit.posterior.")

    def monitored(self) -> Host:
        """The quantities as columns, shaped (chain, draw, column)."""
        return np.concatenate([a.values.reshape(*self.shape, -1) for a in self.quantities().data_vars.values()], -1)

    def problems(self) -> list[str]:
        """Reasons not to trust the draws. A sound fit has none."""
        found = [f"{self.notes['divergences']} transitions diverged"] if self.notes.get("divergences") else []
        if not self.notes.get("converged", True):
            found.append("the chains have not converged (see ess and r_hat in summary()); ask for more draws")
        return found + self.notes.get("inaccuracies", [])

    def check(self) -> None:
        """Record whether the chains have converged, and warn of any problem."""
        self.notes["converged"] = self.notes.get("converged", True) and has_converged(self.monitored())
        self.warn_of_problems(stacklevel=4)

    def warn_of_problems(self, stacklevel: int = 3) -> None:
        if problems := self.problems():
            warnings.warn(f"Do not rely on this fit yet: {'; '.join(problems)}.", ConvergenceWarning, stacklevel)

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Means, intervals, ESS and R-hat of `quantities()`, with each coefficient's ratio and its interval."""
        table = summarize(self.quantities(), prob)
        if "coefficients" in self.posterior:
            ratio = np.exp(table.loc[table.index.str.startswith("coefficients"), ["mean", "lower", "upper"]])
            table[[self._ratio_name, "ratio_lower", "ratio_upper"]] = ratio
        return table.rename(
            index=lambda label: label[len("coefficients[") : -1] if label.startswith("coefficients[") else label
        )

    _ratio_name = "hazard_ratio"

    def _heading(self) -> list[str]:
        chains, draws = self.shape
        source = "prior" if self.notes.get("prior_only") else "posterior"
        lines = [
            f"{type(self).__name__}: {self._describe_data()}",
            f"{chains} × {draws} {source} draws ({self.notes['method']})",
        ]
        return lines + [f"Warning: {problem}" for problem in self.problems()]

    def _table(self, method: str) -> str:
        formats = {"ess": "{:.0f}".format, "r_hat": "{:.3f}".format}
        return str(
            getattr(self.summary(), method)(float_format="{:.3g}".format, formatters=formats, na_rep="", max_rows=40)
        )

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), self._table("to_string")])

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(html.escape, self._heading()))}</p>{self._table('to_html')}"

    def _to_arviz(self, scoring: Scoring | None) -> Any:
        groups = {
            "posterior": self.posterior.merge(self.quantities(), compat="override", join="exact"),
            "observed_data": self._observed(),
        }
        if self.sample_stats.data_vars:
            groups["sample_stats"] = self.sample_stats
        if scoring is not None:
            if (scoring.weights % 1).any():
                raise ValueError("ArviZ scores whole subjects, and some weights are fractions. Use fit.loo().")
            draws, repeats = self.shape[0] * self.shape[1], scoring.weights.astype(int)
            require_memory(2 * draws * repeats.sum(), "The log-likelihood", "fit.loo() needs far less memory.")
            values = np.empty((draws, len(repeats)))
            for rows in scoring.batches:
                values[:, rows] = scoring.score(rows)
            order = np.argsort(scoring.row).repeat(repeats[np.argsort(scoring.row)])
            scores = self._draws("log_likelihood", values[:, order], {"subject": np.arange(len(order))})
            groups["log_likelihood"] = scores.assign_coords(row=("subject", scoring.row[order])).to_dataset(
                name=scoring.name.replace(" ", "_")
            )
        return arviz_lines.container(groups)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, which `crmpp.load` reads back. An existing file is replaced only on success."""
        storage.write(self, path)
