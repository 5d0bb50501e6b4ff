"""Ids, strata, arrays, bounds, and which rows may be dropped."""

import numpy as np
import pandas as pd
import pytest

import crmpp
from crmpp.frames.subjects import read_subjects
from crmpp.frames.table import Table
from crmpp.observations import checks
from tests.frames.support import VETERAN, as_given, read, terms

HEART = crmpp.datasets.heart()
SPELLS = {"entry": "start", "time": "stop", "id": "id"}


@pytest.mark.parametrize(
    "ids", [HEART.id, HEART.id + 2**60, HEART.id / 4, "p" + HEART.id.astype(str), HEART.id.astype("category")]
)
def test_ids_of_any_type_name_the_subjects_and_change_nothing_else(ids):
    subjects, design = read(HEART.assign(id=ids), **SPELLS, covariates="age")
    assert [subjects.ids[code] for code in as_given(subjects, subjects.subject)] == ids.tolist()
    plain, plain_design = read(HEART, **SPELLS | {"id": None}, covariates="age")
    assert plain.subject is None
    np.testing.assert_array_equal(design.matrix, plain_design.matrix)
    np.testing.assert_array_equal(subjects.entry, plain.entry)


def test_rows_that_cannot_be_one_subjects_are_refused():
    rows = pd.DataFrame({"id": ["b", "a", "b"], "start": [0, 0, 2], "stop": [3, 4, 5], "event": [0, 1, 1]})
    with pytest.raises(ValueError, match=r"Rows 0, 2 have id 'b', but overlap"):
        read(rows, **SPELLS)
    assert read(rows, **SPELLS, strata=["left", "left", "right"])[0].ids == ["a", "b"]
    assert read(rows, time="stop", id="id")[0].ids == ["a", "b"]
    for weights in [1, 1, 2], [1, 1, 0]:
        with pytest.raises(ValueError, match="id 'b', but differ in weight"):
            read(rows, time="stop", id="id", weights=weights)
    with pytest.raises(ValueError, match="id is missing in row 1"):
        read(rows, time="stop", id=["a", None, "b"], on_invalid="drop")


def test_strata_cross_several_columns_for_fitted_and_new_rows():
    rows = VETERAN[(VETERAN.trt == 1) | (VETERAN.celltype != "large")]
    subjects, _ = read(rows, strata=["trt", "celltype"])
    labels, strata = np.array(subjects.strata), subjects.stratification
    expected = [f"trt={trt}, celltype={kind}" for trt, kind in zip(rows.trt, rows.celltype, strict=True)]
    assert labels[as_given(subjects, subjects.stratum)].tolist() == expected
    assert labels[strata.read(Table(rows))].tolist() == expected
    moved = strata.with_level(strata.read(Table({"celltype": ["adeno", "large"]}), skip="trt"), "trt", 1)
    assert labels[moved].tolist() == ["trt=1, celltype=adeno", "trt=1, celltype=large"]
    with pytest.raises(ValueError, match="no counterpart in which trt is 2"):
        strata.with_level(moved, "trt", 2)
    with pytest.raises(ValueError, match="not seen the combination"):
        strata.read(Table({"trt": [2], "celltype": ["large"]}))
    arrays, _ = read(rows, strata=[rows.trt, rows.celltype.sort_values()])
    np.testing.assert_array_equal(arrays.stratum, subjects.stratum)
    assert read(rows, strata=rows.celltype.tolist())[0].strata == sorted(set(rows.celltype))


def test_an_array_is_read_as_it_is_whatever_it_is_called():
    rows = pd.DataFrame({"time": [1.0, 2, 3, 4], "cause": ["relapse", None, "death", None]})
    for event in rows.cause.notna(), ~rows.cause.isna(), rows.cause.isna():
        subjects, _ = read(rows, event=event)
        np.testing.assert_array_equal(as_given(subjects, subjects.event), event)
    with pytest.warns(UserWarning, match="rows 1, 3. Those rows count as censored"):
        subjects, _ = read(rows, event=rows.cause == "death")
    np.testing.assert_array_equal(as_given(subjects, subjects.event), [0, 0, 1, 0])
    with pytest.raises(ValueError, match="event is missing in rows 1, 3"):
        read(rows, event=(rows.cause == "death").where(rows.cause.notna()))
    assert len(read(rows, event=True, strata=rows.cause.notna())[0]) == 4
    with pytest.raises(ValueError, match="cause is missing"):
        read(rows[["cause"]], time=rows.time, event=True, covariates="cause")


