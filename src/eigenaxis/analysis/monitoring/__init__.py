"""Multivariate statistical process control: checking new rows against T² and Q control limits."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from eigenaxis._typing import Data, DataFrame, FilePath, StatisticName
from eigenaxis.analysis.monitoring.limits import Limits, compute_observed_q_fraction, score_new_rows
from eigenaxis.analysis.rows import build_row_index, concatenate_labels, open_new_rows
from eigenaxis.analysis.tables import build_frame, get_feature_names
from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import DataError, Keyword
from eigenaxis.migrations import PickleState, add_version, set_public_module, upgrade_state
from eigenaxis.model import Model
from eigenaxis.model.loading import read_model
from eigenaxis.model.serialization import (
    encode_json,
    open_archive,
    require_valid,
    serialize_model,
    write_archive,
)
from eigenaxis.validation import allow_choices, validate_option

VERSION = 1
"""The format version of a file's ``monitor`` entry, which ``docs/model-file.md`` specifies."""


class CheckResult(NamedTuple):
    """The statistics and alarms of a block's rows. The fields are `Monitor.check`'s columns."""

    t2: Array
    q: Array
    t2_alarm: Array
    q_alarm: Array
    variables: Array
    """For each row, a tuple of the columns that contribute most to its alarm, largest first."""


@set_public_module
@dataclass(frozen=True, eq=False, repr=False)
class Monitor:
    """A model with control limits on T² and Q. Get one from `Analysis.monitor` or `Monitor.load`.

    Attributes
    ----------
    model : Model
        The model of the reference rows.
    alpha : float
        The false alarm rate of each limit, for new rows distributed as the reference rows.
    t2_limit, q_limit : float
        The control limits for new rows.
    training : Limits
        The ``t2`` and ``q`` limits for the reference rows themselves.
    id_column : str or None
        The column that identifies new rows, if they have it.
    note : str
        A warning if the reference was too short for its autocorrelation, or if its robust fit
        excluded the maximum fraction of rows. It is otherwise empty.

    References
    ----------
    Kourti and MacGregor (1995). Process analysis, monitoring and diagnosis, using multivariate
    projection methods. Chemometrics and Intelligent Laboratory Systems 28, 3–21.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> monitor = ea.analyze(ea.sample("usarrests"), 2, scale=True).monitor(alpha=0.01)
    >>> result = monitor.check([[7.8, 171, 66, 90.0]], top=1)
    >>> result.q_alarm.tolist(), result.variables.tolist()
    ([True], [('Rape',)])
    """

    model: Model
    alpha: float
    t2_limit: float
    q_limit: float
    training: Limits
    id_column: str | None = None
    note: str = ""

    def __post_init__(self) -> None:
        if not 0 < self.q_limit < math.inf:
            raise DataError(
                "Q is a square, and squares of this data are out of float64's range. Pass ",
                Keyword("scale", True),
                ", or change the data's unit.",
            )

    def check(self, data: Data, top: int = 3) -> DataFrame:
        """Compare each row's T² and Q with the control limits.

        A row with missing values is scored on its observed values, and its Q is scaled up to that
        of a complete row. A row with no observed value, before or after preprocessing, has NaN
        for both statistics and raises both alarms.

        Parameters
        ----------
        data : array_like, table or path
            Rows with the fitted columns, matched by name. A 1-D array or a Series is one row.
        top : int
            The maximum number of columns to list in ``variables``.

        Returns
        -------
        DataFrame
            Each row's ``t2``, ``q``, ``t2_alarm`` and ``q_alarm``, and as ``variables`` a tuple of
            the columns that contribute most to its alarm.
        """
        import pandas as pd

        results, index = self._map_blocks(data, partial(self._check_block, top=top))
        empty_result = [np.empty(0, dtype) for dtype in (float, float, bool, bool, object)]
        fields = map(np.concatenate, zip(empty_result, *results, strict=True))
        return pd.DataFrame(dict(zip(CheckResult._fields, fields, strict=True)), index, copy=False)

    def contributions(self, data: Data, statistic: StatisticName = "q") -> DataFrame:
        """Decompose each row's Q or T² into non-negative column contributions that sum to it.

        Parameters
        ----------
        data : array_like, table or path
            Rows with the fitted columns, as for `check`.
        statistic : {"q", "t2"}
            The statistic to decompose.

        Returns
        -------
        DataFrame
            One row for each row of ``data``, and one column for each fitted column.
        """
        compute_block = partial(compute_contributions, self._imputing_model, statistic=statistic)
        results, index = self._map_blocks(data, compute_block)
        values = np.concatenate([np.empty((0, self.model.n_features)), *results])
        return build_frame(self.model, values, index, get_feature_names(self.model))

    def save(self, path: FilePath) -> None:
        """Write the monitor to one ``.npz`` file, which `eigenaxis.load` can also read as a model.

        Parameters
        ----------
        path : path-like
            The output file.
        """
        entry = {"version": VERSION, **self._encode_limits()}
        write_archive(path, {**serialize_model(self.model), "monitor": encode_json(entry)})

    @classmethod
    def load(cls, path: FilePath) -> Monitor:
        """Read a monitor from a file. The file holds no pickle, so loading it runs no code.

        Parameters
        ----------
        path : path-like
            A file that `save` wrote.

        Returns
        -------
        Monitor
        """
        with open_archive(path, "monitor") as archive:
            require_valid("monitor" in archive, "it holds a model with no limits")
            entry = archive.read_json("monitor")
            require_valid(
                entry["version"] == VERSION, f"its monitor has version {entry['version']}"
            )
            alpha, id_column = float(entry["alpha"]), entry["id_column"]
            new, training = (
                Limits(*map(float, entry[key])) for key in ("limits", "training_limits")
            )
            require_valid(0 < alpha < 1, "alpha is not a probability")
            require_valid(
                all(0 < limit < math.inf for limit in new + training), "a limit is not valid"
            )
            require_valid(isinstance(id_column, str | None), "the id column is not a name")
            note = entry.get("note", "")
            require_valid(
                isinstance(note, str) and note.isprintable(), "the note is not plain text"
            )
            model = read_model(archive)
            require_valid(model.n_samples and model.n_components, "its model has seen no data")
            return cls(model, alpha, new.t2, new.q, training, id_column, note)

    def _check_block(self, block: Block, top: int = 3) -> CheckResult:
        """Return `check` of one block, for callers that stream their output."""
        model = self._imputing_model
        rows = score_new_rows(model, block)
        t2, q = rows.t2, rows.q
        t2_alarm, q_alarm = ~(t2 <= self.t2_limit), ~(q <= self.q_limit)
        # If a row has both alarms, use the statistic with the larger ratio to its limit.
        is_q_dominant = q_alarm & ~(q / self.q_limit < t2 / self.t2_limit)
        variables = np.empty(len(t2), object)
        variables.fill(())
        alarms: dict[StatisticName, Array] = {"q": is_q_dominant, "t2": t2_alarm & ~is_q_dominant}
        for statistic, alarm in alarms.items():
            if top > 0 and alarm.any():
                chunks = block.take_rows(np.flatnonzero(alarm)).iter_chunks()
                roots = (_compute_root_contributions(model, chunk, statistic) for chunk in chunks)
                variables[alarm] = np.concatenate(
                    [_select_top_columns(values, top, self._names) for values in roots]
                )
        return CheckResult(t2, q, t2_alarm, q_alarm, variables)

    def _map_blocks[T](self, data: Data, function: Callable[[Block], T]) -> tuple[list[T], Any]:
        """Return ``function`` of each block of the new rows ``data``, and the rows' index."""
        source = open_new_rows(self.model, data, self.id_column)
        blocks = list(source.map(lambda block: (block.shape[0], block.labels, function(block))))
        labels = concatenate_labels([labels for _, labels, _ in blocks])
        positions = np.arange(sum(row_count for row_count, _, _ in blocks))
        return [result for _, _, result in blocks], build_row_index(source, labels, positions)

    def _encode_limits(self) -> PickleState:
        """Return the entries, apart from the model, that a monitor file and a pickle share."""
        return {
            "alpha": self.alpha,
            "limits": [self.t2_limit, self.q_limit],
            "training_limits": list(self.training),
            "id_column": self.id_column,
            "note": self.note,
        }

    def __getstate__(self) -> PickleState:
        return add_version({"model": self.model, **self._encode_limits()})

    def __setstate__(self, state: PickleState) -> None:
        state = upgrade_state("monitor", state)
        (t2_limit, q_limit), training = state["limits"], Limits(*state["training_limits"])
        arguments = state["alpha"], t2_limit, q_limit, training, state["id_column"], state["note"]
        vars(self).update(vars(Monitor(state["model"], *arguments)))

    @cached_property
    def _names(self) -> Array:
        return np.fromiter(get_feature_names(self.model), object)

    @cached_property
    def _imputing_model(self) -> Model:
        """The model with ``missing="drop"`` replaced by imputation, so every row is checked."""
        model = self.model
        return model.with_options(missing="impute") if model.options.missing == "drop" else model

    def __repr__(self) -> str:
        return (
            f"Monitor of {self.model.n_features:,} columns by {self.model.n_components:,} "
            f"components: T² limit {self.t2_limit:.4g}, Q limit {self.q_limit:.4g}, "
            f"alpha {self.alpha:g}\n{self.note}"
        ).rstrip()


