"""Survey weights, which give a row's relative importance and not its frequency.

They are rescaled to sum to Kish's effective sample size, (Σw)² / Σw². Later steps can then treat
them as frequency weights, and no result depends on their original scale. With ``ddof=1`` the
covariance is the unbiased estimate of R's ``cov.wt`` and of NumPy's ``aweights``.
"""

import math

import numpy as np

from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import DataError
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import Source, get_block_weights
from eigenaxis.sources.views import drop_incomplete_rows


def compute_kish_factor(source: Source, options: Options) -> float:
    """Return the factor that makes the fitted rows' weights sum to Kish's effective sample size."""
    rows = drop_incomplete_rows(source) if options.missing == "drop" else source
    total, l2_norm = rows.reduce(
        _compute_weight_norms, lambda a, b: (a[0] + b[0], math.hypot(a[1], b[1]))
    )
    if not total:
        raise DataError("All the weights are zero. At least two rows need a positive weight.")
    effective_size = (total / l2_norm) ** 2
    if effective_size < 2 * (1 - 1e-12):
        raise DataError(
            f"The weights are so uneven that the effective sample size is {effective_size:.3g}, "
            "and PCA needs at least 2. Check the largest weight."
        )
    return effective_size / total


def compute_squared_weights(weights: Array, is_survey: bool) -> Array:
    """Return each row's term in Σw². A frequency weight c is c rows of weight 1, so it gives c."""
    return np.square(weights) if is_survey else weights


def _compute_weight_norms(block: Block) -> tuple[float, float]:
    """Return the L1 and L2 norms of a block's weights, without overflow in the squares."""
    weights = get_block_weights(block)
    largest = float(weights.max()) or 1.0
    return float(weights.sum()), largest * float(np.linalg.norm(weights / largest))
