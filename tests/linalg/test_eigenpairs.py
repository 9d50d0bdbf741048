"""`compute_leading_eigenpairs` on synthetic operators with known spectra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eigenaxis.backends.dispatch import FALLBACK_THROUGHPUT
from eigenaxis.linalg import CountRule, compute_leading_eigenpairs
from eigenaxis.linalg.contract import Contract
from eigenaxis.linalg.lanczos import StalledError
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, TRIDIAGONAL, Method, plan_lanczos
from eigenaxis.linalg.operator import ExplicitOperator, Operator

SIZE = 300
INDICES = np.arange(SIZE)
CONTRACT = Contract.create_for_matrix(np.dtype(float))
LANCZOS = plan_lanczos(SIZE, 12, 4, 1e-5, FALLBACK_THROUGHPUT)
METHODS = {
    "default": None,
    "divide and conquer": Method(DIVIDE_AND_CONQUER),
    "tridiagonal": Method(TRIDIAGONAL),
    "float32 first": Method(TRIDIAGONAL, in_float32=True),
    "Lanczos": LANCZOS,
}
SPECTRA = {
    "positive": 1 / (1 + INDICES),
    "indefinite": (-1.0) ** INDICES / (1 + INDICES),
    "mostly negative": np.where(INDICES < 5, 1e-2 / (1 + INDICES), -INDICES / 3),
    "negative": -((1.0 + INDICES) ** 0.5),
    "low rank": (INDICES < 4) / (1 + INDICES),
    "repeated past a block": np.where(INDICES < 9, 2.0, 1 / (1 + INDICES)),
    "identity": np.ones(SIZE),
    "zero": np.zeros(SIZE),
    "huge": 1e60 / (1 + INDICES),
    "tiny": 1e-60 / (1 + INDICES),
}


class ReflectedOperator(Operator):
    """The matrix-free operator HΛH, for a block Householder reflector H."""

    def __init__(self, values):
        self.size, self.values, self.product_count = len(values), values, 0
        normal = np.random.default_rng(0).normal(size=(self.size, 3))
        self.normal = np.linalg.qr(normal)[0]

    def apply_reflector(self, vectors):
        return vectors - 2 * self.normal @ (self.normal.T @ vectors)

    def apply(self, vectors):
        self.product_count += 1
        return self.apply_reflector(self.values[:, None] * self.apply_reflector(vectors))


def build_explicit_operator(values):
    matrix = ReflectedOperator(values).apply(np.eye(len(values)))
    return ExplicitOperator((matrix + matrix.T) / 2)


def assert_leading(pairs, operator, values, count):
    exact, norm = np.sort(values)[::-1][:count], np.abs(values).max()
    errors = np.abs(pairs.values - exact)
    assert (errors <= 1e-9 * np.abs(exact) + 1e-12 * norm).all()
    assert (errors <= pairs.errors + 1e-15 * norm).all()
    residuals = operator.apply(pairs.vectors) - pairs.vectors * pairs.values
    assert (np.linalg.norm(residuals, axis=0) <= 1e-8 * np.abs(exact) + 1e-12 * norm).all()
    assert_allclose(pairs.vectors.T @ pairs.vectors, np.eye(count), atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_explicit_operator_yields_algebraically_largest_pairs(spectrum, method):
    operator = build_explicit_operator(SPECTRA[spectrum])
    pairs = compute_leading_eigenpairs(operator, 12, CONTRACT, METHODS[method])
    assert_leading(pairs, operator, SPECTRA[spectrum], 12)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_matrix_free_operator_yields_leading_pairs(spectrum):
    operator = ReflectedOperator(SPECTRA[spectrum])
    assert_leading(
        compute_leading_eigenpairs(operator, 12, CONTRACT), operator, SPECTRA[spectrum], 12
    )


def test_stalled_iteration_raises_or_falls_back_to_direct():
    values, limited_method = 1 - INDICES / 1e4, LANCZOS._replace(max_steps=5)
    with pytest.raises(StalledError):
        compute_leading_eigenpairs(ReflectedOperator(values), 3, CONTRACT, limited_method)
    pairs = compute_leading_eigenpairs(
        operator := build_explicit_operator(values), 3, CONTRACT, limited_method
    )
    assert pairs.method.startswith("Lanczos, then")
    assert_leading(pairs, operator, values, 3)


def test_count_rule_reuses_krylov_basis():
    def count_above_threshold(values):
        count = int((values > 0.0501).sum())
        return count if count < len(values) else 2 * count

    values = 1 / (1 + np.arange(3000))
    growing, fixed = ReflectedOperator(values), ReflectedOperator(values)
    pairs = compute_leading_eigenpairs(growing, CountRule(2, count_above_threshold, 3000), CONTRACT)
    compute_leading_eigenpairs(fixed, 32, CONTRACT)
    assert growing.product_count <= 1.25 * fixed.product_count
    assert_leading(pairs, growing, values, 19)
