import json
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import crmpp
from crmpp.results import storage
from tests.results.conftest import OPTIONS

FIXTURES = Path(__file__).parent / "saved"
PREDICT = """
import sys, json, crmpp
def predict(fit):
    if isinstance(fit, crmpp.IntensityFit):
        return fit.intensity([1860.0, 1950.0]).values
    return fit.survival([50.0, 2000.0], new={"karno": [55], "celltype": ["large"]}).values
"""
exec(PREDICT, scope := {})
predict = scope["predict"]


def test_fits_predict_identically_in_a_fresh_process(cox, smooth, coal, tmp_path):
    for index, fit in enumerate([cox, smooth, coal]):
        fit.save(tmp_path / f"{index}.nc")
    script = PREDICT + "print(json.dumps([predict(crmpp.load(f'{sys.argv[1]}/{i}.nc')).tolist() for i in range(3)]))"
    found = json.loads(subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True).stdout)
    for fit, values in zip([cox, smooth, coal], found, strict=True):
        np.testing.assert_array_equal(values, predict(fit))


def test_round_trips_are_whole(any_fit, tmp_path):
    any_fit.save(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as tree:
        xr.testing.assert_equal(tree["posterior"].to_dataset(), any_fit.posterior)
    for copy in crmpp.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(any_fit)):
        assert repr(copy) == repr(any_fit)
        assert copy.notes == any_fit.notes
        xr.testing.assert_identical(copy.sample_stats, any_fit.sample_stats)
        np.testing.assert_array_equal(predict(copy), predict(any_fit))


@pytest.mark.parametrize("name", ["survival", "hazard", "intensity"])
def test_files_of_format_1_still_open(name):
    fit, expected = crmpp.load(FIXTURES / f"{name}.nc"), json.loads((FIXTURES / "predictions.json").read_text())
    np.testing.assert_allclose(predict(fit), expected[name], rtol=1e-9)
    assert len(fit.summary())


def test_a_deferred_baseline_is_drawn_before_saving(monkeypatch, tmp_path):
    eager = crmpp.fit_survival(**OPTIONS)
    monkeypatch.setattr("crmpp.fit.survival._SMALL_BASELINE", 0)
    crmpp.fit_survival(**OPTIONS).save(tmp_path / "fit.nc")
    for copy in crmpp.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(crmpp.fit_survival(**OPTIONS))):
        np.testing.assert_array_equal(copy.survival([50, 500]), eager.survival([50, 500]))


def test_stateful_transforms_survive(tmp_path):
    fit = crmpp.fit_survival(**OPTIONS, covariates="bs(karno, df=3) + C(celltype == 'large')")
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_allclose(predict(crmpp.load(tmp_path / "fit.nc")), predict(fit), rtol=1e-12)


def test_a_failed_save_keeps_the_old_file(cox, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    path.write_text("old")

    def fail(tree, partial, **options):
        Path(partial).write_text("half")
        raise OSError("disk full")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fail)
    with pytest.raises(OSError, match="disk full"):
        cox.save(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("fit.nc", "old")]


def test_code_is_neither_saved_nor_loaded(cox, coal, tmp_path, monkeypatch):
    fit, path = pickle.loads(pickle.dumps(cox)), tmp_path / "fit.nc"
    for formula in (
        "np.load(karno)",
        f"I(open({str(tmp_path / 'ran')!r}, 'w'))",
        "I(karno.__class__)",
        "I([x for x in karno])",
    ):
        fit.sample.design.formula = formula
        with pytest.raises(ValueError, match="known transforms"):
            fit.save(path)
        with monkeypatch.context() as patch:
            patch.setattr(storage, "unknown_transforms", lambda formula: [])
            fit.save(path)
        with pytest.raises(ValueError, match="known transforms"):
            crmpp.load(path)
    assert not (tmp_path / "ran").exists()
    custom = pickle.loads(pickle.dumps(coal))
    custom.mixtures[0].kernel = crmpp.kernels.Custom(jnp.minimum)
    with pytest.raises(ValueError, match="Python functions cannot be saved"):
        custom.save(path)


def test_damaged_and_newer_files_are_explained(cox, tmp_path):
    path = tmp_path / "fit.nc"
    cox.save(path)
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in b"time,event\n", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            crmpp.load(path)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        file.attrs["crmpp_format"] = 99
    with pytest.raises(ValueError, match="Upgrade crmpp"):
        crmpp.load(path)
