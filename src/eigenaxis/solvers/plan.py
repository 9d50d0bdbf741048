"""The planner: a pure function from a job's metadata and resources to an ordered list of plans.

It alone chooses the route, the arithmetic and the eigenvalue method, using the model in `costs`.
"""

from dataclasses import dataclass, replace

from eigenaxis.backends.block import Arithmetic
from eigenaxis.backends.dispatch import AVX2_THROUGHPUT, Throughput
from eigenaxis.errors import Keyword, OptionError, TooLargeError, format_byte_size
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, Method
from eigenaxis.solvers.costs import CostEstimate, CostModel, SpectrumEstimate
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import FLOAT32, SourceMetadata

# Tall data with at most this many columns takes the covariance route without cost estimation.
_MAX_NARROW_COLUMNS = 48

# A probe takes about 0.5 ms, so it is skipped for jobs with fewer multiply-adds than this.
_MIN_PROBE_FLOPS = 3e8

# The same limit on a GPU, where a probe takes about 1 ms.
_MIN_DEVICE_PROBE_FLOPS = 1e11

_INEXACT_ARITHMETICS = (Arithmetic.PLANES, Arithmetic.QUANTIZED, Arithmetic.SINGLE)


@dataclass(frozen=True)
class Plan:
    """A route, an arithmetic and an eigenvalue method, with their estimated time and memory."""

    route: str
    arithmetic: Arithmetic
    method: Method
    reason: str
    seconds: float = 0.0
    bytes: float = 0.0

    @property
    def is_guaranteed(self) -> bool:
        """Whether the plan meets the accuracy contract for any spectrum."""
        return self.route != "krylov" and self.arithmetic not in _INEXACT_ARITHMETICS

    def __str__(self) -> str:
        is_inexact = self.arithmetic in _INEXACT_ARITHMETICS
        return f"the {self.route} route" + (f" with {self.arithmetic!s} sums" if is_inexact else "")


_NARROW_PLANS = (
    Plan(
        "covariance",
        Arithmetic.DOUBLE,
        Method(DIVIDE_AND_CONQUER),
        "there are few columns, so their covariance matrix costs least",
    ),
)


def is_narrow(metadata: SourceMetadata, options: Options) -> bool:
    """Return whether the data has so few columns that the plan is independent of the machine."""
    row_count = metadata.row_count or metadata.estimated_row_count or metadata.column_count
    return (
        metadata.column_count <= min(_MAX_NARROW_COLUMNS, 4 * row_count)
        and options.solver == "auto"
    )


def choose_probe_size(metadata: SourceMetadata) -> int:
    """Return the number of rows to sample for a `SpectrumEstimate`, or 0 to skip the probe."""
    row_count = metadata.row_count or metadata.estimated_row_count or 0
    column_count = metadata.column_count
    size = min(row_count, column_count)
    flops = size * (row_count * column_count + 4 * size * size)  # to form and factorize a matrix
    min_flops = _MIN_DEVICE_PROBE_FLOPS if metadata.device else _MIN_PROBE_FLOPS
    if metadata.density is not None or metadata.read_seconds or flops < min_flops:
        return 0
    # For a small matrix, only float32 sums can be faster than exact ones.
    if size <= (_MAX_NARROW_COLUMNS if metadata.precision == FLOAT32 else 4 * _MAX_NARROW_COLUMNS):
        return 0
    # The probe's cost is quadratic in the sample size, and must stay a small fraction of the job's.
    return int(min(40 * (flops / min_flops) ** 0.25, 192, row_count))


