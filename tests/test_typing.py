"""mypy infers the public API's results, and rejects misspelt names and options."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent

# With `ignore_errors`, mypy skips function bodies, as it does for an installed package. pandas has
# annotations but no `py.typed` marker. The skipped libraries are slow to analyse and not asserted.
CONFIG = """
[mypy]
strict = True
mypy_path = {source_directory}
ignore_missing_imports = True

[mypy-eigenaxis.*]
ignore_errors = True

[mypy-pandas.*]
follow_untyped_imports = True

[mypy-anndata.*,cupy.*,dask.*,distributed.*,jax.*,narwhals.*,onnx.*,pydantic.*,torch.*,zarr.*]
follow_imports = skip

[mypy-hypothesis.*,PIL.*,pytest.*]
follow_imports = skip
"""


def test_user_program_type_checks(tmp_path):
    for package in ("mypy", "polars", "xarray"):
        pytest.importorskip(package)
    config_path = tmp_path / "mypy.ini"
    config_path.write_text(CONFIG.format(source_directory=TESTS.parent / "src"), encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file",
        config_path,
        TESTS / "typed_program.py",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
