"""Skip rules for the whole suite: a missing optional package is a skip, and a broken one is not."""

import errno
import os
import re
import sys
from importlib.machinery import PathFinder

import pytest

# No test may open a window, and a headless Windows machine has a Tk that cannot.
os.environ.setdefault("MPLBACKEND", "agg")

# Packages that the test extra leaves out, everywhere or where they have no wheel.
OPTIONAL_PACKAGES = {
    *("anndata", "array_api_strict", "cftime", "dask", "distributed", "h5netcdf", "h5py", "jax"),
    *("onnx", "onnxruntime", "playwright", "polars", "pyreadstat", "scanpy", "skl2onnx", "sparse"),
    *("mypy", "torch", "triton", "websockets", "xarray", "zarr"),
}

EXEC_FORMAT_ERROR = errno.ENOEXEC, sys.executable

# With --strict-skips, a skip's reason must start with one of these.
HARDWARE_SKIP_PREFIXES = ("no GPU", "this CPU")


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help=f"fail each skip whose reason starts with none of {HARDWARE_SKIP_PREFIXES}",
    )


def is_installed(package):
    # Unlike importlib.util.find_spec, this ignores a test's patches to sys.modules.
    return PathFinder.find_spec(package) is not None


def get_skip_reason(error):
    """Return why this environment cannot run the test that raised `error`, or None if it can."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            package = (error.name or "").partition(".")[0]
            if package in OPTIONAL_PACKAGES and not is_installed(package):
                return f"{package} is not installed"
        elif isinstance(error, OSError) and (error.errno, error.filename) == EXEC_FORMAT_ERROR:
            return "this emulated Python cannot start another"
        error = error.__cause__ or error.__context__
    return None


def apply_skip_rules(report, node, exception_info):
    """Turn a failure into a skip, or a skip into a failure, where the rules require it."""
    if report.failed and exception_info and (reason := get_skip_reason(exception_info.value)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 1, reason)
    if not report.skipped or hasattr(report, "wasxfail"):
        return
    reason = report.longrepr[2].removeprefix("Skipped: ")
    # pytest.importorskip also skips an installed package that lacks one of its dependencies.
    failed_import = re.match(r"could not import '(\w+)", reason)
    if failed_import and is_installed(failed_import[1]):
        report.outcome, report.longrepr = "failed", f"{failed_import[1]} is broken: {reason}"
    elif node.config.getoption("--strict-skips") and not reason.startswith(HARDWARE_SKIP_PREFIXES):
        report.outcome, report.longrepr = "failed", f"--strict-skips rejects this skip: {reason}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    apply_skip_rules(report, item, call.excinfo)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    apply_skip_rules(report, collector, report.call.excinfo)
    return report
