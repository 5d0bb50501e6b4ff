"""What users bring: each kind of untidy input gives the fit that clean data give, or an error that names the cause."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crmpp
from crmpp.frames.subjects import read_subjects
from tests.support import assert_mean, standard_error

CLEAN = crmpp.datasets.veteran()
COLUMNS = {"time": "time", "event": "event", "covariates": "karno + celltype"}
QUICK = {"chains": 2, "draws": 300, "progress": False}
BOTH = pytest.mark.parametrize("function", [crmpp.fit_survival, crmpp.fit_hazard])


def read(data, **changes):
    """Everything that a fit depends on."""
    subjects, design = read_subjects(data, COLUMNS | changes)
    table = np.column_stack([subjects.time, subjects.cause, subjects.weights, design.matrix])
    return table[np.lexsort(table.round(6).T)]


def through_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


SAME = {
    "shuffled, odd index": lambda: CLEAN.sample(frac=1, random_state=0).set_axis([f"p{i % 50}" for i in range(137)]),
    "nullable": CLEAN.convert_dtypes,
    "Arrow": lambda: CLEAN.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda: CLEAN.astype({"celltype": "category", "event": "category", "time": "category"}),
    "polars": lambda: pl.from_pandas(CLEAN),
    "dict": lambda: CLEAN.to_dict("list"),
    "bool": lambda: CLEAN.astype({"event": bool}),
    "words": lambda: CLEAN.assign(
        event=np.where(CLEAN.event, np.resize([" yes", "TRUE ", "Y"], 137), np.resize(["No", " false"], 137))
    ),
    "numerals as text": lambda: CLEAN.astype(str).assign(time=lambda f: " " + f.time),
    "empty rows": lambda: through_csv(CLEAN.to_csv(index=False) + ",,,,,\n , , , , , \n"),
    "spaces after commas": lambda: through_csv(CLEAN.to_csv(index=False).replace(",", ", ")),
    "timedeltas": lambda: CLEAN.assign(time=pd.to_timedelta(CLEAN.time, "D")),
    "rounding": lambda: CLEAN.assign(time=CLEAN.time * (1 + 2e-16 * (np.arange(137) % 3))),
}


@pytest.mark.parametrize("name", SAME)
def test_same_data(name):
    np.testing.assert_allclose(read(SAME[name]()), read(CLEAN), rtol=1e-12, atol=1e-12)


def test_awkward_column_names_and_arrays():
    for name in ("lambda", "ph.ecog", "âge"):
        frame = CLEAN.rename(columns={"karno": name})
        np.testing.assert_allclose(read(frame, covariates=f"log({name})"), read(CLEAN, covariates="log(karno)"))
    np.testing.assert_array_equal(
        read(CLEAN, event=(CLEAN.event == 1).sort_values(), time=CLEAN.time.values), read(CLEAN)
    )


def test_rows_never_at_risk_are_ignored():
    frame = pd.concat([CLEAN, CLEAN[:1].assign(time=0, event=0)]).assign(entry=0)
    np.testing.assert_allclose(read(frame, entry="entry"), read(CLEAN), atol=1e-12)


def spoilt(column, value, row=5):
    frame = CLEAN.assign(entry=0.0, w=1.0).astype({column: object})
    frame.loc[row, column] = value
    return frame


ERRORS = [
    (CLEAN.assign(status=CLEAN.event + 1), {"event": "status"}, r"event=df.status == 2.*mark='status'"),
    (CLEAN.assign(event=np.where(CLEAN.event, "dead", "alive")), {}, "or event=df.event == 'dead'"),
    (CLEAN, {"event": None}, "Say which rows"),
    (spoilt("time", np.nan), {}, r'time is missing in row 5(.|\n)*on_invalid="drop"'),
    (spoilt("karno", None), {}, "karno is missing or infinite in row 5"),
    (spoilt("celltype", " "), {}, "celltype is missing in row 5"),
    (spoilt("event", np.nan), {}, "event is missing in row 5"),
    (spoilt("time", -1), {}, "negative or infinite in row 5"),
    (spoilt("time", np.inf), {}, "negative or infinite in row 5"),
    (spoilt("entry", 1e4), {"entry": "entry"}, "entry is after time in row 5"),
    (spoilt("entry", CLEAN.time[5]), {"entry": "entry"}, "event is at its entry time in row 5"),
    (spoilt("w", 0.5), {"weights": "w"}, "frequencies"),
    *(
        (spoilt(column, text), {}, f"{column} holds text.*in row 5")
        for column in ("time", "karno")
        for text in ("3,5", "1 200", "<5")
    ),
    (CLEAN.assign(karno=[f"{i} kg" for i in range(137)]), {}, "not a plain number"),
    (spoilt("celltype", "Adeno"), {}, "differ only by case or spaces"),
    (spoilt("celltype", "ａｄｅｎｏ"), {}, "how a letter is encoded"),
    (spoilt("celltype", "adeno "), {}, "differ only by case or spaces"),
    (through_csv(CLEAN.to_csv(index=False, sep=";")), {}, "sep=';'"),
    (through_csv("Trial data,,,,,\n" + CLEAN.to_csv(index=False)), {}, "skiprows"),
    (CLEAN, {"covariates": "Karno"}, "Did you mean 'karno'"),
    (CLEAN, {"covariates": "time ~ karno"}, "right-hand side"),
    (CLEAN, {"event": CLEAN.event.values[1:]}, "136 values"),
    (CLEAN.assign(time=pd.Timestamp("2020-01-01")), {}, "subtract"),
    (CLEAN.assign(one=1), {"covariates": "karno + one"}, "constant.*'one'"),
    (CLEAN, {"covariates": "trt", "strata": "trt"}, "constant within strata"),
    (CLEAN.assign(copy=2 * CLEAN.karno + 1), {"covariates": "age + karno + copy"}, "collinear: 'karno', 'copy'"),
    (CLEAN[:0], {}, "None of the 0 rows"),
]


@BOTH
@pytest.mark.parametrize(("frame", "changes", "message"), ERRORS, ids=[case[2] for case in ERRORS])
def test_errors_name_the_cause(function, frame, changes, message):
    with pytest.raises(ValueError, match=message):
        function(frame, **COLUMNS | changes)


def test_dropped_rows_are_counted():
    fit = crmpp.fit_survival(spoilt("time", -1), time="time", event="event", on_invalid="drop", **QUICK)
    assert "136 rows" in repr(fit)
    assert "1 invalid rows dropped" in repr(fit)


@BOTH
@pytest.mark.parametrize(
    ("times", "events", "at", "low", "high"),
    [
        ([0.0, 0, 1, 2], [1, 1, 1, 0], 0.5, 0.2, 0.8),
        ([1.0, 2, 3, 4, 5], [0] * 5, 3, 0.8, 1),
        ([1.0, 2, 3, 4], [1] * 4, 4, 0, 0.25),
        ([2.0], [1], 2, 0.05, 0.6),
        ([3.0] * 6, [1] * 6, 3, 0, 0.8),
    ],
    ids=["events at 0", "no events", "no censoring", "one row", "equal times"],
)
@pytest.mark.long
def test_degenerate_data_give_a_proper_fit(function, times, events, at, low, high):
    fit = function(time=times, event=events, **QUICK)
    assert low < fit.survival(at).mean() < high
    assert np.isfinite(fit.rmst(at)).all()


def test_entry_tied_with_an_event_is_not_at_risk_for_it():
    options = {
        "time": [1.0, 2, 3],
        "event": [1, 0, 0],
        "entry": [0.0, 0, 1],
        "prior": crmpp.levy.BetaProcess(1.0, 1e-6),
    }
    assert_mean(crmpp.fit_survival(**options, **QUICK).survival(1.0).values.ravel(), 0.5)


@BOTH
@pytest.mark.long
def test_group_without_events_is_bounded_by_the_prior(function):
    with pytest.warns(UserWarning, match="no events where trt is 2"):
        fit = function(
            CLEAN.assign(event=CLEAN.event * (CLEAN.trt == 1)), time="time", event="event", covariates="trt", **QUICK
        )
    assert -12 < fit.coefficients.mean() < -3


@BOTH
@settings(max_examples=3)
@given(st.randoms(use_true_random=True), st.sampled_from([1 / 365.25, 86_400.0, 1.0]), st.sampled_from([1e6, -3.0]))
@pytest.mark.long
def test_invariance_to_order_unit_and_shift(function, random, unit, shift):
    options, times = COLUMNS | QUICK | {"covariates": "karno"}, np.array([20.0, 100, 300])
    shuffled = CLEAN.iloc[random.sample(range(137), 137)]
    first, second = function(CLEAN, **options), function(shuffled, **options)
    np.testing.assert_array_equal(first.survival(times), second.survival(times))
    moved = function(shuffled.assign(time=shuffled.time * unit, karno=shuffled.karno + shift), **options)
    for old, new in (
        (first.coefficients, moved.coefficients),
        (first.survival(times, new={"karno": [50]}), moved.survival(times * unit, new={"karno": [50 + shift]})),
    ):
        assert_mean(new, old.mean(("chain", "draw")), chains=True, expected_error=standard_error(old, chains=True))


def test_fits_compute_in_float64_and_leave_the_setting_alone(float32):
    options = COLUMNS | QUICK | {"covariates": "karno"}
    found = crmpp.fit_survival(CLEAN, **options).survival(100.0)
    assert jax.numpy.zeros(1).dtype == np.float32
    with jax.enable_x64(True):
        np.testing.assert_array_equal(found, crmpp.fit_survival(CLEAN, **options).survival(100.0))


def test_impossible_requests_are_refused_before_any_work():
    fit = crmpp.fit_survival(CLEAN, time="time", event="event", **QUICK)
    with pytest.raises(MemoryError, match="fewer draws"):
        crmpp.fit_hazard(CLEAN, **COLUMNS, draws=10**10)
    with pytest.raises(MemoryError, match="fewer rows or times"):
        fit.survival(np.arange(1e5), new={"unused": np.zeros(10**5)})
