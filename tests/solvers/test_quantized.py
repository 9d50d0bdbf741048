"""Fits from a quantized matrix meet the contract, and their error bounds include its noise."""

import numpy as np
import pytest
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis.backends import jit
from eigenaxis.backends.block import Arithmetic
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, Method
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.plan import Plan
from eigenaxis.solvers.routes import PlanExecutor
from eigenaxis.sources import DEFAULT_SELECTION, open_source

pytestmark = pytest.mark.skipif(
    not jit.get_tuned_vector_bytes(), reason="this CPU has no 16-bit kernel"
)

ROW_COUNT, COLUMN_COUNT, COMPONENT_COUNT = 6000, 70, 8
DECAY = np.arange(1, COLUMN_COUNT + 1) ** -0.5


def generate_with_spikes(rng):
    # Each row group has an outlier, which puts the rest of its column below one quantization step.
    table = generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY)
    table[:, 0] = table[:, 1] * 1e-5
    table[::128, 0] = 3
    return table


GENERATORS = {
    "decay": lambda r: generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY),
    "noise": lambda r: r.standard_normal((ROW_COUNT, COLUMN_COUNT)),
    "offset": lambda r: generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY) + 1e4,
    "ties": lambda r: generate_with_spectrum(
        ROW_COUNT, COLUMN_COUNT, np.repeat([3, 2, 1, 0.5, 0.1], [3, 3, 4, 2, 58])
    ),
    "repeated rows": lambda r: np.tile(
        generate_with_spectrum(125, COLUMN_COUNT, DECAY), (ROW_COUNT // 125, 1)
    ),
    "copied columns": lambda r: np.tile(generate_with_spectrum(ROW_COUNT, 35, DECAY[:35]), 2),
    "two values": lambda r: np.where(
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY) > 0.1, 0.7, -0.1
    ),
    "heavy tails": lambda r: r.standard_t(2, (ROW_COUNT, COLUMN_COUNT)),
    "units": lambda r: (
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY) * np.logspace(0, -12, COLUMN_COUNT)
    ),
    "constant column": lambda r: (
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY) * (np.arange(COLUMN_COUNT) != 5)
        + 0.1
    ),
    "spiked": generate_with_spikes,
}


def solve_and_verify(table, route="covariance", weights=None, **options):
    """Return the quantized solution, after asserting that its bounds cover the true errors."""
    source = open_source(table, type(DEFAULT_SELECTION)(weights=weights))
    plan = Plan(route, Arithmetic.QUANTIZED, Method(DIVIDE_AND_CONQUER), "")
    solution = PlanExecutor(source, Options(COMPONENT_COUNT, **options), 0).execute(plan)
    pairs, scaling = solution.eigenpairs, solution.problem.scaling
    rows = (table - scaling.centre.high - scaling.centre.low) * scaling.factors
    rows *= 1 if weights is None else np.sqrt(weights)[:, None]
    exact = np.linalg.eigvalsh(rows.T @ rows if route == "covariance" else rows @ rows.T)[::-1]
    residuals = rows.T @ (rows @ pairs.vectors) - pairs.vectors * pairs.values
    assert solution.problem.contract.count_converged(pairs) == COMPONENT_COUNT
    assert (np.abs(pairs.values - exact[:COMPONENT_COUNT]) <= pairs.errors).all()
    assert (np.linalg.norm(residuals, axis=0) <= pairs.residuals + 1e-14 * exact[0]).all()
    return solution


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("kind", GENERATORS)
def test_error_bounds_cover_true_errors(kind, dtype):
    table = GENERATORS[kind](np.random.default_rng(3)).astype(dtype)
    assert solve_and_verify(table)
    assert solve_and_verify(table.T, "gram")


@pytest.mark.parametrize("kind", GENERATORS)
def test_uncorrected_error_bounds_cover_true_errors(kind):
    table = GENERATORS[kind](np.random.default_rng(3))
    assert solve_and_verify(table, tol=3e-3).passes == 2


@pytest.mark.parametrize("options", [{"scale": True}, {"center": False}, {}])
@pytest.mark.parametrize("route", ["covariance", "gram"])
def test_quantized_matrix_applies_weights_and_options(route, options):
    table = generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY) + 0.1
    table = table.T if route == "gram" else table
    weights = np.random.default_rng(0).integers(0, 4, len(table)).astype(float)
    assert solve_and_verify(table, route, weights, **options)


@pytest.mark.parametrize(
    "table",
    [
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, [1, 1, 1]),
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, 0.1 ** np.arange(12.0)),
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, np.ones(COLUMN_COUNT)),
        generate_with_spectrum(ROW_COUNT, COLUMN_COUNT, DECAY) + 1e14,
    ],
    ids=["low rank", "steep", "all tied", "huge offset"],
)
def test_variances_below_quantization_noise_raise(table):
    with pytest.raises(ea.AccuracyError, match="too coarse"):
        solve_and_verify(table)
