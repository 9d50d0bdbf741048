"""Compute the leading eigenpairs of a source: select a plan, execute it, fall back if it fails."""

from numpy.linalg import LinAlgError

from eigenaxis.backends.dispatch import get_throughput
from eigenaxis.backends.namespace import use_device
from eigenaxis.errors import AccuracyError, DataError, Keyword
from eigenaxis.runtime import limits, threads
from eigenaxis.solvers.costs import SpectrumEstimate
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.plan import Plan, choose_probe_size, is_narrow, select_plans
from eigenaxis.solvers.problem import Solution
from eigenaxis.solvers.routes import PlanExecutor
from eigenaxis.solvers.spectrum import resolve_fixed_count
from eigenaxis.solvers.streaming import StreamAccumulator, solve_moments
from eigenaxis.sources.base import Source, SourceMetadata


def solve(
    source: Source, options: Options, seed: int = 0, previous: Solution | None = None
) -> Solution:
    """Solve by the fastest route that meets the accuracy contract. ``seed`` is for Lanczos.

    ``previous`` is a solution for the same rows and options, apart from ``n_components``. If the
    plan needs the same covariance matrix or eigendecomposition, they are reused.
    """
    source = source.with_measured_metadata()
    metadata = source.known_metadata
    require_columns(metadata)
    if metadata.row_count == 0:
        raise DataError("The data has no rows.")
    if metadata.row_count != 1:
        resolve_fixed_count(options.n_components, metadata.row_count, metadata.column_count)
    if not metadata.is_rereadable:
        stream = StreamAccumulator(metadata.column_count, metadata.precision, options)
        return solve_stream(stream.with_source(source, metadata.precision, options))

    executor, failures = PlanExecutor(source, options, seed, previous), []
    with threads.limit_blas_for_columns(metadata.column_count), use_device(metadata.device):
        for plan in _build_plans(executor.source, options):
            try:
                solution = executor.execute(plan)
            except (AccuracyError, LinAlgError) as error:
                failures.append(f"on {plan}, {error}")
            else:
                solution.reason = "; ".join(failures) or solution.reason
                return solution
    raise AccuracyError(
        f"No route could meet the accuracy contract: {'; '.join(failures)}. "
        "Ask for fewer components, or loosen the contract with ",
        Keyword("tol"),
        ".",
    )


def solve_stream(stream: StreamAccumulator) -> Solution:
    """Solve for the rows accumulated so far. ``stream`` can still accept more rows."""
    rows = stream.get_buffered_source()
    if rows is None:
        return solve_moments(stream.to_moments(), stream.options, stream.precision)
    solution = solve(rows, stream.options)
    solution.passes = 1
    return solution


def require_columns(metadata: SourceMetadata) -> None:
    if not metadata.column_count:
        raise DataError(
            f"The data has no numeric columns: 0 feature(s) (shape=({metadata.row_count or 'n'}, "
            "0)) while a minimum of 1 is required."
        )


def _build_plans(source: Source, options: Options) -> tuple[Plan, ...]:
    """Return the plans to try, given this machine's resources and, for a large job, a probe."""
    metadata = source.known_metadata
    if is_narrow(metadata, options):
        return select_plans(metadata, options, 0.0, 1)
    row_count = metadata.row_count or metadata.estimated_row_count or metadata.column_count
    sample_size = choose_probe_size(metadata)
    probe = (
        SpectrumEstimate.from_source(source, row_count, sample_size, bool(options.scale))
        if sample_size
        else None
    )
    if metadata.device:
        return select_plans(
            metadata, options, 0.8 * metadata.device.get_total_bytes(), 1, probe=probe
        )
    rates = get_throughput(row_count * metadata.column_count * (metadata.density or 1))
    return select_plans(
        metadata, options, 0.8 * limits.get_memory_limit(), threads.get_thread_count(), rates, probe
    )
