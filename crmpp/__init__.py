from crmpp import distributions, infer, kernels, levy
from crmpp.likelihoods.poisson import pad_pattern
from crmpp.measures.cells import Cells
from crmpp.measures.measure import Measure
from crmpp.measures.reparam import LevyReparam
from crmpp.measures.sample import log_laplace_functional, sample_measure
from crmpp.observations.survival import SurvivalData
from crmpp.observations.window import Window
