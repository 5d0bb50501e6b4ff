"""Formulas give the terms that they describe, to fitted and new rows alike, and never run as Python."""

import builtins
import contextlib
import dataclasses

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crmpp.frames.design import Design
from crmpp.frames.formula import unknown_transforms
from crmpp.frames.table import Table
from tests.frames.support import VETERAN, read, terms

STAGES = pd.Categorical(np.resize(["II", "IX", "V"], 137), ["I", "II", "V", "IX"], ordered=True)
ROWS = VETERAN.assign(old=VETERAN.age > 60, active=VETERAN.karno > 50, stage=STAGES, code=np.resize(["1", "2"], 137))
ROWS = ROWS.assign(**dict.fromkeys(["my score", "ph.ecog", "lambda", "1", "Intercept", "log", "µg", "a`b"], ROWS.karno))
AGE, KARNO = ROWS.age, ROWS.karno


def encode(design, new):
    table = Table(new)
    columns = {name: design.read_column(table.column(name, "new"), table.labels) for name in design.columns}
    return design.encode(columns) + design.centre


BY_HAND = {
    "I(old & ~active)": [(AGE > 60) & (KARNO <= 50)],
    "I((age > 60) | active)": [(AGE > 60) | (KARNO > 50)],
    "I((age > 60) + (karno > 50))": [(AGE > 60) * 1 + (KARNO > 50) * 1],
    "I(40 < age <= 60)": [AGE.between(41, 60)],
    "I(stage > 'V')": [STAGES == "IX"],
    "I((stage > 'I') & (stage < 'IX'))": [STAGES != "IX"],
    "I((karno / 20).astype(str) == '3')": [KARNO.eq(60)],
    "I(code == '1')": [ROWS.code == "1"],
    "celltype.isin(['large', 'a (b'])": [ROWS.celltype == "large"],
    "Q('my score') + I(ph.ecog ** 2) + log(lambda)": [KARNO, KARNO**2, np.log(KARNO)],
    "Intercept + log(log) + np.sqrt(µg) + I(Q('a`b') ** 2)": [KARNO, np.log(KARNO), KARNO**0.5, KARNO**2],
    "`1` + age": [KARNO, AGE],
    "C(trt) + trt:age": [ROWS.trt == 2, ROWS.trt * AGE],
    "C(trt):age": [(ROWS.trt == 1) * AGE, (ROWS.trt == 2) * AGE],
    "0 + C(trt)": [ROWS.trt == 2],
    "exp10(age / 100)": [10 ** (AGE / 100)],
    "np.where(karno > 30, np.log(karno - 30), 0)": [np.log((KARNO - 30).clip(1))],
    "I((karno > 30) & (np.log(karno - 30) > 3))": [KARNO > 50.1],
    "I((age - age.mean()) / np.std(age))": [(AGE - AGE.mean()) / np.std(AGE)],
    "I(age / age.std()) + I(karno > karno.median())": [AGE / AGE.std(), KARNO.gt(KARNO.median())],
    "np.minimum(age, np.percentile(age, 83))": [np.minimum(AGE, np.percentile(AGE, 83))],
    "I((age - min(age)) / (age.max() - np.min(age)))": [(AGE - AGE.min()) / np.ptp(AGE)],
}


@pytest.mark.parametrize("formula", BY_HAND)
def test_terms_are_those_computed_by_hand_for_fitted_and_new_rows(formula):
    expected = np.column_stack(BY_HAND[formula]).astype(float)
    np.testing.assert_allclose(terms(ROWS, formula), expected, atol=1e-9)
    design = read(ROWS, covariates=formula)[1]
    for rows in [5], [3, 17, 120]:
        np.testing.assert_allclose(encode(design, ROWS.iloc[rows]), expected[rows], atol=1e-9)


@pytest.mark.parametrize(
    "formula",
    [
        "karno * celltype + C(trt, Treatment(2)):age",
        "C(celltype, contr.sum) + (age + karno + trt)**2",
        "center(age) + scale(karno) + standardize(np.log(age))",
        "poly(age, 3)",
        "bs(age, df=6) + bs(karno, 3, degree=1, lower_bound=25, extrapolation='clip')",
        "bs(age, knots=np.quantile(age, [0.31, 0.62]))",
        "cr(age, df=3, constraints='center') + cc(karno, df=2, constraints='center')",
    ],
)
def test_weighted_rows_get_what_formulaic_gives_repeated_rows(formula):
    weights = np.random.default_rng(0).geometric(np.where(AGE > 60, 0.1, 0.8))
    expected = formulaic.model_matrix(formula, VETERAN.loc[VETERAN.index.repeat(weights)].reset_index())
    first = expected.iloc[weights.cumsum() - 1, 1:]
    np.testing.assert_allclose(terms(VETERAN, formula, weights=weights), first, atol=1e-9)
    design = read(covariates=formula, weights=weights)[1]
    assert design.terms == list(first.columns)
    # The copy has only the fields, as a loaded design does.
    np.testing.assert_allclose(encode(dataclasses.replace(design), VETERAN[:3]), first[:3], atol=1e-9)


def test_splitting_a_subjects_row_moves_no_knot():
    whole = VETERAN.assign(start=0.0, id=VETERAN.index)
    early = whole[whole.age > 60].assign(time=0.5, event=0)
    split = pd.concat([whole.assign(start=0.5 * (whole.age > 60)), early])
    formula = "bs(age, df=5) + scale(karno)"
    np.testing.assert_allclose(terms(split, formula, entry="start", id="id")[:137], terms(whole, formula), atol=1e-12)


