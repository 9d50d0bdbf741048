import numpy as np
import pytest
from numpy.testing import assert_allclose

import eigenaxis as ea

xr = pytest.importorskip("xarray")

RNG = np.random.default_rng(0)
LATITUDES = np.linspace(-90, 90, 7)
VALUES = (RNG.standard_normal((40, 4)) * [5, 3, 2, 1]) @ RNG.standard_normal((4, 70)) + 290
VALUES[:, [12, 13, 30]] = np.nan
FIELD = xr.DataArray(
    VALUES.reshape(40, 7, 5, 2),
    {"time": np.arange(1980, 2020), "lat": LATITUDES, "lon": np.arange(5) * 72.0, "level": [1, 2]},
    name="temperature",
    attrs={"units": "K"},
)


def compute_weighted_svd(field, weights):
    table = ((field - field.mean("time")) * weights).values.reshape(40, -1)
    return np.linalg.svd(table[:, ~np.isnan(table[0])], full_matrices=False)


def write_netcdf(field, directory):
    bounds = xr.DataArray(np.zeros((40, 2)), dims=("time", "ends"))
    dataset = xr.Dataset({"temperature": field, "time_bounds": bounds})
    dataset["time"].attrs["bounds"] = "time_bounds"
    dataset.to_netcdf(directory / "field.nc")
    return directory / "field.nc"


def to_dask_field(field, directory):
    pytest.importorskip("dask.array")
    return field.chunk(time=15, lat=4)


@pytest.mark.parametrize(
    "convert",
    [
        lambda field, _: field,
        lambda field, _: field.transpose(..., "time"),
        to_dask_field,
        write_netcdf,
    ],
)
def test_modes_match_svd_of_area_weighted_anomalies(convert, tmp_path):
    result = ea.eof(convert(FIELD.copy(), tmp_path), 3)
    left_vectors, singular_values, right_vectors = compute_weighted_svd(
        FIELD, np.sqrt(np.cos(np.radians(FIELD.lat)))
    )
    assert_allclose(result.variance_ratios, singular_values[:3] ** 2 / (singular_values**2).sum())
    assert_allclose(result.variances, singular_values[:3] ** 2 / 39)
    assert_allclose(
        np.abs(result.scores), np.abs(left_vectors[:, :3] * singular_values[:3]), atol=1e-7
    )
    maps = result.components.values.reshape(3, -1)
    assert (np.isnan(maps) == np.isnan(VALUES[0])).all()
    assert_allclose(np.abs(maps[:, ~np.isnan(maps[0])]), np.abs(right_vectors[:3]), atol=1e-8)
    assert result.components.dims == ("mode", "lat", "lon", "level")
    assert result.scores.time.equals(FIELD.time)
    assert result.certificate.ok
    assert "67 of 70 cells" in repr(result)


