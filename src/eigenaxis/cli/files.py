"""A command's input and output files.

Outputs are validated before any work is done, and replace existing files only if all are written.
"""

import fnmatch
import glob
import logging
import os
import stat
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

from eigenaxis._typing import DecimalMark
from eigenaxis.analysis.pipeline import RequestedRoles
from eigenaxis.cli.summary import get_score_names
from eigenaxis.cli.terminal import format_escaped_names, print_note, raise_on_signals
from eigenaxis.errors import DataError, OptionError, format_count
from eigenaxis.io import Selection
from eigenaxis.io.filesystem import replace_atomically
from eigenaxis.io.formats import distribute_options
from eigenaxis.io.options import STANDARD_INPUT, File
from eigenaxis.model import Model
from eigenaxis.sources import open_source
from eigenaxis.sources.base import Source
from eigenaxis.sources.file import create_file_source

STDOUT_PATH = "-"

type Writer = Callable[[str], object]


@dataclass(frozen=True, kw_only=True)
class InputFlags:
    """The parsed flags that say how to read a table. A field has a default if a command lacks it.

    Each command's subclass is constructed from all of click's parameters, so a parameter without a
    field raises `TypeError`.
    """

    id: str | None
    columns: tuple[str, ...]
    exclude: tuple[str, ...]
    categorical: tuple[str, ...]
    numeric: tuple[str, ...]
    supplementary: tuple[str, ...] = ()
    weights: str | None = None
    counts: str | None = None
    color: str | None = None

    sep: str | None
    decimal: DecimalMark | None
    na: tuple[str, ...]
    encoding: str
    skip: int | None
    skip_lines: tuple[str, ...]
    keep_lines: tuple[str, ...]
    quotes: bool
    header: bool | None
    sheet: str | None
    dataset: str | None
    transpose: bool
    chr_set: str | None
    nonfounders: bool

    scheduler: str | None = None
    device: str | None = None

    def build_roles(self) -> RequestedRoles:
        return RequestedRoles(
            id=self.id,
            columns=self.columns or None,
            exclude=self.exclude,
            supplementary=self.supplementary,
            categorical=self.categorical,
            numeric=self.numeric,
            weights=self.weights,
            counts=self.counts,
            color=self.color,
        )

    def build_file(self, path: str) -> File:
        return File(
            path,
            sep=self.sep,
            decimal=self.decimal,
            na=self.na,
            encoding=self.encoding,
            skip=self.skip,
            header=self.header,
            sheet=self.sheet,
            dataset=self.dataset,
            transpose=self.transpose,
            skip_lines=self.skip_lines,
            keep_lines=self.keep_lines,
            quotes=self.quotes,
            numeric=self.numeric,
            chr_set=self.chr_set,
            nonfounders=self.nonfounders,
        )


