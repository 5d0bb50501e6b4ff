"""Reading data without fitting it."""

import numpy as np

import crmpp
from crmpp.frames.subjects import read_subjects

VETERAN = crmpp.datasets.veteran()


def read(data=VETERAN, **arguments):
    return read_subjects(data, {"time": "time", "event": "event"} | arguments)


def as_given(subjects, values):
    """Values in the order of the input's rows."""
    return values[np.argsort(subjects.row)]


def terms(data, covariates, **arguments):
    """The design's matrix, uncentred and in the order of the input's rows."""
    subjects, design = read(data, covariates=covariates, **arguments)
    return as_given(subjects, design.matrix + design.centre)
