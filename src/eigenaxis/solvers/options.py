"""The options of a fit, and their validation."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from eigenaxis._typing import (
    ComponentRequest,
    ComponentRule,
    FillMethod,
    MatrixOption,
    MissingOption,
    ScaleRule,
    SolverOption,
    WhitenOption,
    get_choices,
)
from eigenaxis.backends.block import Array, Names
from eigenaxis.backends.namespace import to_float64
from eigenaxis.errors import Keyword, OptionError
from eigenaxis.solvers.scaling import MixedScale, Scale
from eigenaxis.validation import (
    FLAG,
    NON_NEGATIVE,
    NONE,
    POSITIVE_INTEGER,
    allow_choices,
    allow_if,
    allow_integers,
    allow_reals,
    normalize_fields,
)

FILL_METHODS = get_choices(FillMethod)
"""The values of ``missing`` that replace missing values with numbers."""

_SCALE_DESCRIPTIONS = {"pareto": "Pareto-scaled", "binomial": "scaled by allele frequency"}


@dataclass(frozen=True)
class Options:
    """The options of a fit, validated and normalized on construction. See `eigenaxis.fit`."""

    n_components: ComponentRequest = None
    center: bool = True
    scale: Scale = False
    """Truthy whenever the columns are scaled."""
    whiten: WhitenOption = False
    ddof: float = 1
    missing: MissingOption = "error"
    tol: float | None = None
    solver: SolverOption = "auto"
    least_components: int = 0
    """The minimum count that a fraction or a rule selects, up to the rank of the data."""
    preprocess: str | None = None
    """Steps in the canonical form that `eigenaxis.preprocessing.steps.normalize_steps` returns."""
    top: int | None = None
    mixed: bool = False
    matrix: MatrixOption | None = None
    n_samples: int | None = None
    rows_confirmed: bool = field(default=False, compare=False)
    """Set by ``matrix="data"``, to fit a symmetric table as rows. It is not saved with a model."""

    def __post_init__(self) -> None:
        normalize_fields(self, _CONSTRAINTS)
        if self.mixed:
            self._reject_conflicts(Keyword("mixed", True), "scales each column by its own rule")
        if self.matrix or self.n_samples:
            self._validate_matrix()

    @property
    def uses_raw_rows(self) -> bool:
        """Whether the data consists of numeric rows that need no preprocessing or encoding."""
        return (
            self.preprocess is None
            and self.top is None
            and self.mixed is False
            and self.matrix is None
            and self.n_samples is None
        )

    @property
    def fills_missing(self) -> bool:
        """Whether missing values are filled in."""
        return self.missing in FILL_METHODS

    @property
    def is_standardized(self) -> bool:
        """Whether every non-constant column is scaled to unit variance."""
        return self.scale is True

    def describe_transforms(self) -> list[str]:
        """Return one phrase for each transformation of the data, in order, for display."""
        phrases = self.preprocess.split(",") if self.preprocess else []
        if self.top:
            phrases.append(f"the {self.top:,} most variable columns")
        if self.matrix == "covariance":
            phrases.append("from a covariance matrix")
        else:
            phrases.append("centred" if self.center else "not centred")
        if isinstance(self.scale, MixedScale):
            phrases.append("scaled as in FAMD" if self.scale.numbers else "scaled as in MCA")
        elif isinstance(self.scale, str):
            phrases.append(_SCALE_DESCRIPTIONS[self.scale])
        elif self.scale:
            phrases.append("scaled" if self.is_standardized else "scaled by given divisors")
        if self.whiten:
            phrases.append("ZCA-whitened" if self.whiten == "zca" else "whitened")
        return phrases

    def align_scale(self, features: Names | None, column_count: int) -> Options:
        """Return these options with any explicit divisors in the order of the data's columns."""
        if not isinstance(self.scale, tuple | dict):
            return self
        divisors = align_to_columns("scale", self.scale, features, column_count)
        return replace(self, scale=tuple(divisors.tolist()))

    def _reject_conflicts(self, option: Keyword, reason: str) -> None:
        """Raise if a row-transforming option is combined with ``option``, citing ``reason``."""
        conflicts = {
            Keyword("preprocess"): self.preprocess,
            Keyword("top"): self.top,
            Keyword("center", False): not self.center,
            Keyword("mixed", True): self.mixed,
        }
        for other, is_set in conflicts.items():
            if is_set and other != option:
                raise OptionError(
                    option, f" {reason}, so it cannot be combined with ", other, ". Leave one out."
                )

    def _validate_matrix(self) -> None:
        if self.matrix == "covariance":
            self._reject_conflicts(Keyword("matrix", "covariance"), "gives no rows")
        elif self.n_samples is not None:
            raise OptionError(
                Keyword("n_samples"),
                " is the number of rows from which a covariance matrix was computed. Pass ",
                Keyword("matrix", "covariance"),
                " with it, or leave it out.",
            )
        else:  # matrix="data"
            vars(self).update(matrix=None, rows_confirmed=True)


