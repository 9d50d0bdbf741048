"""The random jobs' distribution, data and reference solutions."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, linalg, sparse

import eigenaxis as ea
from benchmarks.data import load_cached_array

Generator = np.random.Generator

OTHER_KINDS = ("sparse", "weighted", "scaled", "frame")


def _rotate_randomly(rng: Generator, table: np.ndarray) -> np.ndarray:
    """Multiply by a random orthogonal matrix, without forming it."""
    table = fft.dct(table, norm="ortho", overwrite_x=True)
    table *= rng.choice([-1.0, 1.0], table.shape[1])
    return table


def _generate_power_law(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    deviations = rng.permutation(np.arange(1, column_count + 1)) ** -rng.uniform(0.25, 1.25)
    return _rotate_randomly(rng, rng.standard_normal((row_count, column_count)) * deviations)


def _generate_spikes(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    rank = min(int(rng.integers(2, 13)), column_count // 2)
    sizes = rng.uniform(1, 3, rank) * 10 ** rng.uniform(-0.7, 0.5)
    signal = (
        rng.standard_normal((row_count, rank)) * sizes @ rng.standard_normal((rank, column_count))
    )
    return signal + rng.standard_normal((row_count, column_count))


def _generate_peaks(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    count, axis = int(rng.integers(6, 41)), np.linspace(0, 1, column_count)
    centres, widths = rng.random((count, 1)), rng.uniform(0.01, 0.12, (count, 1))
    table = rng.gamma(2.0, 0.5, (row_count, count)) @ np.exp(-(((axis - centres) / widths) ** 2))
    return table + 10 ** rng.uniform(-4, -1.5) * rng.standard_normal((row_count, column_count))


def _generate_rectified(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    inputs = int(rng.integers(16, 129))
    hidden = rng.standard_normal((row_count, inputs)) / np.arange(1, inputs + 1) ** 0.5
    return np.maximum(
        hidden @ rng.standard_normal((inputs, column_count)) + rng.normal(size=column_count), 0
    )


def _generate_mixed_units(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    decades = rng.uniform(1, 3)
    table = _generate_spikes(rng, row_count, column_count) + rng.uniform(0, 10, column_count)
    return table * 10 ** rng.uniform(-decades, decades, column_count)


SPECTRA = {
    "power law": _generate_power_law,
    "spikes": _generate_spikes,
    "smooth peaks": _generate_peaks,
    "rectified": _generate_rectified,
    "mixed units": _generate_mixed_units,
}


class Job(NamedTuple):
    seed: tuple[int, ...]
    row_count: int
    column_count: int
    dtype: str
    n_components: int | float | None
    spectrum: str
    kind: str = "dense"

    def __str__(self) -> str:
        kind = "" if self.kind == "dense" else f" {self.kind}"
        table = f"{self.row_count}×{self.column_count} {self.dtype}{kind}"
        return f"{table}, {self.spectrum}, {self.n_components or 'all'}"

    def generate_table(self) -> tuple[Any, np.ndarray | None]:
        """Return the data and its weights, if it has any."""
        rng = np.random.default_rng(self.seed)
        table = SPECTRA[self.spectrum](rng, self.row_count, self.column_count)
        if self.kind == "sparse":
            column_densities = np.minimum(
                10 ** rng.uniform(-2, -1) * rng.lognormal(0, 1, self.column_count), 1
            )
            table = sparse.csr_matrix(table * (rng.random(table.shape) < column_densities))
        elif self.spectrum in ("power law", "spikes"):
            table += (
                table[:100].std() * rng.choice([0.0, 1.0, 5.0]) * rng.normal(size=self.column_count)
            )
        table = table.astype(self.dtype, copy=False)
        if self.kind == "frame":
            import pandas as pd

            table = pd.DataFrame(
                table, columns=[f"x{index}" for index in range(self.column_count)], copy=True
            )
        return table, rng.uniform(0.5, 3, self.row_count) if self.kind == "weighted" else None


def draw_jobs(seed: int, count: int, use_other_kinds: bool = False) -> list[Job]:
    """Return jobs of 100 to 400,000 rows and 10 to 20,000 columns, with 2e5 to 3e7 elements."""
    rng, jobs = np.random.default_rng([seed, use_other_kinds]), []
    while len(jobs) < count:
        row_count, column_count = map(
            int, np.exp(rng.uniform(np.log([100, 10]), np.log([4e5, 2e4])))
        )
        if not 2e5 <= row_count * column_count <= 3e7:
            continue
        kind = OTHER_KINDS[len(jobs) % len(OTHER_KINDS)] if use_other_kinds else "dense"
        rank = min(row_count, column_count)
        choices = [2, 10, 20, 50, max(rank // 4, 1), 0.8, 0.95, None]
        # scikit-learn takes only a count for sparse data.
        requested = choices[rng.integers(5 if kind == "sparse" else len(choices))]
        requested = min(requested, rank - 1) if isinstance(requested, int) else requested
        dtype, spectrum = (
            str(rng.choice(candidates)) for candidates in (["float32", "float64"], [*SPECTRA])
        )
        jobs.append(
            Job(
                (seed, use_other_kinds, len(jobs)),
                row_count,
                column_count,
                dtype,
                requested,
                spectrum,
                kind,
            )
        )
    return jobs


def _standardize(job: Job, table: Any, weights: np.ndarray | None) -> np.ndarray:
    """Return Z in float64, where ZᵀZ is the covariance matrix."""
    matrix = table.toarray() if sparse.issparse(table) else table
    matrix = np.array(matrix, np.float64)
    weights = np.ones(len(matrix)) if weights is None else weights
    for _ in range(2):
        matrix -= weights @ matrix / weights.sum()
    matrix *= np.sqrt(weights / (weights.sum() - 1))[:, None]
    if job.kind == "scaled":
        matrix /= np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
    return matrix


class ReferenceSolution(NamedTuple):
    """The variances by LAPACK's SVD in float64, and the threshold below which they may be null."""

    variances: np.ndarray
    null_threshold: float

    @classmethod
    def compute(cls, job: Job, table: Any, weights: np.ndarray | None) -> ReferenceSolution:
        def build() -> np.ndarray:
            matrix = _standardize(job, table, weights)
            max_column_variance = np.einsum("ij,ij->j", matrix, matrix).max()
            return np.append(
                linalg.svdvals(matrix if job.row_count >= job.column_count else matrix.T) ** 2,
                max_column_variance,
            )

        *variances, max_column_variance = load_cached_array(
            f"random-{job.seed}-{job}".replace(" ", ""), build
        )
        epsilon = float(np.finfo(job.dtype).eps)
        return cls(
            np.array(variances),
            max((50 * epsilon) ** 2 * max_column_variance, 2e-28 * variances[0]),
        )

    def measure_error(self, variances: np.ndarray) -> float:
        """Return a peer's largest relative error, over the variances that cannot be null."""
        exact = self.variances[: len(variances)]
        errors = (
            np.abs(variances - exact)[exact > self.null_threshold]
            / exact[exact > self.null_threshold]
        )
        return float(np.nan_to_num(errors, nan=math.inf).max())

    def check_model(
        self, model: ea.Model, job: Job, table: Any, weights: np.ndarray | None
    ) -> None:
        """Assert that ``model`` meets the contract, and `variance_errors` bounds its errors."""
        exact, max_eigenvalue = self.variances[: model.n_components], self.variances[0]
        epsilon, is_float32 = float(np.finfo(job.dtype).eps), job.dtype == "float32"
        relative, orthogonal = (1e-5, 1e-5) if is_float32 else (1e-9, 1e-12)
        variances, basis = model.variances.astype(float), model.components.T.astype(float)
        # The SVD's own error: a few ε of the largest singular value.
        reference_error = (
            32 * 2.2e-16 * (np.sqrt(max_eigenvalue * exact) + 2.2e-16 * max_eigenvalue)
        )
        errors = np.abs(variances - exact) - reference_error
        error_limits = relative * exact + 50 * epsilon * np.sqrt(max_eigenvalue * exact)
        if is_float32:
            error_limits = np.where(
                variances > 0, np.minimum(error_limits, 1e-3 * exact), self.null_threshold
            )
        matrix = _standardize(job, table, weights)
        residuals = matrix.T @ (matrix @ basis) - basis * variances
        checks = {
            "variances": errors <= error_limits,
            "variance_errors": errors <= model.certificate.variance_errors,
            "residuals": np.linalg.norm(residuals, axis=0)
            <= 10 * relative * exact + 50 * epsilon * max_eigenvalue,
            "orthogonality": np.abs(basis.T @ basis - np.eye(len(exact))) <= orthogonal,
        }
        if isinstance(job.n_components, float):
            cumulative_ratios = np.append(0, np.cumsum(exact)) / self.variances.sum()
            checks["count"] = np.array(
                cumulative_ratios[-2] - relative
                <= job.n_components
                <= cumulative_ratios[-1] + relative
            )
        failed = [name for name, passed in checks.items() if not passed.all()]
        if failed:
            raise AssertionError(f"{job} breaks the contract: {', '.join(failed)}")
