"""Delimited text: dialects, number formats, summary rows and error locations."""

import bz2
import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eigenaxis as ea
from eigenaxis.io.text import dialect

TABLES = Path(__file__).parents[1] / "data" / "tables"
IRREGULAR_TABLES = ("missing_cells.csv", "refuse_typo.csv", "refuse_short_row.csv")
VARIANCES = [104542.8471, 76.46313719, 15.74633734, 0.3684112044]


def read_table(data):
    return ea.analyze(data, 1, missing="error").imputed


@pytest.mark.parametrize(
    "name", sorted({path.name for path in TABLES.iterdir()} - {*IRREGULAR_TABLES})
)
def test_format_variants_give_reference_result(name):
    model = ea.fit(TABLES / name, 4)
    assert model.n_samples == 12
    assert model.features == (
        None if name == "no_header.csv" else ("mass", "length", "tilt", "humidity")
    )
    assert_allclose(model.variances, VARIANCES, rtol=1e-9)


def test_missing_values_are_imputed_dropped_or_located():
    path = TABLES / "missing_cells.csv"
    model = ea.analyze(path, 2).model
    assert (model.n_samples, model.n_features, model.certificate.imputed) == (12, 4, 4)
    assert ea.fit(path, missing="drop").n_samples == 8
    with pytest.raises(ea.DataError, match=r"line \d+, column .* is missing"):
        ea.fit(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("refuse_typo.csv", 'line 9, column "length": "2l.40"'), ("refuse_short_row.csv", "line 12")],
)
def test_malformed_file_error_names_line(name, message):
    with pytest.raises(ea.DataError, match=message):
        ea.fit(TABLES / name)


def generate_dialect_case(seed):
    """Return ``(content, numbers, labels)`` for a table in a random dialect."""
    rng = np.random.default_rng(seed)

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    row_count, column_count, sep = choose(8, 60, 400), choose(2, 3, 9), choose(",", ";", "\t", "|")
    style = choose("{!r}", "{:.3f}", "{:.6e}", "{:,.2f}", "{:+.4f}", " {:9.2f}")
    cells = [
        [style.format(cell) for cell in row]
        for row in (rng.normal(size=(row_count, column_count)) * choose(1, 3000)).tolist()
    ]
    numbers = np.array([[float(cell.replace(",", "")) for cell in row] for row in cells])
    if choose(False, True):
        cells = [[cell.translate(str.maketrans(".,", ",.")) for cell in row] for row in cells]
    template = choose("site {}", 'a "b", c;d|{}', "two\nlines {}", "Zürich 北京 {}", None)
    labels = template and [template.format(row) for row in range(row_count)]
    table = [[f"x{column}" for column in range(column_count)], *cells]
    if labels:
        index = choose(0, column_count)
        table = [
            [*r[:index], label, *r[index:]]
            for r, label in zip(table, ["name", *labels], strict=True)
        ]
    table = choose([], [], [["Results of the trial"], []]) + table + choose([], [[]])
    end, quoting = choose("\n", "\r\n"), choose(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    csv.writer(file := io.StringIO(), delimiter=sep, lineterminator=end, quoting=quoting).writerows(
        table
    )
    return choose("", "\ufeff") + file.getvalue().removesuffix(choose("", end)), numbers, labels


@pytest.mark.parametrize("seed", range(150))
def test_random_dialect_round_trips_exactly(write_file, seed, request):
    if seed % 2:
        request.getfixturevalue("small_chunks")
    content, numbers, labels = generate_dialect_case(seed)
    table = read_table(write_file(content))
    assert_array_equal(table, numbers)
    assert table.index.tolist() == (labels or list(range(len(numbers))))


@pytest.mark.parametrize("style", ["{!r}", "{:.5f}", "{:.3e}", "{:.0f}", "{:.22f}"])
def test_long_file_matches_python_float_bitwise(write_file, style):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(60_000, 10)) * 10.0 ** rng.integers(-6, 9, (60_000, 10))
    lines = [[style.format(cell) for cell in row] for row in numbers.tolist()]
    path = write_file("\n".join(map(",".join, [list("abcdefghij"), *lines])))
    assert_array_equal(read_table(path), [list(map(float, row)) for row in lines])


def format_count_table(row_count, footer):
    return "a,b\n" + "".join(f"{row % 7},{row % 11}\n" for row in range(row_count)) + footer


def test_integer_column_accepts_late_decimals(write_file):
    assert read_table(write_file(format_count_table(300_000, "1.5,2e-1\n"))).iloc[-1].tolist() == [
        1.5,
        0.2,
    ]


