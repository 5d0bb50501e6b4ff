"""Komaki's shrinkage priors for Poisson and Normal prediction, with their Kullback-Leibler risks."""

from crmpp.shrinkage.normal import NormalPredictive, normal_risk
from crmpp.shrinkage.poisson import PoissonPredictive, ShrinkagePrior, poisson_risk, poisson_risk_reduction
from crmpp.shrinkage.process import GammaPoissonPosterior, NegativeBinomialProcess, sample_shrinkage_measure

__all__ = [
    "GammaPoissonPosterior",
    "NegativeBinomialProcess",
    "NormalPredictive",
    "PoissonPredictive",
    "ShrinkagePrior",
    "normal_risk",
    "poisson_risk",
    "poisson_risk_reduction",
    "sample_shrinkage_measure",
]
