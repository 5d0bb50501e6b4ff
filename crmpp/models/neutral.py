"""The program of `fit_survival`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from crmpp.levy import BetaProcess
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.models.priors import SurvivalPrior, settle
from crmpp.models.regression import Regression
from crmpp.numerics.arrays import Host
from crmpp.observations.survival import SurvivalData

SLIVER = -20.0  # the log of the share of a subject's risk that its second row carries


class NeutralInputs(NamedTuple):
    """`weibull` holds the default base's scales, by stratum, and its shapes.

    If `data` has every row twice, the second copies are slivers of their subjects.
    """

    data: SurvivalData
    regression: Regression
    prior: Any
    weibull: tuple[Host, Host]


def neutral_model(inputs: NeutralInputs) -> NeutralToTheRight:
    prior, data = settle(inputs.prior, SurvivalPrior), inputs.data
    log_risk = inputs.regression.sample_log_risk(prior)
    if log_risk is not None and len(data) == 2 * len(log_risk):
        log_risk = jnp.concatenate([log_risk, log_risk + SLIVER])
    law = NeutralToTheRight(
        BetaProcess(1.0, 1.0) if prior.levy is None else prior.levy,
        dist.Weibull(*inputs.weibull) if prior.base is None else prior.base,
        data,
        log_risk,
        None if data.mark_shape is None else prior.marks,
    )
    numpyro.sample("y", law, obs=data.values)
    return law
