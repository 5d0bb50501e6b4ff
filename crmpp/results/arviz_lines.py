"""Everything that differs between ArviZ 0.23 and 1.x. ArviZ is slow to import, so that waits until it is needed."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

from crmpp.numerics.arrays import Host


def _arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces its successor
        import arviz

    return arviz


def _is_old() -> bool:
    return bool(_arviz().__version__.startswith("0."))


def container(groups: dict[str, xr.Dataset]) -> Any:
    return _arviz().InferenceData(**groups) if _is_old() else xr.DataTree.from_dict(groups)


def smooth_log_weights(log_likelihood: Host) -> tuple[Host, Host]:
    """Normalised leave-one-out log weights by Pareto smoothing, and each row's k, for draws along the last axis."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # the caller reports large k
        if _is_old():
            return _arviz().psislw(-log_likelihood)
        from arviz_stats.base import array_stats

        return array_stats.psislw(log_likelihood, axis=-1)
