"""Dates and time zones. An instant is held as days since 1970 in UTC, and a plain date is read on a zone's clocks."""

from typing import Any

import numpy as np
import pandas as pd

from crmpp.frames.values import as_times, from_days
from crmpp.numerics.arrays import Host
from crmpp.observations.checks import listing


def as_series(values: Any, argument: str) -> pd.Series:
    """One value or several, with any time zones kept."""
    if not isinstance(values, pd.Series | pd.Index | list | tuple):
        values = np.atleast_1d(values).ravel()
    return pd.Series(values, name=argument).reset_index(drop=True).infer_objects()


def _stamps(series: pd.Series) -> pd.Series:
    """Dates, or their ISO text, as timestamps. The dtype is object where they are not all in one zone."""
    if series.dtype.kind == "M":
        return pd.Series(pd.DatetimeIndex(series))
    if not len(series):
        return series.astype("datetime64[us]")
    if pd.api.types.infer_dtype(series) in ("integer", "floating", "mixed-integer", "mixed-integer-float"):
        raise ValueError(f"{series.name} must be dates, like the points, but holds numbers.")
    try:
        return pd.Series([pd.to_datetime(value, format="ISO8601") for value in series])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f'{series.name} must be dates, like the points. Write them as "2024-03-09" or "2024-03-09 18:30".'
        ) from error


def _zone_name(zone: Any) -> str:
    """The name by which pandas finds a zone of zoneinfo, pytz or dateutil again, or its fixed offset."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is not None:
        minutes = round(offset.total_seconds() / 60)
        return f"UTC{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
    if path := getattr(zone, "_filename", None):
        return str(path).rpartition("zoneinfo/")[2]
    raise ValueError(f'The time zone {zone!r} has no name. Name it, as in .dt.tz_convert("Europe/Paris").')


def zones_of(series: pd.Series) -> set[str]:
    """The time zones that the dates carry."""
    stamps = _stamps(series)
    zones = [stamps.dt.tz] if stamps.dtype.kind == "M" else [stamp.tz for stamp in stamps.dropna()]
    return {_zone_name(zone) for zone in zones if zone is not None}


def readings(series: pd.Series, zone: str | None) -> tuple[Host, Host]:
    """The first and the last instant that each date can mean. They differ in the hour that is repeated in autumn.

    A time that the clocks skip in spring is the instant at which they pass it.
    """
    stamps = _stamps(series)
    if stamps.dtype.kind == "M":
        is_plain = np.full(len(stamps), stamps.dt.tz is None)
    else:
        is_plain = np.array([stamp.tzinfo is None for stamp in stamps], bool)
    if zone is None and not is_plain.all():
        raise ValueError(
            f"{series.name} has a time zone, but the points have none. Give it as plain dates on the points' clock, "
            "or give the points their zone with .dt.tz_localize() and fit again."
        )
    in_utc = pd.to_datetime(stamps, utc=True)
    found = np.tile(as_times(in_utc, np.arange(len(stamps)))[0], (2, 1))
    if zone is not None and is_plain.any():
        clock = in_utc[is_plain].dt.tz_localize(None)
        for days, is_summer in zip(found, (True, False), strict=True):
            local = clock.dt.tz_localize(zone, ambiguous=np.full(len(clock), is_summer), nonexistent="shift_forward")
            days[is_plain] = as_times(local, np.arange(len(local)))[0]
    return found.min(0), found.max(0)


def read_ends(series: pd.Series, zone: str | None) -> Host:
    """The ends of a period, each of which must mean one instant. A day starts at its first midnight."""
    first, last = readings(series, zone)
    clock = pd.DatetimeIndex(on_clock(first, zone))
    repeated = (last > first) & (clock != clock.normalize())
    if repeated.any():
        raise ValueError(
            f"In {series.name}, {listing(clock[repeated].astype(str))} happens twice in {zone}, as the clocks go back. "
            f'Add the offset from UTC that you mean, as in "{in_zone(first[repeated], zone)[0]}".'
        )
    return first


def in_zone(days: Host, zone: str | None) -> Any:
    """Instants as a `DatetimeIndex` in the zone, or as NumPy's datetimes if there is none."""
    instants = from_days(days, "datetime")
    return instants if zone is None else pd.DatetimeIndex(instants, tz="UTC").tz_convert(zone)


def on_clock(days: Host, zone: str | None) -> Host:
    """Instants as the plain dates that the zone's clocks show."""
    return pd.DatetimeIndex(in_zone(days, zone)).tz_localize(None).to_numpy()
