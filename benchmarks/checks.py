"""The further cases of the costly tests: every reference data set, and every pairing of samplers."""

from pathlib import Path

import pytest


def main():
    raise SystemExit(
        pytest.main([str(Path(__file__).parents[1] / "tests"), "-m", "further", "-n", "auto", "--dist", "load"])
    )
