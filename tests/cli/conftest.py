"""Fixtures: a working directory with a small survey, and an in-process command runner."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import generate_with_spectrum

from eigenaxis.cli import main


class CommandRunner:
    def __call__(self, command_line, status=0, input=None):
        result = CliRunner().invoke(main, shlex.split(command_line), input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, command_line, **options):
        return json.loads(self(f"{command_line} --json", **options).stdout)

    def assert_fails(self, command_line, status=1):
        """Assert that a command fails with empty standard output, and return its error text."""
        result = self(command_line, status)
        assert result.stdout == ""
        return result.stderr


@pytest.fixture
def run():
    return CommandRunner()


@pytest.fixture(autouse=True)
def survey(tmp_path, monkeypatch):
    """Write survey.csv: 60 named rows, a group, and five numeric columns with two factors."""
    monkeypatch.chdir(tmp_path)
    numbers = generate_with_spectrum(60, 5, [9, 5, 0.3, 0.2, 0.1]) + np.arange(5) * 10
    frame = pd.DataFrame(numbers, columns=list("abcde"))
    frame.insert(0, "name", [f"r{row}" for row in range(60)])
    frame["group"] = ["north", "south", "west"] * 20
    frame.to_csv("survey.csv", index=False)
    return frame


@pytest.fixture
def numbers(survey):
    return survey[list("abcde")].to_numpy(copy=True)
