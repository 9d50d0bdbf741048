"""Command definitions. Each imports its implementation lazily, so ``--help`` loads no NumPy."""

import os
from typing import Any, override

import click

from eigenaxis import __version__
from eigenaxis._typing import (
    FigureFormat,
    MatrixOption,
    MissingGenesOption,
    RotationMethod,
    get_choices,
)
from eigenaxis.cli import options
from eigenaxis.cli.options import create_option
from eigenaxis.cli.terminal import handle_errors_and_signals
from eigenaxis.runtime.limits import read_ulimits


class _CommandGroup(click.Group):
    command_class = options.Command

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    @override
    def invoke(self, ctx: click.Context) -> None:
        # Arrow's default allocator reserves a gigabyte up front, which counts against a ulimit.
        if read_ulimits():
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        with handle_errors_and_signals():
            super().invoke(ctx)


def _format_examples(*commands: str) -> str:
    return "\n".join(["\b", "Examples:", *(f"  eigenaxis {command}" for command in commands)])


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_format_examples(
        "fit sample:usarrests --scale --report report.html",
        "fit data.csv -k 10 --model model.npz --scores scores.csv",
        "transform model.npz new.csv -o new-scores.csv",
        "fit --help",
    ),
)
@click.version_option(__version__, message="eigenaxis %(version)s")
def main() -> None:
    """Exact, certified, fast principal component analysis."""


@main.command(
    epilog=_format_examples(
        "fit sample:usarrests --scale --report report.html",
        "fit survey.xlsx --scale --id respondent --supplementary age,region",
        "fit parts/ -k 0.95 --model model.npz --scores scores.parquet",
        "fit items.sav --scale -k 5 --rotate varimax --weights w --loadings loadings.csv",
        "fit counts.tsv --transpose --preprocess normalize=1e6,log1p --top 500",
        "fit spectra.csv --samples sheet.csv --color condition --report report.html",
        "fit correlations.csv --matrix covariance --n-samples 145",
        "fit cohort.bed -k 10 --plink-out cohort",
    )
)
@click.argument("data", nargs=-1, required=True)
@options.fit_options
@options.whiten_option
@options.rotate_option
@options.create_matrix_option(
    *get_choices(MatrixOption),
    "distances",
    help="DATA is a covariance or correlation matrix; a table of rows, even though it is "
    "symmetric; or a distance matrix, for principal coordinates.",
)
@create_option(
    "Model", "--n-samples", type=int, metavar="N", help="Sample size of a covariance matrix."
)
@options.id_option
@options.column_options
@options.supplementary_option
@create_option("Columns", "--samples", metavar="FILE", help="A sample sheet, to join by row name.")
@options.weight_options
@create_option("Output", "--model", metavar="FILE", help="Save the model, as .npz.")
@create_option("Output", "--scores", metavar="FILE", help="Write each row's scores.")
@create_option("Output", "--loadings", metavar="FILE", help="Write each column's loadings.")
@create_option("Output", "--report", metavar="FILE", help="Write a self-contained .html report.")
@create_option("Output", "--figures", metavar="DIR", help="Write the report's figures as files.")
@create_option(
    "Output",
    "--figure-format",
    type=click.Choice(get_choices(FigureFormat)),
    default="svg",
    help="[default: svg]",
)
@create_option(
    "Output", "--color", metavar="COLUMN", help="The column that colours the rows in plots."
)
@create_option(
    "Output", "--plink-out", metavar="PREFIX", help="Write plink2's .eigenvec and .eigenval."
)
@options.json_option
@options.reader_options
@options.execution_options
def fit(**flags: Any) -> None:
    """Find the principal components of a table.

    DATA is a file (CSV or other text, Parquet, Arrow, xlsx, SPSS, Stata, SAS, .npy, .npz, .mtx,
    .mat, HDF5, .h5ad, PLINK .bed), several files, a directory of them, a 10x directory, or "-" for
    standard input. sample:usarrests and sample:iris are built in. Columns of text, dates, ids or
    years become labels.

    Scores and loadings are written as .csv, .tsv, .parquet or .npy, or to "-" for standard output.
    """
    from eigenaxis.cli.fit import FitFlags, run_fit

    run_fit(FitFlags(**flags))


