"""The scripts in examples/ run and produce their documented output."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_script(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    yield run_script
    pyplot.close("all")


def test_table_example_writes_biplot_and_report(run_example, tmp_path):
    assert "flavanoids" in run_example("table.py")
    assert {path.name for path in tmp_path.iterdir()} == {"wine-biplot.png", "wine.html"}


def test_image_psnr_increases_with_component_count(run_example, tmp_path):
    decibels = [
        float(match) for match in re.findall(r"([\d.]+) dB", run_example("image_compression.py"))
    ]
    assert 15 < decibels[0] < decibels[1] < decibels[2]
    assert (tmp_path / "image-compression.png").exists()


def test_embedding_recall_increases_with_variance_ratio(run_example):
    recalls = re.findall(r"([\d.]+)%$", run_example("embedding_compression.py"), re.MULTILINE)
    assert 50 < float(recalls[0]) < float(recalls[1]) < float(recalls[2])
    assert float(recalls[2]) > 90