def test_series_are_matched_by_index_without_a_frame():
    rows = VETERAN.set_axis([f"p{i}" for i in range(137)])
    event, karno = rows.event.sort_values(), rows.karno.sort_values()
    for data, arguments in [
        ({"time": rows.time, "event": event, "karno": karno}, {}),
        (None, {"time": rows.time, "event": event}),
        ({"time": rows.time}, {"event": event}),
    ]:
        subjects, _ = read(data, **arguments)
        np.testing.assert_array_equal(as_given(subjects, subjects.event), rows.event)
    np.testing.assert_allclose(terms({"time": rows.time, "event": event, "karno": karno}, "karno")[:, 0], rows.karno)
    with pytest.raises(ValueError, match="index of event does not match that of time"):
        read(None, time=rows.time, event=VETERAN.event)


def test_columns_named_by_numbers():
    rows = pd.DataFrame(VETERAN[["karno", "age", "time", "event", "trt"]].to_numpy())
    for covariates in [0, 1], ["0", "1"], rows.columns[:2], "`0` + `1`":
        np.testing.assert_allclose(terms(rows, covariates, time=2, event=3, strata=4), VETERAN[["karno", "age"]])


@pytest.mark.parametrize("label", ["l{}", "site {}", "C{}.1", "2-{}-x", "{}b{}"])
def test_labels_with_digits_are_categories(label):
    rows = pd.DataFrame({"site": [label.format(i % 40, i % 2) for i in range(137)], "time": VETERAN.time, "event": 1})
    assert terms(rows, "site").shape == (137, 39)


@pytest.mark.parametrize("lower", [-np.inf, np.nan, 0.0])
@pytest.mark.parametrize("entry", [None, 0.0, 0.5])
def test_a_left_censored_event_lies_between_entry_and_its_bound(lower, entry):
    rows = pd.DataFrame({"low": [lower, 1, 2], "high": [2, 3, np.nan], "entry": entry})
    subjects, _ = read_subjects(rows, {"time": ("low", "high"), "entry": None if entry is None else "entry"})
    np.testing.assert_array_equal(as_given(subjects, subjects.time), [entry or 0, 1, 2])
    np.testing.assert_array_equal(as_given(subjects, subjects.upper), [2, 3, np.inf])
    with pytest.raises(ValueError, match="entry"):
        read_subjects(rows, {"time": ("low", "high"), "entry": [2.5, 0, 0]})


def cohort(size=400, seed=0):
    rng = np.random.default_rng(seed)
    death, end = rng.exponential(size=size), rng.uniform(0, 3, size)
    columns = {"time": np.minimum(death, end), "event": 1.0 * (death < end), "x": rng.normal(size=size)}
    return pd.DataFrame(columns | {"cause": rng.choice(["a", "b"], size), "start": 0.0, "u": rng.random(size)})


