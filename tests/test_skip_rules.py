"""The rules in conftest.py that decide between a skip and a failure."""

from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

# The test body, its outcome by default, and its outcome with --strict-skips.
CASES = [
    ("import absent_package", "skipped", "failed"),
    ("pytest.importorskip('absent_package')", "skipped", "failed"),
    ("import undeclared_package", "failed", "failed"),
    ("import broken_package", "failed", "failed"),
    ("pytest.importorskip('broken_package')", "failed", "failed"),
    ("pytest.skip('Firefox is not installed')", "skipped", "failed"),
    ("pytest.skip('no GPU for JAX')", "skipped", "skipped"),
    ("pytest.skip('this CPU has no AVX2')", "skipped", "skipped"),
]


@pytest.mark.parametrize("at_collection", [False, True])
@pytest.mark.parametrize(("body", "default_outcome", "strict_outcome"), CASES)
def test_skip_rules_decide_outcome(pytester, body, default_outcome, strict_outcome, at_collection):
    conftest = Path(__file__).with_name("conftest.py").read_text(encoding="utf-8")
    pytester.makeconftest(f"{conftest}OPTIONAL_PACKAGES = {{'absent_package', 'broken_package'}}")
    if at_collection:
        source = body.replace("pytest.skip(", "pytest.skip(allow_module_level=True, reason=")
    else:
        source = f"def test_case(): {body}"
    pytester.makepyfile(f"import pytest\n{source}", broken_package="import missing_dependency")
    pytester.syspathinsert()
    for options, expected in [((), default_outcome), (("--strict-skips",), strict_outcome)]:
        passed, skipped, failed = pytester.inline_run(*options).countoutcomes()
        assert (passed, skipped, failed) == (0, expected == "skipped", expected == "failed")
