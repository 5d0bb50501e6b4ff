"""The NumPyro distributions of jumps and of data. Those of finite-dimensional prediction are in `crmpp.shrinkage`."""

from crmpp.likelihoods.mixture_hazard import MixtureHazard, PanelCounts
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.likelihoods.poisson import PoissonProcess
from crmpp.measures.jumps import FergusonKlass, FixedJump, Increments
from crmpp.shrinkage import NegativeBinomialProcess

__all__ = [
    "FergusonKlass",
    "FixedJump",
    "Increments",
    "MixtureHazard",
    "NegativeBinomialProcess",
    "NeutralToTheRight",
    "PanelCounts",
    "PoissonProcess",
]
