"""Fit objects: their draws, summaries, checks and plots, and how they are saved."""
