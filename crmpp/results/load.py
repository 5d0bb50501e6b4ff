"""Reading a saved fit."""

import os

from crmpp import kernels
from crmpp.frames.design import Design
from crmpp.frames.pattern import Pattern
from crmpp.frames.rasters import Grid
from crmpp.frames.region import Region
from crmpp.frames.subjects import Subjects
from crmpp.frames.values import Categories
from crmpp.results import storage
from crmpp.results.intensity import IntensityFit
from crmpp.results.mixtures import MixtureDraws
from crmpp.results.survival.fit import SurvivalFit
from crmpp.results.survival.population import Effects
from crmpp.results.survival.selection import Sample
from crmpp.results.survival.smooth import MixtureBaseline
from crmpp.results.survival.steps import StepBaseline, StepMeasure

# These classes' names and fields are the file format. A change needs a new version and, unless it adds a field with
# a default, a migration.
_CLASSES: list[type] = [
    SurvivalFit, Sample, Subjects, Design, Categories, Effects, StepBaseline, StepMeasure, MixtureBaseline,
    IntensityFit, Pattern, Region, Grid, MixtureDraws,
    *(getattr(kernels, name) for name in kernels.__all__ if name not in ("Kernel", "Custom")),
]  # fmt: skip


def load(path: str | os.PathLike[str]) -> SurvivalFit | IntensityFit:
    """Read a fit that `fit.save` wrote. No code in the file is run."""
    fit: SurvivalFit | IntensityFit = storage.read(path, _CLASSES)
    return fit
