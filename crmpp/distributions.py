"""Every NumPyro distribution in crmpp."""

from crmpp.likelihoods.mixture_hazard import MixtureHazard, PanelCounts
from crmpp.likelihoods.neutral.law import NeutralToTheRight
from crmpp.likelihoods.poisson import PoissonProcess
from crmpp.measures.jumps import FergusonKlass, FixedJump, Increments

__all__ = ["FergusonKlass", "FixedJump", "Increments", "MixtureHazard", "NeutralToTheRight", "PanelCounts", "PoissonProcess"]
