"""Genotype calls packed four to a byte, as in a PLINK file, and the block that computes on them.

Each operation unpacks one tile at a time, so a block may be far larger than memory. Each term of a
scatter or Gram matrix uses the cheapest suitable arithmetic: integer, sparse, quantized or float64.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends import create_block, jit
from eigenaxis.backends.block import (
    CHUNK_ELEMENTS,
    Arithmetic,
    Array,
    Block,
    Gram,
    QuantizedMatrix,
    Sums,
    bound_summation_error,
)
from eigenaxis.backends.dense import BLAS_BLOCK_TERMS, SCATTER_TERMS

DOSAGES = np.array([2.0, np.nan, 1.0, 0.0])
"""The dosage (count of the counted allele) for each two-bit PLINK code."""

_CODES = (np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3
_FLOAT_TABLE = DOSAGES[_CODES]
_INT8_TABLE = np.nan_to_num(_FLOAT_TABLE, nan=-1).astype(np.int8).view(np.uint32).ravel()

# Maps a byte to the one that counts the other allele, by swapping the codes 0 and 3.
_FLIP_TABLE = (np.array([3, 1, 2, 0])[_CODES] << np.arange(0, 8, 2)).sum(axis=1).astype(np.uint8)

# The low bit of each code. As a byte, it encodes four missing calls.
_LOW_BITS = 0x55

# Bytes per read. More need more memory, and fewer need more system calls.
_READ_BYTES = 1 << 20

type VariantReader = Callable[[int, int], Array]
"""Returns the packed calls of the variants in [start, stop), one variant per row."""

# Variants per update of a Gram matrix. More exceed the cache, and fewer need more updates.
_GRAM_BATCH_VARIANTS = 768

# Rows of a result that are updated at a time, which avoids a full-size temporary.
_PANEL_SIZE = 256

# Above this ratio of missing calls, their sparse correction costs more than int8 saves.
_MAX_INTEGER_MISSING_RATIO = 0.01

# A variant is rare if its minor allele frequency is below the first value, and the fraction of its
# calls that differ from the most common is at most the second. Sparse products are then faster.
_MAX_RARE_FREQUENCY, _MAX_RARE_DENSITY = 0.015, 0.08

# Nonzeros per sparse product. More need more memory, and fewer need more Gram matrix updates.
_SPARSE_BATCH_NONZEROS = 1 << 21

# Elements and minimum variants per tile. More exceed the cache, and fewer add Python overhead.
_TILE_ELEMENTS, _MIN_TILE_VARIANTS = 1 << 20, 128

# A row selection of up to this many elements is unpacked into a dense block.
_MAX_UNPACKED_ELEMENTS = 1 << 22


def unpack_calls(packed: Array, fill_values: Array) -> Array:
    """Return ``packed`` as float64 dosages, with ``fill_values[i]`` for missing calls in row i."""
    quads = _FLOAT_TABLE.take(packed.ravel(), axis=0)
    missing_bytes = np.flatnonzero((packed & ~(packed >> 1) & _LOW_BITS) != 0)
    dosages = quads[missing_bytes]
    quads[missing_bytes] = np.where(
        np.isnan(dosages), fill_values[missing_bytes // packed.shape[1], None], dosages
    )
    return quads.reshape(len(packed), -1)


@dataclass(frozen=True, eq=False)
class PackedGenotypes:
    """A lazy samples × variants matrix of two-bit genotype calls. Slicing reads no data."""

    read: VariantReader
    stride: int
    """Bytes in a row that ``read`` returns."""
    samples: range
    variant_indices: Array
    """For each column, a distinct variant index for ``read``, or -1 if all calls are missing."""
    is_flipped: Array
    """For each column, whether the other allele is counted."""
    fill_values: Array
    """For each column, the value that replaces a missing call. It may be NaN."""

    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.samples), len(self.variant_indices)

    def __getitem__(self, key: tuple[slice, slice | Array]) -> PackedGenotypes:
        rows, columns = key
        return PackedGenotypes(
            self.read,
            self.stride,
            self.samples[rows],
            self.variant_indices[columns],
            self.is_flipped[columns],
            self.fill_values[columns],
        )

    def load_into_memory(self) -> PackedGenotypes:
        """Read the packed calls once, and return an equal matrix that holds them in memory."""
        skipped = self.samples.start % 4
        return self._wrap_packed(self._read_packed(), range(skipped, skipped + len(self.samples)))

    def take_samples(self, indices: Array) -> PackedGenotypes:
        """Return the rows at ``indices``, repacked in memory."""
        packed = np.empty((self.shape[1], -(-len(indices) // 4)), np.uint8)
        positions = np.resize(indices, 4 * packed.shape[1]) + self.samples.start % 4
        shifts = (2 * (positions % 4)).astype(np.uint8)
        for columns, panel in self.iter_column_panels(
            _READ_BYTES // max(self.stride, len(positions)) + 1
        ):
            codes = (panel._read_packed()[:, positions // 4] >> shifts) & 3
            packed[columns] = sum(codes[:, slot::4] << 2 * slot for slot in range(4))
        return self._wrap_packed(packed, range(len(indices)))

    def _wrap_packed(self, packed: Array, samples: range) -> PackedGenotypes:
        variant_indices, is_flipped = np.arange(len(packed)), np.zeros(len(packed), bool)
        read = partial(_read_from_memory, packed)
        return PackedGenotypes(
            read, packed.shape[1], samples, variant_indices, is_flipped, self.fill_values
        )

    def iter_column_panels(self, panel_columns: int) -> Iterator[tuple[slice, PackedGenotypes]]:
        """Yield the slice and the submatrix of each panel of ``panel_columns`` columns."""
        for start in range(0, self.shape[1], panel_columns):
            columns = slice(start, start + panel_columns)
            yield columns, self[:, columns]

    def to_float64(self) -> Array:
        """Return the dosages as float64, with the missing calls filled."""
        unpack = unpack_calls
        if self.shape[0] * self.shape[1] >= jit.MIN_JIT_ELEMENTS and jit.is_enabled():
            from eigenaxis.methods.genotypes import unpack_kernel

            unpack = jit.with_fallback(unpack_calls)(unpack_kernel.unpack_calls_jit)
        return self._to_matrix(unpack(self._read_packed(), self.fill_values))

    def to_int8(self) -> Array:
        """Return the dosages as int8, with -1 for a missing call."""
        return self._to_matrix(_INT8_TABLE.take(self._read_packed()).view(np.int8))

    def count_codes(self) -> Array:
        """Return how many samples have each of the four codes, as 4 × columns."""
        row_count, column_count = self.shape
        # A popcount of 64-bit words is eight times as fast as of bytes. Other samples are masked.
        skipped = self.samples.start % 4
        word_count = -(-(skipped + row_count) // 32)
        bits = np.zeros(64 * word_count, bool)
        bits[2 * skipped : 2 * (skipped + row_count) : 2] = True
        mask = np.packbits(bits, bitorder="little").view("<u8")
        counts = np.empty((4, column_count), np.int64)
        for columns, panel in self.iter_column_panels(_READ_BYTES // (32 * word_count) + 1):
            packed = panel._read_packed().view("<u8")
            low, high = packed & mask, (packed >> 1) & mask
            for code, code_bits in ((1, low), (2, high), (3, low & high)):
                counts[code, columns] = np.bitwise_count(code_bits).sum(axis=1, dtype=np.uint32)
        counts[1:3] -= counts[3]
        counts[0] = row_count - counts[1:].sum(axis=0)
        return counts

    def _to_matrix(self, elements: Array) -> Array:
        skipped = self.samples.start % 4
        return elements.reshape(self.shape[1], -1)[:, skipped : skipped + self.shape[0]].T

    def _read_packed(self) -> Array:
        """Read this matrix's packed calls: one row per variant, padded to 64-bit words."""
        span = slice(self.samples.start // 4, -(-self.samples.stop // 4))
        length = span.stop - span.start
        packed = np.zeros((self.shape[1], length + -length % 8), np.uint8)
        packed[self.variant_indices < 0] = _LOW_BITS
        # Read variants in file order, and coalesce nearby ones into one read.
        order = np.flatnonzero(self.variant_indices >= 0)
        order = order[np.argsort(self.variant_indices[order], kind="stable")]
        variant_indices, position = self.variant_indices[order], 0
        while position < len(order):
            first_variant = int(variant_indices[position])
            last_variant = first_variant + _READ_BYTES // self.stride
            end = int(np.searchsorted(variant_indices, last_variant, side="right"))
            segment = self.read(first_variant, int(variant_indices[end - 1]) + 1)
            is_contiguous = len(segment) == end - position
            rows = slice(None) if is_contiguous else variant_indices[position:end] - first_variant
            packed[order[position:end], :length] = segment[rows, span]
            position = end
        if self.is_flipped.any():
            packed[self.is_flipped] = _FLIP_TABLE.take(packed[self.is_flipped])
        return packed


def compute_genotype_gram(genotypes: PackedGenotypes, origin: Array, factors: Array) -> Gram:
    """Return YYᵀ for Y = (genotypes − origin) · factors, in float64."""
    row_count = genotypes.shape[0]
    rare, common = _split_by_frequency(genotypes)
    matrix = np.zeros((row_count, row_count))
    for span, batch in genotypes[:, common].iter_column_panels(_GRAM_BATCH_VARIANTS):
        dosages = batch.to_float64()
        dosages -= origin[common[span]]
        dosages *= factors[common[span]]
        for panel, lower in _iter_lower_panels(row_count):
            matrix[panel, lower] += dosages[panel] @ dosages[lower].T
    term_count = _add_rare_variants(matrix, genotypes, rare, origin, factors)
    _mirror_panels(matrix)
    return Gram(
        matrix,
        bound_summation_error(BLAS_BLOCK_TERMS + len(common) // BLAS_BLOCK_TERMS + term_count),
    )


def _compute_exact_gram(
    genotypes: PackedGenotypes, origin: Array, factors: Array, seed: int
) -> QuantizedMatrix:
    return QuantizedMatrix(
        compute_genotype_gram(genotypes, origin, factors).matrix, np.zeros(genotypes.shape[0])
    )


@jit.with_fallback(_compute_exact_gram)
def compute_quantized_gram(
    genotypes: PackedGenotypes, origin: Array, factors: Array, seed: int
) -> QuantizedMatrix:
    """Return the Gram matrix with common variants in 16 bits, or exactly if the CPU cannot.

    Rare variants are not quantized: a standardized rare allele is large, and would increase the
    step size for the other values of its sample.
    """
    from eigenaxis.backends.jit.quantized import accumulate_quantized_scatter
    from eigenaxis.backends.jit.tile import Instruction, LazyMatrix

    if not Instruction.QUANTIZED.is_available:
        return _compute_exact_gram(genotypes, origin, factors, seed)
    rare, common = _split_by_frequency(genotypes)
    chunks = (
        LazyMatrix.from_array(batch.to_float64(), origin[common[span]], factors[common[span]]).T
        for span, batch in genotypes[:, common].iter_column_panels(_GRAM_BATCH_VARIANTS)
    )
    result = accumulate_quantized_scatter(chunks, genotypes.shape[0], seed)
    if _add_rare_variants(result.matrix, genotypes, rare, origin, factors):
        _mirror_panels(result.matrix)
    return result


def _split_by_frequency(genotypes: PackedGenotypes) -> tuple[Array, Array]:
    """Return the indices of the rare variants, and those of the common variants."""
    rare = np.abs(genotypes.fill_values - 1) > 1 - 2 * _MAX_RARE_FREQUENCY
    if rare.any():
        modal_counts = genotypes[:, np.flatnonzero(rare)].count_codes().max(axis=0)
        rare[rare] = modal_counts >= (1 - _MAX_RARE_DENSITY) * genotypes.shape[0]
    return np.flatnonzero(rare), np.flatnonzero(~rare)


def _add_rare_variants(
    matrix: Array, genotypes: PackedGenotypes, rare: Array, origin: Array, factors: Array
) -> int:
    """Add the ``rare`` variants' term of the Gram matrix to the lower triangle of ``matrix``.

    Their dosages minus the major homozygote u form a sparse S. With d = u − origin and F the
    factors, the term is SF²Sᵀ + h1ᵀ + 1hᵀ, where h = SF²d + dᵀF²d / 2. Return the number of terms
    in the longest sum.
    """
    term_count = 0
    major_dosages = 2 * np.rint(genotypes.fill_values / 2)
    for columns, entries in _iter_sparse_batches(genotypes, rare, major_dosages):
        entries.data *= np.repeat(factors[columns], np.diff(entries.indptr))
        offsets = (major_dosages - origin)[columns] * factors[columns]
        by_samples = entries.T.tocsr()
        half_correction = by_samples @ offsets + offsets @ offsets / 2
        for panel, lower in _iter_lower_panels(len(matrix)):
            matrix[panel, lower] += (by_samples[panel] @ entries[:, lower]).toarray()
            matrix[panel, lower] += half_correction[panel, None] + half_correction[lower]
        term_count += int(np.diff(by_samples.indptr).max()) + 4
    return term_count


def _iter_sparse_batches(
    genotypes: PackedGenotypes, selected: Array, major_dosages: Array
) -> Iterator[tuple[Array, Any]]:
    """Yield batches of ``selected`` indices, with dosages − ``major_dosages`` as CSR by variant."""
    chunks, start, nonzero_count = [], 0, 0
    for span, batch in genotypes[:, selected].iter_column_panels(_GRAM_BATCH_VARIANTS):
        import scipy.sparse as sp

        dosages, batch_major = batch.to_int8().T, major_dosages[selected[span]]
        variants, samples = np.divmod(
            np.flatnonzero(dosages != batch_major.astype(np.int8)[:, None]), dosages.shape[1]
        )
        minor_dosages = dosages[variants, samples]
        values = (
            np.where(minor_dosages < 0, batch.fill_values[variants], minor_dosages)
            - batch_major[variants]
        )
        chunks.append(sp.csr_array((values, (variants, samples)), shape=dosages.shape))
        nonzero_count += len(values)
        if nonzero_count >= _SPARSE_BATCH_NONZEROS or span.stop >= len(selected):
            yield selected[start : span.stop], sp.vstack(chunks, format="csr")
            chunks, start, nonzero_count = [], span.stop, 0


def _iter_lower_panels(size: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of panels that cover a lower triangle."""
    for start in range(0, size, _PANEL_SIZE):
        yield slice(start, start + _PANEL_SIZE), slice(min(start + _PANEL_SIZE, size))


def _mirror_panels(matrix: Array) -> None:
    """Copy the panels of the lower triangle to the upper triangle."""
    for panel, _ in _iter_lower_panels(len(matrix)):
        matrix[: panel.start, panel] = matrix[panel, : panel.start].T


def iter_partial_sums(
    genotypes: PackedGenotypes, origin: Array, weights: Array | None
) -> Iterator[Sums]:
    """Yield partial `Sums` about ``origin`` that add up to those of in-memory ``genotypes``."""
    sums = _compute_int8_sums(genotypes, origin) if weights is None else None
    if sums:
        yield sums
        return
    for start in range(0, genotypes.shape[0], SCATTER_TERMS):
        rows = slice(start, start + SCATTER_TERMS)
        block = create_block(
            genotypes[rows, :].to_float64(), None if weights is None else weights[rows]
        )
        yield block.compute_sums(origin, None, True, Arithmetic.DOUBLE)


def _compute_int8_sums(genotypes: PackedGenotypes, origin: Array) -> Sums | None:
    """Return the sums from the exact int8 kernels, or None if too many calls are missing.

    Write rows − origin as B + E, where B has the rounded fill value for each missing call, and the
    sparse E has the fractional remainder. The scatter is then BᵀB + EᵀB + BᵀE + EᵀE.
    """
    dosages, rounded_fill = genotypes.to_int8(), np.rint(genotypes.fill_values)
    row_count, column_count = dosages.shape
    columns, rows = np.divmod(np.flatnonzero(dosages.T < 0), row_count)
    if len(rows) > _MAX_INTEGER_MISSING_RATIO * dosages.size:
        return None
    dosages[rows, columns] = rounded_fill[columns]
    sums = create_block(dosages).compute_sums(origin, None, True, Arithmetic.INT8)
    if not rows.size:
        return sums

    import scipy.sparse as sp

    indicator = sp.csr_array(
        (np.ones(len(rows), np.int32), (columns, rows)), shape=(column_count, row_count)
    )
    fractions = genotypes.fill_values - rounded_fill
    counts = np.bincount(columns, minlength=column_count)
    # E = M · fractions, for the missing-value indicator M. Products with M are exact in integers.
    cross = np.empty((column_count, column_count))
    for start in range(0, column_count, _PANEL_SIZE):
        panel = slice(start, start + _PANEL_SIZE)
        cross[:, panel] = indicator @ np.ascontiguousarray(dosages[:, panel], np.int32)
    cross -= np.outer(counts, origin)
    joint_counts = (indicator @ indicator.T).tocoo()
    cross[joint_counts.row, joint_counts.col] += joint_counts.data * fractions[joint_counts.col] / 2
    cross *= fractions[:, None]
    first_moment, second_moment, rounding_error, arithmetic = sums
    second_moment += cross
    second_moment += cross.T
    return Sums(
        first_moment + counts * fractions,
        second_moment,
        rounding_error + bound_summation_error(4),
        arithmetic,
    )


class PackedBlock(Block):
    """A block of `PackedGenotypes` with finite fill values, so that every element is finite."""

    __slots__ = ()

    def estimate_origin(self, sample_size: int) -> Array:
        # The fill values are a reference's means, which are exact for a constant variant.
        return np.rint(self.values.fill_values)

    def shift_and_scale(self, origin: Array | None = None, factors: Array | None = None) -> Array:
        rows = self.values.to_float64()
        if origin is not None:
            rows -= origin
        if factors is not None:
            rows *= factors
        return rows

    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        origin = self._resolve_origin(origin)
        if full:
            sums = self._compute_scatter(origin)
        elif self.weights is None:
            sums = self._compute_sums_from_counts(origin)
        else:
            sums = self._compute_weighted_sums(origin)
        if factors is not None:
            first_moment, second_moment = sums[:2]
            first_moment *= factors
            second_moment *= factors
            second_moment *= factors[:, None] if full else factors
        return sums

    def _compute_sums_from_counts(self, origin: Array) -> Sums:
        counts = self.values.count_codes()
        deltas = (
            np.where(np.isnan(DOSAGES)[:, None], self.values.fill_values, DOSAGES[:, None]) - origin
        )
        first_moment, squares = ((counts * deltas**power).sum(axis=0) for power in (1, 2))
        return Sums(first_moment, squares, bound_summation_error(4))

    def _compute_weighted_sums(self, origin: Array) -> Sums:
        assert self.weights is not None
        first_moment, squares, rounding_error = np.zeros_like(origin), np.zeros_like(origin), 0.0
        for rows, columns, tile in self._iter_tiles():
            tile.weights = self.weights[rows]
            sums = tile.compute_sums(origin[columns], None, False, Arithmetic.DOUBLE)
            first_moment[columns] += sums.first_moment
            squares[columns] += sums.second_moment
            rounding_error = max(rounding_error, sums.rounding_error)
        terms = self.shape[0] * _MIN_TILE_VARIANTS // _TILE_ELEMENTS
        return Sums(first_moment, squares, rounding_error + bound_summation_error(terms))

    def _compute_scatter(self, origin: Array) -> Sums:
        first_moment: Any = 0.0
        second_moment: Any = 0.0
        errors, widest = [], Arithmetic.INT8
        for rows, segment in self._iter_row_segments(
            max(4 * SCATTER_TERMS, _MAX_UNPACKED_ELEMENTS // self.shape[1])
        ):
            weights = None if self.weights is None else self.weights[rows]
            for sums in iter_partial_sums(segment, origin, weights):
                first_moment += sums.first_moment
                second_moment += sums.second_moment
                errors.append(sums.rounding_error)
                widest = max(widest, sums.arithmetic)
        return Sums(
            first_moment, second_moment, max(errors) + bound_summation_error(len(errors)), widest
        )

    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        return compute_genotype_gram(self.values, self._resolve_origin(origin), factors)

    def compute_quantized(
        self, origin: Array | None, factors: Array, gram: bool
    ) -> QuantizedMatrix:
        if gram:
            origin = self._resolve_origin(origin)
            return compute_quantized_gram(self.values, origin, factors, self.start)
        # int8 gives the scatter exactly, and faster than 16-bit quantization.
        return Block.compute_quantized(self, origin, factors, gram)

    def _resolve_origin(self, origin: Array | None) -> Array:
        return np.zeros(self.shape[1]) if origin is None else origin

    def fill_missing(self, fill_values: Array) -> tuple[Block, Array]:
        return self, np.zeros(self.shape[0], np.intp)

    def impute_missing(self, initial_fill: tuple[Block, Array], *_: Any, **__: Any) -> Block:
        return self

    def project(
        self, origin: Array | None, matrix: Array, bias: Array | None, dtype: DTypeLike = np.float64
    ) -> Array:
        scores = np.zeros((self.shape[0], matrix.shape[1]))
        for rows, columns, tile in self._iter_tiles():
            scores[rows] += tile.project(_slice_origin(origin, columns), matrix[columns], None)
        if bias is not None:
            scores -= bias
        return scores.astype(dtype, copy=False)

    def project_transposed(self, origin: Array | None, rows: Array) -> Array:
        product = np.zeros((self.shape[1], rows.shape[1]))
        for samples, columns, tile in self._iter_tiles():
            product[columns] += tile.project_transposed(
                _slice_origin(origin, columns), rows[samples]
            )
        return product

    def compute_residuals(
        self, origin: Array | None, mean_offset: Array, factors: Array, basis: Array
    ) -> Array:
        squared_norms = np.zeros(self.shape[0])
        for rows, columns, tile in self._iter_tiles():
            empty_basis = basis[columns, :0]
            squared_norms[rows] += tile.compute_residuals(
                _slice_origin(origin, columns), mean_offset[columns], factors[columns], empty_basis
            )
        return self.compute_residuals_from_norms(squared_norms, origin, mean_offset, factors, basis)

    def iter_nonfinite_elements(self) -> Iterator[tuple[Array, Array, Array]]:
        return iter(())

    def take_rows(self, selection: slice | Array) -> Any:
        return _unpack_if_small(Block.take_rows(self, selection))

    def iter_chunks(self, max_elements: int = CHUNK_ELEMENTS, min_rows: int = 1) -> Iterator[Any]:
        step = max(max_elements // self.shape[1], min_rows)
        if step * self.shape[1] > _MAX_UNPACKED_ELEMENTS:
            yield from Block.iter_chunks(self, max_elements, min_rows)
            return
        # Every chunk needs a few bytes of every variant, so read the file once for many chunks.
        for rows, segment in self._iter_row_segments(
            step * (32 * _MAX_UNPACKED_ELEMENTS // (step * self.shape[1]))
        ):
            loaded = replace(Block.take_rows(self, rows), values=segment)
            yield from map(_unpack_if_small, Block.iter_chunks(loaded, max_elements, min_rows))

    def _take(self, indices: Array, axis: int) -> PackedGenotypes:
        return self.values[:, indices] if axis else self.values.take_samples(indices)

    def _iter_row_segments(self, segment_rows: int) -> Iterator[tuple[slice, PackedGenotypes]]:
        """Yield the slice and the in-memory packed calls of each ``segment_rows`` rows."""
        for start in range(0, self.shape[0], segment_rows):
            rows = slice(start, start + segment_rows)
            yield rows, self.values[rows, :].load_into_memory()

    def _iter_tiles(self) -> Iterator[tuple[slice, slice, Block]]:
        """Yield the row slice, column slice and dense block of each tile, in file order."""
        row_count = self.shape[0]
        tile_columns = max(_TILE_ELEMENTS // row_count, _MIN_TILE_VARIANTS)
        step = _TILE_ELEMENTS // tile_columns
        for columns, panel in self.values.iter_column_panels(tile_columns):
            loaded = panel if row_count <= step else panel.load_into_memory()
            for start in range(0, row_count, step):
                rows = slice(start, start + step)
                yield rows, columns, create_block(loaded[rows, :].to_float64())


def _read_from_memory(packed: Array, start: int, stop: int) -> Array:
    return packed[start:stop]


def _slice_origin(origin: Array | None, columns: slice) -> Array | None:
    return None if origin is None else origin[columns]


def _unpack_if_small(block: Block) -> Block:
    if not isinstance(block, PackedBlock) or math.prod(block.shape) > _MAX_UNPACKED_ELEMENTS:
        return block
    fields = {"features": block.features, "labels": block.labels, "locate": block.locate}
    return create_block(
        block.shift_and_scale(),
        block.weights,
        block.start,
        integer_offset=block.integer_offset,
        **fields,
    )
