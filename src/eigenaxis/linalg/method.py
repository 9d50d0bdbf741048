"""Cost models of the eigenvalue methods, in approximate seconds on a small modern CPU.

Only the ratios of the costs matter. They use constants and no run-time measurement, so the same
job always selects the same method and gives bitwise identical results.
"""

import math
from typing import NamedTuple

from eigenaxis.backends.dispatch import Throughput

DIVIDE_AND_CONQUER, TRIDIAGONAL, LANCZOS = "divide and conquer", "tridiagonal", "Lanczos"
SUBSPACE = "subspace iteration"

# Up to this size `eigh` takes microseconds, less than importing SciPy for the tridiagonal method.
_MAX_EIGH_ONLY_SIZE = 48

MAX_STEP_FACTOR = 200
"""Without a fallback, Lanczos may take this multiple of its expected number of steps."""

# Python overhead of one Lanczos step, independent of its size.
_STEP_OVERHEAD_SECONDS = 1.5e-4


class Method(NamedTuple):
    """An eigenvalue method, with its estimated cost and its iteration limits."""

    name: str
    seconds: float = 0.0
    in_float32: bool = False
    """For the tridiagonal method: whether the reduction is in float32."""
    block_size: int = 0
    """For Lanczos: the number of vectors in a product."""
    step_seconds: float = 0.0
    """The cost of a product with its orthogonalisation. It sets how often convergence is tested."""
    max_steps: float = 0.0
    """An iterative solver raises `StalledError` once it expects to need more steps than this."""
    max_projected_count: float = math.inf
    """Refinement stops if it would have to project the data onto more directions than this."""
    on_device: bool = False
    """Whether a matrix that is on a device is solved there, and not sent to the host."""


def choose_direct_method(
    size: int, count: int, throughput: Throughput, in_float32: bool = False
) -> Method:
    """Return the cheaper factorisation for the leading ``count`` pairs: full or tridiagonal."""
    full = Method(DIVIDE_AND_CONQUER, estimate_eigh_seconds(size, throughput))
    if size <= _MAX_EIGH_ONLY_SIZE:
        return full
    # Reduction takes 4n³/3 operations, half of them memory-bound. Back-transforming takes 2n² each.
    operations = (2.3 if throughput.is_jit else 3.3) * size * (0.55 if in_float32 else 1)
    reduction_seconds = size**2 * (2e-9 + operations / throughput.flops)
    vector_seconds = (
        count * size * (throughput.tridiagonal_element_seconds + 2 * size / throughput.flops)
    )
    tridiagonal = Method(TRIDIAGONAL, 1.7e-4 + reduction_seconds + vector_seconds, in_float32)
    return tridiagonal if tridiagonal.seconds < full.seconds else full


def estimate_eigh_seconds(size: float, throughput: Throughput) -> float:
    """Return the time of a full eigendecomposition of a dense symmetric matrix."""
    return size**2 * (4e-8 + 9 * size / throughput.flops)


def choose_matrix_method(
    size: int,
    count: int,
    throughput: Throughput,
    relative_gap: float | None = None,
    digits: float = 8.0,
) -> Method:
    """Return the cheapest method for an explicit matrix: direct, or Lanczos with a step limit.

    See `estimate_lanczos_steps` for ``relative_gap`` and ``digits``.
    """
    direct = choose_direct_method(size, count, throughput)
    if direct.seconds < 8 * _STEP_OVERHEAD_SECONDS:
        return direct
    product_seconds = throughput.estimate_dense_product_time(size * size, 8)
    iterative = plan_lanczos(size, count, 8, product_seconds, throughput, relative_gap, digits)
    if iterative.seconds > direct.seconds:
        return direct
    return iterative._replace(max_steps=direct.seconds / iterative.step_seconds)


def plan_lanczos(
    size: int,
    count: int,
    block_size: int,
    product_seconds: float,
    throughput: Throughput,
    relative_gap: float | None = None,
    digits: float = 8.0,
) -> Method:
    """Return the block Lanczos method and its cost, given the time of one block product."""
    step_count = estimate_lanczos_steps(count, block_size, relative_gap, digits)
    basis_size = choose_basis_size(count, block_size)
    mean_basis_size = min(step_count * block_size / 2, 0.7 * basis_size)
    step_seconds = (
        product_seconds
        + 2 * throughput.estimate_dense_product_time(size * mean_basis_size, block_size)
        + _STEP_OVERHEAD_SECONDS
    )
    test_count = 2 + step_count * block_size / basis_size
    test_seconds = estimate_eigh_seconds(min(step_count * block_size, basis_size), throughput)
    seconds = step_count * step_seconds + test_count * test_seconds
    return Method(LANCZOS, seconds, False, block_size, step_seconds, MAX_STEP_FACTOR * step_count)


def estimate_lanczos_steps(
    count: int, block_size: int, relative_gap: float | None, digits: float
) -> float:
    """Return the number of block products that reduce the residuals by a factor of 10**digits.

    ``relative_gap`` is λₖ / λₖ₊ᵦ − 1 for block size b. Each step gains arccosh(1 + 2·gap) by the
    Kaniel–Paige–Saad bound. The default assumes that the eigenvalues decay like 1/i.
    """
    relative_gap = block_size / count if relative_gap is None else relative_gap
    return 1 + 1.5 * count / block_size + digits * math.log(10) / math.acosh(1 + 2 * relative_gap)


def choose_subspace_width(count: int) -> int:
    """Return the block size of subspace iteration. Oversampling widens the effective eigengap."""
    return 16 * math.ceil((count + max(count // 2, 20)) / 16)


def choose_basis_size(count: int, block_size: int) -> int:
    """Return the Lanczos restart size. More saves products; less saves orthogonalisation."""
    return block_size * (3 * count // block_size + 16)
