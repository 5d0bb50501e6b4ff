"""The file format: one netCDF file with a JSON manifest. Reading it builds only known classes and runs no code.

The group `arrays` holds all arrays end to end, in one variable for each type, and the root's `manifest` says where each
belongs. The groups `posterior` and `sample_stats` repeat those draws as plain datasets, for browsing.
"""

import dataclasses
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from crmpp.frames.design import Design
from crmpp.frames.formula import unknown_transforms
from crmpp.frames.values import Categories

FORMAT_VERSION = 2
_FORMAT_KEY = "crmpp_format"


def _field_names(cls: type) -> list[str]:
    return list(cls._fields) if cls is Categories else [field.name for field in dataclasses.fields(cls)]


def _check_formula(formula: str) -> None:
    if unknown := unknown_transforms(formula):
        raise ValueError(
            f"A saved formula may use only arithmetic and known transforms, and {unknown[0]} is not one. "
            "Compute it as a column of the data, and fit again."
        )


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        parts = arrays.setdefault(value.dtype.name, [])
        parts.append(value.ravel())
        return {"array": value.dtype.name, "start": sum(map(len, parts[:-1])), "shape": value.shape}
    if isinstance(value, xr.Dataset):
        variables = {str(name): (each.dims, each.values) for name, each in value.data_vars.items()}
        return {"dataset": _encode([variables, {str(dim): value[dim].values.tolist() for dim in value.coords}], arrays)}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if isinstance(value, Design):
        _check_formula(value.formula)
    fields = {name: getattr(value, name) for name in _field_names(type(value))}
    if any(callable(each) and not dataclasses.is_dataclass(each) for each in fields.values()):
        raise ValueError(
            "A fit whose kernel or covariates are Python functions cannot be saved, because loading runs "
            "no code. Use a built-in kernel, give covariates as grids, or pickle the fit."
        )
    return {"class": type(value).__name__, "fields": {name: _encode(item, arrays) for name, item in fields.items()}}


def _decode(node: Any, arrays: dict[str, Any], classes: dict[str, type]) -> Any:
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]][node["start"] : node["start"] + math.prod(node["shape"])].reshape(node["shape"])
    if "dataset" in node:
        return xr.Dataset(*_decode(node["dataset"], arrays, classes))
    if "dict" in node:
        return {key: _decode(item, arrays, classes) for key, item in node["dict"].items()}
    if "class" not in node:
        return (tuple if "tuple" in node else list)(
            _decode(item, arrays, classes) for item in next(iter(node.values()))
        )
    cls = classes[node["class"]]
    # A field that has a default may be absent from the file.
    names = [name for name in _field_names(cls) if name in node["fields"] or not hasattr(cls, name)]
    fields = {name: _decode(node["fields"][name], arrays, classes) for name in names}
    if cls is Design:
        _check_formula(fields["formula"])
    if cls is Categories:
        return Categories(**fields)
    built: Any = object.__new__(cls)
    for name, item in fields.items():
        setattr(built, name, item)
    return built


def _browsable(dataset: xr.Dataset) -> xr.Dataset:
    """A copy for xarray's users, with names and labels that netCDF can hold."""
    labels = {dim: dataset[dim].astype(str) for dim in dataset.coords if dataset[dim].dtype == object}
    return dataset.assign_coords(labels).rename(
        {name: str(name).replace("/", "_") for name in [*dataset.variables, *dataset.dims] if "/" in str(name)}
    )


def write(fit: Any, path: str | os.PathLike[str]) -> None:
    arrays: dict[str, list[np.ndarray]] = {}
    manifest = np.frombuffer(json.dumps(_encode(fit, arrays)).encode(), np.uint8)
    groups = {
        "/": xr.Dataset({"manifest": ("byte", manifest)}, attrs={_FORMAT_KEY: FORMAT_VERSION}),
        "posterior": _browsable(fit.posterior),
        "sample_stats": _browsable(fit.sample_stats),
        "arrays": xr.Dataset({name: (f"{name}_index", np.concatenate(parts)) for name, parts in arrays.items()}),
    }
    checksums = {
        f"/{name.strip('/')}": {key: {"fletcher32": True} for key in groups[name].data_vars if groups[name][key].size}
        for name in ("/", "arrays")
    }
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {target}: the folder {target.parent} does not exist.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".crmpp-") as folder:
        partial = Path(folder, "fit.nc")
        xr.DataTree.from_dict(groups).to_netcdf(partial, engine="h5netcdf", encoding=checksums)
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)


def read(path: str | os.PathLike[str], classes: list[type]) -> Any:
    with open(path, "rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                version = int(tree.attrs[_FORMAT_KEY])
                if version <= FORMAT_VERSION:
                    arrays = {str(name): each.values for name, each in tree["arrays"].data_vars.items()}
                    return _decode(
                        json.loads(np.asarray(tree["manifest"]).tobytes()),
                        arrays,
                        {cls.__name__: cls for cls in classes},
                    )
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a saved crmpp fit ({error}). Restore it from a copy."
            ) from error
    raise ValueError(
        f"{path} has format {version}, and this crmpp reads up to {FORMAT_VERSION}. Upgrade crmpp to open it."
    )
