"""Speed, accuracy and calibration, beside the best alternatives. Run `python -m benchmarks --help`."""
