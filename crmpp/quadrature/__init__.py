"""Integrals over a window of a smooth intensity times exp(β·z(x)), where the covariates z may be rough.

`subdivision` resolves z with as many small boxes as it takes, and `merging` reduces those to few enough nodes for a
sampler. Both measure their error in posterior standard deviations, which a `pilot` estimate of β supplies.
"""
