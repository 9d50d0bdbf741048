"""PLINK 1 filesets: calls in a ``.bed`` file, variants in a ``.bim`` and samples in a ``.fam``.

After three magic bytes, a ``.bed`` file stores the calls in variant-major order, four samples per
byte, starting from the lowest bits. The codes 0, 2 and 3 mean two, one and no copies of the
variant's first allele, and 1 means a missing call.

Chromosome codes follow plink2's chromosome sets. With n autosomes, the codes n + 1 to n + 4 are X,
Y, XY (pseudo-autosomal) and MT (mitochondrial).
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Keyword, OptionError, format_count
from eigenaxis.io.filesystem import ChangeStamp
from eigenaxis.io.options import make_file_keyword

_SPECIES = {
    "human": "22",
    "cow": "29 no-xy",
    "dog": "38",
    "horse": "31 no-xy no-mt",
    "mouse": "19 no-xy no-mt",
    "rice": "-12",
    "sheep": "26 no-xy no-mt",
}

# Names that mean the same in every set. Z and W are the sex chromosomes of birds.
_NON_AUTOSOMES = frozenset({"X", "Y", "M", "MT", "Z", "W"})
_PSEUDO_AUTOSOMES = frozenset({"XY", "PAR1", "PAR2"})

# Upper bounds in base pairs on the human chromosomes 19 to 22 (under 67 Mb) and MT (16,569).
_MAX_SHORT_AUTOSOME_LENGTH, _MAX_MITOCHONDRIAL_LENGTH = 70_000_000, 20_000

_MAGIC = b"\x6c\x1b\x01"

# The first five names of the header lines that plink2 accepts above the standard columns.
_HEADERS = {
    ".fam": ["#FID", "IID", "PAT", "MAT", "SEX"],
    ".bim": ["#CHROM", "ID", "CM", "POS", "ALT"],
}

_SEX_CODES = {"0", "1", "2", "-9", ".", "M", "F", "U", "MALE", "FEMALE", "UNKNOWN", "NA", "NAN"}

# A last sample whose codes are all 0 is treated as padding if the first sample in the same byte has
# at least this many nonzero codes.
_MIN_NONZERO_CODES = 10


def normalize_code(chromosome: str) -> str:
    """Return a chromosome code in upper case, without the prefix "chr"."""
    return chromosome.upper().removeprefix("CHR")


def is_standard_code(code: str) -> bool:
    """Return whether a normalized code is a number or a standard name, as opposed to a contig."""
    return _parse_number(code) is not None or code in _NON_AUTOSOMES | _PSEUDO_AUTOSOMES


def find_excluded_codes(
    path: Path, max_positions: Mapping[str, float], chr_set: int | str | None
) -> set[str]:
    """Return the codes of the sex and mitochondrial chromosomes, which are excluded from PCA.

    ``max_positions`` has the largest position for each normalized code in the file at ``path``.
    """
    numbers = {code: number for code in max_positions if (number := _parse_number(code))}
    if chr_set is None:
        _require_human_codes(path, max_positions, numbers)
    autosome_count, non_autosomes = _parse_chr_set("human" if chr_set is None else chr_set)
    excluded = set(max_positions.keys() & _NON_AUTOSOMES)
    for code, number in numbers.items():
        if number > autosome_count and number not in non_autosomes:
            raise DataError(
                f'"{path}" has the chromosome code {code}, which is not in the set of ',
                make_file_keyword("chr_set", chr_set),
                ". Pass the file's own species or number of autosomes.",
            )
        if non_autosomes.get(number) in _NON_AUTOSOMES:
            excluded.add(code)
    return excluded


def _parse_number(code: str) -> int | None:
    # Longer numbers name contigs, as in plink2.
    return int(code) if len(code) <= 2 and code.isdecimal() else None


def _parse_chr_set(chr_set: int | str) -> tuple[int, dict[int, str]]:
    """Return the number of autosomes, and the name of each higher code."""
    text = str(chr_set).strip().lower()
    match = re.fullmatch(r"(-?[1-9][0-9]?)((?: +no-(?:x|y|xy|mt))*)", _SPECIES.get(text, text))
    if not match:
        raise OptionError(
            Keyword("chr_set"),
            f" must be one of {', '.join(_SPECIES)}, or a number of autosomes under 100 with any "
            f'of no-x, no-y, no-xy and no-mt, as in "29 no-xy", got {chr_set!r}.',
        )
    autosome_count, modifiers = int(match[1]), match[2].upper().split()
    if autosome_count < 0:  # a haploid genome
        return -autosome_count, {}
    names = enumerate(("X", "Y", "XY", "MT"), autosome_count + 1)
    return autosome_count, {number: name for number, name in names if f"NO-{name}" not in modifiers}


def _require_human_codes(
    path: Path, max_positions: Mapping[str, float], numbers: Mapping[str, int]
) -> None:
    """Raise if the codes or their positions contradict the human chromosome set."""
    lengths = {number: max_positions[code] for code, number in numbers.items()}
    max_code, has_named_x = max(lengths, default=0), "X" in max_positions
    # Without a code named X, the X chromosome may have the number of a short human autosome.
    limits = {} if has_named_x else dict.fromkeys(range(19, 23), _MAX_SHORT_AUTOSOME_LENGTH)
    limits[26] = _MAX_MITOCHONDRIAL_LENGTH
    oversized_codes = [number for number, limit in limits.items() if lengths.get(number, 0) > limit]
    if max_code > 26:
        evidence = f"it has the code {max_code}"
    elif avian_codes := max_positions.keys() & {"Z", "W"}:
        evidence = f"it has the code {max(avian_codes)}"
    elif has_named_x and {23, 24} <= lengths.keys():
        evidence = "it has X as well as the codes 23 and 24"
    elif not has_named_x and max_code < 22 and lengths.keys() >= set(range(1, 20)):
        evidence = f"its codes run from 1 to {max_code}"
    elif oversized_codes:
        evidence = f"code {oversized_codes[0]} reaches position {lengths[oversized_codes[0]]:,.0f}"
    else:
        return
    raise DataError(
        f'The chromosomes of "{path}" are not human: {evidence}. Pass ',
        make_file_keyword("chr_set"),
        f" with the species ({', '.join(_SPECIES)}) or the number of autosomes, so that the sex "
        "chromosomes can be left out.",
    )


@dataclass(frozen=True, eq=False)
class Variants:
    """The records of a ``.bim`` file."""

    names: tuple[str, ...]
    """The variant ids. An id that is "." or is duplicated is replaced by position and alleles."""
    alleles: tuple[tuple[str, str], ...]
    """The counted allele and the other allele. ``"0"`` or ``"."`` means an unobserved allele."""
    chromosomes: Array
    """For each variant, the index of its chromosome among the keys of ``max_positions``."""
    max_positions: dict[str, float]
    """The largest position for each normalized chromosome code."""
    has_negative_position: Array
    """For each variant, whether its position is negative, which PLINK uses to exclude it."""


@dataclass(frozen=True, eq=False)
class BedFile:
    """A ``.bed`` file, validated against its ``.bim`` and ``.fam``. Calls are read on demand."""

    path: Path
    variants: Variants
    family_ids: list[str]
    sample_ids: list[str]
    is_founder: Array
    """For each sample, whether both of its parents are "0"."""
    change_stamp: ChangeStamp
    """The stamp of the file when it was opened."""

    @classmethod
    def open(cls, path: Path, encoding: str) -> BedFile:
        with open(path, "rb") as file:
            magic, stamp = file.read(len(_MAGIC)), ChangeStamp.read(file.fileno())
        _require_magic(path, magic)
        bed = cls(path, _read_bim(path, encoding), *_read_fam(path, encoding), stamp)
        bed._validate_fileset()
        return bed

    @property
    def stride(self) -> int:
        """The number of bytes per variant."""
        return -(-len(self.sample_ids) // 4)

    def read_variants(self, start: int, stop: int) -> Array:
        """Return the packed calls of the variants from ``start`` to ``stop``, one per row."""
        packed = np.empty((stop - start, self.stride), np.uint8)
        with open(self.path, "rb") as file:
            file.seek(len(_MAGIC) + start * self.stride)
            if file.readinto(packed.data) != packed.size:
                raise ChangeStamp.build_error(str(self.path))
            self.change_stamp.require_unchanged(file.fileno(), str(self.path))
        return packed

    def _validate_fileset(self) -> None:
        """Raise unless the file's size and padding bits match the variant and sample counts."""
        sample_count, variant_count = len(self.sample_ids), len(self.variants.names)
        byte_count, expected = self.change_stamp.size, len(_MAGIC) + variant_count * self.stride
        remedy = "Copy the .bed, .bim and .fam files again, from the same run."
        if byte_count != expected:
            cause = "It is truncated, or belongs" if byte_count < expected else "It belongs"
            raise DataError(
                f'"{self.path}" has {byte_count:,} bytes, but the '
                f"{format_count(variant_count, 'variant')} of its .bim file and the "
                f"{format_count(sample_count, 'sample')} of its .fam file take {expected:,}. "
                f"{cause} with other files. {remedy}"
            )
        if sample_count % 4 != 1:
            self._validate_last_sample(remedy)
        # The size is unchanged by up to three missing .fam lines, but padding bits must be zero.
        if sample_count % 4 and (next(self._read_last_bytes()) >> 2 * (sample_count % 4)).any():
            raise DataError(
                f'"{self.path}" has calls for more than the {format_count(sample_count, "sample")} '
                f"of its .fam file. {remedy}"
            )

    def _validate_last_sample(self, remedy: str) -> None:
        """Raise if the last sample is the zero padding of a byte, whose first sample is real."""
        shift, nonzero_count = 2 * ((len(self.sample_ids) - 1) % 4), 0
        for last_bytes in self._read_last_bytes():
            if (last_bytes >> shift).any():
                return
            nonzero_count += int(np.count_nonzero(last_bytes & 3))
        if nonzero_count >= _MIN_NONZERO_CODES:
            raise DataError(
                f'"{self.path}" has only padding bits for "{self.sample_ids[-1]}", the last of the '
                f"{len(self.sample_ids):,} samples in its .fam file, so that file has an extra "
                f"line. {remedy} If this sample has two copies of every first allele, swap the "
                "alleles with plink2 --maj-ref force --make-bed."
            )

    def _read_last_bytes(self) -> Iterator[Array]:
        """Yield the last byte of each variant, reading about 1 MiB at a time."""
        variant_count, step = len(self.variants.names), max((1 << 20) // self.stride, 64)
        for start in range(0, variant_count, step):
            yield self.read_variants(start, min(start + step, variant_count))[:, -1]


def _require_magic(path: Path, magic: bytes) -> None:
    if magic == _MAGIC[:2] + b"\x00":
        raise DataError(
            f'"{path}" is in the obsolete sample-major order. Convert it with plink2 --make-bed.'
        )
    if magic != _MAGIC:
        raise DataError(
            f'"{path}" does not start with the PLINK 1 magic bytes. It is corrupt, or it is a BED '
            "file of genomic intervals. For a text table, use another extension, such as .tsv."
        )


def _get_sidecar_path(bed: Path, suffix: str) -> Path:
    return bed.with_suffix(suffix.upper() if bed.suffix.isupper() else suffix)


def _read_records(bed: Path, suffix: str, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each data line of a ``.bim`` or ``.fam`` file."""
    path = _get_sidecar_path(bed, suffix)
    if not path.is_file():
        raise DataError(f'"{bed}" requires "{path.name}" in the same directory, but it is missing.')
    lines = _read_fields(path, encoding)
    for line_number, fields in lines:
        if not fields[0].startswith("#"):
            break
        if fields[0] in ("#FID", "#IID", "#CHROM") and fields[:5] != _HEADERS[suffix]:
            raise DataError(
                f'"{path}", line {line_number}: the header does not name the columns of a {suffix} '
                "file. Convert the fileset with plink2 --make-bed."
            )
    else:
        raise DataError(f'"{path}" is empty. Copy it again.')
    first_line, field_count = (line_number, fields), max(len(fields), 6)
    for line_number, fields in chain([first_line], lines):
        if len(fields) != field_count:
            raise DataError(
                f'"{path}", line {line_number}: it has {format_count(len(fields), "field")}, and '
                f"{field_count} are expected. The file is truncated or corrupt. Copy it again."
            )
        yield line_number, fields


def _read_fields(path: Path, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the whitespace-separated fields of each line that is not blank."""
    try:
        with open(path, encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            for line_number, line in enumerate(file, 1):
                if fields := line.split():
                    yield line_number, fields
    except UnicodeError as error:
        raise DataError(
            f'"{path}" is not {encoding} text: {error}. Name its encoding, as in ',
            make_file_keyword("encoding", "cp1252"),
            ".",
        ) from None


def _read_fam(bed: Path, encoding: str) -> tuple[list[str], list[str], Array]:
    """Return the family ids, the sample ids and the founder flags of a ``.fam`` file."""
    records = (
        (line_number, fields[0], fields[1], fields[2] == fields[3] == "0", fields[4])
        for line_number, fields in _read_records(bed, ".fam", encoding)
    )
    line_numbers, family_ids, sample_ids, is_founder, sexes = zip(*records, strict=True)
    if sexes[0].upper() not in _SEX_CODES and sexes[0] not in sexes[1:]:
        raise DataError(
            f'"{_get_sidecar_path(bed, ".fam")}", line {line_numbers[0]}: the sex is "{sexes[0]}". '
            "Delete the line if it is a header, which a .fam file does not have. Otherwise write "
            "1, 2, or 0 for unknown."
        )
    return list(family_ids), list(sample_ids), np.array(is_founder)


def _read_bim(bed: Path, encoding: str) -> Variants:
    names, chromosomes, positions, alleles = [], [], [], []
    # There are few distinct chromosomes and allele pairs, so they are interned.
    codes: dict[str, int] = {}
    pairs: dict[tuple[str, str], tuple[str, str]] = {}
    for line_number, fields in _read_records(bed, ".bim", encoding):
        names.append(fields[1])
        chromosomes.append(codes.setdefault(normalize_code(fields[0]), len(codes)))
        positions.append(_parse_position(bed, line_number, fields[3]))
        pair = fields[4], fields[5]
        alleles.append(pairs.setdefault(pair, pair))
    unique_names = set(names)
    if len(unique_names) < len(names) or "." in unique_names:
        names = _make_unique_names(bed, encoding, names)
    maxima = np.zeros(len(codes))
    np.maximum.at(maxima, chromosomes, positions)
    max_positions = dict(zip(codes, maxima.tolist(), strict=True))
    is_negative = np.less(positions, 0)
    return Variants(tuple(names), tuple(alleles), np.array(chromosomes), max_positions, is_negative)


def _parse_position(bed: Path, line_number: int, text: str) -> float:
    try:
        position = float(text)  # R writes 100000 as 1e+05
    except ValueError:
        position = math.nan
    if not math.isfinite(position):
        raise DataError(
            f'"{_get_sidecar_path(bed, ".bim")}", line {line_number}: the position is "{text}", '
            "and must be a number. Correct it, or delete the line if it is a header."
        )
    return position


def _make_unique_names(bed: Path, encoding: str, ids: list[str]) -> list[str]:
    """Replace each "." or duplicate id by ``chromosome:position:allele:allele``.

    The alleles are sorted, so another file gives the same name. Collisions get the suffix ``#n``.
    """
    counts, occurrences, names = Counter(ids), Counter[str](), []
    for _, (chromosome, variant_id, _distance, position, *alleles) in _read_records(
        bed, ".bim", encoding
    ):
        name = variant_id
        if variant_id == "." or counts[variant_id] > 1:
            name = ":".join([normalize_code(chromosome), position, *sorted(alleles[:2])])
            occurrences[name] += 1
            if occurrences[name] > 1 or counts[name] == 1:
                name += f"#{occurrences[name]}"
        names.append(name)
    return names
