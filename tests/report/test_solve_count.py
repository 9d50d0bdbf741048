"""A report solves each distinct problem once."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import eigenaxis as ea
from eigenaxis import linalg
from eigenaxis.cli import main
from eigenaxis.solvers import routes
from eigenaxis.solvers.options import Options

# The fit, then the outlier screen: its classical fit, its spherical fit and five folds.
SOLVE_COUNT = 1 + 2 + 5


@pytest.fixture
def call_counts(monkeypatch):
    """Count covariance matrices formed, their eigendecompositions, and `Options` constructed."""
    counts = Counter()

    def count_calls(owner, attribute, key):
        function = getattr(owner, attribute)

        def call_and_count(*args, **kwargs):
            counts[key] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, call_and_count)

    count_calls(routes, "solve_scatter", "matrices")
    count_calls(linalg, "decompose_symmetric", "decompositions")
    count_calls(Options, "__post_init__", "options")
    return counts


def make_table(column_count):
    return np.random.default_rng(0).normal(size=(200, column_count))


def test_report_shares_one_solve_between_fit_spectrum_and_explorer(call_counts, tmp_path):
    ea.analyze(make_table(20), 3).report(tmp_path / "report.html")
    assert call_counts == {"matrices": SOLVE_COUNT, "decompositions": SOLVE_COUNT, "options": 6}


def test_command_line_report_shares_one_solve(call_counts, tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        main(["fit", "sample:iris", "--report", str(tmp_path / "report.html")])
    assert not exit_info.value.code
    assert call_counts == {"matrices": SOLVE_COUNT, "decompositions": SOLVE_COUNT, "options": 5}


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (make_table(20), {"scale": True}),
        (make_table(20), {"center": False}),
        (make_table(90), {}),
        (make_table(20) @ (np.logspace(0, -7, 20)[:, None] * make_table(20)[:20]), {}),
    ],
    ids=["scaled", "uncentred", "planned", "refined"],
)
def test_extended_model_equals_a_new_fit(table, options):
    actual = ea.analyze(table, 2, **options).extended(18)
    expected = ea.fit(table, 18, **options)
    assert_array_equal(actual.components, expected.components)
    assert_array_equal(actual.variances, expected.variances)
    assert actual.certificate.passes == expected.certificate.passes
