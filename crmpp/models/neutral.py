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


class DefaultPrior(NamedTuple):
    """By stratum, the relative beta process's concentration and its base's scale."""

    concentration: Host
    scale: Host


class NeutralInputs(NamedTuple):
    """`weibull` holds the fitted base's scales, by stratum, and its shapes. `default` is the wholly default prior."""

    data: SurvivalData
    regression: Regression
    prior: Any
    weibull: tuple[Host, Host]
    default: DefaultPrior


def neutral_model(inputs: NeutralInputs) -> NeutralToTheRight:
    prior, data = settle(inputs.prior, SurvivalPrior), inputs.data
    log_risk = inputs.regression.sample_log_risk(prior)
    levy, base = prior.levy, prior.base
    if levy is None and base is None:
        levy = RelativeBetaProcess(inputs.default.concentration)
        base = dist.Weibull(inputs.default.scale, inputs.weibull[1])
    law = NeutralToTheRight(
        RelativeBetaProcess() if levy is None else levy,
        dist.Weibull(*inputs.weibull) if base is None else base,
        data,
        log_risk,
        None if data.mark_shape is None else prior.marks,
    )
    numpyro.sample("y", law, obs=data.values)
    return law
