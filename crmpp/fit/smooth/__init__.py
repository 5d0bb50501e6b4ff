"""The default prior of `fit_hazard`, and the samplers made for it."""
