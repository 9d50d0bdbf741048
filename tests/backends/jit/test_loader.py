"""Compiling, caching and calling kernels."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from eigenaxis.backends.jit.language import Lanes, Variable, emit_if, emit_return, loop, splat
from eigenaxis.backends.jit.loader import get_address, kernel


def sum_scaled(values, out, scale, *, width):
    sums = Variable(splat(0, np.float64, width))
    full_count = values.shape[0] // width * width
    for index in loop(0, full_count, width):
        sums.value += values[Lanes(index, width)]
    out[0] = sums.value.sum() * scale
    for index in loop(full_count, values.shape[0]):
        out[0] += values[index] * scale
    with emit_if(out[0] < 0):
        emit_return(-1)
    return full_count


def run_kernel(function=None, width=4):
    out = np.zeros(1)
    (function or kernel(sum_scaled))(np.arange(11.0), out, 2.0, width=width)
    return out[0]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    get_address(np.zeros(1))  # compile this first, so that only the test's kernels are in the cache
    monkeypatch.setenv("EIGENAXIS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_kernel_is_specialized_on_dtypes_strides_and_keywords():
    function, out = kernel(sum_scaled), np.zeros(1)
    for values in (np.arange(11.0), np.arange(22, dtype=np.uint8)[::-2], np.ones(11, bool)):
        for width in (2, 8):
            assert function(values, out, 3, width=width) == 11 // width * width
            assert out[0] == 3 * int(values.sum())
    assert function(np.arange(11.0), out, -0.5, width=2) == -1


BASE = np.arange(24.0).reshape(4, 6)
LAYOUTS = {
    "row-major": BASE,
    "column-major": np.asfortranarray(BASE),
    "strided": BASE[1::2, ::-2],
    "read-only": np.frombuffer(BASE.tobytes()).reshape(4, 6)[1:],
    "broadcast": np.broadcast_to(BASE[1], (3, 6)),
    "unaligned": np.frombuffer(bytes(1) + BASE.tobytes(), offset=1).reshape(4, 6),
    "float32": BASE.astype(np.float32)[2:],
    "empty": BASE[2:2],
}


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS)
def test_kernel_reads_any_layout(array):
    @kernel
    def copy_matrix(source, out):
        for row in loop(0, source.shape[0]):
            for column in loop(0, source.shape[1]):
                out[row, column] = source[row, column]

    assert get_address(array) == array.ctypes.data
    copy_matrix(array, out := np.zeros(array.shape))
    np.testing.assert_array_equal(out, array)


def test_get_address_releases_buffer():
    array = np.zeros(3)
    reference_count = sys.getrefcount(array)
    get_address(array)
    assert sys.getrefcount(array) == reference_count


def test_get_address_rejects_object_without_buffer():
    with pytest.raises(TypeError, match="bytes-like"):
        get_address([1.0])


def test_python_branch_on_runtime_value_raises():
    with pytest.raises(TypeError, match="Use `emit_if`"):
        kernel(lambda count: 1 if count > 0 else 0)(3)


def test_cache_file_is_reused_and_rebuilt_if_corrupt(cache):
    assert run_kernel() == 110
    (file,) = cache.iterdir()
    content, inode = file.read_bytes(), file.stat().st_ino
    assert run_kernel() == 110
    assert file.stat().st_ino == inode
    for corrupt in (b"", content[:-40], content[:200] + bytes(len(content) - 200)):
        file.write_bytes(corrupt)
        assert run_kernel() == 110
        assert file.read_bytes() == content


def test_kernels_run_with_unwritable_cache(cache):
    cache.write_text("a regular file at the path of the cache directory")
    assert run_kernel() == 110


def test_concurrent_compilation_is_safe():
    function = kernel(sum_scaled)
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda width: run_kernel(function, width), [2, 4, 8] * 8)) == {110}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_compilation_can_compile():
    with ThreadPoolExecutor(1) as executor:
        results = executor.map(lambda width: run_kernel(None, width), [2, 4, 8, 16])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(run_kernel, (None, 32)).get(timeout=60) == 110
        assert set(results) == {110}


def test_small_data_does_not_import_llvmlite():
    script = """
import sys, numpy
from eigenaxis.backends import create_block
from eigenaxis.backends.block import EXACT
create_block(numpy.ones((150, 4))).compute_sums(None, None, True, EXACT)
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
