"""Spatial neutral-to-the-right models: Proposition 1 of Lijoi, Prünster and Walker, with censoring and covariates."""
