"""Option definitions that commands share, and the parsing of their values."""

import csv
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, override

import click
from click.core import ParameterSource

from eigenaxis._typing import (
    ComponentRule,
    MissingOption,
    RotationMethod,
    ScaleRule,
    WhitenOption,
    get_choices,
)

type Decorator = Callable[[Any], Any]

SECTIONS = ("Model", "Columns", "Output", "Reading", "Running", "Options")


class Option(click.Option):
    """An option that is listed under one of the `SECTIONS` of the help."""

    def __init__(
        self, *args: Any, section: str, choices: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.section = section
        self.choices = choices
        """The values that may follow a switch. The first is used if no value follows."""


def get_help_section(param: click.Parameter) -> str:
    return param.section if isinstance(param, Option) else "Options"


class Command(click.Command):
    """A command with sections in its help, and column lists that may be separated by spaces."""

    @override
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        params = self.get_params(ctx)
        for section in SECTIONS:
            members = (param for param in params if get_help_section(param) == section)
            if records := list(filter(None, (param.get_help_record(ctx) for param in members))):
                with formatter.section(section):
                    formatter.write_dl(records)

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = tuple(args)  # the report quotes the command line
        # If the files come first, a later positional token can only continue a list of names.
        if args and _is_positional(args[0]):
            list_flags = {
                flag
                for param in self.params
                if param.callback is _parse_name_list
                for flag in param.opts
            }
            tokens, args, flag = args, [], None
            for token in tokens:
                if not _is_positional(token):
                    flag = token
                elif flag in list_flags and args[-1] != flag:
                    args.append(flag)
                args.append(token)
        return super().parse_args(ctx, self._insert_default_values(args))

    def _insert_default_values(self, tokens: list[str]) -> list[str]:
        """Give each switch without a value its default, so that it does not consume a path."""
        choices = {
            param.opts[0]: param.choices for param in self.params if isinstance(param, Option)
        }
        end = tokens.index("--") if "--" in tokens else len(tokens)
        return [
            f"{token}={choices[token][0]}"
            if index < end and choices.get(token) and next_token not in choices[token]
            else token
            for index, (token, next_token) in enumerate(pairwise([*tokens, ""]))
        ]


def _is_positional(token: str) -> bool:
    return token == "-" or not token.startswith("-")


def create_option(section: str, *flags: str, **settings: Any) -> Decorator:
    return click.option(*flags, cls=Option, section=section, **settings)


def _compose_decorators(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _parse_name_list(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    """Split lists of names at commas. As in CSV, a name in double quotes may contain commas."""
    try:
        names = [name for row in csv.reader(values, skipinitialspace=True) for name in row if name]
    except csv.Error:
        raise click.BadParameter("give the names on one line, with commas between.") from None
    if values and not names:
        raise click.BadParameter("give at least one column's name.")
    return tuple(dict.fromkeys(names))


def _parse_component_count(
    ctx: click.Context, param: click.Parameter, token: str
) -> int | float | str | None:
    if token in (*get_choices(ComponentRule), "all"):
        return None if token == "all" else token
    try:
        number = int(token) if token.isdecimal() else float(token)
    except ValueError:
        number = 0
    if number > 0 and (number < 1 or isinstance(number, int)):
        return number
    raise click.BadParameter(
        f"{token!r} is not a count such as 5, a fraction of the variance such as 0.95, "
        "auto, mle or all."
    )


def _create_name_list_option(*flags: str, help: str) -> Decorator:
    return create_option(
        "Columns", *flags, metavar="A,B,...", multiple=True, callback=_parse_name_list, help=help
    )


def _create_switch(flag: str, *choices: str, help: str) -> Decorator:
    """Return an option with an optional value: False if omitted, True for ``choices[0]``."""

    def convert(ctx: click.Context, param: click.Parameter, choice: str | None) -> bool | str:
        return True if choice == choices[0] else choice or False

    return create_option(
        "Model", flag, choices=choices, type=click.Choice(choices), callback=convert, help=help
    )


def _create_line_list_option(flag: str, help: str) -> Decorator:
    return create_option("Reading", flag, metavar="N,...", multiple=True, help=help)


def create_output_option(help: str, **settings: Any) -> Decorator:
    return create_option("Output", "-o", "--output", metavar="FILE", help=help, **settings)


def create_missing_option(help: str, default: MissingOption | None = None) -> Decorator:
    choice = click.Choice(get_choices(MissingOption))
    return create_option("Model", "--missing", type=choice, default=default, help=help)


def create_matrix_option(*choices: str, help: str) -> Decorator:
    return create_option("Model", "--matrix", type=click.Choice(choices), help=help)


def create_robust_option(help: str) -> Decorator:
    return create_option("Model", "--robust", is_flag=True, help=help)


json_option = create_option(
    "Output", "--json", "as_json", is_flag=True, help="Print one JSON object."
)

table_output_option = create_output_option(
    "Where to write: .csv, .tsv, .parquet or .npy. [default: CSV on standard output]", default="-"
)

fit_options = _compose_decorators(
    create_option(
        "Model",
        "-k",
        "--components",
        "n_components",
        metavar="N|FRACTION|auto|mle|all",
        default="auto",
        callback=_parse_component_count,
        help="How many components: a count, a fraction of the variance to exceed, or a rule. "
        "[default: auto, which keeps at least two]",
    ),
    create_option(
        "Model",
        "--preprocess",
        metavar="STEP,...",
        help="Row transformations, in order: normalize[=TOTAL], log, log1p, sqrt, hellinger, "
        "clr[=PSEUDOCOUNT], snv, derivative[=ORDER:WINDOW:DEGREE].",
    ),
    create_option(
        "Model", "--top", type=int, metavar="N", help="Then fit the N most variable columns."
    ),
    _create_switch(
        "--scale",
        "sd",
        *get_choices(ScaleRule),
        help="Without a value, scale columns to unit variance. pareto divides by the square root "
        "of the standard deviation, and binomial is for allele counts.",
    ),
    create_option(
        "Model", "--no-center", "center", flag_value=False, default=True, help="Do not centre."
    ),
    create_option(
        "Model",
        "--ddof",
        type=float,
        metavar="D",
        default=1,
        help="Divide variances by n - D. [default: 1]",
    ),
    create_option(
        "Model", "--tol", type=float, metavar="E", help="Relative tolerance of the variances."
    ),
    create_missing_option(
        "Fail on a missing value; drop its row; or impute it from the components, with its "
        "column's mean or with half its minimum positive value. [default: impute]",
        "impute",
    ),
    create_option(
        "Model", "--mixed", is_flag=True, help="Also fit categorical columns, by FAMD or MCA."
    ),
    create_robust_option("Detect outliers, and fit the other rows."),
)

whiten_option = _create_switch(
    "--whiten",
    "pca",
    *get_choices(WhitenOption),
    help="Without a value, scale scores to unit variance. zca then rotates to the original axes.",
)

rotate_option = create_option(
    "Model",
    "--rotate",
    type=click.Choice(get_choices(RotationMethod)),
    help="Rotate the loadings and scores. The last two are oblique.",
)

id_option = create_option(
    "Columns", "--id", metavar="COLUMN", help="The column that names the rows."
)

column_options = _compose_decorators(
    _create_name_list_option("--columns", help="Use only these columns."),
    _create_name_list_option("--exclude", help="Exclude these columns."),
    _create_name_list_option("--categorical", help="Treat these columns as categorical labels."),
    _create_name_list_option(
        "--numeric", help="Fit these columns, even if they look like ids or years."
    ),
)

supplementary_option = _create_name_list_option(
    "--supplementary", help="Relate these to the components, but do not fit them."
)

weight_options = _compose_decorators(
    create_option(
        "Columns", "--weights", metavar="COLUMN", help="Survey weights. Only ratios matter."
    ),
    create_option("Columns", "--counts", metavar="COLUMN", help="Frequency weights."),
)

reader_options = _compose_decorators(
    create_option(
        "Reading", "--sep", metavar="CHAR", help='The field separator, such as ";" or tab.'
    ),
    create_option("Reading", "--decimal", metavar="CHAR", help='The decimal mark: "." or ",".'),
    create_option(
        "Reading", "--na", metavar="TEXT", multiple=True, help="A missing value code. Repeatable."
    ),
    create_option(
        "Reading", "--encoding", metavar="NAME", default="utf-8", help="[default: utf-8]"
    ),
    create_option(
        "Reading", "--skip", type=int, metavar="N", help="Lines to skip before the table."
    ),
    _create_line_list_option("--skip-lines", "Line numbers to skip, such as 2,5-7."),
    _create_line_list_option(
        "--keep-lines", "Lines that are data, though they look like a total or a header."
    ),
    create_option(
        "Reading",
        "--no-quotes",
        "quotes",
        flag_value=False,
        default=True,
        help='A " is ordinary text.',
    ),
    create_option(
        "Reading", "--header/--no-header", default=None, help="Whether there is a header row."
    ),
    create_option("Reading", "--sheet", metavar="NAME|N", help="Which sheet of a workbook."),
    create_option(
        "Reading", "--dataset", metavar="NAME", help="Which array of .h5, .h5ad or .npz."
    ),
    create_option("Reading", "--transpose", is_flag=True, help="The samples are in the columns."),
    create_option(
        "Reading", "--chr-set", metavar="SPECIES|N", help="For .bed, as cow or 29 autosomes."
    ),
    create_option(
        "Reading", "--nonfounders", is_flag=True, help="For .bed: frequencies of all samples."
    ),
)

execution_options = _compose_decorators(
    create_option("Running", "--scheduler", metavar="ADDRESS", help="Work on this Dask cluster."),
    create_option(
        "Running", "--device", metavar="NAME", help="Stream through a GPU, such as cuda."
    ),
)


def get_explicit_flags() -> dict[str, str]:
    """Map each flag that is explicitly on the command line to its help section."""
    context = click.get_current_context()
    return {
        param.opts[0]: get_help_section(param)
        for param in context.command.params
        if isinstance(param, click.Option)
        and context.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE
    }
