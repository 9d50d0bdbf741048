"""Terminal output, error reporting and signal handling.

Results go to standard output. Notes and progress go to standard error.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from eigenaxis.errors import EigenaxisError, Message, escape_text, format_cli_option, format_names

_ASCII_FALLBACKS = str.maketrans("×█▏…", "x#|~")

# 128 + SIGPIPE: the status that a shell reports for a program that wrote to a closed pipe.
_BROKEN_PIPE_STATUS = 141

_TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def format_escaped_names(
    names: Sequence[object], max_count: int = 12, max_length: int | None = 40
) -> str:
    """List ``names`` without quotes, each one escaped and truncated to ``max_length``."""
    return format_names(names, max_count, lambda name: escape_text(name, max_length) or '""')


def print_note(text: str) -> None:
    print_lines([f"Note: {format_message(text)}"], to_stderr=True)


def format_message(text: str) -> str:
    """Return a library message with its Python keywords formatted as command-line options."""
    return Message(text).render(format_cli_option)


def print_lines(lines: Iterable[str], to_stderr: bool = False, bold: bool = False) -> None:
    """Print escaped lines, with ASCII substitutes if the stream's encoding is not Unicode."""
    encoding = (sys.stderr if to_stderr else sys.stdout).encoding or "utf-8"
    text = "".join(f"{escape_text(line)}\n" for line in lines)
    if not encoding.lower().startswith("utf"):
        text = (
            text.translate(_ASCII_FALLBACKS).encode(encoding, "backslashreplace").decode(encoding)
        )
    click.echo(click.style(text, bold=True) if bold else text, nl=False, err=to_stderr)


def print_paragraphs(paragraphs: Iterable[Sequence[str]], to_stderr: bool = False) -> None:
    """Print groups of lines, the first of each in bold."""
    for number, (heading, *lines) in enumerate(paragraphs):
        print_lines(["", heading] if number else [heading], to_stderr, bold=True)
        print_lines(lines, to_stderr)


@contextmanager
def show_progress(is_streaming: bool = False) -> Iterator[None]:
    """Show a progress bar, unless standard error is no terminal or rows stream to the terminal."""
    if not sys.stderr.isatty() or (is_streaming and sys.stdout.isatty()):
        yield
        return
    from rich import progress as bars
    from rich.console import Console

    from eigenaxis.io.filesystem import track_progress

    display = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = display.add_task("Working", total=None)

    def update(description: str, done: int, total: int | None) -> None:
        # Add 1 to the total: a full bar stops its clock, and the solver runs after the read.
        display.update(
            task, description=escape_text(description), completed=done, total=total and total + 1
        )

    with display, track_progress(update):
        display.console.show_cursor()  # a fatal signal would otherwise leave it hidden
        yield


@contextmanager
def handle_errors_and_signals() -> Iterator[None]:
    """Report user errors in one line, exit silently on a broken pipe, and die on a signal."""
    try:
        # Python's default handler would wait for a long LAPACK call, and then for the threads.
        with _install_signal_handler(signal.SIG_DFL):
            try:
                yield
            except _SignalInterrupt as interrupt:
                signal.raise_signal(*interrupt.args)
            sys.stdout.flush()
    except BrokenPipeError:
        _discard_stdout()
        sys.exit(_BROKEN_PIPE_STATUS)
    except (EigenaxisError, OSError, MemoryError) as error:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_stdout()
        raise click.ClickException(escape_text(_format_error(error))) from None


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Convert termination signals to `_SignalInterrupt`, so that cleanup runs before exit."""

    def raise_interrupt(signal_number: int, frame: object) -> None:
        raise _SignalInterrupt(signal_number)

    with _install_signal_handler(raise_interrupt):
        yield


class _SignalInterrupt(BaseException):
    """Raised by a signal handler to unwind the stack, so that temporary files are removed."""


@contextmanager
def _install_signal_handler(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    # A signal that the caller ignores, as nohup does, stays ignored.
    handled_signals = [
        number for number in _TERMINATION_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    ]
    previous_handlers = {number: signal.signal(number, handler) for number in handled_signals}
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


def _discard_stdout() -> None:
    """Redirect standard output to the null device, so that the flush at exit cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _format_error(error: BaseException) -> str:
    if isinstance(error, EigenaxisError):
        return format_message(error.message)
    if isinstance(error, OSError):
        prefix = f'"{os.fsdecode(error.filename)}": ' if error.filename else ""
        return f"{prefix}{error.strerror or error}."
    return "There is not enough memory. Use fewer columns or components, or allow more memory."
