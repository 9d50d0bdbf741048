import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from mutation import assert_no_silent_misread
from numpy.testing import assert_allclose, assert_array_equal

import eigenaxis as ea
from eigenaxis.cli import main
from eigenaxis.methods.genotypes import write_plink
from eigenaxis.sources import open_source


def generate_calls(sample_count, variant_count, missing_rate=0.005):
    rng = np.random.default_rng(sample_count)
    frequencies = rng.uniform(0.05, 0.95, variant_count) + 0.05 * rng.normal(
        size=(3, variant_count)
    )
    calls = rng.binomial(2, frequencies.clip(0, 1)[np.arange(sample_count) % 3]).astype(float)
    rare_shape = calls[:, 5::4].shape
    calls[:, 5::4] = np.abs(rng.binomial(2, 0.005, rare_shape) - 2 * (np.arange(rare_shape[1]) % 2))
    calls[:, 1:3] = [0, 2]
    calls[rng.random(calls.shape) < missing_rate] = np.nan
    calls[:, 3] = np.nan
    return calls


def write_bed(path, calls, lines=None):
    sample_count, variant_count = calls.shape
    codes = np.zeros((variant_count, 4 * -(-sample_count // 4)), np.uint8)
    codes[:, :sample_count] = np.select([calls == 2, calls == 1, calls == 0], [0, 2, 3], 1).T
    packed = sum(codes[:, index::4] << 2 * index for index in range(4))
    path.write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    lines = lines or [f"1 rs{index} 0 {index + 1} A G" for index in range(variant_count)]
    path.with_suffix(".bim").write_text("\n".join(lines) + "\n")
    path.with_suffix(".fam").write_text(
        "".join(f"f s{index} 0 0 0 -9\n" for index in range(sample_count))
    )
    return path


def standardize_calls(calls, reference=None):
    p = np.ma.masked_invalid(calls if reference is None else reference).mean(axis=0).filled(0) / 2
    return np.nan_to_num(calls - 2 * p) / np.where(
        p * (1 - p) > 0, np.sqrt(2 * p * (1 - p)), np.inf
    )


@pytest.mark.parametrize(
    ("sample_count", "variant_count", "missing_rate", "solver"),
    [
        (41, 300, 0.1, "gram"),
        (42, 300, 0.1, "krylov"),
        (303, 40, 0.1, "krylov"),
        (303, 40, 0.1, "covariance"),
        (9001, 70, 0.001, "covariance"),
        (33_001, 140, 0.002, "auto"),
        (450, 5001, 0.005, "auto"),
    ],
)
def test_every_route_matches_pca_of_standardised_calls(
    sample_count, variant_count, missing_rate, solver, tmp_path
):
    calls = generate_calls(sample_count, variant_count, missing_rate)
    if sample_count > 9000:
        calls[:, 3] = 1
    path, rows = write_bed(tmp_path / "x.bed", calls), standardize_calls(calls)
    model = ea.fit(path, 3, solver=solver)
    cross_product = rows @ rows.T if sample_count < variant_count else rows.T @ rows
    assert_allclose(
        model.variances, np.linalg.eigvalsh(cross_product)[:-4:-1] / (sample_count - 1), rtol=1e-9
    )
    scores = rows @ model.components.T
    assert_allclose(model.transform(path), scores, atol=1e-9)
    assert_allclose(model.transform(calls), scores, atol=1e-9)
    assert_allclose(model.q(path), (rows**2).sum(axis=1) - (scores**2).sum(axis=1))
    assert model.verify(path).ok
    assert model.certificate.imputed == np.isnan(calls).sum()


@pytest.mark.parametrize("missing_rate", [0.005, 0.2])
def test_quantized_gram_error_is_within_noise_bound(missing_rate, tmp_path):
    calls = generate_calls(301, 2000, missing_rate)
    path, rows = write_bed(tmp_path / "x.bed", calls), standardize_calls(calls)
    model = ea.fit(path, 1)
    [block] = model._open_input(path).to_column_blocks().map(lambda block: block, allow_views=True)
    matrix, noise = block.compute_quantized(model.mean, 1 / model.scale, gram=True)
    deviations = np.sqrt(np.outer(noise, (rows**2).sum(axis=1)))
    assert (np.abs(matrix - rows @ rows.T) <= 6 * (deviations + deviations.T) + 1e-9).all()


def test_integer_weights_match_repeated_samples(tmp_path):
    calls, weights = generate_calls(30, 50, 0.1), np.arange(30) % 3
    repeated = ea.fit(write_bed(tmp_path / "y.bed", np.repeat(calls, weights, axis=0)), 3)
    for solver in ("gram", "covariance", "krylov"):
        model = ea.fit(write_bed(tmp_path / "x.bed", calls), 3, weights=weights, solver=solver)
        assert_allclose(model.variances, repeated.variances)


def test_new_file_is_matched_by_id_and_allele(tmp_path, caplog):
    reference, study = np.split(generate_calls(57, 40, 0.05), [50])
    ea.fit(write_bed(tmp_path / "x.bed", reference), 3).save(tmp_path / "model.npz")
    model = ea.load(tmp_path / "model.npz")
    assert model.verify(tmp_path / "x.bed").ok

    stored, alleles = study.copy(), ["A G"] * 40
    stored[:, 10:20], alleles[10:20] = 2 - study[:, 10:20], ["G A"] * 10
    study[:, 20], stored[:, 20], alleles[20] = 2, 0, "0 A"
    alleles[21] = "A C"
    order = np.arange(38)[::-1]
    lines = [f"1 rs{index} 0 {index} {alleles[index]}" for index in order]
    path = write_bed(tmp_path / "new.bed", stored[:, [*order, 5]], [*lines, "1 other 0 1 A G"])
    study[:, [21, 38, 39]] = np.nan
    expected = standardize_calls(study, reference) @ model.components.T
    assert_allclose(model.transform(path), expected, atol=1e-12)
    assert "lacks 2 of the 40" in caplog.text and '"rs21", have other alleles' in caplog.text

    unmatched_path = write_bed(
        tmp_path / "z.bed", study, [f"1 x{index} 0 1 A G" for index in range(40)]
    )
    with pytest.raises(ea.DataError, match="none of the variants"):
        model.transform(unmatched_path)


def test_sex_chromosomes_are_excluded_and_duplicate_ids_are_renamed(tmp_path, caplog):
    starts = ["1 a", "chr2 .", "2 b", "3 b", "X c", "23 d", "MT e", "22 f"]
    lines = [f"{start} 0 {index} G A" for index, start in enumerate(starts)]
    model = ea.fit(write_bed(tmp_path / "x.bed", generate_calls(20, 8), lines), 2)
    assert model.features == ("a", "2:1:A:G", "2:2:A:G", "3:3:A:G", "f")
    assert "Left out 3 variants" in caplog.text


def test_plink_output_matches_relationship_matrix_eigenpairs(tmp_path):
    calls = generate_calls(25, 80, 0.05)
    path, rows = write_bed(tmp_path / "x.bed", calls), standardize_calls(calls)
    write_plink(ea.fit(path, 2), path, tmp_path / "out")
    values, vectors = np.linalg.eigh(rows @ rows.T / 80)
    assert_allclose(np.loadtxt(tmp_path / "out.eigenval"), values[:-3:-1], rtol=1e-5)
    table = np.loadtxt(tmp_path / "out.eigenvec", str, comments=None, delimiter="\t")
    assert_array_equal(table[:2, :2], [["#FID", "IID"], ["f", "s0"]])
    assert_allclose(np.abs(table[1:, 2:].astype(float)), np.abs(vectors[:, :-3:-1]), rtol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        (
            ".bed",
            lambda old: old[:-1],
            "182 bytes, but the 30 variants .* take 183. It is truncated",
        ),
        (".bed", lambda old: b"chr1\t10\t20\n", "genomic intervals"),
        (".bed", lambda old: b"\x6c\x1b\x00" + old[3:], "sample-major order"),
        (".bim", lambda old: old[: old.index(b"1 rs29")], "29 variants"),
        (".bim", lambda old: old[: old.index(b"rs29")], "line 30: it has 1 field"),
        (".fam", lambda old: old[: old.index(b"f s10")], "10 samples"),
        (".fam", lambda old: old[: old.index(b"f s22")], "more than the 22 samples"),
        (".fam", lambda old: old + b"f extra 0 0 0 -9\n", 'only padding bits for "extra"'),
        (".fam", lambda old: old.replace(b"s5", b"s 5"), "line 6: it has 7 fields"),
        (".fam", lambda old: b"#IID SID PAT MAT SEX PHENO1\n" + old, "does not name the columns"),
        (".bim", lambda old: b"CHR SNP CM BP A1 A2\n" + old, 'line 1: the position is "BP"'),
        (".fam", lambda old: b"", "is empty"),
        (".fam", None, 'requires "x.fam" in the same directory'),
    ],
)
def test_inconsistent_fileset_raises(suffix, corrupt, message, tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_calls(23, 30))
    corrupted_path = path.with_suffix(suffix)
    if corrupt:
        corrupted_path.write_bytes(corrupt(corrupted_path.read_bytes()))
    else:
        corrupted_path.unlink()
    with pytest.raises(ea.DataError, match=message):
        ea.fit(path, 2)


def test_unsupported_options_raise(tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_calls(23, 30))
    for options in ({"top": 5}, {"missing": "drop"}, {"center": False}):
        with pytest.raises(ea.OptionError, match="allele frequencies"):
            ea.fit(path, 2, **options)


def insert_first_line(path, line):
    path.write_text(f"{line}\n{path.read_text()}")


@pytest.mark.parametrize(
    "header", ["FID IID PAT MAT SEX PHENO", "V1 V2 V3 V4 V5 V6", "0 1 2 3 4 5"]
)
@pytest.mark.parametrize("sample_count", [29, 30, 31, 32])
def test_fam_header_line_is_rejected(header, sample_count, tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_calls(sample_count, 30))
    insert_first_line(path.with_suffix(".fam"), header)
    with pytest.raises(ea.DataError, match=r"line 1: .* Delete the line"):
        ea.fit(path, 2)


def test_plink2_comment_lines_are_skipped(tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_calls(30, 30))
    expected = ea.fit(path, 2).transform(path)
    insert_first_line(path.with_suffix(".fam"), "#FID IID PAT MAT SEX PHENO1")
    insert_first_line(path.with_suffix(".bim"), "##source=array\n#CHROM ID CM POS ALT REF")
    assert_array_equal(ea.fit(path, 2).transform(path), expected)


def test_sidecar_is_decoded_with_encoding_option(tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_calls(30, 30))
    bim_path = path.with_suffix(".bim")
    bim_path.write_text(bim_path.read_text().replace("rs0", "é"), "cp1252")
    with pytest.raises(ea.DataError, match='encoding="cp1252"'):
        ea.fit(path, 2)
    assert ea.fit(ea.File(path, encoding="cp1252"), 2).features[0] == "é"


def parse_fileset(path):
    """Return the sample ids, autosomal variant ids and calls, with a naive reference parser."""
    variants, samples = (
        [
            line.split()
            for line in path.with_suffix(suffix).read_text("utf-8").split("\n")
            if line.split()
        ]
        for suffix in (".bim", ".fam")
    )
    content = path.read_bytes()
    if content[:3] != b"\x6c\x1b\x01" or {len(fields) for fields in variants + samples} != {6}:
        raise ValueError("invalid magic bytes or field count")
    packed = np.frombuffer(content[3:], np.uint8).reshape(len(variants), -(-len(samples) // 4))
    codes = ((packed[:, :, None] >> np.arange(0, 8, 2)) & 3).reshape(len(variants), -1)
    if codes[:, len(samples) :].any() or not codes[:, len(samples) - 1].any():
        raise ValueError("the padding does not start after the last sample")
    indices = [
        index
        for index, (chromosome, _, _, position, _, _) in enumerate(variants)
        if float(position) >= 0 and chromosome.upper() not in ("X", "Y", "M", "Z", "W")
    ]
    calls = np.array([2, np.nan, 1, 0])[codes[indices, : len(samples)].T]
    return [fields[1] for fields in samples], [variants[index][1] for index in indices], calls


@pytest.mark.parametrize("suffix", [".bed", ".bim", ".fam"])
@pytest.mark.parametrize("sample_count", [22, 24])
def test_mutated_fileset_is_rejected_or_read_correctly(suffix, sample_count, tmp_path):
    # The ids differ in two characters, so that no single edit makes a duplicate.
    lines = [f"1 rs{index}_{index} 0 {index + 1} A G" for index in range(10, 40)]
    path = write_bed(tmp_path / "x.bed", generate_calls(sample_count, 30), lines)

    def read_fileset():
        source = open_source(path)
        calls = np.concatenate(list(source.map(lambda block: block.values)))
        return source.bed.sample_ids, list(source.metadata.features), calls

    assert_no_silent_misread(path.with_suffix(suffix), read_fileset, lambda: parse_fileset(path))


@pytest.mark.parametrize("solver", ["gram", "covariance", "krylov"])
def test_uncalled_sample_is_excluded_and_has_nan_scores(solver, tmp_path, caplog):
    calls, empty = generate_calls(30, 60, 0.05), [0, 5, 29]
    weights = 1 + np.arange(30) % 3
    complete = write_bed(tmp_path / "complete.bed", np.delete(calls, empty, axis=0))
    expected = ea.fit(complete, 2, weights=np.delete(weights, empty))
    calls[empty] = np.nan
    path = write_bed(tmp_path / "x.bed", calls)
    model = ea.fit(path, 2, weights=weights, solver=solver)
    assert '3 rows hold no numbers, and were left out. The first is sample "s0"' in caplog.text
    assert model.n_samples == 27
    assert_allclose(model.variances, expected.variances)
    scores = model.transform(path)
    assert np.isnan(scores[empty]).all()
    assert_allclose(np.delete(scores, empty, axis=0), expected.transform(complete), atol=1e-9)


def test_ids_stay_aligned_after_uncalled_sample(tmp_path):
    calls = generate_calls(30, 60)
    calls[5] = np.nan
    path = write_bed(tmp_path / "x.bed", calls)
    analysis = ea.analyze(path, 2)
    scores = analysis.model.transform(path)
    assert_allclose(analysis.rows.scores.loc["s6"], scores[6])
    assert_allclose(analysis.project(path).scores.loc["s6"], scores[6])
    write_plink(analysis.model, path, tmp_path / "out")
    table = np.loadtxt(tmp_path / "out.eigenvec", usecols=(2, 3))
    assert_allclose(table, scores / np.sqrt(np.nansum(scores**2, axis=0)), rtol=1e-5)


def test_transform_command_writes_row_for_uncalled_sample(tmp_path):
    calls = generate_calls(30, 60)
    model = ea.fit(write_bed(tmp_path / "reference.bed", calls), 2)
    model.save(tmp_path / "model.npz")
    calls[[5, 29]] = np.nan
    path, output = write_bed(tmp_path / "x.bed", calls), tmp_path / "scores.csv"
    arguments = ["transform", tmp_path / "model.npz", path, "-o", output]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    table = pd.read_csv(output)
    assert table["IID"].tolist() == [f"s{index}" for index in range(30)]
    assert table.index[table["PC1"].isna()].tolist() == [5, 29]
    assert_allclose(table[["PC1", "PC2"]], model.transform(path))


ALLELE_PAIRS = ["A G", "C T", "A T", "G T", "C G", "A C", "A AT", "G A"] * 10
IS_AMBIGUOUS = np.isin(ALLELE_PAIRS, ["A T", "C G"])


@pytest.mark.parametrize(
    ("is_complemented", "is_mixed"),
    [
        (np.ones(80, bool), False),
        (np.arange(80) == 0, False),
        (np.arange(80) != 0, False),
        (np.arange(80) < 30, True),
    ],
)
def test_opposite_strand_alleles_are_complemented(is_complemented, is_mixed, tmp_path, caplog):
    def write_study(name, calls, pairs):
        lines = [f"1 rs{index} 0 {index} {pair}" for index, pair in enumerate(pairs)]
        return write_bed(tmp_path / name, calls, lines)

    reference, study = np.split(generate_calls(60, 80), [48])
    model = ea.fit(write_study("reference.bed", reference, ALLELE_PAIRS), 3)
    stored, pairs = study.copy(), list(ALLELE_PAIRS)
    for index, pair in enumerate(pairs):
        if is_complemented[index] and pair != "A AT":
            pairs[index] = pair.translate(str.maketrans("ACGT", "TGCA"))
        if index % 3 == 0:
            stored[:, index], pairs[index] = (
                2 - study[:, index],
                " ".join(pairs[index].split()[::-1]),
            )
    scores = model.transform(write_study("study.bed", stored, pairs))
    study[:, IS_AMBIGUOUS & is_mixed] = np.nan
    assert_allclose(scores, standardize_calls(study, reference) @ model.components.T, atol=1e-12)
    assert "other strand, and were complemented" in caplog.text
    assert ("20 of the 80 variants" in caplog.text and "mixed strands" in caplog.text) == is_mixed


def write_chromosomes(path, codes, position=1):
    """Write one variant for each chromosome code, with the code as its id."""
    lines = [f"{code} {code} 0 {position} A G" for code in codes]
    return write_bed(path, generate_calls(20, len(lines)), lines)


def list_codes(last, *names):
    return [*map(str, range(1, last + 1)), *names]


# The excluded codes are those of plink2 2.00a3.5 --pca, which treats Z and W as contigs.
@pytest.mark.parametrize(
    ("codes", "position", "chr_set", "excluded"),
    [
        (list_codes(30), 1, "cow", {"30"}),
        (list_codes(29, "X", "MT"), 1, 29, {"X", "MT"}),
        (list_codes(20), 1, "mouse", {"20"}),
        (list_codes(23), 150_000_000, 19, {"20", "21", "23"}),
        (list_codes(26), 40_000_000, "sheep", set()),
        (list_codes(26, "X"), 1, "sheep", {"X"}),
        (list_codes(28), 1, "26 no-xy no-mt", {"27", "28"}),
        (list_codes(42), 1, "dog", {"39", "40", "42"}),
        (list_codes(5, "Z", "W"), 1, 5, {"Z", "W"}),
    ],
)
def test_non_human_codes_require_chromosome_set(codes, position, chr_set, excluded, tmp_path):
    path = write_chromosomes(tmp_path / "x.bed", codes, position)
    with pytest.raises(ea.DataError, match=r"not human: .*chr_set="):
        ea.fit(path, 2)
    model = ea.fit(ea.File(path, chr_set=chr_set), 2)
    assert set(codes) - set(model.features) == excluded
    assert model.verify(path).ok


def test_human_pseudo_autosomal_regions_and_contigs_are_fitted(tmp_path, caplog):
    codes = list_codes(26, "0", "XY", "PAR1", "PAR2", "chrY", "chrM", "GL000192.1")
    model = ea.fit(write_chromosomes(tmp_path / "x.bed", codes), 2)
    assert set(codes) - set(model.features) == {"23", "24", "26", "chrY", "chrM"}
    assert 'contigs "GL000192.1" as autosomes' in caplog.text


@pytest.mark.parametrize(
    ("chr_set", "message"), [("mouse", "code 22, which is not in"), ("yak", "must be one of")]
)
def test_invalid_chromosome_set_is_rejected(chr_set, message, tmp_path):
    path = write_chromosomes(tmp_path / "x.bed", list_codes(22))
    with pytest.raises(ea.EigenaxisError, match=message):
        ea.fit(ea.File(path, chr_set=chr_set), 2)


def test_variant_with_negative_position_is_excluded(tmp_path, caplog):
    lines = [
        f"1 rs{index} 0 {text} A G"
        for index, text in enumerate(["0", "1", "2", "3", "-4", "1e+05"])
    ]
    model = ea.fit(write_bed(tmp_path / "x.bed", generate_calls(20, 6), lines), 2)
    assert model.features == ("rs0", "rs1", "rs2", "rs3", "rs5")
    assert "1 variant with a negative position" in caplog.text


def write_families(path, calls, founder_count):
    """Write a fileset in which only the first ``founder_count`` samples have no parents."""
    write_bed(path, calls)
    parents = ["0 0"] * founder_count + ["s0 s1", "0 absent"] * len(calls)
    lines = [f"f s{index} {parents[index]} 0 -9\n" for index in range(len(calls))]
    path.with_suffix(".fam").write_text("".join(lines))
    return path


@pytest.mark.parametrize(
    ("sample_count", "variant_count", "solver"),
    [
        (70, 300, "gram"),
        (70, 300, "krylov"),
        (303, 40, "krylov"),
        (303, 40, "covariance"),
        (450, 10_001, "auto"),
    ],
)
def test_allele_frequencies_come_from_founders(sample_count, variant_count, solver, tmp_path):
    calls = generate_calls(sample_count, variant_count)
    calls[0, 4:] = 1  # every allele occurs in a founder
    calls[0, 0], calls[55:, 10:30] = 1, 2
    path = write_families(tmp_path / "x.bed", calls, founder_count=55)
    ea.fit(path, 3, solver=solver).save(tmp_path / "model.npz")
    model, rows = ea.load(tmp_path / "model.npz"), standardize_calls(calls, calls[:55])
    expected = np.linalg.eigvalsh(rows @ rows.T)[:-4:-1] / (sample_count - 1)
    assert_allclose(model.variances, expected, rtol=1e-9)
    scores = model.transform(path)
    assert_allclose(scores, rows @ model.components.T, atol=1e-9)
    assert_allclose((scores**2).sum(axis=0) / (sample_count - 1), expected, rtol=1e-9)
    assert_allclose(model.transform(calls), scores, atol=1e-9)
    assert model.verify(path).ok


@pytest.mark.parametrize(
    ("founder_count", "message"), [(49, "at least 50 are needed"), (50, 'lack an allele .*"rs1"')]
)
def test_insufficient_founders_require_nonfounders(founder_count, message, tmp_path):
    calls = generate_calls(60, 40)
    calls[-1, 1] = 1
    path = write_families(tmp_path / "x.bed", calls, founder_count)
    with pytest.raises(ea.DataError, match=f"{message}.*nonfounders=True"):
        ea.fit(path, 2)
    rows, model = standardize_calls(calls), ea.fit(ea.File(path, nonfounders=True), 2)
    assert_allclose(model.variances, np.linalg.eigvalsh(rows @ rows.T)[:-3:-1] / 59, rtol=1e-9)


def test_extended_analysis_preserves_founder_frequencies(tmp_path):
    calls = np.random.default_rng(0).binomial(2, 0.4, (70, 40)).astype(float)
    path = write_families(tmp_path / "x.bed", calls, founder_count=50)
    assert_allclose(ea.analyze(path, 2).extended(4).variances, ea.fit(path, 4).variances)