@pytest.mark.parametrize("method", [None, "varimax", "promax"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_all_modes_reconstruct_field_including_poles(method, dtype):
    field = FIELD.astype(dtype)
    unrotated = ea.eof(field, 4)
    result = unrotated.rotate(method) if method else unrotated
    restored = result.inverse_transform(result.scores)
    xr.testing.assert_allclose(restored, field, rtol=1e3 * np.finfo(dtype).eps)
    assert (restored.name, restored.attrs, restored.dtype) == ("temperature", {"units": "K"}, dtype)
    assert float(result.variance_ratios.sum()) == pytest.approx(1, abs=1e-5)
    assert_allclose(result.scores.var("time", ddof=1), result.variances, rtol=1e-4)
    assert_allclose((result.components**2).sum(["lat", "lon", "level"]), 1, rtol=1e-5)
    pattern = result.inverse_transform(np.sqrt(result.variances).sel(mode=2)) - result.mean
    assert_allclose(pattern, result.patterns.sel(mode=2), atol=1e-3)


def test_varimax_separates_two_regions():
    signals = np.linalg.qr(np.c_[np.ones(40), RNG.standard_normal((40, 2))])[0][:, 1:]
    signals[:, 1] = 0.9 * signals[:, 1] + 0.3 * signals[:, 0]
    field = xr.DataArray(np.repeat(signals, 3, axis=1), dims=("time", "station"))
    unrotated = ea.eof(field, 2, coslat=False)
    assert np.abs(unrotated.components).min() > 0.3
    assert (np.abs(unrotated.rotate().components) < 0.1).sum() == 6


def test_new_fields_are_matched_by_coordinates():
    result = ea.eof(FIELD, 3)
    reordered = FIELD.isel(lat=slice(None, None, -1)).transpose("lon", ...)
    xr.testing.assert_allclose(result.transform(reordered), result.scores)
    xr.testing.assert_allclose(result.transform(FIELD[5]), result.scores[5])
    with pytest.raises(ea.DataError, match="lacks 1 of the 7"):
        result.transform(FIELD.isel(lat=slice(1, None)))
    with pytest.raises(ea.DataError, match=r"lat=0\.0, lon=0\.0, level=2"):
        result.transform(FIELD.where(FIELD.lat != 0))


def test_weights_and_multiple_sample_dimensions_are_supported():
    weights = xr.DataArray([3.0, 1.0], {"level": [2, 1]})
    singular_values = compute_weighted_svd(FIELD, weights.sortby("level"))[1]
    assert_allclose(
        ea.eof(FIELD, 2, coslat=False, weights=weights).variances, singular_values[:2] ** 2 / 39
    )
    members = FIELD.coarsen(time=10).construct(time=("member", "year"))
    result = ea.eof(members, 2, dim=["member", "year"])
    assert result.scores.dims == ("member", "year", "mode")
    assert_allclose(result.scores.values.reshape(40, 2), ea.eof(FIELD, 2).scores)


def test_partially_missing_cell_is_located_or_its_samples_dropped():
    incomplete = FIELD.copy()
    incomplete[3, 4, 1, 0] = np.nan
    with pytest.raises(ea.DataError, match=r"lat=30\.0, lon=72\.0, level=1 is missing in 1 of 40"):
        ea.eof(incomplete, 2)
    dropped = ea.eof(incomplete, 2, missing="drop")
    assert_allclose(dropped.variances, ea.eof(FIELD.drop_isel(time=3), 2).variances)
    assert dropped.scores[3].isnull().all()
    incomplete[3] = np.nan
    xr.testing.assert_allclose(ea.eof(incomplete, 2).scores, dropped.scores)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FIELD.rename(time="year"), 'no dimension "time"'),
        (FIELD.rename(lat="y"), "coslat=False"),
        (FIELD.assign_coords(lat=LATITUDES + 90), "−90 to 90"),
        (FIELD * np.nan, "no data"),
        (xr.Dataset({"a": FIELD, "b": FIELD}), "variable="),
        (VALUES, "DataArray"),
    ],
)
def test_invalid_fields_raise(data, message):
    with pytest.raises(ValueError, match=message):
        ea.eof(data, 2)


def test_unreadable_file_is_named_in_error(tmp_path):
    (tmp_path / "notes.nc").write_text("no field")
    with pytest.raises(ea.DataError, match=r"cannot open .*notes\.nc"):
        ea.eof(tmp_path / "notes.nc", 2)


ROWS, COLUMNS = np.indices((7, 5))
CURVILINEAR = xr.DataArray(
    FIELD.values[..., 0],
    {"lat": (("y", "x"), 10.1 * ROWS + COLUMNS), "lon": (("y", "x"), 20.3 * COLUMNS - ROWS)},
    ("time", "y", "x"),
)
STATIONS = CURVILINEAR.stack(station=("y", "x"), create_index=False)
NAMED_STATIONS = STATIONS.assign_coords(name=("station", [f"s{index}" for index in range(35)]))
ORDER = np.random.default_rng(1).permutation(35)


