"""The dense JIT kernels against BLAS and exact arithmetic, on the host and older CPU targets."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from eigenaxis.backends import create_block, jit
from eigenaxis.backends.block import EXACT, Arithmetic
from eigenaxis.backends.dense import ArrayBlock, DenseBlock
from eigenaxis.backends.jit import dense as compiled
from eigenaxis.backends.jit import loader, tile
from eigenaxis.backends.jit.dense import JitDenseBlock
from eigenaxis.backends.jit.tile import Instruction

pytestmark = pytest.mark.skipif(not jit.is_enabled(), reason="JIT is disabled")

AVX2 = "+avx,+avx2,+fma,+f16c"
CPUS = {
    "host": None,
    "avx512 without vnni": ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw"),
    "avx2 with vnni": ("haswell", f"{AVX2},+avxvnni"),
    "avx2": ("haswell", AVX2),
    "generic": ("generic", ""),
}
LAYOUTS = {
    "c": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "strided": lambda table: np.repeat(table[::-1], 2, axis=1)[::-1, ::2],
}
RAGGED_SHAPES = [(2, 2), (3, 7), (17, 9), (130, 25), (65, 129), (777, 49), (49, 403), (401, 170)]


@pytest.fixture
def cpu(request, monkeypatch):
    if forced := CPUS[request.param]:
        if not set(forced[1].split(",")) - {""} <= loader.detect_cpu().features:
            pytest.skip("this CPU lacks the target's features")
        monkeypatch.setenv("NUMBA_CPU_NAME", forced[0])
        monkeypatch.setenv("NUMBA_CPU_FEATURES", forced[1])
    loader.detect_cpu.cache_clear()
    yield
    loader.detect_cpu.cache_clear()


def run_on_cpus(*names):
    return pytest.mark.parametrize("cpu", names, indirect=True)


@pytest.fixture(autouse=True)
def bounds_checking(monkeypatch):
    monkeypatch.setattr(loader, "_check_bounds", True)


@pytest.fixture
def random():
    return np.random.default_rng(7)


@run_on_cpus(*CPUS)
def test_self_test_passes_at_every_vector_width(cpu):
    assert tile.run_self_test()


def assert_close(actual, expected, tolerance=1e-13):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * max(np.abs(expected).max(), 1)


def measure_scatter_error(actual, exact):
    scale = np.sqrt(exact.diagonal())
    scale[scale == 0] = 1
    return np.abs((actual - exact) / scale / scale[:, None]).max()


def assert_matches_blas(table, random, is_unscaled=False):
    rows, columns = table.shape
    origin, factors, weights = (
        None if is_unscaled else random.random(n) for n in (columns, columns, rows)
    )
    tested, reference = JitDenseBlock(table, weights), DenseBlock(table, weights)
    for full in (True, False):
        actual, expected = (
            block.compute_sums(origin, factors, full, EXACT) for block in (tested, reference)
        )
        assert_close(actual.first_moment, expected.first_moment)
        assert_close(actual.second_moment, expected.second_moment)
    factors = np.ones(columns) if is_unscaled else factors
    assert_close(*(block.compute_gram(origin, factors, EXACT)[0] for block in (tested, reference)))
    for count in (2, 3, 8, 9, 31, 43, 70):
        matrix, bias = random.standard_normal((columns, count)), random.random(count)
        scores = reference.project(origin, matrix, bias)
        assert_close(tested.project(origin, matrix, bias), scores)
        assert_close(
            tested.project_transposed(origin, scores), reference.project_transposed(origin, scores)
        )
        assert_close(
            *(b.multiply_gram(origin, factors, scores) for b in (tested, reference)), 1e-12
        )
        for pair in zip(
            *(b.multiply_scatter(origin, matrix, bias) for b in (tested, reference)), strict=True
        ):
            assert_close(*pair, 1e-12)


@pytest.mark.parametrize("is_unscaled", [True, False])
@pytest.mark.parametrize(
    ("cpu", "layout"),
    [*(("host", layout) for layout in LAYOUTS), ("avx2", "c"), ("generic", "fortran")],
    indirect=["cpu"],
)
def test_kernels_match_blas_on_ragged_shapes(cpu, layout, is_unscaled, random):
    for shape in RAGGED_SHAPES:
        assert_matches_blas(LAYOUTS[layout](random.standard_normal(shape)), random, is_unscaled)


@run_on_cpus("host", "avx2")
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "i8", "f2", "f4"])
def test_kernels_load_every_real_dtype(cpu, dtype, random):
    max_value = {"u2": 65535, "u4": 2**32 - 1}.get(dtype, 127)
    table = random.uniform(0 if dtype[0] == "u" else -max_value, max_value, (70, 53))
    table = np.maximum(table, 0).astype("u1").view("?") if dtype == "?" else table.astype(dtype)
    if not compiled.supports_array(table):
        pytest.skip(f"this CPU has no kernel for {dtype} data of this width")
    origin = np.full(53, 0.5)
    assert_close(
        *(
            block_class(table).compute_sums(origin, None, True, EXACT).second_moment
            for block_class in (JitDenseBlock, DenseBlock)
        )
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@run_on_cpus("host", "avx2")
@pytest.mark.parametrize("order", "CF")
def test_kernels_do_not_read_out_of_bounds(cpu, order, random, monkeypatch):
    monkeypatch.setattr(loader, "_check_bounds", False)
    size = 64 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(*guard, 0) == 0
    for dtype, is_unscaled in ((np.float64, True), (np.float64, False), (np.uint8, True)):
        table = memory[:size].view(dtype)[-131 * 51 :].reshape((131, 51), order=order)
        table[:] = random.integers(0, 100, table.shape)
        assert_matches_blas(table, random, is_unscaled)


def test_long_sums_are_within_rounding_bound():
    table = np.tile([[0.1, 0.7, 1 / 3]], (400_000, 1))
    sums = JitDenseBlock(table).compute_sums(None, None, True, EXACT)
    assert (
        measure_scatter_error(sums.second_moment, len(table) * np.outer(table[0], table[0]))
        <= sums.rounding_error
    )
    assert sums.rounding_error < 1e-13
    assert_close(sums.first_moment, len(table) * table[0], sums.rounding_error)


@run_on_cpus("host", "avx512 without vnni", "avx2 with vnni", "avx2")
@pytest.mark.parametrize(
    ("dtype", "low", "high", "layout"),
    [
        ("u1", 0, 255, "c"),
        ("i1", -128, 127, "fortran"),
        ("f8", 0, 255, "c"),
        ("i8", 10**6, 10**6 + 2047, "c"),
    ],
)
def test_small_integers_give_exact_sums(cpu, dtype, low, high, layout, random):
    if not Instruction.INT16.is_available:
        pytest.skip("this CPU has no integer kernel")
    for shape in [(1, 48), (1603, 67), (5, 301)]:
        integers = random.choice([low, low + 1, high], shape)
        integers[:, :2] = low, high  # the largest possible sums
        table, origin = LAYOUTS[layout](integers.astype(dtype)), np.full(shape[1], max(low, 0))
        sums = JitDenseBlock(table).compute_sums(origin.astype(float), None, True, EXACT)
        assert (sums.second_moment == (integers - origin).T @ (integers - origin)).all()
        assert (sums.first_moment == (integers - origin).sum(axis=0)).all()
        fits = high < 256 and Instruction.INT8.is_available
        assert sums.arithmetic == (Arithmetic.INT8 if fits else Arithmetic.INT16)


@pytest.mark.parametrize(
    "outlier", [0.5, 1e-30, 256, -1, 2048, 2**32 + 3, 2**31, 1e300, np.inf, np.nan]
)
def test_single_unrepresentable_element_is_not_rounded(outlier, random):
    table = random.integers(0, 256, (1001, 70)).astype(float)
    table[:, 69], table[999, 69] = 0, outlier
    with np.errstate(all="ignore"):
        actual, expected = (
            block_class(table).compute_sums(None, None, True, EXACT)
            for block_class in (JitDenseBlock, DenseBlock)
        )
    np.testing.assert_allclose(actual.second_moment, expected.second_moment, rtol=1e-14)


@pytest.mark.parametrize("max_value", [2, 255])
def test_centered_integer_gram_is_within_rounding_bound(max_value, random):
    table = random.binomial(max_value, random.random(3001) ** 3, (61, 3001)).astype(np.uint8)
    origin = table.mean(axis=0)
    gram, rounding, arithmetic = JitDenseBlock(table).compute_gram(origin, np.ones(3001), EXACT)
    centred = table.astype(np.longdouble) - origin
    assert measure_scatter_error(gram, centred @ centred.T) <= rounding < 1e-13
    assert arithmetic <= Arithmetic.INT16 or not Instruction.INT16.is_available


FLOAT32_GENERATORS = {
    "noise": lambda r, shape: r.standard_normal(shape),
    "offset": lambda r, shape: r.standard_normal(shape) + 1e4,
    "correlated": lambda r, shape: r.standard_normal((shape[0], 1)) + r.normal(0, 1e-2, shape),
    "repeated": lambda r, shape: np.outer(r.integers(0, 2, shape[0]), r.random(shape[1])),
    "copied columns": lambda r, shape: (
        (np.arange(shape[0])[:, None] >> np.arange(shape[1]) % 4 & 1) * 0.365
    ),
    "two values": lambda r, shape: r.choice([-0.1, 0.7], shape),
    "spiky": lambda r, shape: np.where(
        np.arange(shape[0])[:, None] % 64, r.random(shape[1]) / 3e3, 1
    ),
    "heavy tails": lambda r, shape: r.standard_cauchy(shape),
    "units": lambda r, shape: r.standard_normal(shape) * np.logspace(-12, 12, shape[1]),
}


@run_on_cpus("host", "avx2")
@pytest.mark.parametrize("kind", FLOAT32_GENERATORS)
@pytest.mark.parametrize("block", [JitDenseBlock, ArrayBlock])
def test_float32_sums_are_within_measured_rounding(cpu, block, kind, random):
    for shape in [(90, 48), (3000, 50), (20_000, 99), (700, 500)]:
        table = FLOAT32_GENERATORS[kind](random, shape).astype(np.float32)
        origin = DenseBlock(table).estimate_origin(9)
        sums = block(table).compute_sums(origin, None, True, Arithmetic.SINGLE)
        exact = DenseBlock(table).compute_sums(origin, None, True, EXACT)
        assert measure_scatter_error(sums.second_moment, exact.second_moment) <= sums.rounding_error
        assert measure_scatter_error(sums.second_moment, sums.second_moment.T) < 1e-15
        np.testing.assert_allclose(
            sums.second_moment.diagonal(), exact.second_moment.diagonal(), rtol=1e-13
        )
        assert_close(sums.first_moment, exact.first_moment)
        if kind == "noise" and shape[0] > 10_000 and block is JitDenseBlock:
            assert sums.rounding_error < 2e-7
        assert sums.arithmetic == Arithmetic.SINGLE


@pytest.mark.parametrize("magnitude", [1e-40, 1e-25, 1e-21, 1e-18, 1e18, 1e20, 5e37])
@pytest.mark.parametrize("block", [JitDenseBlock, ArrayBlock])
def test_float32_kernels_are_accurate_at_extreme_magnitudes(block, magnitude, random):
    table = random.standard_normal((500, 60))
    table[:, 30:] *= magnitude
    table = table.astype(np.float32)
    tested, reference = block(table), DenseBlock(table)
    sums = tested.compute_sums(None, None, True, Arithmetic.SINGLE)
    assert (
        measure_scatter_error(
            sums.second_moment, reference.compute_sums(None, None, True, EXACT).second_moment
        )
        <= sums.rounding_error
    )
    origin, matrix = table[0].astype(float), random.standard_normal((60, 20))
    matrix[30:] /= magnitude
    scores = tested.project(origin, matrix, None, np.float32)
    assert scores.dtype == np.float32
    assert_close(scores, reference.project(origin, matrix, None), 1e-6)


@pytest.mark.parametrize("block", [JitDenseBlock, ArrayBlock])
def test_float32_rows_are_shifted_before_rounding(block, random):
    table = (random.standard_normal((300, 200)) + 1e6).astype(np.float32)
    origin, matrix = table.mean(axis=0, dtype=float), random.standard_normal((200, 33))
    scores = block(table).project(origin, matrix, None, np.float32)
    assert_close(scores, (table - origin) @ matrix, 1e-6)


def test_jit_requires_large_block_and_supported_dtype():
    assert type(create_block(np.zeros((100, 8)))) is ArrayBlock
    assert type(create_block(np.zeros((1 << 15, 8)))) is JitDenseBlock
    swapped = np.dtype(float).newbyteorder()
    assert type(create_block(np.zeros((1 << 15, 8), swapped))) is ArrayBlock
