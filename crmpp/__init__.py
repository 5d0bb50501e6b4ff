from crmpp import distributions, infer, kernels, levy
from crmpp.likelihoods.poisson import pad_pattern
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.reparam import LevyReparam
from crmpp.measures.sample import log_laplace_functional, sample_measure
from crmpp.observations.survival import SurvivalData
from crmpp.observations.window import Window
from crmpp import datasets
from crmpp.fit.survival import fit_survival
from crmpp.fit.hazard import fit_hazard
from crmpp.models.priors import *
from crmpp.results.summaries import bands, contrast, summarize