C = cohort()
CENSORED = C.event == 0
BIASED = {
    "times blank if censored": (C.assign(time=C.time.mask(CENSORED)), {}),
    "times blank for some censored": (C.assign(time=C.time.mask(CENSORED & (C.u < 0.15))), {}),
    "times blank mostly if censored": (C.assign(time=C.time.mask(C.u < 0.03 + 0.4 * CENSORED)), {}),
    "times blank for events": (C.assign(time=C.time.mask(~CENSORED & (C.u < 0.3))), {}),
    "times blank, with event=True": (C.assign(time=C.time.mask(CENSORED)), {"event": True}),
    "times infinite if censored": (C.assign(time=C.time.mask(CENSORED & (C.u < 0.05), np.inf)), {}),
    "times -1 if censored": (C.assign(time=C.time.mask(CENSORED, -1)), {}),
    "a few rows": (pd.DataFrame({"time": [1, 2, 3, 4, None, None], "event": [1, 1, 1, 0, 0, 0]}), {}),
    "events blank if censored": (C.assign(event=C.event.mask(CENSORED)), {}),
    "both blank if censored": (C.assign(event=C.event.mask(CENSORED), time=C.time.mask(CENSORED)), {}),
    "events blank if late": (C.assign(event=C.event.mask(C.time > 1.5)), {}),
    "both bounds blank if censored": (
        C.assign(time=C.time.mask(CENSORED), upper=(C.time + 1).mask(CENSORED)),
        {"time": ("time", "upper"), "event": None},
    ),
    "counts blank if 0": (C.assign(event=C.event.mask(CENSORED)), {"count": "event", "event": None}),
    "fractional counts": (C.assign(event=C.event.mask(C.index == 0, 0.5)), {"count": "event", "event": None}),
    "one fractional weight": (C, {"weights": np.where(C.index == 0, 2.5, 1)}),
    "causes blank": (C.assign(cause=C.cause.mask(C.u < 0.05)), {"mark": "cause"}),
    "events at entry": (C.assign(time=C.time.mask(~CENSORED & (C.u < 0.05), 0)), {"entry": "start"}),
    "covariate known for events": (C.assign(x=C.x.mask(CENSORED)), {"covariates": "x"}),
    "covariate known for survivors": (C.assign(x=C.x.mask(C.time < 0.15)), {"covariates": "x", "event": True}),
    "stratum known for events": (C.assign(cause=C.cause.mask(CENSORED)), {"strata": "cause"}),
    "one heavy censored row": (
        C.assign(time=C.time.mask(C.index == CENSORED.idxmax())),
        {"weights": np.where(C.index == CENSORED.idxmax(), 50, 1)},
    ),
}


@pytest.mark.parametrize("name", BIASED)
def test_a_drop_that_would_bias_the_fit_is_neither_advised_nor_done(name):
    rows, arguments = BIASED[name]
    for on_invalid in "raise", "drop":
        with pytest.raises(ValueError, match=r"would bias the result|not a whole number") as refusal:
            read(rows, **arguments, on_invalid=on_invalid)
        assert "on_invalid" not in str(refusal.value)


@pytest.mark.parametrize("column", ["time", "event", "x", "start"])
def test_faults_that_strike_at_random_may_be_dropped(column):
    for seed, share in enumerate([0.01, 0.05, 0.1, 0.3]):
        rows, arguments = cohort(seed=seed), {"covariates": "x", "entry": "start"}
        rows[column] = rows[column].mask(rows.u < share)
        with pytest.raises(ValueError, match='on_invalid="drop"'):
            read(rows, **arguments)
        subjects, _ = read(rows, **arguments, on_invalid="drop")
        assert (subjects.dropped, len(subjects)) == ((rows.u < share).sum(), (rows.u >= share).sum())


def test_a_covariate_that_leans_with_the_outcome_is_dropped_only_with_a_warning():
    rows = cohort(4000)
    rows["x"] = rows.x.mask(rows.u < 0.2 - 0.1 * rows.event)
    with pytest.raises(ValueError, match="x is missing") as refusal:
        read(rows, covariates="x")
    assert "on_invalid" not in str(refusal.value)
    with pytest.warns(UserWarning, match="unlike the rest"):
        assert len(read(rows, covariates="x", on_invalid="drop")[0]) == rows.x.count()


def test_advice_on_events_does_not_pick_one():
    with pytest.raises(ValueError, match=r"== 'died' or event=df.event == 'survived'"):
        read(VETERAN.assign(event=np.where(VETERAN.event, "died", "survived")))


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "2000"}, 2000),
        ("0::/job/step", {"job/memory.max": "3000", "job/step/memory.max": "max"}, 3000),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": "5"}, np.inf),
        ("5:cpu:/a\n4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "4000"}, 4000),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/a/memory.limit_in_bytes": "9"}, 9),
        (None, {}, np.inf),
    ],
)
def test_a_containers_memory_limit_is_found(membership, files, limit, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert checks.container_memory(tmp_path) == limit


def test_the_memory_refusal_respects_a_container(monkeypatch):
    monkeypatch.setattr(checks, "container_memory", lambda: 2e8)
    checks.require_memory(1e7, "Draws", "")
    with pytest.raises(MemoryError, match=r"container allows 0\.2"):
        checks.require_memory(2e7, "Draws", "")