@pytest.mark.parametrize(
    ("footer", "message"),
    [
        ("1,x2\n3,4\n", 'line 300002, column "b": "x2" is not a number'),
        ("1,2,3\n3,4\n", "line 300002"),
        ("1,inf\n", 'line 300002, column "b": the cell is inf'),
        ('1,"2\n3,4\n', "line 300002"),
    ],
)
def test_late_error_names_line(write_file, footer, message):
    with pytest.raises(ea.DataError, match=message):
        ea.fit(write_file(format_count_table(300_000, footer)))


def test_initially_empty_column_is_fitted(write_file, small_chunks):
    lines = [f"{row % 7},{row % 5},{row % 3 if row > 3000 else ''}" for row in range(4000)]
    assert ea.fit(write_file("\n".join(["a,b,c", *lines])), missing="drop").features == (
        "a",
        "b",
        "c",
    )


def test_nanosecond_timestamps_preserve_standard_deviation(write_file):
    lines = [f"{1_700_000_000_000_000_000 + step},{step % 2}" for step in range(101)]
    model = ea.fit(write_file("\n".join(["time,flag", *lines])), scale=True)
    assert model.scale[0] == pytest.approx(np.arange(101).std(ddof=1), rel=1e-12)


def test_ambiguous_decimal_mark_requires_option(write_file):
    path = write_file("a;b\n1,234;5\n2,500;7\n3,125;6\n")
    with pytest.raises(ea.DataError, match=r"1,234.*decimal="):
        ea.fit(path)
    assert read_table(ea.File(path, decimal=","))["a"].tolist() == [1.234, 2.5, 3.125]
    assert read_table(ea.File(path, decimal="."))["a"].tolist() == [1234, 2500, 3125]


def test_na_adds_missing_value_tokens(write_file):
    path = write_file("a,b\n1,2\n2,lost\n3,5\n-999.0,1\n4,4\n")
    assert ea.fit(ea.File(path, na=["lost", "-999"]), missing="drop").n_samples == 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding(write_file, encoding):
    path = write_file("größe,b\n1,2\n2,7\n3,5\n".encode(encoding))
    with pytest.raises(ea.DataError, match="encoding="):
        ea.fit(path)
    assert ea.fit(ea.File(path, encoding=encoding)).features == ("größe", "b")


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_compressed_text_is_read_and_truncation_raises(write_file, codec):
    content = format_count_table(50_000, "").encode()
    compressed = gzip.compress(content) if codec == "gzip" else pa.compress(content, codec, True)
    assert_array_equal(
        read_table(write_file(compressed, "packed")), read_table(write_file(content))
    )
    with pytest.raises(ea.DataError):
        ea.fit(write_file(compressed[:-20], "cut"))


@pytest.mark.parametrize("codec", ["gzip", "zstd", "bz2"])
def test_concatenated_streams_are_read_and_appended_text_raises(write_file, codec):
    def compress(content):
        return bz2.compress(content) if codec == "bz2" else pa.compress(content, codec, True)

    streams = compress(b"a,b\n1.5,2.5\n") + compress(b"3.5,1.5\n2.5,0.5\n")
    assert ea.fit(write_file(streams, "streams")).n_samples == 3
    with pytest.raises(ea.DataError, match="cannot be read"):
        ea.fit(write_file(streams + b"4.5,5.5\n6.5,7.5\n", "appended"))


def test_decimal_mark_is_detected_per_part(write_file, tmp_path):
    write_file("a;b\n" + "1,5;2,25\n3,5;4\n" * 400, "1.csv")
    write_file("a;b\n" + "1,5;2,25\n3,5;4\n" * 400, "2.csv")
    write_file("a;b\n" + "1.125;2.250\n" * 700 + "3.5;4.5\n", "3.csv")
    assert set(read_table(tmp_path)["a"]) == {1.5, 3.5, 1.125}


def test_transpose_reads_samples_from_columns(write_file):
    table = read_table(
        ea.File(write_file("gene\ts1\ts2\ts3\ng1\t1\t2\t4\ng2\t5\t3\t0.5\n"), transpose=True)
    )
    assert table.to_dict("index") == {
        "s1": {"g1": 1, "g2": 5},
        "s2": {"g1": 2, "g2": 3},
        "s3": {"g1": 4, "g2": 0.5},
    }


def test_dates_and_text_are_labels_and_duplicate_names_get_suffixes(write_file):
    lines = [f"2020-01-0{day},{day},{day**2},{'ab'[day % 2]}" for day in range(1, 8)]
    analysis = ea.analyze(write_file("\n".join(["day,x,x,kind", *lines])))
    assert analysis._source.roles == (
        ("day", "id"),
        ("x", "number"),
        ("x.1", "number"),
        ("kind", "label"),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1," * (dialect.MAX_COLUMNS + 1), "columns"),
        (b"x" * (dialect.MAX_LINE_BYTES + 9), "longer"),
    ],
    ids=["columns", "line"],
)
def test_file_exceeding_limit_raises(write_file, content, message):
    with pytest.raises(ea.TooLargeError, match=message):
        ea.fit(write_file(content + b"\n"))


