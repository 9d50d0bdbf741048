"""The preprocessing pipeline: a sequence of steps followed by column selection, and its fit.

Each step is written once, against a small set of operations that is implemented for dense arrays,
sparse arrays and ONNX graphs, so a model and its ONNX export use the same formula.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from eigenaxis.backends import create_block
from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.errors import DataError, Keyword, MissingValueError
from eigenaxis.preprocessing import (
    AddNode,
    Preprocessor,
    PreprocessorState,
    preprocess_source,
    replace_values,
    require_column_count,
)
from eigenaxis.preprocessing.imputation import (
    build_half_min_filler,
    compute_column_statistics,
    impute_source,
)
from eigenaxis.preprocessing.steps import Normalize, Step, format_steps, parse_steps
from eigenaxis.solvers import require_columns
from eigenaxis.solvers.moments import ScatterMoments, compute_moments
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import Source, get_block_weights
from eigenaxis.sources.views import drop_incomplete_rows

# Elements per chunk. Larger chunks exceed the cache, and smaller ones add Python overhead.
_CHUNK_ELEMENTS = 1 << 16


class DenseOperations:
    """For a two-dimensional array in a block's library and on its device."""

    def __init__(self, block: Block) -> None:
        xp = self.xp = block.xp
        self.log, self.log1p, self.sqrt = xp.log, xp.log1p, xp.sqrt
        self.create_constant = block.to_device

    def sum_rows(self, values: NativeArray) -> NativeArray:
        """Return each row's sum, in a shape that broadcasts against ``values``."""
        return self.xp.sum(values, axis=1, keepdims=True)

    def concatenate_columns(self, arrays: list[NativeArray]) -> NativeArray:
        return self.xp.concat(arrays, axis=1)


class SparseOperations:
    """For the stored entries of a CSR array. It supports only steps that preserve sparsity."""

    xp, log1p, sqrt = np, np.log1p, np.sqrt

    def __init__(self, indptr: Array) -> None:
        lengths = np.diff(indptr)
        self.starts, self.lengths = indptr[:-1][lengths > 0], lengths[lengths > 0]

    def sum_rows(self, values: Array) -> Array:
        return np.repeat(np.add.reduceat(values, self.starts), self.lengths)


@dataclass(frozen=True)
class GraphTensor:
    """A value in an ONNX graph. Arithmetic on it adds nodes."""

    add_node: AddNode
    name: str

    def apply(self, operator: str, *others: Any, **attributes: Any) -> GraphTensor:
        """Add an ONNX ``operator`` node with this tensor as first input, and return its output."""
        inputs = (other.name if isinstance(other, GraphTensor) else other for other in others)
        return GraphTensor(self.add_node, self.add_node(operator, self.name, *inputs, **attributes))

    def __add__(self, other: Any) -> GraphTensor:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> GraphTensor:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> GraphTensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> GraphTensor:
        return self.apply("Div", other)

    def __matmul__(self, other: Any) -> GraphTensor:
        return self.apply("MatMul", other)

    def __getitem__(self, key: tuple[slice, slice]) -> GraphTensor:
        columns = key[1]
        return self.apply("Slice", *np.array([[columns.start], [columns.stop], [1]], np.int64))


class GraphOperations:
    """For a `GraphTensor` of float64 rows."""

    def __init__(self, add_node: AddNode) -> None:
        self.add_node = add_node

    def log(self, values: GraphTensor) -> GraphTensor:
        return values.apply("Log")

    def log1p(self, values: GraphTensor) -> GraphTensor:
        # ONNX has no Log1p. The second term compensates for the rounding error of 1 + x.
        rounded = values + 1.0
        return self.log(rounded) + (values - (rounded - 1.0)) / rounded

    def sqrt(self, values: GraphTensor) -> GraphTensor:
        return values.apply("Sqrt")

    def sum_rows(self, values: GraphTensor) -> GraphTensor:
        return values.apply("ReduceSum", np.array([1], np.int64), keepdims=1)

    def concatenate_columns(self, arrays: list[GraphTensor]) -> GraphTensor:
        return arrays[0].apply("Concat", *arrays[1:], axis=1)

    def create_constant(self, array: Array) -> GraphTensor:
        return GraphTensor(self.add_node, self.add_node("Identity", array))


