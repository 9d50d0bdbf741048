"""No command overwrites an input, or damages an existing output when it fails."""

import contextlib
import os
from pathlib import Path

import pytest


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("fit survey.csv --scores survey.csv", "also an input"),
        ("fit survey.csv --loadings parts/../survey.csv", "also an input"),
        ("fit survey.csv --scores soft.csv", "also an input"),
        ("fit survey.csv --scores hard.csv", "also an input"),
        ("fit parts --scores parts/one.csv", "also an input"),
        ("fit parts --scores parts/scores.csv", "part of the input"),
        ("fit 'parts/*.csv' --scores parts/scores.csv", "part of the input"),
        ("transform m.npz survey.csv -o survey.csv", "also an input"),
        ("inverse m.npz survey.csv -o survey.csv", "also an input"),
        ("monitor survey.csv parts/one.csv -o parts/one.csv", "also an input"),
        ("monitor m.npz survey.csv --save m.npz", "also an input"),
        ("fit survey.csv --scores s.csv --loadings ./s.csv", "both write"),
        ("fit survey.csv --scores - --json", "both write to standard output"),
        ("fit survey.csv --model parts/one.csv", "must end in"),
        ("fit survey.csv --scores s.xlsx", "no supported extension"),
        ("fit survey.csv --scores absent/s.csv", "does not exist"),
    ],
)
def test_unsafe_output_path_is_rejected_without_changes(run, survey, line, expected_text):
    run("fit survey.csv --model m.npz")
    os.mkdir("parts")
    survey.to_csv("parts/one.csv", index=False)
    with contextlib.suppress(OSError):
        os.symlink("survey.csv", "soft.csv")
    if "soft.csv" in line and not os.path.islink("soft.csv"):
        pytest.skip("no symbolic links here")
    os.link("survey.csv", "hard.csv")
    before = read_all_files()
    assert expected_text in run.assert_fails(line)
    assert read_all_files() == before


def test_output_outside_input_pattern_is_accepted(run):
    run("fit 'surv*.csv' --scores scores.csv")
    assert Path("scores.csv").read_text().startswith("name,group,PC1,PC2\n")


def test_late_parse_error_preserves_existing_output(run):
    run("fit survey.csv --model m.npz --scores s.csv")
    with open("survey.csv", "a") as file:
        file.write("last,1,2,3x,4,5,west\n")
    before = read_all_files()
    assert "line 62" in run.assert_fails("transform m.npz survey.csv -o s.csv")
    assert read_all_files() == before


def test_no_output_changes_unless_all_are_written(run, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    run("fit survey.csv -k 2 --model m.npz --scores s.csv --loadings l.csv")
    before = read_all_files()
    monkeypatch.setattr("eigenaxis.cli.tables.write_loadings", raise_disk_full)
    error = run.assert_fails("fit survey.csv -k 3 --model m.npz --scores s.csv --loadings l.csv")
    assert '"l.csv": No space left' in error
    assert read_all_files() == before
