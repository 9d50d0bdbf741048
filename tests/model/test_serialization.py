import datetime
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis.runtime import limits

ROWS = generate_with_spectrum(40, 5, [5, 3, 2, 1, 0.5]) + 1e6


@pytest.fixture
def model_path(tmp_path):
    ea.fit(ROWS, 3).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


def update_archive(path, write=np.savez, **changes):
    with np.load(path) as arrays:
        arrays = {**arrays, **changes}
    write(path, **{name: array for name, array in arrays.items() if array is not None})


def replace_member(path, name, content, method=zipfile.ZIP_STORED):
    update_archive(path, **{name: None})
    with zipfile.ZipFile(path, "a", method) as archive:
        archive.writestr(f"{name}.npy", content)


def build_npy_header(shape):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": True, "whiten": True}, {"center": False, "ddof": 0}, {"n_components": 0.9}],
)
def test_round_trip_is_bitwise_identical(tmp_path, dtype, options):
    rows = ROWS.astype(dtype)
    model = ea.fit(rows, **options)
    model.save(tmp_path / "m.npz")
    loaded = ea.load(tmp_path / "m.npz")
    for method in ("transform", "reconstruct", "q", "t2"):
        actual, expected = getattr(loaded, method)(rows), getattr(model, method)(rows)
        assert actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()
    assert loaded.options == model.options
    assert loaded.certificate.to_dict() == model.certificate.to_dict()
    assert (loaded.n_samples, loaded.total_variance) == (40, model.total_variance)


def test_round_trip_preserves_unknown_variances(tmp_path):
    ea.Model.from_components([[0.6, 0.8]], features=["x", "y"]).save(tmp_path / "m.npz")
    loaded = ea.load(tmp_path / "m.npz")
    assert loaded.transform([[5.0, 0.0]]).tolist() == [[3.0]]
    assert np.isnan(loaded.variances).all() and not loaded.certificate.ok


@pytest.mark.parametrize(
    "names",
    [
        ["1", 1, 2.5, "\0 \ud800", "长度"],
        [np.int64(number) for number in range(5)],
        [("a", 1), ("a", 2), ("b", ("c", None)), (), "a"],
        [*pd.date_range("2020-01-01", periods=4), datetime.date(2021, 1, 1)],
    ],
)
def test_feature_names_preserve_types(tmp_path, names):
    ea.Model.from_components(np.eye(5), features=names).save(tmp_path / "m.npz")
    loaded = ea.load(tmp_path / "m.npz").features
    assert loaded == tuple(names) and set(loaded) == set(names)


def test_unserializable_feature_name_raises(tmp_path):
    model = ea.Model.from_components([[1.0]], features=[pd.Interval(0, 1)])
    with pytest.raises(ea.DataError, match="cannot be saved"):
        model.save(tmp_path / "m.npz")
    assert not list(tmp_path.iterdir())


def test_save_uses_exact_path_and_is_deterministic(tmp_path, model_path):
    ea.fit(ROWS, 3).save(tmp_path / "plain")
    assert (tmp_path / "plain").read_bytes() == model_path.read_bytes()


def test_loading_imports_no_heavy_library(model_path):
    code = "import sys, eigenaxis; eigenaxis.load(sys.argv[1]); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code, model_path], capture_output=True, check=True
    )
    assert not {"sklearn", "pandas", "scipy", "numba"} & set(process.stdout.decode().split())


def test_version_1_file_loads():
    model = ea.load(Path(__file__).with_name("usarrests-version-1.npz"))
    assert model.features == ("Murder", "Assault", "UrbanPop", "Rape")
    # R: prcomp(USArrests, scale. = TRUE), with Alabama's scores up to sign.
    np.testing.assert_allclose(model.deviations, [1.5748783, 0.9948694], rtol=1e-7)
    alabama = model.transform([13.2, 236, 58, 21.2])
    np.testing.assert_allclose(np.abs(alabama), [0.9756604, 1.1220012], rtol=1e-7)


def test_newer_format_version_raises(model_path):
    update_archive(model_path, format_version=99, components=None)
    with pytest.raises(ea.DataError, match=r"version 99 .* Upgrade"):
        ea.load(model_path)


def test_compressed_big_endian_file_loads(model_path):
    model = ea.load(model_path)
    update_archive(model_path, np.savez_compressed, components=model.directions.astype(">f8"))
    assert ea.load(model_path).transform(ROWS).tobytes() == model.transform(ROWS).tobytes()


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": None},
        {"components": np.ones((3, 5))},
        {"components": np.full((3, 5), np.nan)},
        {"mean": np.zeros(4)},
        {"mean": np.full(5, np.inf)},
        {"mean": np.array([print] * 5)},
        {"deviations": -np.ones(3)},
        {"deviations": np.array([1e-200, 1.0, 0.5])},
        {"total_deviation": np.array(1e-320)},
        {"spread": np.full(5, np.nan)},
        {"metadata": np.frombuffer(b"[" * 100_000, np.uint8)},
        {"metadata": np.frombuffer(b"[]", np.uint8)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_invalid_arrays_are_rejected(model_path, change):
    update_archive(model_path, **change)
    with pytest.raises(ea.DataError, match="not an eigenaxis model file, or it is damaged"):
        ea.load(model_path)


@pytest.mark.parametrize(
    "change", [{"features": ["a"] * 5}, {"features": "abcde"}, {"options": {}}, {"n_samples": "4"}]
)
def test_invalid_metadata_is_rejected(model_path, change):
    with np.load(model_path) as arrays:
        text = json.dumps(json.loads(arrays["metadata"].tobytes()) | change)
    update_archive(model_path, metadata=np.frombuffer(text.encode(), np.uint8))
    with pytest.raises(ea.DataError, match="damaged"):
        ea.load(model_path)


def test_header_size_mismatch_is_rejected(model_path):
    replace_member(model_path, "components", build_npy_header((10**6, 10**6)) + bytes(80))
    with pytest.raises(ea.DataError, match="not as long as its header says"):
        ea.load(model_path)


def test_zip_bomb_is_rejected(model_path):
    bomb = build_npy_header((2000, 2000)) + bytes(32_000_000)
    replace_member(model_path, "components", bomb, zipfile.ZIP_DEFLATED)
    with pytest.raises(ea.TooLargeError, match="would unpack to 32 MB"):
        ea.load(model_path)


def test_model_above_memory_limit_is_rejected(model_path, monkeypatch):
    monkeypatch.setattr(limits, "MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 1000)
    with pytest.raises(ea.TooLargeError, match="Loading"):
        ea.load(model_path)


def test_corrupt_file_is_rejected_or_loads_identically(model_path):
    original, expected = model_path.read_bytes(), ea.load(model_path).transform(ROWS)
    rng, rejected_count = np.random.default_rng(0), 0
    for trial in range(300):
        content = bytearray(original)
        content[rng.integers(len(original))] ^= 1 << int(rng.integers(8))
        model_path.write_bytes(content if trial % 10 else original[: rng.integers(len(original))])
        try:
            assert np.array_equal(ea.load(model_path).transform(ROWS), expected)
        except ea.DataError, ea.TooLargeError:
            rejected_count += 1
    assert rejected_count > 150
