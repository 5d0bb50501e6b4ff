"""MCMC kernels that `numpyro.infer.MCMC` can run, and the machinery behind the one-call fits."""

from crmpp.infer.gibbs import MixtureGibbs
from crmpp.infer.hamiltonian import JitteredHMC
from crmpp.infer.metropolis import LaplaceMetropolis

__all__ = ["JitteredHMC", "LaplaceMetropolis", "MixtureGibbs"]
