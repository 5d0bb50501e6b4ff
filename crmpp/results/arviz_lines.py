"""Everything that differs between ArviZ 0.23 and 1.x. ArviZ is slow to import, so that waits until it is needed."""

import warnings
from typing import Any

import xarray as xr


def _arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces its successor
        import arviz

    return arviz


def container(groups: dict[str, xr.Dataset]) -> Any:
    arviz = _arviz()
    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xr.DataTree.from_dict(groups)