def align_to_columns(name: str, values: Any, features: Names | None, column_count: int) -> Array:
    """Return one number for each column. A mapping or a Series is matched to ``features``."""
    if hasattr(values, "items"):
        entries = dict(values.items())
        missing_features = [feature for feature in features or () if feature not in entries]
        # The default index of a Series, 0, 1, 2, ..., is positional.
        if missing_features and list(entries) != list(range(len(entries))):
            raise OptionError(
                Keyword(name), f' has no entry for column "{missing_features[0]}". Add one.'
            )
        values = [
            entries[key] for key in (features if features and not missing_features else entries)
        ]
    vector = to_float64(values)
    if vector.shape != (column_count,):
        raise OptionError(
            Keyword(name),
            f" has {vector.size:,} entries, and the data has {column_count:,} columns. "
            "Give one for each column.",
        )
    return vector


def _normalize_divisors(scale: Any) -> Scale:
    """Return the divisors in ``scale`` as a tuple, or as a dict if they have names."""
    by_name = dict(scale.items()) if hasattr(scale, "items") else None
    try:
        values = to_float64(scale if by_name is None else list(by_name.values()))
    except TypeError, ValueError:
        values = np.empty(0)
    if values.ndim != 1 or not values.size:
        raise OptionError(
            Keyword("scale"), f" is not a vector of numbers. Pass {_CONSTRAINTS['scale']}."
        )
    is_valid = np.isfinite(values) & (values > 0)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise OptionError(
            f"scale[{index if by_name is None else list(by_name)[index]!r}] is {values[index]}. "
            "Each column is divided by its entry, so every one must be positive and finite."
        )
    divisors = values.tolist()
    return tuple(divisors) if by_name is None else dict(zip(by_name, divisors, strict=True))


_CONSTRAINTS = {
    "n_components": allow_integers(0)
    | allow_reals("a fraction between 0 and 1", lambda value: 0 < value < 1)
    | allow_choices(ComponentRule)
    | NONE,
    "center": FLAG,
    "scale": FLAG
    | allow_choices(ScaleRule)
    | allow_if("", lambda value: isinstance(value, MixedScale))
    | allow_if(
        "one positive number for each column",
        lambda value: hasattr(value, "__len__") and not isinstance(value, str),
        _normalize_divisors,
    ),
    "whiten": FLAG | allow_choices(WhitenOption),
    # A built-in integer is not converted to a float, so that a saved model records it as given.
    "ddof": allow_if("", lambda value: type(value) is int and value >= 0) | NON_NEGATIVE,
    "missing": allow_choices(MissingOption),
    "tol": allow_reals(">= 0 and < 1", lambda value: 0 <= value < 1),
    "solver": allow_choices(SolverOption),
    "top": POSITIVE_INTEGER,
    "mixed": FLAG,
    "matrix": allow_choices(MatrixOption),
    "n_samples": allow_integers(2),
}
