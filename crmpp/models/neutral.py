"""The program of `fit_survival`."""

from typing import Any, NamedTuple

import numpyro
import numpyro.distributions as dist

from crmpp.levy import RelativeBetaProcess
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.models.priors import SurvivalPrior, settle
from crmpp.models.regression import Regression
from crmpp.numerics.arrays import Host
from crmpp.observations.survival import SurvivalData


class NeutralInputs(NamedTuple):
    """`weibull` holds the default base's scales, by stratum, and its shapes."""

    data: SurvivalData
    regression: Regression
    prior: Any
    weibull: tuple[Host, Host]


def neutral_model(inputs: NeutralInputs) -> NeutralToTheRight:
    prior, data = settle(inputs.prior, SurvivalPrior), inputs.data
    log_risk = inputs.regression.sample_log_risk(prior)
    law = NeutralToTheRight(
        RelativeBetaProcess() if prior.levy is None else prior.levy,
        dist.Weibull(*inputs.weibull) if prior.base is None else prior.base,
        data,
        log_risk,
        None if data.mark_shape is None else prior.marks,
    )
    numpyro.sample("y", law, obs=data.values)
    return law
