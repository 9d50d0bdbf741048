"""`Certificate`: the measured accuracy of a model, and the checks against the contract."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from eigenaxis._typing import FloatArray
from eigenaxis.backends.block import Array
from eigenaxis.linalg.contract import Contract
from eigenaxis.migrations import PickleState, add_version, set_public_module, upgrade_state

SUPPLIED = "supplied"
"""The ``solver`` of supplied components, which have not been checked against data."""


@set_public_module
@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """The checks that show that a model is the PCA of some data, with their measured errors.

    `Model.certificate` and `Model.verify` provide one. The constructor is not public.

    Attributes
    ----------
    solver : str
        The route: ``"covariance"``, ``"gram"``, ``"krylov"`` or ``"qr"``. It is ``"supplied"`` for
        `Model.from_components`, and ``"pairwise"`` for a kernel matrix or a distance matrix.
    reason : str
        Why the route was chosen.
    passes : int
        The number of passes over the data.
    residuals : ndarray of shape (k,)
        ‖Cw − λw‖ / λ for each component. For a null component the divisor is λ₁.
    variance_errors : ndarray of shape (k,)
        An upper estimate of each variance's absolute error, including rounding.
    orthogonality : float
        The largest absolute entry of WᵀW − I.
    failures : tuple of str
        A description of each check that failed.
    imputed : int
        The number of imputed values. The errors then refer to the imputed table.
    note : str
        A qualification of the result, or the empty string.
    arithmetic : str
        The number format of the data's products, such as ``"8-bit integers"`` or ``"float64"``.
    method : str
        The eigensolver: ``"divide and conquer"``, ``"tridiagonal"``, ``"Lanczos"``,
        ``"subspace iteration"`` or ``"SVD"``.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> certificate = ea.fit(ea.sample("usarrests"), 2).certificate
    >>> certificate.ok, bool(certificate.residuals.max() < 1e-8)
    (True, True)
    """

    solver: str
    reason: str
    passes: int
    residuals: FloatArray
    variance_errors: FloatArray
    orthogonality: float
    failures: tuple[str, ...] = ()
    imputed: int = 0
    note: str = ""
    arithmetic: str = ""
    method: str = ""

    def __post_init__(self) -> None:
        self.residuals.setflags(write=False)
        self.variance_errors.setflags(write=False)

    @property
    def ok(self) -> bool:
        """Whether every check meets the accuracy contract."""
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """Convert the certificate to built-in types, as for JSON.

        Returns
        -------
        dict
            Each attribute and ``ok`` by name, with lists in place of arrays and tuples.
        """
        fields = {name: np.asarray(value).tolist() for name, value in vars(self).items()}
        return {**fields, "ok": self.ok}

    def __getstate__(self) -> PickleState:
        return add_version(encode_certificate(self))

    def __setstate__(self, state: PickleState) -> None:
        vars(self).update(vars(decode_certificate(upgrade_state("certificate", state))))

    def __repr__(self) -> str:
        if self.solver == SUPPLIED:
            return "Certificate: not checked. The components were supplied: call verify(data)."
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        lines = [
            f"Certificate: {'ok' if self.ok else 'FAILED'}",
            *(f"  failed          {failure}" for failure in self.failures),
            f"  solver          {self.solver}, {passes}: {self.reason}",
            *([f"  arithmetic      {self.arithmetic}"] if self.arithmetic else []),
            *([f"  eigenvalues     {self.method}"] if self.method else []),
            f"  residual        at most {self.residuals.max(initial=0):.1e} of the variance",
            f"  variance error  at most {self.variance_errors.max(initial=0):.1e}",
            f"  orthogonality   {self.orthogonality:.1e}",
        ]
        return "\n".join([*lines, f"  note            {self.note}"] if self.note else lines)


def encode_certificate(certificate: Certificate) -> PickleState:
    """Return the entries that represent a certificate in a model file or a pickle."""
    return {
        "solver": str(certificate.solver),
        "reason": str(certificate.reason),
        "passes": int(certificate.passes),
        "imputed": int(certificate.imputed),
        "note": str(certificate.note),
        "arithmetic": str(certificate.arithmetic),
        "method": str(certificate.method),
        "failures": tuple(map(str, certificate.failures)),
        "residuals": certificate.residuals,
        "variance_errors": certificate.variance_errors,
        "orthogonality": float(certificate.orthogonality),
    }


def decode_certificate(state: PickleState) -> Certificate:
    """Invert `encode_certificate`. The earliest files lack ``arithmetic`` and ``method``."""
    return Certificate(
        solver=state["solver"],
        reason=state["reason"],
        passes=state["passes"],
        imputed=state["imputed"],
        note=state["note"],
        arithmetic=state.get("arithmetic", ""),
        method=state.get("method", ""),
        failures=tuple(map(str, state["failures"])),
        residuals=state["residuals"],
        variance_errors=state["variance_errors"],
        orthogonality=float(state["orthogonality"]),
    )


def list_failed_checks(
    contract: Contract,
    eigenvalues: Array,
    errors: Array,
    residuals: Array,
    orthogonality: float,
    max_eigenvalue: float,
    null_thresholds: Array | None = None,
) -> list[str]:
    """Return a message for each violated clause of ``contract``. All arguments share one unit.

    ``null_thresholds`` is the variance up to which each component is null, if it is not uniform.
    """
    failures = []
    if not orthogonality <= contract.orthogonality_tolerance:
        failures.append(f"the components are {orthogonality:.1e} from orthonormal")
    for passed, message in (
        (
            residuals <= contract.compute_residual_limits(eigenvalues, max_eigenvalue),
            "is not an eigenvector with its variance",
        ),
        (
            contract.is_accurate(eigenvalues, errors, max_eigenvalue, null_thresholds),
            "has a variance that differs from the eigenvalue at its index",
        ),
    ):
        if np.count_nonzero(passed) < len(passed):
            failures.append(f"PC{int(passed.argmin()) + 1} {message}")
    return failures
