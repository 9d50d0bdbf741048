"""Every source, route, precision and option, against an independent high-precision answer."""

import functools
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.fft
import scipy.sparse as sp
from oracle import (
    ROUTES,
    assert_contract,
    compute_exact_variances,
    generate_with_spectrum,
    standardize,
)

import eigenaxis as ea
from eigenaxis.backends import jit

SHAPES = {"tall": (400, 90), "wide": (70, 260)}
COMPONENT_COUNT = 5


def create_memmap(data, directory):
    np.save(directory / "data.npy", data)
    return np.load(directory / "data.npy", mmap_mode="r")


def to_named_columns(data):
    return {f"x{index}": np.ascontiguousarray(column) for index, column in enumerate(data.T)}


def split_batches(data):
    return np.split(data, [1, 3, len(data) // 2])


SOURCES = {
    "array": lambda data, _: data,
    "fortran": lambda data, _: np.asfortranarray(data),
    "strided": lambda data, _: np.repeat(data[::-1], 2, axis=1)[::-1, ::2],
    "memmap": create_memmap,
    "csr": lambda data, _: sp.csr_array(data),
    "csc": lambda data, _: sp.csc_matrix(data),
    "pandas": lambda data, _: pd.DataFrame(data),
    "polars": lambda data, _: pytest.importorskip("polars", exc_type=ImportError).DataFrame(
        to_named_columns(data)
    ),
    "arrow": lambda data, _: pa.table(to_named_columns(data)),
    "batches": lambda data, _: split_batches(data),
    "stream": lambda data, _: iter(split_batches(data)),
    "file": lambda data, directory: create_memmap(data, directory).filename,
}
OPTIONS = ("plain", "scale", "uncentred", "weights", "everything")


@functools.cache
def build_case(shape, precision, name):
    """Return data with zeros and an offset, options, and the exact variances."""
    row_count, column_count = SHAPES[shape]
    rng = np.random.default_rng(3)
    data = generate_with_spectrum(row_count, column_count, 3 / np.arange(1, 61)) * rng.uniform(
        0.5, 2, column_count
    )
    data *= rng.random(data.shape) < 0.4
    data[:, 7] += 1000
    weights = rng.integers(0, 4, row_count)
    options = {
        "plain": {},
        "scale": {"scale": True},
        "uncentred": {"center": False},
        "weights": {"weights": weights},
        "everything": {"scale": True, "weights": weights / 7, "ddof": 0},
    }[name]
    data = data.astype(precision)
    return data, options, compute_exact_variances(standardize(data, **options))


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("source", SOURCES)
def test_contract_holds_for_every_source_and_route(source, shape, route, precision, tmp_path):
    for name in OPTIONS:
        data, options, exact = build_case(shape, precision, name)
        model = ea.fit(SOURCES[source](data, tmp_path), COMPONENT_COUNT, solver=route, **options)
        assert model.components.dtype == precision
        assert model.certificate.solver == route
        assert_contract(model, data, exact, **options)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("requested", [None, 0.6, "mle", "auto", 1, 0])
def test_component_count_is_independent_of_route(requested, shape, route):
    data = generate_with_spectrum(*SHAPES[shape], [9, 7, 5, 4]) + np.random.default_rng(1).normal(
        0, 0.3, SHAPES[shape]
    )
    model = ea.fit(data, requested, solver=route)
    exact = compute_exact_variances(standardize(data))
    fraction_count = np.searchsorted(np.cumsum(exact), 0.6 * exact.sum()) + 1
    expected = {None: min(data.shape), 0.6: fraction_count, "mle": 4, "auto": 4}.get(
        requested, requested
    )
    assert model.n_components == expected
    if expected:
        assert_contract(model, data, exact)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("sparse", [False, True])
def test_contract_holds_with_threads_and_jit_kernels(sparse, route, precision):
    rng = np.random.default_rng(5)
    data = generate_with_spectrum(1500, 500, 20 / np.arange(1, 101)) + rng.normal(
        0.3, 0.05, (1500, 500)
    )
    data = (data * (rng.random(data.shape) < 0.45)).astype(precision)
    options = {"scale": True, "weights": rng.random(len(data)) + 0.5}
    for case_options in ({}, options):
        model = ea.fit(sp.csr_array(data) if sparse else data, 8, solver=route, **case_options)
        rows = standardize(data, **case_options).astype(float)
        assert_contract(model, data, np.linalg.svd(rows, compute_uv=False) ** 2, **case_options)


def test_tol_loosens_contract_and_reduces_passes():
    data = generate_with_spectrum(600, 400, np.arange(1, 301) ** -0.25)
    exact, loose = (ea.fit(data, 10, solver="krylov", tol=tol) for tol in (None, 1e-3))
    assert loose.certificate.passes < exact.certificate.passes
    errors = np.abs(loose.variances - np.arange(1, 11) ** -0.5)
    assert (errors <= loose.certificate.variance_errors).all()
    assert (loose.certificate.variance_errors <= 1e-3 * loose.variances).all()


def generate_rotated(row_count, column_count, deviations, seed=0):
    """Return independent columns with these ``deviations``, mixed by an orthogonal DCT."""
    rng = np.random.default_rng(seed)
    return (
        scipy.fft.dct(rng.standard_normal((row_count, column_count)) * deviations, norm="ortho")
        + 0.5
    )


def generate_power_law(row_count, column_count, exponent=0.5):
    return generate_rotated(row_count, column_count, np.arange(1, column_count + 1) ** -exponent)


def generate_with_noise_floor(row_count, column_count, floor_deviation):
    return generate_rotated(
        row_count, column_count, np.where(np.arange(column_count) < 5, 1, floor_deviation)
    )


# Each case has a data generator, n_components, and a certificate pattern that identifies the path.
DEFAULT_CASES = {
    "bytes": (
        lambda: (generate_power_law(3000, 400) * 99).clip(0, 255).astype("u1"),
        0.9,
        "8-bit|16-bit int",
    ),
    "16-bit integers": (
        lambda: (generate_power_law(3000, 400) * 2000).round(),
        100,
        "16-bit integers",
    ),
    "gram of bytes": (
        lambda: (generate_power_law(300, 4000) * 99).round(),
        60,
        "gram.*(8-bit|16-bit int)",
    ),
    "quantized": (
        lambda: generate_power_law(14000, 600, 0.3),
        8,
        "covariance, 3 passes.*quantized",
    ),
    "quantized gram": (lambda: generate_power_law(300, 22000).astype("f4"), 20, "gram.*quantized"),
    "float32": (
        lambda: generate_power_law(3000, 500, 0.2).astype("f4"),
        0.8,
        r"arithmetic +float32",
    ),
    "float32 gram": (
        lambda: generate_power_law(500, 3000, 0.2).astype("f4"),
        None,
        r"arithmetic +float32",
    ),
    "float32 reduction": (
        lambda: generate_power_law(900, 700, 0.1).astype("f4"),
        150,
        "tridiagonal in float32",
    ),
    "float64": (lambda: generate_power_law(2000, 300), None, r"float64.*tridiagonal"),
    "narrow": (
        lambda: generate_power_law(30000, 12).astype("f4"),
        3,
        r"float64.*divide and conquer",
    ),
    "Lanczos on the matrix": (lambda: generate_power_law(900, 6000, 1.0), 24, "Lanczos"),
    "krylov": (lambda: generate_power_law(1200, 1100, 1.5).astype("f4"), 4, "krylov"),
    "krylov on columns": (lambda: generate_power_law(500, 4000, 2.0), 2, "krylov"),
    "measured errors": (
        lambda: generate_with_noise_floor(3000, 200, 2e-3),
        None,
        "1 pass|measured the errors",
    ),
    "quotients": (
        lambda: generate_with_noise_floor(3000, 200, 5e-5),
        60,
        "summed the scores' squares",
    ),
    "projection": (lambda: generate_with_noise_floor(3000, 200, 1e-9), None, "projected the data"),
    "mixed units": (
        lambda: generate_power_law(3000, 200) * np.logspace(4, -4, 200),
        None,
        "1 pass",
    ),
}


@pytest.mark.parametrize("name", DEFAULT_CASES)
def test_default_options_cover_each_path_within_contract(name):
    build, requested, pattern = DEFAULT_CASES[name]
    data = build()
    estimator = ea.PCA(requested)
    scores, model = estimator.fit_transform(data), estimator.model_
    rows = standardize(data).astype(float)
    # Rayleigh quotients of LAPACK's vectors have far less error than its singular values do.
    tall = rows if len(rows) >= rows.shape[1] else rows.T
    basis = np.linalg.svd(np.linalg.qr(tall, "r"))[2].T
    exact = np.square(tall @ basis).sum(axis=0) / np.square(basis).sum(axis=0)
    assert_contract(model, data, np.sort(exact)[::-1], reference_error=8 * np.finfo(float).eps)
    tolerance = np.abs(scores).max() * (1e-4 if data.dtype == "f4" else 1e-9)
    np.testing.assert_allclose(scores, model.transform(data), rtol=0, atol=tolerance)
    if jit.get_tuned_vector_bytes():
        assert re.search(pattern, repr(model.certificate), re.DOTALL), model.certificate