@dataclass(frozen=True)
class InputFiles:
    """Input files with their reader options, column selection, and Dask scheduler or device."""

    files: Sequence[File]
    title: str
    selection: Selection
    scheduler: str | None
    device: str | None

    @classmethod
    def from_flags(
        cls, paths: Sequence[str], flags: InputFlags, other_files: Sequence[File] = ()
    ) -> Self:
        """Apply ``flags`` to ``paths``. A reader flag may instead apply only to ``other_files``."""
        if flags.scheduler is not None and flags.device is not None:
            raise OptionError("--scheduler and --device cannot be used together. Choose one.")
        selection = flags.build_roles().build_selection()
        files = distribute_options([*map(flags.build_file, paths), *other_files])[: len(paths)]
        names = ["standard input" if path == STANDARD_INPUT else path for path in paths]
        title = format_escaped_names(names, 2, None)
        return cls(files, title, selection, flags.scheduler, flags.device)

    def with_selection(self, selection: Selection) -> Self:
        return replace(self, selection=selection)

    def with_empty_rows(self) -> Self:
        """Return inputs that retain the rows in which every numeric value is missing."""
        return self.with_selection(replace(self.selection, keep_empty=True))

    @contextmanager
    def open(self, is_multipass: bool = False) -> Iterator[Source]:
        """Yield a source, then print the reader's notes. ``is_multipass`` enables caching."""
        with ExitStack() as stack:
            stack.enter_context(_disable_log_output())  # log output would corrupt the progress bar
            if self.scheduler is None:
                rows = open_source(self.files, self.selection)
                if is_multipass:
                    rows = rows.prepare_for_passes(2)
            else:
                from eigenaxis.sources.dask import open_on_cluster

                cluster = open_on_cluster(self.files, self.selection, self.scheduler)
                rows = stack.enter_context(cluster)
            if self.device is not None:
                from eigenaxis.sources.device_stream import stream_through_device

                rows = stream_through_device(rows, self.device)
            yield rows
        for text in rows.metadata.interpretation.notes:
            print_note(text)

    @contextmanager
    def open_for_model(
        self, model: Model, is_multipass: bool = False, preprocessed: bool = True
    ) -> Iterator[Source]:
        """Yield the rows with a model's columns: by name, unless ``--columns`` gives others."""
        if model.preprocessor:
            data = self.with_selection(model._build_selection(self.selection))
            with data.open(is_multipass) as source:
                yield model._open_input(source) if preprocessed else source
            return
        names = [str(name) for name in model.features or ()]
        by_name = names and set(self.selection.columns or names) == set(names)
        selection = replace(self.selection, columns=names, feature_ids=model.feature_ids)
        with (self.with_selection(selection) if by_name else self).open(is_multipass) as source:
            self._require_column_count(source, model.n_features, "column")
            yield source

    @contextmanager
    def open_as_scores(self, model: Model) -> Iterator[Source]:
        """Yield a model's scores, by name if they have names. Other numbers are then labels."""
        numeric_names = [name for name, role in self.peek_roles().items() if role == "number"]
        data, names = self, get_score_names(model)
        if (expected := set(names)) <= set(numeric_names):
            extra_names = [name for name in numeric_names if name not in expected]
            data = self.with_selection(replace(self.selection, columns=names, carry=extra_names))
        with data.open() as source:
            feature_names = source.metadata.features or ()
            if "RC1" in feature_names and "RC1" not in expected:
                raise DataError("These scores are rotated. Write them again without --rotate.")
            noun = "column" if model.options.whiten == "zca" else "component"
            self._require_column_count(source, len(names), noun)
            if feature_names != names and set(feature_names) == expected:
                raise DataError(f"Put the scores in order with --columns {','.join(names)}.")
            yield source

    def find_missing_columns(self, model: Model) -> list[Hashable]:
        """Return the model's columns that the files lack, or [] if the files have none of them."""
        expected = model.input_features or ()
        selection = replace(self.selection, optional=expected, feature_ids=model.feature_ids)
        roles = self.with_selection(selection).peek_roles()
        missing = [name for name in expected if str(name) not in roles]
        return missing if len(missing) < len(expected) else []

    def peek_roles(self) -> dict[str, str]:
        """Return each column's role, or {} if an input is a pipe and can be opened only once."""
        for file in self.files:
            if not (paths := file.list_paths()) or not all(path.is_file() for path in paths):
                return {}
        with _disable_log_output():  # the notes are printed by the full read that follows
            return dict(create_file_source(self.files, self.selection).roles)

    def _require_column_count(self, source: Source, expected_count: int, noun: str) -> None:
        if (column_count := source.metadata.column_count) != expected_count:
            raise DataError(
                f"{self.title} has {format_count(column_count, 'numeric column')} to use, and the "
                f"model has {format_count(expected_count, noun)}. "
                "Choose them with --columns, --exclude or --id."
            )


