import matplotlib.pyplot as plt
import numpy as np
import pytest

import crmpp
from tests.results.conftest import OPTIONS


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close("all")


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_curves_with_overlay_and_table(cox, ax):
    assert cox.plot(by="celltype", ax=ax) is ax
    x, y = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(y, cox.survival(x, by="celltype").mean(("chain", "draw"))[0])
    times = OPTIONS["data"].query("celltype == 'adeno'").time
    assert texts(ax)[:3] == ["at risk", str(len(times)), str((times >= 200).sum())]
    x, y = ax.lines[4].get_xydata().T
    assert y[x == 3] == pytest.approx(26 / 27)


def test_the_prior_s_region_is_marked(smooth, ax):
    assert "prior only" not in texts(smooth.plot("hazard", ax=ax))
    assert "prior only" in texts(smooth.plot("hazard", times=np.linspace(0, 2000), simultaneous=True, ax=ax))


def test_stacked_incidence(ax):
    fit = crmpp.fit_survival(**OPTIONS, mark="celltype", draws=100)
    assert [text.get_text() for text in fit.plot(ax=ax).get_legend().get_texts()] == [
        "squamous",
        "smallcell",
        "large",
        "adeno",
    ]
    assert ax.collections[-1].get_paths()[0].vertices[:, 1].max() == pytest.approx(1 - fit.survival(999).mean())


def test_forest(cox, ax):
    cox.plot("forest", ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(cox.coefficients.term.values)
    np.testing.assert_allclose(
        ax.lines[1].get_xdata().astype(float), np.exp(cox.coefficients.median(("chain", "draw"))), rtol=1e-3
    )


def test_checks_and_prior_against_posterior(smooth, ax):
    assert len(smooth.plot("check", ax=ax).lines) == 61
    prior = crmpp.fit_hazard(**OPTIONS, covariates="karno + celltype", prior_only=True, draws=200)
    log_risks = prior.coefficients.values @ prior.sample.x.T
    assert log_risks.var(-1).mean() == pytest.approx(5.0**2 * prior.coefficients.sizes["term"], rel=0.25)
    assert len(crmpp.plot_prior_posterior(prior.survival([1, 100]), smooth.survival([1, 100])).lines) == 2
    assert len(crmpp.plot_prior_posterior(prior.rmst(100), smooth.rmst(100)).patches) == 100


def test_intensity_with_its_rug(coal, ax):
    assert len(coal.plot(ax=ax).lines[1].get_xdata()) == 191
