"""Checked arrays: survival data with its risk sets, and observation windows."""
