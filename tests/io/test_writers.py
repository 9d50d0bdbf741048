import csv
import datetime
import io
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eigenaxis as ea
from eigenaxis.io import writers
from eigenaxis.io.writers import OutputRows, write_table

NAMES = ("PC1", "PC2", "PC3")


def make_labelled_blocks(labels, name="name"):
    return [OutputRows(np.zeros((len(labels), 1)), ["x"], pa.table({name: labels}))]


def read_cells(path, separator=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("extension", ["csv", "TSV", "csv.gz", "tsv.zst", "parquet", "npy"])
def test_blocks_round_trip_bitwise_in_order(tmp_path, monkeypatch, extension, dtype):
    monkeypatch.setattr(writers, "_TEXT_CHUNK_CELLS", 100)
    monkeypatch.setattr(writers, "_ROW_GROUP_BYTES", 4000)
    bits = np.random.default_rng(0).bytes(1500 * np.dtype(dtype).itemsize)
    values = np.nan_to_num(np.frombuffer(bits, dtype)).reshape(3, 500).T
    values[7] = np.nan, np.inf, 0
    names = [f"row {number}" for number in range(500)]
    all_rows, path = (
        OutputRows(values, NAMES, pa.table({"name": names})),
        tmp_path / f"out.{extension}",
    )
    write_table(
        path, [all_rows[:0], all_rows[:1], all_rows[1:300], all_rows[300:300], all_rows[300:]]
    )

    if extension == "npy":
        actual = np.load(path)
    else:
        if extension == "parquet":
            frame = pq.read_table(path).to_pandas()
        else:
            text = io.BytesIO(pa.input_stream(path).read())
            frame = pd.read_csv(text, sep="[,\t]", engine="python", dtype=str)
            frame = frame.astype(dict.fromkeys(NAMES, dtype))
        assert list(frame) == ["name", *NAMES] and list(frame["name"]) == names
        actual = frame[list(NAMES)].to_numpy()
    assert actual.dtype == dtype and np.array_equal(actual, values, equal_nan=True)


@pytest.mark.parametrize(("extension", "separator"), [("csv", ","), ("tsv", "\t")])
def test_labels_with_special_characters_round_trip(tmp_path, extension, separator):
    labels = ["a,b", 'say "hi"', "two\nlines", "a\tb", " padded ", "长度", "", "-1.5", "+", "\\0"]
    write_table(tmp_path / f"out.{extension}", make_labelled_blocks(labels, 'the "name", in full'))
    actual = [row[0] for row in read_cells(tmp_path / f"out.{extension}", separator)]
    assert actual == ['the "name", in full', *labels]


def test_formulas_are_escaped_in_text_output_only(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1,A2)", " =1", "\t=1", "=\n1", "＝1"]
    write_table(tmp_path / "out.csv", make_labelled_blocks(formulas, "=2+2"))
    actual = [row[0] for row in read_cells(tmp_path / "out.csv")]
    assert actual == [f"'{formula}" for formula in ["=2+2", *formulas]]
    write_table(tmp_path / "out.parquet", make_labelled_blocks(formulas))
    assert pq.read_table(tmp_path / "out.parquet")["name"].to_pylist() == formulas


def test_labels_of_any_type_are_written(tmp_path):
    labels = {
        "day": [datetime.date(2020, 1, 2), None],
        "count": [-(2**62), 1],
        "kind": pa.array(["=a", None]).dictionary_encode(),
        "tags": [[1, 2], None],
        "x": ["label", "too"],
    }
    after = pa.table({"flag": [True, False]})
    write_table(tmp_path / "out.csv", [OutputRows(np.ones((2, 1)), ["x"], pa.table(labels), after)])
    assert read_cells(tmp_path / "out.csv") == [
        ["day", "count", "kind", "tags", "x_label", "x", "flag"],
        ["2020-01-02", str(-(2**62)), "'=a", "[1, 2]", "label", "1", "true"],
        ["", "1", "", "", "too", "1", "false"],
    ]


def test_control_characters_are_replaced_on_terminal(monkeypatch):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Terminal()))
    write_table("-", make_labelled_blocks(["\x1b[31mred\x9b"]))
    assert sys.stdout.buffer.getvalue().decode() == "name,x\n\ufffd[31mred\ufffd,0\n"


@pytest.mark.parametrize("extension", ["csv", "parquet", "npy"])
def test_error_during_write_preserves_existing_file(tmp_path, extension):
    def iter_blocks():
        yield from make_labelled_blocks(["a"]) * 5
        raise ea.DataError("line 6")

    path = tmp_path / f"out.{extension}"
    path.write_text("earlier")
    with pytest.raises(ea.DataError, match="line 6"):
        write_table(path, iter_blocks())
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["out", "out.xlsx", "out.gz", "out.npy.gz"])
def test_unknown_extension_raises(tmp_path, name):
    with pytest.raises(ea.OptionError, match=r"\.csv, \.tsv, \.parquet or \.npy"):
        write_table(tmp_path / name, make_labelled_blocks(["a"]))
