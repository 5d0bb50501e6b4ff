"""The one-call functions: they read the data, choose a prior and a sampler, and label the draws."""
