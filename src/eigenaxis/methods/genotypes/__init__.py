"""PCA of PLINK 1 genotypes, and its export as plink2's ``.eigenvec`` and ``.eigenval`` files.

`eigenaxis.plugins` lists the entry points through which other layers reach this package.
A dosage g with allele frequency p is standardised to (g − 2p) / √(2p(1 − p)). Missing calls are 0.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eigenaxis.errors import DataError, Keyword, OptionError, format_count
from eigenaxis.fitting import FitResult, fit_complete
from eigenaxis.io import Selection
from eigenaxis.io.filesystem import replace_atomically
from eigenaxis.io.formats import require_supported_options
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.methods.genotypes.plink import BedFile
from eigenaxis.methods.genotypes.source import Alleles, GenotypeSource, find_genotype_source
from eigenaxis.model import Model
from eigenaxis.solvers.options import Options
from eigenaxis.sources import open_source
from eigenaxis.sources.base import Source

FILE_OPTIONS = frozenset({"chr_set", "nonfounders", "encoding"})
"""The options of `File` that apply to a ``.bed`` file."""

# plink2's minimum for estimating allele frequencies.
_MIN_FOUNDER_COUNT = 50


def open_genotypes(files: Sequence[File], selection: Selection) -> GenotypeSource:
    """Open one ``.bed`` file. The columns are ``selection.columns`` or the autosomal variants."""
    for file in files:
        require_supported_options(file, FILE_OPTIONS, file.path)
    paths = [path for file in files for path in file.list_paths()]
    if len(paths) != 1:
        raise DataError(
            f"There are {len(paths):,} files, and genotypes are read from one. Merge them first, "
            "as with plink --merge-list."
        )
    bed = BedFile.open(paths[0], files[0].encoding)
    return GenotypeSource(bed, files[0], selection, fit_genotypes)


def fit_genotypes(source: Source, options: Options) -> FitResult:
    """Fit a PLINK file. ``options.scale`` defaults to ``"binomial"``."""
    _validate_options(options)
    genotypes = find_genotype_source(source)
    assert genotypes
    alleles, missing_count = Alleles.from_source(genotypes)
    options = replace(options, scale=options.scale or "binomial", missing="mean")
    aligned_source = alleles.apply(source, options.missing)
    if alleles.is_from_founders:
        _require_founder_frequencies(genotypes, alleles, options)
    fit = fit_complete(aligned_source, options, preprocessor=alleles)
    certificate = fit.model.certificate
    if missing_count:
        calls = format_count(missing_count, "call")
        note = f"Each variant's mean stands for its missing calls: {calls} in all."
        certificate = replace(certificate, imputed=missing_count, note=note)
    fit.model = replace(fit.model, certificate=certificate, preprocessor=alleles)
    return fit


def write_plink(
    model: Model, data: str | os.PathLike[str] | File | Source, prefix: str | os.PathLike[str]
) -> None:
    """Write ``PREFIX.eigenvec`` and ``PREFIX.eigenval`` as ``plink2 --pca`` does.

    The eigenvalues are those of the relationship matrix ZZᵀ/m of the m standardised variants. The
    eigenvectors are the scores, scaled so that each has unit norm over the fitted samples.

    Parameters
    ----------
    model : Model
        A model that was fitted on a ``.bed`` file.
    data : str, path-like or File
        That file, or another ``.bed`` file whose samples are to be projected.
    prefix : str or path-like
        The path of the output files, without their extensions. Each is replaced atomically.

    Raises
    ------
    OptionError
        If ``data`` is not a ``.bed`` file, or ``model`` was not fitted on rows.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> model = ea.fit("cohort.bed", 10)  # doctest: +SKIP
    >>> ea.write_plink(model, "cohort.bed", "cohort")  # doctest: +SKIP
    """
    source = open_source(data, model._build_selection())
    genotypes = find_genotype_source(source)
    if not (genotypes and model.n_samples):
        raise OptionError("plink2's files hold a PCA of genotypes. Give a .bed file and its model.")
    divisor = model.weight - model.options.ddof
    eigenvectors = model.with_options(whiten=True).transform(source) / math.sqrt(divisor)
    eigenvalues = model.deviations**2 * (divisor / model.n_features)
    bed = genotypes.bed

    name = os.fsdecode(prefix)
    line_format = "\t".join(["%s", "%s", *["%g"] * model.n_components]) + "\n"
    with (
        replace_atomically(f"{name}.eigenvec") as eigenvec_path,
        replace_atomically(f"{name}.eigenval") as eigenval_path,
    ):
        with open(eigenvec_path, "w", encoding="utf-8", newline="") as file:
            file.write("\t".join(["#FID", "IID", *model.component_names]) + "\n")
            rows = zip(bed.family_ids, bed.sample_ids, eigenvectors, strict=True)
            file.writelines(line_format % (family, sample, *row) for family, sample, row in rows)
        eigenval_path.write_text("".join(f"{value:g}\n" for value in eigenvalues), newline="")


def _require_founder_frequencies(
    genotypes: GenotypeSource, alleles: Alleles, options: Options
) -> None:
    """Raise, as plink2 does, if the founders are insufficient to estimate allele frequencies.

    That is so if there are too few, or if binomial scaling would divide a varying column by zero.
    """
    founder_count, sample_count = int(genotypes.is_founder.sum()), len(genotypes.is_founder)
    founders = f'the {format_count(founder_count, "founder")} of "{genotypes.bed.path.name}"'
    remedy = (
        f"To take them from all {sample_count:,} samples, pass ",
        make_file_keyword("nonfounders", True),
        ".",
    )
    prefix = f"Allele frequencies come from {founders}"
    if founder_count < _MIN_FOUNDER_COUNT:
        raise DataError(f"{prefix}, and at least {_MIN_FOUNDER_COUNT} are needed. ", *remedy)
    if options.scale == "binomial":
        monomorphic = np.flatnonzero((alleles.fill_values == 0) | (alleles.fill_values == 2))
        counts = genotypes.calls[:, monomorphic].count_codes()
        homozygote_counts = np.where(alleles.fill_values[monomorphic] == 0, counts[0], counts[3])
        if (polymorphic := monomorphic[counts[2] + homozygote_counts > 0]).size:
            variants = format_count(polymorphic.size, "variant")
            raise DataError(
                f"{prefix}, who lack an allele that other samples have in {variants}, such as "
                f'"{alleles.names[polymorphic[0]]}". ',
                *remedy,
                " Or remove such variants with plink2 --maf.",
            )
    genotypes.metadata.interpretation.add_note(f"{prefix}, as in plink2. ", *remedy)


def _validate_options(options: Options) -> None:
    """Raise if an option conflicts with centring on allele frequencies and mean imputation."""
    unsupported = {
        Keyword("preprocess"): options.preprocess,
        Keyword("top"): options.top,
        Keyword("mixed", True): options.mixed,
        Keyword("matrix"): options.matrix,
        Keyword("center", False): not options.center,
        Keyword("missing", options.missing): options.missing in ("drop", "half-min"),
    }
    for keyword, is_set in unsupported.items():
        if is_set:
            raise OptionError(
                "Genotypes are centred on their allele frequencies, with missing calls at the "
                "mean. Omit ",
                keyword,
                ". To choose variants or samples, filter the file with plink2.",
            )