class OutputFiles:
    """A command's output paths. Adding one raises if writing it would fail or would lose data.

    Parameters
    ----------
    inputs
        The files, directories and glob patterns that the command reads.
    prints_json
        Whether ``--json`` uses standard output.
    """

    def __init__(self, inputs: Sequence[File], prints_json: bool = False) -> None:
        self._inputs = inputs
        self._reserved: dict[Hashable, str] = {STDOUT_PATH: "--json"} if prints_json else {}
        self._paths: dict[str, str] = {}
        self._groups: dict[str, str] = {}
        """Directories and prefixes, whose writers replace their own files atomically."""

    @property
    def is_streaming(self) -> bool:
        """Whether a table goes to standard output."""
        return STDOUT_PATH in self._paths.values()

    def add_table(self, flag: str, path: str | None) -> None:
        """Reserve ``path`` for a table, unless it is None."""
        if path is not None:
            from eigenaxis.io.writers import select_writer

            select_writer(path)
            self._reserve(flag, path, is_data=True)
            self._paths[flag] = path

    def add_file(self, flag: str, path: str | None, *suffixes: str) -> None:
        """Reserve ``path`` for a file that must have one of ``suffixes``, unless it is None."""
        if path is not None:
            # The suffix check also stops a mistake such as --model old.csv from destroying a table.
            if path == STDOUT_PATH or Path(path).suffix.lower() not in suffixes:
                raise OptionError(
                    f'{flag} writes a {suffixes[0]} file, so "{path}" must end in that.'
                )
            self._reserve(flag, path, is_data=".npz" in suffixes)
            self._paths[flag] = path

    def add_prefix(self, flag: str, prefix: str | None, *suffixes: str) -> None:
        """Reserve ``prefix`` plus each of ``suffixes``, unless it is None."""
        if prefix is not None:
            for suffix in suffixes:
                self._reserve(flag, prefix + suffix, is_data=False)
            self._groups[flag] = prefix

    def add_directory(self, flag: str, path: str | None) -> None:
        """Reserve a directory, which need not exist yet, unless ``path`` is None."""
        if path is not None:
            target = Path(os.path.realpath(os.path.expanduser(path)))
            nearest = next(ancestor for ancestor in (target, *target.parents) if ancestor.exists())
            is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
            if path == STDOUT_PATH or target in self._reserved or not is_writable:
                raise OptionError(f'{flag} "{path}" is not a writable directory. Use another path.')
            self._groups[flag] = path

    def write(self, writers: Mapping[str, Writer]) -> None:
        """Call the writer of each reserved flag. No file changes unless all of them succeed."""
        with raise_on_signals(), ExitStack() as stack:
            for flag, path in self._paths.items():
                if path != STDOUT_PATH:
                    writers[flag](str(stack.enter_context(replace_atomically(path))))
            for flag, path in self._groups.items():
                writers[flag](path)
        # Standard output is last, so that a broken pipe, as from head, loses no file.
        for flag, path in self._paths.items():
            if path == STDOUT_PATH:
                writers[flag](path)

    def _reserve(self, flag: str, path: str, is_data: bool) -> None:
        """Reserve ``path``, or raise OptionError if it conflicts with an input or another output.

        With ``is_data``, also reject a path that an input directory or pattern would then match.
        """
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if path != STDOUT_PATH:
            _require_writable(flag, path, target)
        identity = _get_file_identity(sys.stdout if path == STDOUT_PATH else target)
        for file in self._inputs:
            name = os.path.expanduser(file.path)
            input_files: Sequence[Path | IO[Any]] = file.list_paths() or [sys.stdin]
            if identity and identity in map(_get_file_identity, input_files):
                raise OptionError(f'{flag} "{path}" is also an input. Write to another file.')
            if is_data and path != STDOUT_PATH and _is_matched_by_input(name, target):
                raise OptionError(
                    f'{flag} "{path}" would become part of the input "{name}". Write it elsewhere.'
                )
        key = STDOUT_PATH if path == STDOUT_PATH else identity or target
        if key in self._reserved:
            destination = "standard output" if path == STDOUT_PATH else f'"{path}"'
            raise OptionError(
                f"{self._reserved[key]} and {flag} both write to {destination}. Change one."
            )
        self._reserved[key] = flag


@contextmanager
def _disable_log_output() -> Iterator[None]:
    """Keep the reader's notes, which it logs as warnings, from reaching standard error."""
    logger, handler = logging.getLogger("eigenaxis"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _require_writable(flag: str, path: str, target: Path) -> None:
    if target.is_dir():
        problem = "is a directory"
    elif not target.parent.is_dir():
        problem = "is in a directory that does not exist"
    elif target.exists() and not os.access(target, os.W_OK):
        problem = "is read-only"
    elif (target.is_file() or not target.exists()) and not os.access(target.parent, os.W_OK):
        problem = "is in a read-only directory"
    else:
        return
    raise OptionError(f'{flag} "{path}" {problem}. Use another path.')


def _get_file_identity(file: Path | IO[Any]) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, or None for anything else."""
    try:
        status = os.stat(file if isinstance(file, Path) else file.fileno())
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _is_matched_by_input(name: str, target: Path) -> bool:
    """Return whether the input directory or glob pattern ``name`` would match ``target``."""

    def find_directories(pattern: str) -> set[Path]:
        return {Path(match).resolve() for match in glob.glob(f"{pattern}/", recursive=True)}

    if os.path.exists(name):
        return Path(name).resolve() in target.parents
    directory, pattern = os.path.split(name)
    return not find_directories(name).isdisjoint(target.parents) or (
        fnmatch.fnmatch(target.name, pattern)
        and target.parent in find_directories(directory or ".")
    )
