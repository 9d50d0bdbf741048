"""Row locations and file names stay structured until they are printed."""

import pickle

import pytest

import eigenaxis as ea
from eigenaxis.analysis.rows import format_short_name
from eigenaxis.errors import FileName, Message, RowLocation
from eigenaxis.sources import open_source


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (RowLocation(0), "row 0"),
        (RowLocation(9, "line", "a.csv"), '"a.csv", line 9'),
        (RowLocation(9, "line", detail='"x"'), 'line 9 ("x")'),
        (RowLocation(3, partition=0, detail="index 7"), "partition 0, row 3 (index 7)"),
    ],
)
def test_location_is_formatted(location, expected):
    assert f"{location}" == expected


def test_message_retains_file_name_after_pickling():
    message = pickle.loads(pickle.dumps(Message(FileName("data/year=1/a.csv"), ' has "b/c"')))
    assert message == '"data/year=1/a.csv" has "b/c"'
    assert message.render(str, format_short_name) == '"year=1/a.csv" has "b/c"'


@pytest.fixture
def part_paths(tmp_path):
    """Two parts. The first has a row of units on line 2, and the second no numbers on line 3."""
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    paths[0].write_text("name,x,y\nunit,mm,kg\na,1.5,2.5\nb,2.5,1.5\nc,0.5,4.5\n")
    paths[1].write_text("name,x,y\nd,3.5,0.5\ne,,\nf,1.25,3.5\n")
    return paths


def test_blocks_locate_rows_in_their_part(part_paths):
    blocks = open_source(part_paths).map(lambda block: map(block.locate_row, range(block.shape[0])))
    first, second = map(str, part_paths)
    expected = [(3, first), (4, first), (5, first), (2, second), (4, second)]
    assert [location for block in blocks for location in block] == [
        RowLocation(line, "line", name) for line, name in expected
    ]


@pytest.mark.parametrize(
    "content", [b"name,x,y\na,1.5\nb,2.5,1.5,7\n", b"PAR1", b"%PDF-1.7", b"\x1f\x8b\x08"]
)
def test_error_names_its_part_once(part_paths, content):
    part_paths[1].write_bytes(content)
    with pytest.raises(ea.DataError) as raised:
        ea.fit(part_paths)
    assert str(raised.value).count(part_paths[1].name) == 1


def test_notes_on_rows_name_their_part(part_paths):
    notes = ea.analyze(part_paths).reading.notes
    assert [note.render(str, format_short_name) for note in notes] == [
        '"a.csv": Line 2 ("unit mm kg") was left out as a note under the header.',
        'One row holds no numbers, and was left out: "b.csv", line 3 ("e").',
    ]


def test_notes_on_rows_name_their_transposed_part(part_paths):
    for path in part_paths:
        path.write_text(f"name,{path.stem}1,{path.stem}2\nx,1.5,2.5\ny,3.5,0.5\nNote: draft\n")
    notes = ea.analyze([ea.File(path, transpose=True) for path in part_paths]).reading.notes
    assert [note.render(str, format_short_name) for note in notes] == [
        f'"{path.name}": Line 4 ("Note: draft") was left out as a footnote.' for path in part_paths
    ]


def test_short_name_omits_directories_above_partitions():
    file_name = FileName("/home/client=acme/sales/year=1/month=2/a.csv")
    assert format_short_name(file_name) == '"year=1/month=2/a.csv"'