@pytest.mark.parametrize("content", ["", "\n\n", "a,b\n", "a,b\nx,y\nz,w\n"])
def test_file_without_numbers_raises(write_file, content):
    with pytest.raises(ea.DataError, match=r"no rows|no numeric"):
        ea.fit(write_file(content))


BODY = np.random.default_rng(0).normal(10, 2, (12, 3)).round(2)


def format_with_footer(*footer):
    rows = [*((f"s{index}", row) for index, row in enumerate(BODY)), *footer]
    lines = [",".join([label, *(f"{cell:.2f}" for cell in row)]) for label, row in rows]
    return "\n".join(["name,a,b,c", *lines])


@pytest.mark.parametrize(
    "footer",
    [
        [("", BODY.sum(axis=0))],
        [("Gesamtergebnis", BODY.sum(axis=0))],
        [("Mean", BODY.mean(axis=0)), ("SD", BODY.std(axis=0, ddof=1)), ("Max", BODY.max(axis=0))],
    ],
)
def test_summary_rows_are_skipped_with_note(write_file, caplog, footer):
    assert_array_equal(read_table(write_file(format_with_footer(*footer))), BODY)
    assert caplog.text.count("left out as a summary") == len(footer)


@pytest.mark.parametrize(
    "footer", [("SD", BODY[0] + 1), ("s12", BODY.mean(axis=0)), ("Max", BODY[3])]
)
def test_unverified_summary_row_is_data(write_file, footer):
    assert ea.fit(write_file(format_with_footer(footer))).n_samples == 13


def test_constant_columns_do_not_trigger_summary_detection(write_file):
    lines = [f"{'ab'[index % 2]},{'0,' * 30}{index % 3},{index % 5}" for index in range(20)]
    assert ea.fit(write_file("\n".join(lines))).n_samples == 20


def test_numeric_second_header_is_skipped(write_file):
    lines = [f"{index},{','.join(map(str, row))}" for index, row in enumerate(BODY)]
    assert_array_equal(read_table(write_file("\n".join([",u,u,u", ",0,1,2", *lines]))), BODY)


def test_empty_row_is_reported(write_file, caplog):
    assert ea.fit(write_file("a,b\n1,2\n,\n3,5\n4,1\n")).n_samples == 3
    assert "One row holds no numbers, and was left out: line 3" in caplog.text


def test_parts_with_different_units_raise(write_file):
    parts = [write_file(f"mass,b\n1 {unit},2\n2 {unit},7\n", f"{unit}.csv") for unit in ("kg", "g")]
    with pytest.raises(ea.DataError, match=r'"mass" is in kg in .*, and in g in'):
        ea.fit(parts)


def test_boolean_column_is_label_unless_selected(write_file):
    path = write_file("a,b,flag\n1,2,True\n3,5,False\n4,1,TRUE\n")
    assert ea.fit(path).features == ("a", "b")
    assert ea.analyze(path, columns=["a", "flag"]).imputed["flag"].tolist() == [1, 0, 1]


def test_isolated_boolean_in_numeric_column_raises(write_file, small_chunks):
    path = write_file(format_count_table(3000, "1,\n" * 3000 + "2,TRUE\n"))
    with pytest.raises(ea.DataError, match='"TRUE" is not a number'):
        ea.fit(path, missing="drop")


def test_wide_table_preserves_labels_missing_values_and_line_numbers(write_file):
    numbers = np.random.default_rng(0).normal(size=(40, 1200)).round(4)
    rows = [
        [f"s{index}", *map(repr, row), "ab"[index % 2]]
        for index, row in enumerate(numbers.tolist())
    ]
    rows[30][1] = rows[31][1200] = ""
    header = ["name", *(f"g{index}" for index in range(1200)), "kind"]
    analysis = ea.analyze(
        write_file("\r\n".join(map(",".join, [header, *rows[:9], [], *rows[9:]]))),
        1,
        missing="drop",
    )
    assert_array_equal(analysis.imputed, np.delete(numbers, [30, 31], axis=0))
    assert analysis.rows.labels["kind"]["s39"] == "b"
    rows[35][7] = "x"
    with pytest.raises(ea.DataError, match='line 37, column "g6"'):
        ea.fit(write_file("\n".join(map(",".join, [header, *rows]))))
