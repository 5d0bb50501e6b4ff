"""Completely random measures as NumPyro distributions, for survival analysis and point patterns."""

from crmpp import _imports as _imports  # before anything else imports JAX or NumPyro
from crmpp import datasets, distributions, infer, kernels, levy, shrinkage
from crmpp.fit.hazard import fit_hazard
from crmpp.fit.intensity import fit_intensity
from crmpp.fit.program import fit_from_mcmc
from crmpp.fit.survival import fit_survival
from crmpp.likelihoods.poisson import pad_pattern
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.reparam import LevyReparam
from crmpp.measures.sample import log_laplace_functional, sample_measure
from crmpp.models.priors import MixturePrior, SurvivalPrior
from crmpp.observations.survival import SurvivalData
from crmpp.observations.window import Window
from crmpp.results.fit import ConvergenceWarning
from crmpp.results.intensity import IntensityFit
from crmpp.results.load import load
from crmpp.results.loo import compare
from crmpp.results.plots import plot_bands, plot_prior_posterior
from crmpp.results.summaries import bands, contrast, summarize
from crmpp.results.survival.fit import SurvivalFit

__all__ = [
    "Cells",
    "ConvergenceWarning",
    "IntensityFit",
    "LevyReparam",
    "Measure",
    "MixturePrior",
    "SurvivalData",
    "SurvivalFit",
    "SurvivalPrior",
    "Window",
    "bands",
    "compare",
    "contrast",
    "datasets",
    "distributions",
    "fit_from_mcmc",
    "fit_hazard",
    "fit_intensity",
    "fit_survival",
    "infer",
    "kernels",
    "levy",
    "load",
    "log_laplace_functional",
    "pad_pattern",
    "plot_bands",
    "plot_prior_posterior",
    "sample_measure",
    "shrinkage",
    "summarize",
]