def select_plans(
    metadata: SourceMetadata,
    options: Options,
    memory_limit: float,
    thread_count: int,
    speeds: Throughput = AVX2_THROUGHPUT,
    probe: SpectrumEstimate | None = None,
) -> tuple[Plan, ...]:
    """Return the fastest plan within ``memory_limit`` bytes and, if it can fail, a fallback.

    Raises
    ------
    TooLargeError
        If no plan fits in memory.
    """
    if is_narrow(metadata, options):
        return _NARROW_PLANS
    model_class = CostModel
    if metadata.device:
        from eigenaxis.solvers.gpu_costs import DeviceCostModel as model_class
    cost_model = model_class.from_metadata(metadata, options, thread_count, speeds, probe)
    plans = _list_candidates(cost_model, options.solver)
    feasible = sorted(
        (plan for plan in plans if plan.bytes <= memory_limit), key=lambda plan: plan.seconds
    )
    if not feasible:
        raise TooLargeError(
            f"{cost_model.component_count:,} components of {cost_model.row_count:,} rows by "
            f"{cost_model.column_count:,} columns need about "
            f"{format_byte_size(min(plan.bytes for plan in plans))} of memory, and this process "
            f"may use {format_byte_size(memory_limit)}{' of the GPU' if metadata.device else ''}. "
            f"Ask for fewer components{', or fit on the CPU' if metadata.device else ''}."
        )
    best = feasible[0]
    if best.is_guaranteed:
        return (best,)
    fallback = next((plan for plan in feasible if plan.is_guaranteed), None)
    if fallback is None:
        if options.n_components == "mle" and options.solver == "auto":
            raise _build_mle_error(cost_model, memory_limit)
        return (best,)
    # A plan fails when the spectrum estimate is wrong, so the fallback must not rely on float32.
    exact_method = fallback.method._replace(in_float32=False)
    return _add_fallback_budget(cost_model, best, fallback), replace(fallback, method=exact_method)


def _build_mle_error(cost_model: CostModel, memory_limit: float) -> TooLargeError:
    """Return the error for ``"mle"`` when only the Krylov route fits in memory."""
    size = min(cost_model.row_count, cost_model.column_count)
    return TooLargeError(
        Keyword("n_components", "mle"),
        f" may need all {size:,} variances, from a {size:,}×{size:,} matrix whose factorisation "
        f"does not fit in {format_byte_size(memory_limit)} of memory. Pass a count, such as ",
        Keyword("n_components", min(50, size)),
        ".",
    )


def _list_candidates(cost_model: CostModel, solver: str) -> list[Plan]:
    """Return a plan for each allowed route, in each arithmetic expected to meet the contract."""
    metadata, plans = cost_model.metadata, []
    has_column_access = metadata.supports_column_blocks or metadata.can_materialize
    if solver == "gram" and not has_column_access:
        raise OptionError(
            "This data cannot be read by columns. Pass ", Keyword("solver", "auto"), "."
        )

    def add_plan(
        route: str, arithmetic: Arithmetic, estimate: CostEstimate | None, reason: str
    ) -> None:
        if estimate is not None:
            reason = reason if solver == "auto" else "it was asked for"
            plans.append(Plan(route, arithmetic, estimate.method, reason, *estimate[1:]))

    # The larger matrix can be faster only if the dimensions are similar, or reading is slow.
    dimensions = {
        "covariance": (cost_model.column_count, "columns"),
        "gram": (cost_model.row_count, "rows"),
    }
    for route, (size, axis_name) in dimensions.items():
        is_long_dimension = size > 2 * min(cost_model.row_count, cost_model.column_count) and (
            route == "gram" or metadata.supports_column_blocks
        )
        if solver == route or (
            solver == "auto"
            and not is_long_dimension
            and (has_column_access or axis_name == "columns")
        ):
            reason = f"a {size:,}×{size:,} matrix of the {axis_name}' products costs least"
            for arithmetic in cost_model.list_arithmetics(route):
                add_plan(route, arithmetic, cost_model.estimate_explicit(route, arithmetic), reason)
    if solver == "krylov" or (solver == "auto" and not cost_model.is_small):
        reason = "iterating costs less than forming a matrix"
        add_plan("krylov", Arithmetic.DOUBLE, cost_model.estimate_krylov(), reason)
    return plans


def _add_fallback_budget(cost_model: CostModel, best: Plan, fallback: Plan) -> Plan:
    """Limit ``best`` so that it aborts once its remaining work costs more than ``fallback``."""
    method = best.method
    if best.route == "krylov":
        method = method._replace(max_steps=fallback.seconds / method.step_seconds)
    else:
        method = method._replace(
            max_projected_count=fallback.seconds / cost_model.projection_seconds
        )
    return replace(best, method=method)
