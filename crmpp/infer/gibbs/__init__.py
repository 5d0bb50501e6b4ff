"""Proposition 2 of Lijoi, Prünster and Walker as a Gibbs sampler for NumPyro programs."""

from crmpp.infer.gibbs.kernel import MixtureGibbs

__all__ = ["MixtureGibbs"]
