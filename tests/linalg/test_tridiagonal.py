"""`TridiagonalForm` on graded, clustered, repeated and low-rank spectra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eigenaxis.backends.jit import loader
from eigenaxis.linalg.tridiagonal import TridiagonalForm

SIZE = 331
INDICES = np.arange(SIZE)
SPECTRA = {
    "harmonic": 1 / (1 + INDICES),
    "graded": 0.9**INDICES,
    "level": 1 - 1e-7 * INDICES,
    "close pairs": 1 / (1 + INDICES // 2) - 1e-11 * (INDICES % 2),
    "repeated": 1 / (1 + INDICES // 5),
    "low rank": (INDICES < 9) / (1 + INDICES),
}


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("count", [1, 77, SIZE])
@pytest.mark.parametrize("rotated_size", [SIZE, 100, 0], ids=["full", "blocks", "diagonal"])
@pytest.mark.parametrize("compiled", "10")
def test_eigenvectors_are_orthonormal_and_accurate(
    name, count, rotated_size, compiled, monkeypatch
):
    monkeypatch.setenv("EIGENAXIS_NATIVE", compiled)
    monkeypatch.setattr(loader, "_check_bounds", True)
    values, rotation = SPECTRA[name], np.eye(SIZE)
    rotation[:rotated_size, :rotated_size] = np.linalg.qr(
        np.random.default_rng(0).normal(size=(rotated_size, rotated_size))
    )[0]
    matrix = rotation * values @ rotation.T
    form = TridiagonalForm(matrix)
    leading_values, vectors, _ = form.compute_leading(count)
    assert_allclose(leading_values[:count], values[:count], rtol=0, atol=1e-14)
    assert_allclose(form.values, values, rtol=0, atol=1e-14)
    assert_allclose(matrix @ vectors, vectors * values[:count], rtol=0, atol=2e-14)
    assert_allclose(vectors.T @ vectors, np.eye(count), rtol=0, atol=5e-13)
