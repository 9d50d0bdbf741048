"""The samples × variants matrix of allele dosages in a PLINK 1 fileset.

`GenotypeSource` reads it, and `Alleles` aligns its variants and alleles with those of a reference.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends import create_block
from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.errors import DataError, Keyword, OptionError, format_count, format_names
from eigenaxis.io import Selection, TableInterpretation
from eigenaxis.io.options import File
from eigenaxis.methods.genotypes.packed import DOSAGES, PackedBlock, PackedGenotypes, VariantReader
from eigenaxis.methods.genotypes.plink import BedFile, find_excluded_codes, is_standard_code
from eigenaxis.model.serialization import Archive, read_fill_values, require_valid
from eigenaxis.preprocessing import AddNode, Preprocessor, PreprocessorState
from eigenaxis.preprocessing.pipeline import Pipeline
from eigenaxis.runtime import limits, threads
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import (
    MAX_COPY_ELEMENTS,
    Source,
    SourceMetadata,
    SourceView,
    map_loaders,
    validate_weights,
)
from eigenaxis.sources.views import shift_rows

# Packed bytes that are buffered while their samples are unpacked in small blocks. Each such segment
# of samples requires one read of the entire file.
_BUFFER_BYTES = 32 << 20

# Maximum elements in a packed block. Larger delays Ctrl-C, smaller needs more merges.
_MAX_PACKED_ELEMENTS = 1 << 31

_MISSING_ALLELE_CODES = ("0", ".")

_COMPLEMENTS = {"A": "T", "C": "G", "G": "C", "T": "A"} | {
    allele: allele for allele in _MISSING_ALLELE_CODES
}

# A file is on one strand if at most this fraction of its unambiguous variants is on the other. A
# larger value uses more A/T and C/G variants, of which about that fraction have swapped alleles.
_MAX_MINORITY_STRAND_FRACTION = 0.05

type _AllelePair = tuple[str, str]


def find_genotype_source(source: Source | None) -> GenotypeSource | None:
    """Return the `GenotypeSource` under any wrappers of ``source``, or None if there is none."""
    while source is not None and not isinstance(source, GenotypeSource):
        source = getattr(source, "inner", None)
    return source


class GenotypeSource(Source):
    """The calls of a PLINK file. A missing call is NaN until `align_variants` sets its fill value.

    Samples with no calls are excluded. ``sample_indices`` has the file indices of the remaining
    samples. ``fit`` becomes `SourceMetadata.custom_fit`.
    """

    restores_empty_rows = True

    def __init__(
        self, bed: BedFile, file: File, selection: Selection, fit: Callable[..., Any]
    ) -> None:
        self.bed, self.axis = bed, 0
        interpretation = TableInterpretation()
        variant_indices = _select_variants(bed, file.chr_set, selection, interpretation)
        calls = _create_calls(bed.read_variants, len(bed.sample_ids), variant_indices)
        self.sample_indices = _find_called_samples(bed, calls, interpretation)
        row_count = len(self.sample_indices)
        if row_count < len(bed.sample_ids):
            calls = _create_calls(
                partial(_read_subset, bed, self.sample_indices), row_count, variant_indices
            )
        self.calls = calls
        self.is_founder = bed.is_founder[self.sample_indices] | file.nonfounders
        self.weights, self.labels, labels = None, None, None
        if selection.weights is not None:
            self.weights = validate_weights(selection.weights, len(bed.sample_ids))[
                self.sample_indices
            ]
        features = tuple(map(bed.variants.names.__getitem__, variant_indices.tolist()))
        if selection.labels:
            import pyarrow as pa

            labels = pa.table({"FID": bed.family_ids, "IID": bed.sample_ids})
            interpretation.id_column = "FID" if selection.id == "FID" else "IID"
            interpretation.roles = {"FID": "label", "IID": "label", interpretation.id_column: "id"}
            if "FID" in selection.exclude:
                interpretation.roles["FID"], labels = "excluded", labels.select(["IID"])
            self.labels = labels.take(self.sample_indices)
        self.metadata = SourceMetadata(
            row_count,
            len(variant_indices),
            features=features,
            interpretation=interpretation,
            is_weighted=self.weights is not None,
            custom_fit=fit,
            is_packed=True,
            all_labels=labels,
        )

    def align_variants(
        self, features: Names, variant_indices: Array, is_flipped: Array, fill_values: Array
    ) -> Self:
        """Return a source of the given variants, with missing calls filled.

        The array arguments are the fields of the same names in `PackedGenotypes`.
        """
        source = copy.copy(self)
        source.calls = replace(
            self.calls,
            variant_indices=variant_indices,
            is_flipped=is_flipped,
            fill_values=fill_values,
        )
        source.metadata = replace(
            self.metadata,
            column_count=len(variant_indices),
            features=features,
            is_preprocessed=True,
            supports_column_blocks=True,
            can_materialize=False,
        )
        return source

    def to_column_blocks(self) -> Self:
        source = copy.copy(self)
        source.axis = 1
        return source

    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        return map_loaders(function, self.iter_block_loaders(allow_views))

    def iter_block_loaders(self, allow_views: bool) -> Iterator[Callable[[], Block]]:
        row_count, column_count = self.calls.shape
        if allow_views and self.metadata.is_preprocessed:
            element_count = row_count * column_count
            worker_count = threads.get_thread_count() if element_count > MAX_COPY_ELEMENTS else 1
            block_count = worker_count * -(-element_count // (_MAX_PACKED_ELEMENTS * worker_count))
            boundaries = np.linspace(0, self.calls.shape[self.axis], block_count + 1).astype(int)
            for start, stop in pairwise(np.unique(boundaries).tolist()):
                yield partial(self._load_block, PackedBlock, self._slice_calls(start, stop), start)
        elif self.axis:
            for columns, panel in self.calls.iter_column_panels(MAX_COPY_ELEMENTS // row_count + 1):
                yield partial(self._load_block, _unpack_block, panel, columns.start)
        else:
            block_rows = MAX_COPY_ELEMENTS // column_count + 1
            segment_rows = block_rows * max(4 * _BUFFER_BYTES // (column_count * block_rows), 1)
            for start in range(0, row_count, segment_rows):
                segment = self._slice_calls(start, start + segment_rows).load_into_memory()
                for row in range(0, segment.shape[0], block_rows):
                    calls = segment[row : row + block_rows, :]
                    yield partial(self._load_block, _unpack_block, calls, start + row)

    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        row_count, column_count = self.calls.shape[0], 1 if isinstance(names, str) else len(names)
        limits.require_memory(
            16.0 * row_count * column_count, "The result", "Pass fewer samples at a time."
        )
        return self.wrap_result(
            np.concatenate(list(self.map(function, allow_views=True)), dtype=dtype), names
        )

    def _slice_calls(self, start: int, stop: int) -> PackedGenotypes:
        return self.calls[:, start:stop] if self.axis else self.calls[start:stop, :]

    def _load_block(
        self, block_factory: Callable[..., Block], calls: PackedGenotypes, start: int
    ) -> Block:
        if self.axis:
            return block_factory(calls, None, start)
        rows = slice(start, start + calls.shape[0])
        weights = None if self.weights is None else self.weights[rows]
        labels = None if self.labels is None else self.labels[rows]
        return block_factory(calls, weights, start, features=self.metadata.features, labels=labels)


def _unpack_block(
    calls: PackedGenotypes, weights: Array | None, start: int, **fields: Any
) -> Block:
    return create_block(calls.to_float64(), weights, start, **fields)


def _create_calls(
    read: VariantReader, sample_count: int, variant_indices: Array
) -> PackedGenotypes:
    is_flipped = np.zeros(len(variant_indices), bool)
    fill_values = np.full(len(variant_indices), np.nan)
    return PackedGenotypes(
        read, -(-sample_count // 4), range(sample_count), variant_indices, is_flipped, fill_values
    )


def _read_subset(bed: BedFile, sample_indices: Array, start: int, stop: int) -> Array:
    """Like `BedFile.read_variants`, but repacked with only the samples at ``sample_indices``."""
    calls = _create_calls(bed.read_variants, len(bed.sample_ids), np.arange(start, stop))
    return calls.take_samples(sample_indices).read(0, stop - start)


def _find_called_samples(
    bed: BedFile, calls: PackedGenotypes, interpretation: TableInterpretation
) -> Array:
    """Return the indices of the samples with at least one call, and record the others as empty."""
    is_called = np.zeros(calls.shape[0], bool)
    for _, panel in calls.iter_column_panels(MAX_COPY_ELEMENTS // calls.shape[0] + 1):
        is_called |= (panel.to_int8() >= 0).any(axis=1)
        if is_called.all():
            break
    if not is_called.any():
        raise DataError(f'"{bed.path}" has no calls for the selected variants. Use another file.')
    if uncalled := np.flatnonzero(~is_called).tolist():
        interpretation.record_empty_rows(
            uncalled, f'sample "{bed.sample_ids[uncalled[0]]}", which has no calls'
        )
    return np.flatnonzero(is_called)


def _select_variants(
    bed: BedFile,
    chr_set: int | str | None,
    selection: Selection,
    interpretation: TableInterpretation,
) -> Array:
    """Return the file indices of the variants to fit. Requested ids not in the file are skipped."""
    variants = bed.variants
    for name in (selection.weight_column, selection.id, *selection.carry):
        if name not in (None, "FID", "IID"):
            raise OptionError(f'There is no column "{name}": a .fam file gives only FID and IID.')
    excluded = [name for name in selection.exclude if name not in ("FID", *selection.optional)]
    if selection.columns is None:
        variant_indices = _find_default_variants(bed, chr_set, interpretation)
    else:
        if chr_set is not None:  # named variants are all used, so the set is only validated
            find_excluded_codes(bed.path, variants.max_positions, chr_set)
        variant_indices = _locate_variants(bed, selection.columns, interpretation)
    variant_indices = variant_indices[
        ~np.isin(variant_indices, _locate_variants(bed, excluded, interpretation))
    ]
    if not variant_indices.size:
        raise DataError(
            f'"{bed.path}" has none of the variants that were requested. They are matched by the '
            f'ids in its .bim file, such as "{variants.names[0]}".'
        )
    return variant_indices


def _find_default_variants(
    bed: BedFile, chr_set: int | str | None, interpretation: TableInterpretation
) -> Array:
    """Return the indices of the variants that ``plink2 --pca`` uses, and note the others."""
    variants, codes = bed.variants, list(bed.variants.max_positions)
    excluded_codes = find_excluded_codes(bed.path, variants.max_positions, chr_set)
    is_excluded = np.array([code in excluded_codes for code in codes])[variants.chromosomes]
    formatted_codes = format_names(
        [code for code in codes if code in excluded_codes], format_name=str
    )
    reasons = {
        f"on the sex or mitochondrial chromosomes ({formatted_codes})": is_excluded,
        "with a negative position": variants.has_negative_position & ~is_excluded,
    }
    for reason, mask in reasons.items():
        if count := int(mask.sum()):
            interpretation.add_note(
                f"Left out {format_count(count, 'variant')} {reason}, as plink2 does. To fit any, "
                "name the variants in ",
                Keyword("columns"),
                ".",
            )
    if contigs := [code for code in codes if not is_standard_code(code)]:
        interpretation.add_note(
            f"Fitted the contigs {format_names(contigs, 3)} as autosomes. If one is a sex "
            "chromosome, remove it with plink2 --not-chr."
        )
    return np.flatnonzero(~(is_excluded | variants.has_negative_position))


def _locate_variants(
    bed: BedFile, names: Sequence[Hashable], interpretation: TableInterpretation
) -> Array:
    """Return the file indices of the named variants, with a note if some are not in the file."""
    index_by_name = {name: index for index, name in enumerate(bed.variants.names)} if names else {}
    missing_names = [name for name in names if name not in index_by_name]
    if 0 < len(missing_names) < len(names):
        interpretation.add_note(
            f'"{bed.path.name}" lacks {len(missing_names):,} of the {len(names):,} variants that '
            f'are requested, such as "{missing_names[0]}". They contribute 0, which biases scores '
            "toward zero."
        )
    return np.array(
        [index_by_name[name] for name in dict.fromkeys(names) if name in index_by_name], np.intp
    )


@dataclass(frozen=True, eq=False)
class Alleles(Preprocessor):
    """Aligns dosages to the reference's alleles, and fills missing calls with its mean, 2p."""

    names: Names
    pairs: tuple[_AllelePair, ...]
    """For each variant, the allele that is counted, and the other."""
    fill_values: Array
    is_from_founders: bool = False
    """Whether ``fill_values`` is the mean over the founders instead of over all fitted rows."""

    @classmethod
    def from_source(cls, source: GenotypeSource) -> tuple[Alleles, int]:
        """Return the alleles and mean dosages of a file, and its total number of missing calls."""
        calls, alleles = source.calls, source.bed.variants.alleles
        is_from_founders = not source.is_founder.all()
        if source.weights is None and not is_from_founders:
            panel_columns = -(-calls.shape[1] // threads.get_thread_count())
            panels = (panel for _, panel in calls.iter_column_panels(panel_columns))
            counts = np.hstack(threads.map_parallel(PackedGenotypes.count_codes, panels))
            dosage_sums, call_weights = np.nan_to_num(DOSAGES) @ counts, calls.shape[0] - counts[1]
            missing_count = int(counts[1].sum())
        else:
            weights = source.is_founder * (1.0 if source.weights is None else source.weights)
            dosage_sums, call_weights, missing_count = _compute_weighted_counts(calls, weights)
        pairs = tuple(map(alleles.__getitem__, calls.variant_indices.tolist()))
        fill_values = dosage_sums / np.where(call_weights, call_weights, 1)
        names = source.metadata.features or ()
        return cls(names, pairs, fill_values, is_from_founders), missing_count

    @classmethod
    def read_arrays(
        cls, archive: Archive, features: Names | None, column_count: int
    ) -> dict[str, Array]:
        """Read and validate the arrays of `encode_state` in a model file."""
        alleles = archive.read_array("alleles", (None,), "u1")
        allele_count = alleles.tobytes().decode().count(" ") + 1
        is_valid = features and allele_count == 2 * column_count
        require_valid(is_valid, '"alleles" must have 2 entries for each named variant')
        return {"alleles": alleles, "fill": read_fill_values(archive, column_count)}

    @classmethod
    def decode_state(
        cls, state: PreprocessorState, options: Options, features: Names | None
    ) -> Self:
        entry, arrays = state
        alleles = arrays["alleles"].tobytes().decode().split(" ")
        pairs = tuple(zip(alleles[::2], alleles[1::2], strict=True))
        return cls(features or (), pairs, arrays["fill"], entry.get("founders") is True)

    def encode_state(self) -> PreprocessorState:
        text = " ".join(allele for pair in self.pairs for allele in pair)
        arrays = {"alleles": np.frombuffer(text.encode(), np.uint8), "fill": self.fill_values}
        return {"kind": "alleles", "founders": self.is_from_founders}, arrays

    @property
    def fixed_centre(self) -> Array | None:
        return self.fill_values if self.is_from_founders else None

    def subtract_fixed_centre(self, source: Source, options: Options) -> tuple[Source, Options]:
        scale = options.scale
        if scale == "binomial":  # the shifted rows no longer determine p in √(2p(1 − p))
            variances = self.fill_values * (1 - self.fill_values / 2)
            scale = tuple(np.sqrt(np.where(variances > 0, variances, 1.0)).tolist())
        return shift_rows(source, self.fill_values), replace(options, center=False, scale=scale)

    @property
    def input_features(self) -> Names:
        return self.names

    @property
    def n_inputs(self) -> int:
        return len(self.names)

    def apply(self, source: Source, missing: str) -> Source:
        if isinstance(source, GenotypeSource):
            return source.align_variants(
                self.names, *self._match_variants(source), self.fill_values
            )
        if isinstance(source, SourceView) and find_genotype_source(source):
            # This view only adds labels. Matching alleles requires the underlying file.
            inner = self.apply(source.inner, missing)
            metadata = replace(
                inner.metadata,
                supports_column_blocks=False,
                interpretation=source.metadata.interpretation,
            )
            return SourceView(inner, source.transform, metadata)
        return Pipeline(self.names, len(self.names), (), fill_values=self.fill_values).apply(
            source, missing
        )

    def add_to_graph(self, add_node: AddNode, input_name: str) -> str:
        return input_name

    def _match_variants(self, source: GenotypeSource) -> tuple[Array, Array]:
        """Return each reference variant's file index (-1 if unusable) and swapped-allele flag."""
        names, variant_indices = source.metadata.features or (), source.calls.variant_indices.copy()
        if names != self.names:
            indices = dict(zip(names, variant_indices.tolist(), strict=True))
            variant_indices = np.array([indices.get(name, -1) for name in self.names], np.intp)
        is_swapped = self._resolve_orientations(source, variant_indices)
        is_flipped = is_swapped == 1
        variant_indices[np.isnan(is_swapped)] = -1
        if variant_indices.max() < 0:
            raise DataError(
                f'No variant of "{source.bed.path}" has both an id and the alleles that the model '
                "was fitted on. Give both files the same ids and the same coding of alleles."
            )
        return variant_indices, is_flipped

    def _resolve_orientations(self, source: GenotypeSource, indices: Array) -> Array:
        """Return 0 for each variant whose alleles are in order, 1 if swapped, or NaN if unusable.

        Most variants match on only one strand. A/T and C/G variants match on both, in opposite
        orders, so they are assigned the strand of the majority of the others.
        """
        alleles, interpretation = source.bed.variants.alleles, source.metadata.interpretation
        match, unmatched = cache(_match_strands), (np.nan, np.nan)
        same_strand, opposite_strand = np.array(
            [
                match(reference, alleles[index]) if index >= 0 else unmatched
                for reference, index in zip(self.pairs, indices.tolist(), strict=True)
            ]
        ).T
        same_count = int((~np.isnan(same_strand) & np.isnan(opposite_strand)).sum())
        opposite_count = int((np.isnan(same_strand) & ~np.isnan(opposite_strand)).sum())
        majority, minority = (
            (opposite_strand, same_strand)
            if opposite_count > same_count
            else (same_strand, opposite_strand)
        )
        result = np.asarray(np.where(np.isnan(majority), minority, majority))

        def report_variants(mask: Array, text: str) -> None:
            if mask.any():
                interpretation.add_note(
                    f'In "{source.bed.path.name}", {mask.sum():,} of the {len(mask):,} variants, '
                    f'such as "{self.names[mask.argmax()]}", {text}'
                )

        effect = "They contribute 0, which biases scores toward zero."
        is_mismatch = np.isnan(result) & (indices >= 0)
        report_variants(is_mismatch, f"have other alleles than the model's. {effect}")
        is_ambiguous = same_strand + opposite_strand == 1
        minority_count = min(same_count, opposite_count)
        if minority_count > _MAX_MINORITY_STRAND_FRACTION * (same_count + opposite_count):
            result[is_ambiguous] = np.nan
            report_variants(is_ambiguous, f"are A/T or C/G in a file of mixed strands. {effect}")
        is_complemented = ~np.isnan(result) & (result != same_strand)
        report_variants(is_complemented, "are on the other strand, and were complemented.")
        return result


def _match_strands(reference: _AllelePair, other: _AllelePair) -> tuple[float, float]:
    """Return `_match_order` for ``other`` as it is written, and for its complement."""
    same_strand = _match_order(reference, other)
    # Indels, and codes such as A/B or 1/2, have no complement.
    if not all(allele.upper() in _COMPLEMENTS for allele in reference + other):
        return same_strand, same_strand
    first_allele, second_allele = (_COMPLEMENTS[allele.upper()] for allele in other)
    return same_strand, _match_order(reference, (first_allele, second_allele))


def _match_order(reference: _AllelePair, other: _AllelePair) -> float:
    """Return 0 if two pairs of alleles agree, 1 if they agree when swapped, and otherwise NaN."""
    if _is_compatible(reference, other):
        return 0.0
    return 1.0 if _is_compatible(reference, other[::-1]) else np.nan


def _is_compatible(reference: _AllelePair, other: _AllelePair) -> bool:
    """Return whether two ordered allele pairs match, ignoring case and unobserved alleles.

    Unless the pairs are identical, at least one position must be observed in both.
    """
    if reference == other:
        return True
    matches = [
        left.upper() == right.upper()
        for left, right in zip(reference, other, strict=True)
        if left not in _MISSING_ALLELE_CODES and right not in _MISSING_ALLELE_CODES
    ]
    return bool(matches) and all(matches)


def _compute_weighted_counts(calls: PackedGenotypes, weights: Array) -> tuple[Array, Array, int]:
    """Return per-variant weighted sums of dosages and of calls, and the total missing count."""
    dosage_sums, call_weights, missing_count = np.empty(calls.shape[1]), np.empty(calls.shape[1]), 0
    for columns, panel in calls.iter_column_panels((1 << 18) // calls.shape[0] + 1):
        dosages = panel.to_int8()
        dosage_sums[columns] = weights @ np.maximum(dosages, 0)
        call_weights[columns] = weights @ (dosages >= 0)
        missing_count += int(np.count_nonzero(dosages < 0))
    return dosage_sums, call_weights, missing_count
