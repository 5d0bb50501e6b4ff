"""When tied events happened, for models in continuous time.

As in Kaplan-Meier's estimate, an event recorded at t has happened by t. The d events recorded there lie in the last
(d - 1) / d of the gap since the event time before. So a lone event is exact, and many fill the whole period.
"""

import numpy as np

from crmpp.frames.subjects import Subjects
from crmpp.numerics.arrays import Host


def tied_periods(subjects: Subjects) -> tuple[Host, Host, Host]:
    """The distinct event times, and the ends of the period in which the events recorded at each lie."""
    times, which = np.unique(subjects.time[subjects.event], return_inverse=True)
    counts, (origin, end) = np.bincount(which, subjects.weights[subjects.event]), subjects.box[0]
    gaps = np.diff(times, prepend=origin)
    if len(gaps) > 1:  # a gap longer than both of its neighbours holds periods without events
        beside = np.maximum(np.append(0.0, gaps[:-1]), np.append(gaps[1:], 0.0))
        gaps = np.where(beside > 0, np.minimum(gaps, beside), gaps)
    lower, upper = times - gaps * (1 - 1 / counts), times.copy()
    if len(times) and times[0] == origin:  # no hazard can act in no time, so these fall in the first period
        upper[0] += (np.append(times, end)[1] - origin) * (1 - 1 / counts[0])
    return times, lower, upper


def event_bounds(subjects: Subjects) -> tuple[Host, Host]:
    """The times between which each row ends. They are equal for an exact time, and for a censored row."""
    if subjects.upper is not None or subjects.count is not None:
        return subjects.time, subjects.end
    event, lower, upper = subjects.event, subjects.time.copy(), subjects.time.copy()
    times, lowest, highest = tied_periods(subjects)
    if (highest > lowest).any():
        period = np.searchsorted(times, subjects.time[event])
        lower[event], upper[event] = np.maximum(lowest[period], subjects.start[event]), highest[period]
    return lower, upper
