"""Random GPU jobs: their distribution, data and reference solutions, all on the device."""

import math
from typing import Any, NamedTuple

import numpy as np

import eigenaxis as ea

SPECTRA = ("power law", "spikes", "smooth peaks", "rectified", "mixed units")

# Rows are generated and checked in chunks of this many elements.
_CHUNK_ELEMENTS = 1 << 26


class Job(NamedTuple):
    row_count: int
    column_count: int
    dtype: str
    n_components: int | float | None
    spectrum: str = "power law"
    seed: int = 0

    def __str__(self) -> str:
        table = f"{self.row_count}×{self.column_count} {self.dtype}"
        return f"{table}, {self.spectrum}, {self.n_components or 'all'}"


def draw_jobs(seed: int, count: int) -> list[Job]:
    """Return jobs of 1e6 to 2e9 elements, with both sides log-uniform and the shorter to 8,192."""
    rng, jobs = np.random.default_rng(seed), []
    while len(jobs) < count:
        row_count, column_count = map(
            int, np.exp(rng.uniform(np.log([500, 16]), np.log([2e7, 2e5])))
        )
        rank = min(row_count, column_count)
        if not (1e6 <= row_count * column_count <= 2e9 and rank <= 8192):
            continue
        requested = [2, 10, 20, 50, max(rank // 4, 1), 0.8, 0.95, None][rng.integers(8)]
        requested = min(requested, rank - 1) if isinstance(requested, int) else requested
        dtype = str(rng.choice(["float32", "float32", "float16", "bfloat16", "float64"]))
        spectrum = str(rng.choice(SPECTRA))
        jobs.append(
            Job(row_count, column_count, dtype, requested, spectrum, int(rng.integers(1 << 31)))
        )
    return jobs


def generate_table(job: Job, device: str) -> Any:
    """Return a tensor with one of the spectra of the CPU's random jobs."""
    import torch

    rng = np.random.default_rng(job.seed)
    generator, column_count = torch.Generator(device).manual_seed(job.seed), job.column_count
    options = {"generator": generator, "device": device, "dtype": torch.float32}

    def draw_normal(*shape: int) -> Any:
        return torch.randn(shape, **options)

    def draw_uniform(*shape: int) -> Any:
        return torch.rand(shape, **options)

    # Each spectrum is draw_factors(rows) @ loadings + noise, then perhaps rectified or rescaled.
    draw_factors, noise, units = draw_normal, 0.0, 1.0
    offset = draw_normal(column_count) * float(rng.choice([0.0, 1.0, 5.0]))
    if job.spectrum == "power law":
        rank = min(job.row_count, column_count)
        sizes = torch.arange(1, rank + 1, device=device) ** -rng.uniform(0.25, 1.25)
        loadings = sizes[:, None] * torch.linalg.qr(draw_normal(column_count, rank))[0].T
        offset *= sizes.norm() / math.sqrt(column_count)
    elif job.spectrum == "smooth peaks":
        rank, axis = int(rng.integers(6, 41)), torch.linspace(0, 1, column_count, device=device)
        widths = 0.01 + 0.11 * draw_uniform(rank, 1)
        loadings = torch.exp(-(((axis - draw_uniform(rank, 1)) / widths) ** 2))
        draw_factors, noise, offset = draw_uniform, 10 ** rng.uniform(-4, -1.5), 0.0
    elif job.spectrum == "rectified":
        rank = int(rng.integers(16, 129))
        sizes = torch.arange(1, rank + 1, device=device) ** -0.5
        loadings, offset = (
            sizes[:, None] * draw_normal(rank, column_count),
            draw_normal(column_count),
        )
    else:
        rank = min(int(rng.integers(2, 13)), column_count // 2)
        sizes = (1 + 2 * draw_uniform(rank, 1)) * 10 ** rng.uniform(-0.7, 0.5)
        loadings, noise = sizes * draw_normal(rank, column_count), 1.0
        if job.spectrum == "mixed units":
            units = 10 ** (rng.uniform(1, 2.5) * (2 * draw_uniform(column_count) - 1))

    table = torch.empty(
        (job.row_count, column_count), dtype=getattr(torch, job.dtype), device=device
    )
    for chunk in _split_rows(table):
        values = draw_factors(len(chunk), rank) @ loadings + offset
        if noise:
            values += noise * draw_normal(len(chunk), column_count)
        chunk[...] = values.relu() if job.spectrum == "rectified" else values * units
    return table


def _split_rows(table: Any) -> Any:
    return table.split(max(_CHUNK_ELEMENTS // table.shape[1], 1))


class ReferenceSolution(NamedTuple):
    """Eigenvalues of the smaller of the scatter and Gram matrices in float64, to about 1e-14·λ₁."""

    variances: np.ndarray
    mean: Any

    @classmethod
    def from_table(cls, table: Any) -> ReferenceSolution:
        import torch

        row_count, column_count = table.shape
        mean = sum(chunk.double().sum(0) for chunk in _split_rows(table)) / row_count
        if row_count >= column_count:
            chunks = (chunk - mean for chunk in _split_rows(table))
        else:
            chunks = (
                chunk - chunk.double().mean(1, keepdim=True) for chunk in _split_rows(table.T)
            )
        gram = sum(chunk.T @ chunk for chunk in chunks) / (row_count - 1)
        return cls(torch.linalg.eigvalsh(gram).flip(0).clamp_min(0).numpy(force=True), mean)

    def measure_error(self, variances: Any) -> float:
        """Return the largest relative error of the variances that are not null."""
        exact = self.variances[: len(variances)]
        is_nonnull = exact > 1e-11 * exact[0]
        errors = (
            np.abs(variances.double().numpy(force=True) - exact)[is_nonnull] / exact[is_nonnull]
        )
        return float(np.nan_to_num(errors, nan=math.inf).max())

    def list_violations(self, model: ea.Model, table: Any) -> list[str]:
        """Return the parts of the accuracy contract that a model breaks."""
        import torch

        basis = torch.as_tensor(model.components, device=table.device).double().T
        variances = model.deviations**2
        exact, max_eigenvalue = self.variances[: len(variances)], self.variances[0]
        epsilon = float(np.finfo(model.precision).eps)
        relative, orthogonal = (1e-5, 1e-5) if epsilon > 1e-10 else (1e-9, 1e-12)
        errors = np.abs(variances - exact) - 1e-13 * max_eigenvalue
        chunks = (chunk - self.mean for chunk in _split_rows(table))
        product = sum(chunk.T @ (chunk @ basis) for chunk in chunks) / (len(table) - 1)
        residuals = product - basis * torch.tensor(variances, device=table.device)
        overlaps = basis.T @ basis - torch.eye(len(exact), device=table.device)
        checks = {
            "variances": errors
            <= relative * exact + 50 * epsilon * np.sqrt(max_eigenvalue * exact),
            "variance_errors": errors <= model.certificate.variance_errors,
            "residuals": residuals.norm(dim=0).numpy(force=True)
            <= 10 * relative * exact + 50 * epsilon * max_eigenvalue,
            "orthogonality": overlaps.abs().max() <= orthogonal,
        }
        return [name for name, passed in checks.items() if not passed.all()]