@pytest.mark.parametrize(
    ("field", "reorder"),
    [
        (CURVILINEAR, lambda field: field[:, ::-1].roll(x=2, roll_coords=True).T),
        (CURVILINEAR, lambda field: field.rename(x="y", y="x")),
        (CURVILINEAR, lambda field: field[:, ::-1].chunk(time=15, y=4)),
        (CURVILINEAR.assign_coords(y=np.arange(7)), lambda field: field[:, ::-1, ::-1]),
        (CURVILINEAR.expand_dims(level=[1, 2]), lambda field: field[::-1, :, ::-1]),
        (STATIONS, lambda field: field[:, ORDER]),
        (STATIONS, lambda field: field.assign_coords(lat=field.lat.astype("f4"))[:, ORDER]),
        (STATIONS[:, :20], lambda _: STATIONS[:, ORDER]),
        (STATIONS, lambda field: field.assign_coords(lat=field.lat.expand_dims(time=40))),
        (STATIONS, lambda field: field.drop_vars(["lat", "lon"])),
        (NAMED_STATIONS, lambda field: field[:, ORDER].drop_vars(["lat", "lon"])),
        (NAMED_STATIONS, lambda field: field[:, ORDER].set_xindex("name")),
        (NAMED_STATIONS.set_xindex("name"), lambda field: field[:, ORDER]),
        (FIELD.stack(cell=("lat", "lon")), lambda field: field.isel(cell=ORDER)),
    ],
)
def test_cells_are_matched_by_auxiliary_coordinates(field, reorder):
    result = ea.eof(field, 3, coslat=False)
    xr.testing.assert_allclose(result.transform(reorder(field)), result.scores)


def test_weights_are_matched_by_auxiliary_coordinates():
    weights = 1 + STATIONS.lat
    result = ea.eof(STATIONS, 3, coslat=False, weights=weights[ORDER])
    assert_allclose(result.variances, compute_weighted_svd(STATIONS, weights)[1][:3] ** 2 / 39)


@pytest.mark.parametrize(
    ("fitted", "field", "message"),
    [
        (STATIONS, STATIONS[:, 1:], "lacks 1 of the 35 fitted cells, such as lat=0.0, lon=0.0"),
        (CURVILINEAR, CURVILINEAR.assign_coords(lat=CURVILINEAR.lat + 0.5), "lacks 35 of the 35"),
        (
            STATIONS.assign_coords(station=np.arange(35)),
            STATIONS[:, ::-1].assign_coords(station=np.arange(35)),
            "lacks 34 of the 35",
        ),
        (STATIONS[:, [0, 0, 1, 2]], STATIONS[:, [2, 1, 0, 0]], "some values repeat"),
        (STATIONS, STATIONS.rename(lat="latitude", lon="longitude"), "Rename them"),
        (STATIONS, STATIONS.assign_coords(lat=STATIONS * 0), "other dimensions"),
    ],
)
def test_unmatched_coordinates_are_rejected(fitted, field, message):
    with pytest.raises(ea.DataError, match=message):
        ea.eof(fitted, 2, coslat=False).transform(field)


@pytest.mark.parametrize("field", [CURVILINEAR, STATIONS])
def test_coslat_is_required_for_auxiliary_latitude(field):
    with pytest.raises(ea.OptionError, match=r"not a dimension.*Pass coslat=False"):
        ea.eof(field, 2)
    for coslat, weights in ((False, 1), (True, np.sqrt(np.cos(np.radians(field.lat))))):
        expected = compute_weighted_svd(field, weights)[1][:2] ** 2 / 39
        assert_allclose(ea.eof(field, 2, coslat=coslat).variances, expected)


def test_coslat_is_required_for_equal_area_bands():
    field = FIELD.assign_coords(lat=np.degrees(np.arcsin(np.linspace(0.9, -0.9, 7))).round(2))
    with pytest.raises(ea.OptionError, match=r"equal areas\. Pass coslat=False"):
        ea.eof(field, 2)
    for coslat, weights in ((False, 1), (True, np.sqrt(np.cos(np.radians(field.lat))))):
        expected = compute_weighted_svd(field, weights)[1][:2] ** 2 / 39
        assert_allclose(ea.eof(field, 2, coslat=coslat).variances, expected)


@pytest.mark.parametrize(
    "latitudes",
    [np.linspace(-3, 3, 7), np.degrees(np.arcsin(np.polynomial.legendre.leggauss(7)[0]))],
    ids=["equatorial", "gaussian"],
)
def test_coslat_is_default_for_nearly_uniform_latitudes(latitudes):
    field = FIELD.assign_coords(lat=latitudes)
    expected = compute_weighted_svd(field, np.sqrt(np.cos(np.radians(field.lat))))[1][:2] ** 2 / 39
    assert_allclose(ea.eof(field, 2).variances, expected)


@pytest.mark.parametrize("options", [{"variable": "salinity"}, {"coslat": "no"}])
def test_inapplicable_argument_is_rejected(options):
    with pytest.raises(ea.OptionError, match=next(iter(options))):
        ea.eof(FIELD, 2, **options)
