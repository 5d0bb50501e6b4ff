import pytest

import crmpp

OPTIONS = {"data": crmpp.datasets.veteran(), "time": "time", "event": "event", "progress": False}


@pytest.fixture(scope="session")
def cox():
    return crmpp.fit_survival(**OPTIONS, covariates="karno + celltype")


@pytest.fixture(scope="session")
def smooth():
    return crmpp.fit_hazard(**OPTIONS, covariates="karno + celltype")


@pytest.fixture(scope="session")
def coal():
    return crmpp.fit_intensity(crmpp.datasets.coal().date, (1851, 1963), chains=2, draws=500, progress=False)


@pytest.fixture(params=["cox", "smooth"])
def survival_fit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cox", "smooth", "coal"])
def any_fit(request):
    return request.getfixturevalue(request.param)
