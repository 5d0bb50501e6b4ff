"""A fit shares no memory with what it was given, nor with what it returns."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import crmpp
from tests.results.conftest import OPTIONS


def arrays_in(thing, seen=None):
    seen = {} if seen is None else seen
    if id(thing) in seen or isinstance(thing, type) or callable(thing):
        return []
    seen[id(thing)] = thing
    if isinstance(thing, np.ndarray):
        return [thing]
    if isinstance(thing, xr.DataArray | xr.Dataset):
        variables = thing.variables if isinstance(thing, xr.Dataset) else {**thing.coords, None: thing}
        parts = [
            each.values for name, each in variables.items() if name not in ("chain", "draw")
        ]  # pandas guards those
    elif isinstance(thing, xr.DataTree):
        parts = [node.to_dataset() for node in thing.subtree]
    elif isinstance(thing, pd.DataFrame):
        parts = [np.asarray(column) for _, column in thing.items()]
    elif isinstance(thing, list | tuple):
        parts = thing
    else:
        parts = list((thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})).values())
    return [array for part in parts for array in arrays_in(part, seen)]


def assert_apart(fit, other):
    own, others = arrays_in(fit), arrays_in(other)
    assert own and others
    assert not [b for a in own for b in others if np.may_share_memory(a, b)]


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_results_are_copies(any_fit):
    fit = any_fit
    results = [fit.posterior, fit.sample_stats, fit.quantities(), fit.to_arviz(log_likelihood=True), fit.loo()]
    if isinstance(fit, crmpp.IntensityFit):
        results += [fit.expected_count(), fit.simulate()]
    else:
        results += [fit.coefficients, fit.predict(), OPTIONS["data"]]
    assert_apart(fit, results)


def test_changing_a_result_leaves_the_fit_alone(cox):
    before, coefficients = cox.summary(), cox.coefficients
    coefficients *= 2
    cox.posterior["coefficients"].values[:] = 0
    pd.testing.assert_frame_equal(cox.summary(), before)
