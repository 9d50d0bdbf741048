"""An ambiguous row is resolved with a note, or raises an error that names the options."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eigenaxis as ea

AMBIGUOUS_TABLES = Path(__file__).parents[1] / "data" / "ambiguous"


def analyze_scaled(data, **options):
    return ea.analyze(data, 2, scale=True, **options)


@pytest.mark.parametrize(
    ("name", "shape", "variances", "error_location", "option"),
    [
        ("average_is_a_level.csv", (15, 3), [2.1574, 0.5748], None, {}),
        ("centre_point.csv", (9, 3), [1, 1], None, {}),
        ("years_over_counts.csv", (12, 5), [4.99725, 0.002746], None, {}),
        ("titles_years_counts.csv", (10, 6), [5.9927, 0.0073], None, {}),
        ("terms_with_units.csv", (10, 5), [4.8423, 0.1481], None, {}),
        ("label_only_row.csv", (9, 5), [4.9924, 0.0053], None, {}),
        ("serials_and_years.csv", (18, 3), [1.7885, 0.7883], None, {}),
        ("levels_with_digits.csv", (15, 3), [2.3884, 0.3858], None, {}),
        ("unit_in_two_cases.csv", (14, 4), [2.6599, 0.9317], None, {}),
        ("two_axis_rows.csv", (10, 8), [6.7359, 1.2373], None, {}),
        ("notes_under_header.csv", (10, 3), [2.9646, 0.0323], None, {}),
        ("series_matrix.txt", (4, 12), [5.7289, 4.4886], None, {"transpose": True}),
        ("codes_as_names.csv", (14, 3), [2.3781, 0.5257], "line 1", {"header": True}),
        ("smooth_first_row.csv", (10, 12), [7.4249, 2.2030], "line 1", {"header": False}),
        ("code_row.csv", (10, 4), [2.4426, 0.9235], "line 2", {"skip_lines": [2]}),
        ("doubled_tab.txt", (10, 5), [4.8423, 0.1481], "line 5", {"sep": "space"}),
        ("ditto_marks.csv", (14, 3), [2.6214, 0.2224], "line 5", {"quotes": False}),
    ],
)
def test_ambiguous_table_is_read_or_error_names_option(
    name, shape, variances, error_location, option
):
    if error_location:
        ((keyword, value),) = option.items()
        option_pattern = re.escape(f"{keyword}={value!r}".replace("'", '"'))
        with pytest.raises(ea.DataError, match=f"{error_location}.*{option_pattern}"):
            analyze_scaled(AMBIGUOUS_TABLES / name)
    model = analyze_scaled(ea.File(AMBIGUOUS_TABLES / name, **option)).model
    assert (model.n_samples, model.n_features) == shape
    assert_allclose(model.variances, variances, atol=6e-5)


def test_mixed_units_error_names_both_units(write_file):
    with pytest.raises(ea.DataError, match=r"line 9.*°F.*°C"):
        analyze_scaled(AMBIGUOUS_TABLES / "two_units.csv")
    lines = [
        f"{index},{index % 5},{40 + index} {'kg' if index < 9 else 'lb'}" for index in range(14)
    ]
    with pytest.raises(ea.DataError, match=r"line 11.*lb.*kg"):
        analyze_scaled(write_file("\n".join(["a,b,load", *lines])))


def test_options_select_file_columns_of_transposed_table(write_file):
    path = ea.File(AMBIGUOUS_TABLES / "counts_with_length.txt", transpose=True)
    assert_allclose(
        analyze_scaled(path, exclude=["Length"]).model.variances, [4.6479, 1.823], atol=6e-5
    )
    analysis = analyze_scaled(path, columns=["s1", "s2", "s4", "g0", "g3", "g5"])
    assert analysis.rows.scores.index.tolist() == ["s1", "s2", "s4"]
    assert analysis.model.features == ("g0", "g3", "g5")
    path = ea.File(write_file("entrez,a,b,c\n7157,1,2,4\n672,5,3,1\n1956,2,2,9\n"), transpose=True)
    assert analyze_scaled(path, id="entrez").model.features == ("7157", "672", "1956")


def test_feature_names_equal_to_sample_names_drop_no_sample(write_file):
    path = ea.File(
        write_file(",0,1,2,3\n0,1.5,2.5,4.5,1.5\n1,5.5,3.5,1.5,0.5\n2,2.5,2.5,9.5,7.5\n"),
        transpose=True,
    )
    assert ea.fit(path, 2).transform(path).shape == (4, 2)


def format_lines(labels, numbers):
    return [
        ",".join([label, *map(repr, row)])
        for label, row in zip(labels, numbers.tolist(), strict=True)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_every_skipped_row_is_reported(write_file, seed, request):
    if seed % 2:
        request.getfixturevalue("small_chunks")
    rng = np.random.default_rng(seed)

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    row_count, column_count = choose(9, 40, 300), choose(2, 3, 12)
    numbers = choose(
        rng.normal(50, 9, (row_count, column_count)), rng.lognormal(5, 1, (row_count, column_count))
    )
    numbers = numbers.round(choose(0, 2, 5))
    categories = np.sort(rng.choice(["Poor", "Total", "Mean", "Average"], row_count))[
        :: choose(1, -1)
    ]
    labels = choose(
        [f"s{index}" for index in range(row_count)],
        np.repeat(categories[::3], 3)[:row_count].tolist(),
    )
    header = ",".join(
        [
            "name",
            *choose(
                [f"c{index}" for index in range(column_count)],
                [f"{index} wk" for index in range(column_count)],
            ),
        ]
    )
    lines, skipped_lines = [*choose([], ["A title", ""]), header], []

    def add_skipped_line(line):
        lines.append(line)
        skipped_lines.append(len(lines))

    if choose(True, False):
        add_skipped_line("unit" + ",kg" * column_count)
    lines += format_lines(labels[:5], numbers[:5])
    if choose(True, False):
        add_skipped_line("nobody" + "," * column_count)
    lines += format_lines(labels[5:], numbers[5:])
    summary = choose(
        None, ("Grand total", np.sum), ("", np.sum), ("Gesamt", np.sum), ("avg", np.mean)
    )
    if summary:
        add_skipped_line(
            *format_lines([summary[0]], summary[1](numbers, axis=0, keepdims=True).round(5))
        )
    if choose(True, False):
        add_skipped_line("Source: made up")

    analysis = ea.analyze(write_file("\n".join(lines)), 1, missing="error")
    assert_array_equal(analysis.imputed, numbers)
    for line in skipped_lines:
        assert re.search(rf"[Ll]ine {line}\b", " ".join(analysis.reading.notes))


BODY = np.random.default_rng(0).normal(10, 2, (12, 3)).round(2)
TABLE = ["name,a,b,c", *format_lines([f"s{index}" for index in range(12)], BODY)]


def test_leading_total_is_skipped_unless_in_keep_lines(write_file):
    total = format_lines(["World"], BODY.sum(axis=0, keepdims=True).round(2))
    path = write_file("\n".join([TABLE[0], *total, *TABLE[1:]]))
    assert_array_equal(analyze_scaled(path).imputed, BODY)
    assert ea.fit(ea.File(path, keep_lines=2)).n_samples == 13


def test_summary_name_alone_does_not_skip_row(write_file):
    analysis = analyze_scaled(write_file("\n".join([*TABLE, "Total,9.1,11.2,10.4"])))
    assert analysis.model.n_samples == 13 and "skip_lines=[14]" in analysis.reading.notes[0]
    path = write_file("\n".join([*TABLE, "Total,900,1100,1000"]))
    with pytest.raises(ea.DataError, match=r"line 14.*skip_lines=\[14\].*keep_lines=\[14\]"):
        ea.fit(path)
    assert ea.fit(ea.File(path, keep_lines=[14])).n_samples == 13


def test_total_is_detected_despite_invalid_excluded_column(write_file):
    total = format_lines(["Total"], BODY.sum(axis=0, keepdims=True).round(2))
    extra = ["d", *["1"] * 5, "l2", *["2"] * 7]
    path = write_file("\n".join(map(",".join, zip([*TABLE, *total], extra, strict=True))))
    assert_array_equal(analyze_scaled(path, exclude=["d"]).imputed, BODY)


def test_skip_lines_applies_in_every_chunk(write_file, small_chunks):
    lines = [f"{index % 7},{index % 11}" for index in range(3000)]
    lines[0], lines[2000:2002] = "not a row", ["x,y,z", "5,lost"]
    path = write_file("\n".join(["a,b", *lines]))
    assert ea.fit(ea.File(path, skip_lines="2,2002-2003")).n_samples == 2997
    with pytest.raises(ea.OptionError, match="`skip_lines` must be line numbers"):
        ea.File(path, skip_lines="0")


@pytest.mark.parametrize("is_cached", [True, False])
def test_empty_row_is_excluded_from_fit_and_has_nan_scores(write_file, is_cached, monkeypatch):
    if not is_cached:
        monkeypatch.setattr("eigenaxis.io.caching.get_memory_budget", lambda: 0)
    path = write_file("\n".join([*TABLE[:4], "nobody,,,", *TABLE[4:]]))
    weights = np.arange(1.0, 14)
    model = ea.fit(path, 2, weights=weights)
    assert_allclose(model.variances, ea.fit(BODY, 2, weights=np.delete(weights, 3)).variances)
    assert_allclose(model.transform(path), np.insert(model.transform(BODY), 3, np.nan, axis=0))


@pytest.mark.parametrize("header", ["name,a,b,c", "name,2001,2002,2003"])
def test_repeated_headers_are_skipped(write_file, small_chunks, header):
    path = write_file("\n".join([header, *TABLE[1:] * 9] * 4))
    assert_array_equal(analyze_scaled(path).imputed, np.tile(BODY, (36, 1)))


def test_ditto_marks_in_later_chunk_raise(write_file, small_chunks):
    notes = ["ok"] * 500 + ['"', '"'] + ["ok"] * 100
    path = write_file(
        "\n".join(
            ["a,b,note", *(f"{index % 7},{index % 5},{note}" for index, note in enumerate(notes))]
        )
    )
    with pytest.raises(ea.DataError, match=r"line 502.*quotes=False"):
        ea.fit(path)
    assert ea.fit(ea.File(path, quotes=False)).n_samples == 602


@pytest.mark.parametrize("template", ["${:,.2f}", "{:.2f} kg", "{:.2f}%", "({:.2f})", "  {:.2f} "])
def test_formatted_numbers_are_exact_across_chunks(write_file, small_chunks, template):
    numbers = np.random.default_rng(0).uniform(1, 5000, (400, 2)).round(2)
    lines = [",".join(f'"{template.format(cell)}"' for cell in row) for row in numbers]
    lines[300] = '" NA",' + lines[300].split('",')[1]
    numbers = np.delete(-numbers if "(" in template else numbers, 300, axis=0)
    assert_array_equal(
        analyze_scaled(write_file("\n".join(["a,b", *lines])), missing="drop").imputed, numbers
    )


def test_space_aligned_text_is_exact_across_chunks(write_file, small_chunks):
    numbers = np.random.default_rng(0).normal(0, 300, (400, 3)).round(2)
    lines = [
        f' "site  {index}"\t{a:9.2f}{b:9.2f}{c:9.2f}  ' for index, (a, b, c) in enumerate(numbers)
    ]
    table = analyze_scaled(write_file("\r\n".join(["name a b c", *lines]))).imputed
    assert_array_equal(table, numbers)
    assert table.index[399] == "site  399"


@pytest.mark.parametrize(
    ("preamble", "features"),
    [
        ([",A,A,B", "name,a,b,c"], "abc"),
        (["Instrument,X", "Points,700", "", "name,a,b,c"], "abc"),
        (["name,a,b,c", "Name,How old?,How tall?,Why?", "id 1,id 2,id 3,id 4"], "abc"),
        ([*(f"key{index}: value {index}" for index in range(150)), "name,a,b,c"], "abc"),
        (["# made from counts", "#OTU ID,a,b,c"], "abc"),
        (["name,2001,2002,2003", "unit,kg,kg,kg"], ("2001", "2002", "2003")),
        (["name,5%,25%,50%"], ("5%", "25%", "50%")),
        (["name,7157,672,1956"], ("7157", "672", "1956")),
    ],
)
def test_header_is_detected_within_preamble(write_file, preamble, features):
    table = analyze_scaled(write_file("\n".join([*preamble, *TABLE[1:]]))).imputed
    assert tuple(table) == tuple(features)
    assert_array_equal(table, BODY)


def test_first_row_with_typo_is_not_header(write_file):
    with pytest.raises(ea.DataError, match=r'line 1.*"2l.4"'):
        ea.fit(write_file("\n".join(["s99,1.2,2l.4,3.3", *TABLE[1:]])))


@pytest.mark.parametrize(("corner", "sep"), [([], " "), (['""'], ",")])
def test_unordered_numeric_names_from_r_label_both_axes(write_file, corner, sep):
    names = [f'"{name}"' for name in (18, 15, 24, 27, 3, 19)]
    rows = [
        [name, *map(repr, row)]
        for name, row in zip(names, BODY.reshape(6, 6).tolist(), strict=True)
    ]
    table = analyze_scaled(write_file("\n".join(map(sep.join, [corner + names, *rows])))).imputed
    assert table.index.tolist() == table.columns.tolist() == ["18", "15", "24", "27", "3", "19"]
    assert_array_equal(table, BODY.reshape(6, 6))


def test_symmetric_table_requires_matrix_option_only_if_names_match(write_file):
    rows = ["4,1,2", "1,5,3", "2,3,9"]

    def write_table(*labels):
        return write_file(
            "\n".join(["name,a.b,X2,c", *map(",".join, zip(labels, rows, strict=True))])
        )

    assert ea.fit(write_table("s", "t", "u")).n_samples == 3
    for transpose in (False, True):
        with pytest.raises(ea.DataError, match="matrix="):
            ea.fit(ea.File(write_table("a b", "2", "c"), transpose=transpose))