@pytest.mark.parametrize("formula", ["cr(age, df=4)", "cs(age, df=4)"])
def test_a_natural_spline_spans_scipys_with_the_same_knots(formula):
    from scipy.interpolate import CubicSpline

    knots = np.quantile(AGE.unique(), np.linspace(0, 1, 4))
    curve = CubicSpline(knots, [1.0, -2, 0.5, 3], bc_type="natural")(AGE)
    basis = np.column_stack([np.ones(137), terms(ROWS, formula)])
    assert basis.shape[1] == 4
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, curve)[0], curve, atol=1e-9)


def test_a_polars_enum_is_ordered():
    frame = pl.from_pandas(VETERAN).with_columns(stage=pl.Series(list(STAGES), dtype=pl.Enum(["II", "V", "IX"])))
    np.testing.assert_allclose(terms(frame, "I(stage > 'V')")[:, 0], STAGES == "IX", atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        *(
            (formula, r"center\(\) or scale\(\)")
            for formula in (
                *("age.rank()", "pd.qcut(age, 3)", "lag(age)", "np.cumsum(age)", "np.sort(age)", "I(age - age[0])"),
                *("np.isin(age, karno)", "scale(age, center=karno)", "I(age - age[old].mean())"),
            )
        ),
        ("I(age * np.arange(137))", "cannot be matched to the rows"),
        ("age + age**2", r"I\(age \*\* 2\)"),
        ("I(age^2)", r"power with \*\*"),
        ("I(age > 60 & karno > 50)", "in brackets"),
        ("old & active", r"in I\(\)"),
        ("I(celltype > 'large')", "no order"),
        ("I(stage > 'VI')", "levels to compare with are 'I', 'II'"),
        ("age + 1", "write `1`"),
        ("my score", "backticks"),
        ("age -", "Cannot read"),
        ("log(Karno)", "Did you mean 'karno'"),
        ("np.log(karno - 10)", "infinite where karno is 10"),
        ("karno + C(age > 200)", r"C\(age > 200\) is constant"),
    ],
)
def test_formulas_that_would_mislead_are_refused(formula, message):
    with pytest.raises(ValueError, match=message):
        read(ROWS, covariates=formula)


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("np.log(karno)", 0),
        ("np.sqrt(karno)", -1),
        ("I(1 / karno)", 0),
        ("I(np.log(karno) > 4)", -1),
        ("np.where(np.sqrt(karno) > 7, 1, 0)", -1),
        ("poly(np.log(karno), 2)", 0),
        ("bs(karno, df=4)", 200),
        ("C(karno // 50)", 200),
        ("C(karno > 50) + C(np.log(karno) > 3.5)", -1),
    ],
)
def test_a_new_value_outside_the_domain_is_refused(formula, value):
    with pytest.raises(ValueError, match="karno"):
        encode(read(covariates=formula)[1], {"karno": [50, value]})


def test_a_design_that_holds_only_its_rows_learns_from_them_or_says_that_it_cannot():
    design = read(covariates="bs(age, df=4) + scale(karno)")[1]
    bare = dataclasses.replace(design, learned=None, orders=None)
    np.testing.assert_allclose(encode(bare, VETERAN[:3]), encode(design, VETERAN[:3]))
    with pytest.raises(ValueError, match="does not give the terms that were fitted"):
        encode(dataclasses.replace(bare, formula="bs(age, df=4) + center(karno)"), VETERAN[:3])


PIECES = [
    *"x trap trap() exp np np.log Q I C bs Sum eval open __class__ _state= 1 's' for in lambda".split(),
    *"` ` ' \" ( ) [ ] { } , . : := # \\ ~ + * == % |".split(),
    *(" ", "\n", "`for`", "`in`", "`x`"),
]
SHAPES = [
    *("I({})", "{{{}}}", "Q({})", "np.log({})", "C(x, {})", "scale(x, center={})", "bs(x, _context={})", "`{}`"),
    *("({})()", "({}).map(trap)", "x.map({})", "x.astype({})", "x.apply({})", "({}).__class__", "[{}][0]", "'{}'"),
    *("[exp() for exp in [{}]]", "(lambda: {})()", "(exp := {})", "f'{{{}}}'", "x + {}", "{} ~ x", "log(**{})"),
]
SOUP = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
NESTED = st.recursive(
    st.sampled_from(["x", "trap", "trap()", "'trap()'", "np.trap"]) | SOUP,
    lambda inner: st.builds(str.format, st.sampled_from(SHAPES), inner),
)


@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(NESTED | NESTED.map("{{{}}}".format))
@example("{[exp() == `TrueforexpinTrue` * [trap]] # `in` `for` }")
@example("{[exp() `for` exp `in` [trap]]}")
@example("trap() ~ x")
@example("I(x + np.trap())")
def test_no_formula_reaches_python(formula):
    calls, columns = [], {"x": np.arange(1.0, 6)}
    with pytest.MonkeyPatch.context() as patch:
        for module, name in (builtins, "eval"), (builtins, "trap"), (np, "trap"):
            patch.setattr(module, name, lambda *args, **_: calls.append(args), raising=False)
        with contextlib.suppress(ValueError):
            unknown_transforms(formula)
        # Without the check that loading makes first, which is only a second line of defence.
        with contextlib.suppress(ValueError):
            Design(formula, columns, ["x"], np.zeros(1), np.zeros((5, 1))).encode(columns)
    assert not calls