def compute_contributions(model: Model, block: Block, statistic: StatisticName) -> Array:
    """Return each column's contribution to each row's Q or T², as a dense array.

    For Q it is the squared residual. For T² it is the square of W·Λ^−½·Wᵀ·x, the ZCA-whitened
    row, so it is never negative.
    """
    with np.errstate(over="ignore"):
        return np.square(_compute_root_contributions(model, block, statistic))


def _compute_root_contributions(model: Model, block: Block, statistic: StatisticName) -> Array:
    """Return the roots of `compute_contributions`, which stay finite where squares overflow."""
    validate_option("statistic", statistic, allow_choices(StatisticName))
    projection = model._projection
    input_block = block
    if model.options.fills_missing:
        block = projection.impute_block(block)
    else:
        block.require_finite()
    matrix = projection.unwhitened_matrix if statistic == "q" else projection.whitening_matrix
    rows = block.to_host(projection.project(block, matrix)) @ projection.basis.T
    if statistic == "q":
        origin, mean_offset = projection.centre.split(block, minimize_offset=True)
        rows -= (block.to_host(block.shift_and_scale(origin)) - mean_offset) / projection.scale
        if block is not input_block:
            rows /= np.sqrt(compute_observed_q_fraction(model, input_block))[:, None]
    return np.abs(rows, out=rows)


def _select_top_columns(contributions: Array, count: int, names: Array) -> Array:
    """Return the ``names`` of each row's ``count`` largest entries that are >= 0.1 of its maximum.

    ``contributions`` is overwritten.
    """
    rows, columns, top_values = np.arange(len(contributions)), [], []
    for _ in range(min(count, len(names))):
        columns.append(contributions.argmax(axis=1))
        top_values.append(contributions[rows, columns[-1]])
        contributions[rows, columns[-1]] = -1.0
    lengths = np.count_nonzero(np.array(top_values) >= top_values[0] / 10, axis=0)
    top_names = zip(*names[np.array(columns)].tolist(), strict=True)
    return np.fromiter(map(operator.getitem, top_names, map(slice, lengths.tolist())), object)