@main.command(
    epilog=_format_examples(
        "transform model.npz new.csv -o scores.csv",
        "transform model.npz parts/ --id serial -o scores.parquet",
    )
)
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.create_missing_option("How to handle missing values. [default: as the model was fitted]")
@create_option(
    "Model",
    "--missing-columns",
    "--missing-genes",
    type=click.Choice(get_choices(MissingGenesOption)),
    default="error",
    help="Reject data that lacks some of the model's columns, or impute the model's mean. "
    "[default: error]",
)
@options.rotate_option
@options.id_option
@options.column_options
@options.table_output_option
@options.reader_options
@options.execution_options
def transform(**flags: Any) -> None:
    """Write the scores of rows under a saved model.

    Named columns are matched by name, in any order. Labels are copied to the output. The model's
    preprocessing is applied. The variants of a .bed file are matched by id and allele.
    """
    from eigenaxis.cli.apply import TransformFlags, run_transform

    run_transform(TransformFlags(**flags))


@main.command(epilog=_format_examples("inverse model.npz scores.csv -o reconstructed.csv"))
@click.argument("model")
@click.argument("data", metavar="SCORES...", nargs=-1, required=True)
@options.id_option
@options.column_options
@options.table_output_option
@options.reader_options
def inverse(**flags: Any) -> None:
    """Reconstruct rows from scores, in the data's units.

    Centring, scaling and whitening are undone. The steps of --preprocess are not.
    """
    from eigenaxis.cli.apply import InverseFlags, run_inverse

    run_inverse(InverseFlags(**flags))


@main.command(epilog=_format_examples("show model.npz", "show model.npz --json"))
@click.argument("model")
@options.rotate_option
@create_option("Output", "--loadings", metavar="FILE", help="Write each column's loadings.")
@options.json_option
def show(model: str, rotate: RotationMethod | None, loadings: str | None, as_json: bool) -> None:
    """Print a saved model's variances and certificate."""
    from eigenaxis.cli.apply import run_show

    run_show(model, rotate, loadings, as_json)


@main.command(
    epilog=_format_examples("verify model.npz data.csv", "verify m.npz d.csv --weights w")
)
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.create_robust_option("Exclude the outliers, as the fit did.")
@options.id_option
@options.column_options
@options.weight_options
@options.json_option
@options.reader_options
@options.execution_options
def verify(**flags: Any) -> None:
    """Check independently that a model is the PCA of DATA.

    The certificate is recomputed from the data. The exit status is 1 if a check fails.
    """
    from eigenaxis.cli.apply import VerifyFlags, run_verify

    run_verify(VerifyFlags(**flags))


@main.command(
    epilog=_format_examples(
        "monitor normal.csv today.csv --scale",
        "monitor normal.csv --scale --alpha 0.01 --save monitor.npz",
        "monitor monitor.npz today.csv -o checked.csv",
    )
)
@click.argument("reference")
@click.argument("new", nargs=-1)
@options.fit_options
@options.create_matrix_option(
    "data", help="REFERENCE is a table of rows, even though it is symmetric."
)
@create_option(
    "Model",
    "--alpha",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="RATE",
    default=0.05,
    help="The false alarm rate of each control limit. [default: 0.05]",
)
@options.id_option
@options.column_options
@options.weight_options
@options.create_output_option(
    "Write every new row's T2, Q and alarms here, instead of listing the alarms."
)
@create_option("Output", "--save", metavar="FILE", help="Save the monitor, as .npz.")
@options.json_option
@options.reader_options
def monitor(**flags: Any) -> None:
    """Flag new rows whose T2 or Q exceeds its control limit.

    REFERENCE is a table of in-control rows, or a monitor that --save wrote. A row of NEW raises a
    T2 alarm if it is extreme within the components, and a Q alarm if its residual is large. Each
    alarm lists the columns that contribute most to it.
    """
    from eigenaxis.cli.apply import MonitorFlags, run_monitor

    run_monitor(MonitorFlags(**flags))


@main.command(epilog=_format_examples("export model.npz -o model.onnx"))
@click.argument("model")
@options.create_output_option("The .onnx file to write.", required=True)
def export(model: str, output: str) -> None:
    """Write a model's transform as an ONNX graph."""
    from eigenaxis.cli.apply import run_export

    run_export(model, output)