@dataclass(frozen=True, eq=False)
class Pipeline(Preprocessor):
    """The row transform of ``preprocess=`` and ``top=``, computed in float64."""

    input_names: Names | None
    """The names of the input columns."""
    input_count: int
    steps: tuple[Step, ...]
    selected_columns: Array | None = None
    """Indices of the fitted columns in increasing order, or None for all columns."""
    fill_values: Array | None = None
    """Each column's replacement for missing values before the first step, for ``"half-min"``."""

    @property
    def input_features(self) -> Names | None:
        return self.input_names

    @property
    def n_inputs(self) -> int:
        return self.input_count

    @cached_property
    def features(self) -> Names | None:
        """The fitted columns' names. Selected columns that have no names are named by index."""
        if self.selected_columns is None:
            return self.input_names
        return tuple(
            self.input_names[index] if self.input_names else index
            for index in self.selected_columns.tolist()
        )

    @property
    def preserves_sparsity(self) -> bool:
        return all(step.preserves_sparsity for step in self.steps)

    def apply(self, source: Source, missing: str) -> Source:
        require_column_count(source, self.input_count)
        column_count = (
            self.input_count if self.selected_columns is None else len(self.selected_columns)
        )
        density = source.metadata.density if self.preserves_sparsity else None
        return preprocess_source(
            source, partial(self._transform_block, missing), self.features, column_count, density
        )

    def add_to_graph(self, add_node: AddNode, input_name: str) -> str:
        values, ops = GraphTensor(add_node, input_name), GraphOperations(add_node)
        for step in self.steps:
            values = step(ops, values, self.input_count)
        if self.selected_columns is not None:
            values = values.apply("Gather", self.selected_columns.astype(np.int64), axis=1)
        return values.name

    def encode_state(self) -> PreprocessorState:
        entry = {"kind": "steps", "inputs": self.input_names, "n_inputs": self.input_count}
        arrays = {"kept": self.selected_columns, "fill": self.fill_values}
        return entry, {name: array for name, array in arrays.items() if array is not None}

    @classmethod
    def decode_state(
        cls, state: PreprocessorState, options: Options, features: Names | None
    ) -> Self:
        entry, arrays = state
        steps = parse_steps(options.preprocess) if options.preprocess else ()
        selected_columns, fill_values = arrays.get("kept"), arrays.get("fill")
        return cls(entry["inputs"], entry["n_inputs"], steps, selected_columns, fill_values)

    def _transform_block(self, missing: str, block: Block) -> Block:
        rows = block
        if self.fill_values is not None and missing not in ("error", "drop"):
            rows = _fill_missing(block, self.fill_values)
        with np.errstate(all="ignore"):
            if rows.is_compressed and self.preserves_sparsity and rows.integer_offset is None:
                values = self._transform_sparse(rows, missing)
            else:
                chunks = [
                    self._transform_dense(chunk, missing)
                    for chunk in rows.iter_chunks(_CHUNK_ELEMENTS)
                ]
                values = chunks[0] if len(chunks) == 1 else block.xp.concat(chunks)
        return replace_values(block, values, self.features)

    def _transform_dense(self, block: Block, missing: str) -> NativeArray:
        values, is_valid = self._apply_steps(DenseOperations(block), _to_float64(block))
        if not is_valid:
            self._raise_first_error(block, missing)
        if self.selected_columns is None:
            return values
        return block.xp.take(values, block.to_device(self.selected_columns), axis=1)

    def _transform_sparse(self, block: Block, missing: str) -> Any:
        import scipy.sparse as sp

        rows = block.values
        ops = SparseOperations(rows.indptr)
        values, is_valid = self._apply_steps(ops, rows.data.astype(np.float64, copy=False))
        has_empty_row = len(ops.starts) < rows.shape[0]
        if not is_valid or (has_empty_row and any(step.needs_complete_rows for step in self.steps)):
            for chunk in block.iter_chunks():
                self._raise_first_error(chunk, missing)
        result = sp.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)
        if self.selected_columns is not None:
            result = result[:, self.selected_columns]
        result.has_canonical_format = True
        return result

    def _apply_steps(self, ops: Any, values: NativeArray) -> tuple[NativeArray, bool]:
        """Return the transformed values, and whether all were within every step's domain."""
        xp, is_valid = ops.xp, True
        for step in self.steps:
            is_invalid = step.find_invalid(values)
            values = step(ops, values, self.input_count)
            is_valid &= is_invalid is None or not bool(xp.any(is_invalid))
            is_valid &= not step.needs_complete_rows or bool(xp.isfinite(xp.sum(values)))
        return values, is_valid

    def _raise_first_error(self, block: Block, missing: str) -> None:
        """Repeat the steps, and raise `DataError` at the first invalid element or row, if any."""
        values = block.to_host(_to_float64(block))
        ops = DenseOperations(create_block(values))
        is_missing = np.isnan(values)
        # An entirely missing row stays missing, and is handled by the model's ``missing`` option.
        is_partly_missing = is_missing & ~is_missing.all(axis=1, keepdims=True)
        if np.isinf(values).any():
            block.require_finite(allow_missing=True)
        for step_index, step in enumerate(self.steps):
            suffix = f" after {format_steps(self.steps[:step_index])}" if step_index else ""
            is_invalid = step.find_invalid(values)
            if is_invalid is not None and is_invalid.any():
                raise DataError(
                    f"{self._format_location(block, is_invalid)}: the value is "
                    f"{values[is_invalid][0]:.6g}{suffix}, and {step.name} needs "
                    f"{step.domain_message}"
                )
            if step.needs_complete_rows and is_partly_missing.any() and missing != "drop":
                raise MissingValueError(
                    f"{self._format_location(block, is_partly_missing)}: the value is missing, and "
                    f"{step.name} needs complete rows. Fill it in, or fit with ",
                    Keyword("missing", "drop"),
                    " or ",
                    Keyword("missing", "half-min"),
                    ".",
                )
            values = step(ops, values, self.input_count)
            is_failed = ~(np.isfinite(values).all(axis=1) | is_missing.any(axis=1))
            if is_failed.any():
                raise DataError(
                    f"{block.locate_row(int(is_failed.argmax()))} "
                    f"{step.row_error_message}{suffix}, so {step.name} has no result for it. "
                    "Remove the row."
                )

    def _format_location(self, block: Block, mask: Array) -> str:
        row, column = divmod(int(mask.argmax()), self.input_count)
        name = f'"{self.input_names[column]}"' if self.input_names else column
        return f"{block.locate_row(row)}, column {name}"


