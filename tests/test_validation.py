"""Every entry point normalizes its options, and reports an invalid one in the same form."""

import subprocess
import sys

import numpy as np
import pytest

import eigenaxis as ea
from eigenaxis.errors import format_cli_option
from eigenaxis.solvers.options import Options

ROWS = np.random.default_rng(0).normal(size=(8, 3))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: ea.fit(ROWS, ddof=-1), "`ddof` must be finite and >= 0, got -1."),
        (lambda: ea.fit(ROWS, top=True), "`top` must be an integer >= 1, got True."),
        (lambda: ea.fit(ROWS, whiten=2), '`whiten` must be True, False or "zca", got 2.'),
        (
            lambda: ea.fit(ROWS, missing="dorp"),
            '`missing` must be "error", "drop", "impute", "mean" or "half-min", got "dorp".',
        ),
        (lambda: ea.PCA(tol=np.inf).fit(ROWS), "`tol` must be finite and >= 0, got inf."),
        (lambda: ea.KernelPCA(copy_X=1).fit(ROWS), "`copy_X` must be True or False, got 1."),
        (lambda: ea.File("table.csv", decimal=";"), '`decimal` must be "." or ",", got ";".'),
        (lambda: ea.pcoa([1.0, 2, 2], 4), "`k` must be an integer from 1 to 3, got 4."),
    ],
)
def test_error_names_option_constraint_and_value(call, expected):
    with pytest.raises(ea.OptionError) as raised:
        call()
    assert str(raised.value) == expected


def test_error_names_flag_on_command_line():
    with pytest.raises(ea.OptionError) as raised:
        Options(matrix="covariance", n_samples=1)
    message = raised.value.message.render(format_cli_option)
    assert message == "--n-samples must be an integer >= 2, got 1."


def test_invalid_estimator_parameter_is_also_type_error():
    with pytest.raises(TypeError, match="`algorithm` must be"):
        ea.TruncatedSVD(algorithm="lobpcg").fit(ROWS)


def test_numpy_scalars_become_builtin_values():
    options = Options(np.int64(2), center=np.False_, scale=1, ddof=np.float32(0.5), tol=0)
    values = options.n_components, options.center, options.scale, options.ddof, options.tol
    assert list(map(repr, values)) == ["2", "False", "True", "0.5", "0.0"]


def test_file_options_are_validated_without_importing_numpy():
    script = "import sys, eigenaxis; eigenaxis.File('a', skip=1); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
