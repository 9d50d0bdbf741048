"""Behaviour that needs a subprocess: imports, pipes, signals and terminals."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

import eigenaxis as ea
from eigenaxis.cli import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

HEAVY_MODULES = {"scipy", "pandas", "sklearn", "numba", "llvmlite", "matplotlib", "rich"}


def start_cli(line, setup_code="", **options):
    code = f"{setup_code}\nfrom eigenaxis.cli import main; main()"
    options = {"stdout": PIPE, "stderr": PIPE} | options
    return subprocess.Popen([sys.executable, "-c", code, *shlex.split(line)], **options)


@pytest.mark.parametrize(
    ("line", "forbidden"),
    [
        ("fit --help", {"numpy", "pyarrow", *HEAVY_MODULES}),
        ("fit survey.csv --scale", HEAVY_MODULES),
    ],
)
def test_small_jobs_import_no_heavy_library(line, forbidden):
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    modules = set(start_cli(line, listing).communicate()[1].decode().split())
    assert "click" in modules
    assert not modules & forbidden


@pytest.mark.parametrize("command", main.commands)
def test_help_examples_parse(run, command):
    examples = run(f"{command} --help").stdout.partition("Examples:")[2].strip().splitlines()
    assert examples
    for example in examples:
        program, name, *arguments = shlex.split(example)
        assert (program, name) == ("eigenaxis", command)
        main.commands[command].make_context(command, arguments)


@pytest.mark.parametrize("option", ["", "--scores -"])
def test_broken_pipe_exits_silently_after_writing_files(option):
    reader, writer = os.pipe()
    os.close(reader)
    process = start_cli(f"fit survey.csv --model m.npz {option}", stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == b""
    assert process.returncode == 141
    assert ea.load("m.npz").n_samples == 60


def test_full_disk_preserves_existing_output():
    Path("s.csv").write_text("earlier")
    limit = (
        "import resource, sys; sys.dont_write_bytecode = True\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    )
    process = start_cli("fit survey.csv --scores s.csv", limit)
    assert process.communicate()[1] == b'Error: "s.csv": File too large.\n'
    assert sorted(os.listdir()) == ["s.csv", "survey.csv"]
    assert Path("s.csv").read_text() == "earlier"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_during_write_preserves_existing_output(name):
    Path("s.csv").write_text("earlier")
    number = getattr(signal, name)
    setup_code = (
        "import os, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"os.fsync = lambda file: signal.raise_signal({number.value})"
    )
    process = start_cli("fit survey.csv --scores s.csv", setup_code)
    assert process.communicate()[1] == b""
    assert process.returncode == -number
    assert Path("s.csv").read_text() == "earlier"
    assert name == "SIGKILL" or sorted(os.listdir()) == ["s.csv", "survey.csv"]


def test_progress_goes_to_terminal_not_stdout(numbers):
    np.save("[red].npy", numbers)
    master_fd, slave_fd = os.openpty()
    process = start_cli("fit [red].npy --json", stderr=slave_fd, env=os.environ | {"TERM": "xterm"})
    assert process.communicate()[0].startswith(b'{"n_samples": 60')
    assert b"Reading [red].npy" in os.read(master_fd, 1 << 16)
    os.close(master_fd)
    os.close(slave_fd)


def test_non_unicode_terminal_gets_ascii(survey):
    survey.rename(columns={"a": "東"}).to_csv("survey.csv", index=False)
    process = start_cli("fit survey.csv", env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    output = process.communicate()[0].decode("ascii")
    assert "60 rows x 5 columns" in output
    assert "\\u6771" in output


def test_peeking_at_roles_prints_no_note(run, survey):
    survey.assign(year=[2020, 2021] * 30).to_csv("dated.csv", index=False)
    run("fit dated.csv -k 2 --model m.npz --scores scores.csv")
    assert start_cli("inverse m.npz scores.csv -o rows.csv").communicate()[1] == b""
