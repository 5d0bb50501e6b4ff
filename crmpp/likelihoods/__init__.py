"""The laws of data, each with its exact posterior draws."""
