"""The NumPyro programs behind the one-call fits. Each takes its data as one pytree, so it compiles once for a shape."""