def fit_pipeline(source: Source, options: Options) -> tuple[Pipeline, Source]:
    """Fit a `Pipeline`. Return it with ``source``, cached if a single pass was not enough.

    Half minima, the median row total and the column selection each need additional passes.
    """
    metadata, missing = source.metadata, options.missing
    require_columns(metadata)
    steps = parse_steps(options.preprocess) if options.preprocess else ()
    selects_columns = options.top is not None and options.top < metadata.column_count
    if not metadata.is_rereadable and (
        selects_columns or missing == "half-min" or Normalize() in steps
    ):
        source = source.with_cache()

    pipeline = Pipeline(metadata.features, metadata.column_count, ())
    if missing == "half-min":
        pipeline = replace(pipeline, fill_values=build_half_min_filler(source).high)
    for step in steps:
        if step == Normalize():
            step = Normalize(_compute_median_total(pipeline.apply(source, missing)))
        pipeline = replace(pipeline, steps=(*pipeline.steps, step))
    if selects_columns:
        spreads = _compute_column_spreads(pipeline.apply(source, missing), missing)
        selected = np.sort(np.argsort(-spreads, kind="stable")[: options.top])
        pipeline = replace(pipeline, selected_columns=selected)
    return pipeline, source


def _compute_median_total(source: Source) -> float:
    """Return the weighted median of the totals of the rows that can be normalised."""
    totals, weights = np.concatenate([np.empty((2, 0)), *source.map(_compute_row_totals)], axis=1)
    usable = np.flatnonzero((totals > 0) & (totals < np.inf) & (weights > 0))
    if not usable.size:
        return 1.0
    order = usable[np.argsort(totals[usable])]
    cumulative = np.cumsum(weights[order])
    middle = [np.searchsorted(cumulative, cumulative[-1] / 2, side) for side in ("left", "right")]
    return float(totals[order[middle]].mean())


def _compute_row_totals(block: Block) -> Array:
    """Return a 2×n array of the row sums and the row weights."""
    with np.errstate(all="ignore"):
        totals = block.to_host(block.project(None, np.ones((block.shape[1], 1)), None))[:, 0]
    return np.stack([totals, get_block_weights(block)])


def _compute_column_spreads(source: Source, missing: str) -> Array:
    """Return values proportional to the columns' standard deviations over the fitted rows."""
    try:
        return _compute_centred_norms(drop_incomplete_rows(source) if missing == "drop" else source)
    except MissingValueError:
        if missing == "error":
            raise
    # A mean-imputed value adds nothing to the sum of squares, so divide by the observed weight.
    statistics = compute_column_statistics(source)
    return _compute_centred_norms(impute_source(source, statistics.build_mean_filler())) / np.sqrt(
        statistics.observed_weights
    )


def _compute_centred_norms(source: Source) -> Array:
    moments = source.reduce(partial(compute_moments, full=False), ScatterMoments.merge)
    if not moments.weight:
        raise DataError("All the weights are zero. At least two rows need a positive weight.")
    return np.sqrt(moments.sums_of_squares) / (
        1.0 if moments.scale_factors is None else moments.scale_factors
    )


def _fill_missing(block: Block, fill_values: Array) -> Block:
    """Fill a block's missing values. An entirely missing row stays NaN, and gets no scores."""
    filled, missing_counts = block.fill_missing(fill_values)
    is_empty = missing_counts == block.shape[1]
    if block.is_compressed or not is_empty.any():
        return filled
    nan_offsets = block.to_device(np.where(is_empty, np.nan, 0.0)[:, None])
    return replace_values(block, _to_float64(filled) + nan_offsets, block.features)


def _to_float64(block: Block) -> NativeArray:
    """Return a block's values, including any integer offset, as a dense float64 array."""
    return block.shift_and_scale(None if block.integer_offset is None else -block.integer_offset)
