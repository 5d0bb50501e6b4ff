"""Reading points, windows and rasters, without fitting."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import shapely
import xarray as xr

import crmpp
from crmpp.frames.pattern import points_in, read_pattern

ZONE = "Europe/Paris"
NOONS = pd.Series(pd.date_range("2024-03-30 12:00", periods=3, freq="D", tz=ZONE))
SPRING = ("2024-03-30", "2024-04-02")
AXIS = np.arange(0.25, 10, 0.5)
DISC = shapely.Point(5, 5).buffer(4.5)
PLACES = pd.DataFrame({"lon": [2.0, 7.0], "lat": [4.0, 3.0]})


def read(points, window, z=None, mark=None):
    return read_pattern(points, window, 1.0, None if z is None else {"z": z}, mark, "raise")


def days(*in_utc):
    return (np.array(in_utc, "datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def slope(first="lon", second="lat"):
    return xr.DataArray(AXIS[:, None] + 100 * AXIS, {first: AXIS, second: AXIS})


@pytest.mark.parametrize(
    "points",
    [
        NOONS,
        pd.DatetimeIndex(NOONS),
        NOONS.tolist(),
        NOONS.to_frame("when"),
        NOONS.dt.tz_convert(f"dateutil/{ZONE}"),
        pl.from_pandas(NOONS),
        pl.from_pandas(NOONS.to_frame("when")),
        [NOONS[:1], [], NOONS[1:]],
    ],
    ids=["series", "index", "list", "frame", "dateutil", "polars", "polars frame", "replicates"],
)
def test_plain_dates_take_the_zone_of_the_points(points):
    pattern = read(points, SPRING)
    np.testing.assert_array_equal(pattern.region.bounds[0], days("2024-03-29T23", "2024-04-01T22"))
    np.testing.assert_allclose(pattern.points[:, 0], days("2024-03-30T11", "2024-03-31T10", "2024-04-01T10"), 1e-14)


@pytest.mark.parametrize(
    "day",
    ["2024-03-31", datetime.date(2024, 3, 31), np.datetime64("2024-03-31"), "2024-03-31T08:00+09:00"],
    ids=["text", "date", "numpy", "another zone"],
)
def test_queries_are_read_on_the_same_clock(day):
    region = read(NOONS, SPRING).region
    for query in day, [day], np.array([day]):
        assert points_in(query, region)[0] == pytest.approx(days("2024-03-30T23")[None], rel=1e-14)
    assert np.ptp(region.part((day, "2024-04-01")).bounds) == pytest.approx(23 / 24)


def test_the_hours_that_clocks_skip_and_repeat():
    region = read(NOONS, ("2024-01-01", "2025-01-01")).region
    assert region.part(("2024-03-31 02:30", "2024-04-01")).bounds[0, 0] == days("2024-03-31T01")
    with pytest.raises(ValueError, match=r"happens twice.*02:30:00\+02:00"):
        region.part(("2024-10-27 02:30", "2024-11-01"))
    instants = pd.date_range("2024-01-01", "2025-01-01", freq="h", tz=ZONE)
    every_label = pd.date_range("2024-01-01", "2025-01-01", freq="h")
    for stamps in instants, instants.tz_localize(None), every_label:
        hour = xr.DataArray(stamps.hour.to_numpy(), {"time": stamps})
        at = days("2024-03-31T00", "2024-03-31T01", "2024-07-01T10", "2024-10-27T00", "2024-10-27T02")[:, None]
        for covariate in hour, lambda when: when.hour:
            found = read(NOONS, ("2024-01-01", "2025-01-01"), covariate).terms(at)[:, 0]
            np.testing.assert_allclose(found, [1, 3, 12, 2, 3], atol=1e-6)


def test_points_without_one_zone():
    plain, zoned = NOONS.dt.tz_localize(None), [pd.Timestamp(end, tz=ZONE) for end in SPRING]
    np.testing.assert_array_equal(read(plain, zoned).points, read(NOONS, SPRING).points)
    with pytest.raises(ValueError, match="points have none"):
        points_in(NOONS, read(plain, SPRING).region)
    with pytest.raises(ValueError, match="several time zones"):
        read([pd.Timestamp(each.isoformat()) for each in NOONS], SPRING)


def test_a_category_holds_from_its_date():
    dates = pd.to_datetime(["2024-03-30 00:00", "2024-03-31 18:00", "2024-04-01 06:00"])
    shift = xr.DataArray(["open", "shut", "open"], {"time": dates})
    at = days("2024-03-31T15:59", "2024-03-31T16:01", "2024-04-01T03:59", "2024-04-01T04:01")[:, None]
    assert read(NOONS, SPRING, shift).terms(at)[:, 0].tolist() == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="holds from its date"):
        read(NOONS, ("2024-03-29 23:00", "2024-04-02"), shift)


@pytest.mark.parametrize(
    ("points", "raster"),
    [
        (PLACES, slope().T),
        (PLACES[["lat", "lon"]], slope()),
        (PLACES.set_axis(["X", "Y"], axis=1)[["Y", "X"]], slope("x", "y")),
        (PLACES, slope("x", "y").T.expand_dims("band")),
        (PLACES.values, slope()),
        (PLACES, slope().isel(lat=slice(None, None, -1), lon=[0, 2, 3, 11, 19])),
        (PLACES, slope("j", "i").T.assign_coords(lon=("j", AXIS), lat=("i", AXIS))),
        ([PLACES[:1], PLACES[["lat", "lon"]][1:]], slope().T),
    ],
    ids=["transposed", "columns", "y first", "GeoTIFF", "no names", "descending, uneven", "coordinates", "replicates"],
)
def test_rasters_are_matched_by_name(points, raster):
    pattern = read(points, DISC, raster)
    assert sorted(pattern.terms(pattern.points)[:, 0]) == pytest.approx([307, 402])


def test_axes_are_not_guessed():
    with pytest.raises(ValueError, match="same names"):
        read(PLACES, DISC, slope("latitude", "longitude"))
    with pytest.raises(ValueError, match="same names"):
        read(PLACES.set_axis(["y", "depth"], axis=1), DISC, slope("x", "y"))
    with pytest.raises(ValueError, match="are expected"):
        points_in(PLACES.set_axis(["lat", "long"], axis=1), read(PLACES, DISC).region)
    with pytest.raises(ValueError, match="repeated"):
        read(PLACES, DISC, slope().isel(lon=[0, 0, 19]))


def test_masks():
    inside = shapely.contains_xy(DISC, *np.meshgrid(AXIS, AXIS, indexing="ij"))
    edge = shapely.get_coordinates(DISC)
    found = read(PLACES, DISC, slope().where(inside)).terms(edge)[:, 0]
    np.testing.assert_allclose(found, edge @ [1, 100], atol=101 * 0.75)  # within a pixel's diagonal
    for mask in slope() != 5.25 + 525, slope().lon < 8, slope() < 0:
        with pytest.raises(ValueError, match="missing or infinite at"):
            read(PLACES, DISC, slope().where(mask))


def test_only_the_part_of_a_raster_near_the_window_is_kept():
    pattern = read(PLACES[:1], [(1.9, 2.1), (3.9, 4.1)], slope())
    assert pattern.covariates["z"].values.shape == (6, 6)
    assert pattern.terms(np.array([[1.9, 4.1]])) == pytest.approx(411.9)


def test_factors():
    inside = shapely.contains_xy(DISC.buffer(0.5), *np.meshgrid(AXIS, AXIS, indexing="ij"))
    names = np.where(inside, np.array(["sand", "clay", "peat"])[np.digitize(AXIS, [3, 6])][:, None], "beach")
    at = np.array([[2.99, 5], [3.01, 5], [6.01, 5]])
    for soil in slope().copy(data=names), slope().copy(data=names).where(inside):
        pattern = read(PLACES, DISC, soil.T)
        assert pattern.term_names == ["z[T.peat]", "z[T.sand]"]
        assert pattern.terms(at).tolist() == [[0, 1], [0, 0], [1, 0]]
    flag = read(PLACES, DISC, slope().copy(data=names == "clay"))
    assert (flag.term_names, flag.terms(at)[:, 0].tolist()) == (["z"], [0, 1, 0])
    ordered = pd.Series(pd.Categorical(["low", "high"], ["low", "high"]), pd.Index([0.25, 0.75], name="x"))
    assert read([0.5], (0, 1), ordered.to_frame("z").to_xarray().z).term_names == ["z[T.high]"]


def test_a_covariate_cannot_move_the_points():
    pattern = read(PLACES, DISC, lambda points: np.subtract(points, 5, out=points)[:, 0])
    pattern.terms(pattern.points)
    assert sorted(pattern.points[:, 0]) == [2, 7]


def test_dropping_is_not_advised_for_points_that_count():
    for points, mark in ([0.5, np.nan], None), ([0.5, 0.6], ["a", None]):
        with pytest.raises(ValueError, match="missing in row 1") as refusal:
            read(points, (0, 1), mark=mark)
        assert "on_invalid" not in str(refusal.value)


def test_repaired_polygons():
    whisker = shapely.make_valid(shapely.Polygon([(0, 0), (1, 0), (3, 0), (1, 0), (1, 1), (0, 1)]))
    nested = shapely.GeometryCollection([whisker, shapely.force_3d(shapely.box(0.5, 0, 1.5, 1)), shapely.Point(9, 9)])
    for geometry, width in (whisker, 1), (nested, 1.5):
        window = crmpp.Window(geometry)
        assert window.bounds.tolist() == [[0, width], [0, 1]]
        assert window.volumes.sum() == pytest.approx(width)
    with pytest.raises(ValueError, match="LineString has none"):
        crmpp.Window(shapely.LineString([(0, 0), (1, 1)]))
