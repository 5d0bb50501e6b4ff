"""From draws of a baseline hazard and of risk scores to the curves that users ask for."""
