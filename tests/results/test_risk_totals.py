import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crmpp.frames.subjects import Subjects
from crmpp.results.survival import risk_totals
from crmpp.results.survival.population import Effects
from crmpp.results.survival.risk_totals import Spans, total_risks
from crmpp.results.survival.selection import Sample


@given(st.integers(0, 10_000), st.integers(1, 70))
def test_totals_keep_their_precision_however_far_apart_the_values(seed, cells):
    rng = np.random.default_rng(seed)
    ends = rng.uniform(0, cells, (2, 40))
    start, end = np.sort(np.where(rng.random(ends.shape) < 0.4, ends.round(), ends), 0)
    weights, values, low = rng.integers(1, 4, 40), np.exp(60 * rng.normal(size=(40, 2))), np.arange(cells)[:, None]
    shares = np.maximum(np.minimum(end, low + 1) - np.maximum(start, low), 0)
    np.testing.assert_allclose(Spans(start, end, weights, cells).totals(values), shares * weights @ values, rtol=1e-9)


def test_the_expansion_meets_the_accuracy_rule(monkeypatch):
    """With skewed terms, and coefficients as uncertain as the expansion allows."""
    rng, rows = np.random.default_rng(0), np.arange(400)
    x, time = rng.gamma(4, 0.5, (400, 2)) - 2, rng.uniform(0, 20, 400)
    spread = 0.97 * risk_totals._SLIGHT_SPREAD / np.linalg.norm(x, axis=1).max()
    effects = Effects(rng.normal(0.5, spread, (2000, 2, 1)))
    sample = Sample(Subjects(time, 0 * rows, np.ones(400), 0 * rows, rows), effects, factors=x)
    spans = Spans(np.zeros(400), time, np.ones(400), 20)
    expanded = total_risks(sample, rows, spans, 0)
    monkeypatch.setattr(risk_totals, "_SLIGHT_SPREAD", 0.0)
    errors = np.log(expanded / total_risks(sample, rows, spans, 0))
    assert 0 < np.sqrt((errors**2).mean(0)).max() < 0.05 * spread
