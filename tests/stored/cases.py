"""The objects that are pickled, and the outputs that are compared after loading them.

Only the public API is used, so that every release can run this module.
"""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.spatial.distance import pdist, squareform
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import eigenaxis as ea

INPUT_DIRECTORY = Path(__file__).parent / "7414d16"
TABLE, MISSING, MIXED = (
    pd.read_csv(INPUT_DIRECTORY / f"{name}.csv") for name in ("table", "missing", "mixed")
)
ARRAY = np.ascontiguousarray(TABLE)
SPARSE = sp.csr_array(np.where(ARRAY > 1, ARRAY, 0))
VERY_SPARSE = sp.hstack([SPARSE, sp.csr_array((40, 95))], format="csr")
WIDE = np.ascontiguousarray(ARRAY.T)
LARGE_INTEGERS = (ARRAY * 1000).astype(np.int64) + 2**60
HASHABLE_NAMES = TABLE.set_axis([("a", 1), frozenset("b"), pd.Period("2020"), b"d", 5], axis=1)
WEIGHTS = np.arange(40) % 3 + 1.0
GENOTYPES = INPUT_DIRECTORY / "calls.bed"
GRAM = ARRAY @ ARRAY[:12].T
DISTANCES = pd.DataFrame(squareform(pdist(ARRAY[:6], "cityblock")), [*"uvwxyz"], [*"uvwxyz"])
ALL_STEPS = "normalize,hellinger,sqrt,log1p,clr=1,snv,derivative=1:3:2"


class CustomPCA(ea.PCA):
    """A user's subclass."""


def compute_laplacian(left, right):
    return np.exp(-np.abs(left - right).sum())


def create_tensor(array):
    return importlib.import_module("torch").tensor(array)


def create_field():
    coords = {"time": np.arange(20), "lat": [0.0, 30.0], "lon": np.arange(5.0)}
    xarray = importlib.import_module("xarray")
    return xarray.DataArray(ARRAY.reshape(20, 2, 5), coords, name="sst", attrs={"units": "K"})


def overflow_buffer(estimator):
    """Add enough rows for `partial_fit` to summarize them, then a batch that stays buffered."""
    return estimator.partial_fit(np.tile(ARRAY, (32_000, 1))).partial_fit(ARRAY[:7])


def access_cache(instance, method, data):
    """Call a method, so that the pickle includes any cached attributes."""
    getattr(instance, method)(data)
    return instance


def add_attribute(estimator):
    estimator.comment = "user attribute"
    return estimator


def fit_kernel(data=ARRAY, **parameters):
    return ea.KernelPCA(2, fit_inverse_transform=True, **parameters).fit(data[:12])


# Each name maps to a function that builds the object, and to the data that it is evaluated on.
# The name's prefix selects the outputs in `compute_outputs`.
FIRST_CASES = {
    "unfitted_pca": (lambda: ea.PCA(2, whiten=True), ARRAY),
    "estimator_array": (lambda: ea.PCA(2, whiten=True).fit(ARRAY), ARRAY),
    "estimator_frame": (lambda: ea.PCA(0.9, scale=True).fit(TABLE), TABLE),
    "estimator_subclass": (lambda: add_attribute(CustomPCA(2).fit(ARRAY)), ARRAY),
    "estimator_pipeline": (
        lambda: (
            make_pipeline(StandardScaler(), ea.PCA(2)).set_output(transform="pandas").fit(TABLE)
        ),
        TABLE,
    ),
    "partial_buffered": (lambda: ea.PCA(2).partial_fit(TABLE[:9]).partial_fit(TABLE[9:]), TABLE),
    "partial_one_row": (lambda: ea.PCA(2).partial_fit(ARRAY[:1]), ARRAY),
    "partial_solved": (lambda: access_cache(ea.PCA(2).partial_fit(ARRAY), "score", ARRAY), ARRAY),
    "partial_weighted": (lambda: ea.PCA(2).partial_fit(ARRAY, sample_weight=WEIGHTS), ARRAY),
    "partial_wide": (lambda: ea.PCA(2).partial_fit(WIDE[:3]), WIDE),
    "partial_sparse": (lambda: ea.PCA(2).partial_fit(SPARSE), SPARSE),
    "partial_float32": (lambda: ea.PCA(2).partial_fit(np.float32(ARRAY)), np.float32(ARRAY)),
    "partial_integers": (lambda: ea.PCA(2).partial_fit(LARGE_INTEGERS), LARGE_INTEGERS),
    "partial_after_fit": (lambda: ea.PCA(2, scale=True).fit(ARRAY).partial_fit(ARRAY[:7]), ARRAY),
    "partial_large_batch": (
        lambda: ea.PCA(2).partial_fit(np.tile(ARRAY[:4], (20_000, 4))),
        np.tile(ARRAY, 4),
    ),
    "partial_scatter": (lambda: overflow_buffer(ea.PCA(2)), ARRAY),
    "partial_factor": (lambda: overflow_buffer(ea.PCA()), ARRAY),
    "partial_torch": (lambda: ea.PCA(2).partial_fit(create_tensor(ARRAY)), ARRAY),
    "model_frame": (lambda: access_cache(ea.fit(TABLE, 2, scale=True), "q", TABLE), TABLE),
    "model_hashable_names": (lambda: ea.fit(HASHABLE_NAMES, 2), HASHABLE_NAMES),
    "model_whitened": (lambda: ea.fit(ARRAY, 2, center=False, whiten=True, ddof=0), ARRAY),
    "model_float32": (lambda: ea.fit(np.float32(ARRAY), 2), np.float32(ARRAY)),
    "model_imputed": (
        lambda: access_cache(ea.fit(MISSING, 2, missing="impute"), "q", MISSING),
        MISSING,
    ),
    "model_supplied": (
        lambda: ea.Model.from_components(np.eye(2, 5), ARRAY[0], variances=[2, 1]),
        ARRAY,
    ),
    "model_torch": (lambda: ea.fit(create_tensor(ARRAY), 2), ARRAY),
    "moments_frame": (lambda: ea.Moments.of(TABLE[:25], WEIGHTS[:25]), TABLE),
    "moments_huge_values": (lambda: ea.Moments.of(ARRAY[:25] * 1e140), ARRAY * 1e140),
    "monitor": (
        lambda: access_cache(ea.analyze(TABLE, 2, scale=True).monitor(), "check", TABLE * 2),
        TABLE * 1.1,
    ),
    "certificate": (lambda: ea.Model.from_components(np.eye(2, 5)).verify(ARRAY), None),
    "csv_file": (lambda: ea.File("table.csv", sep="comma", na=["?"]), None),
}
CASES = FIRST_CASES | {
    "unfitted_incremental": (lambda: ea.IncrementalPCA(2), ARRAY),
    "unfitted_svd": (lambda: ea.TruncatedSVD(2), ARRAY),
    "unfitted_kernel": (lambda: ea.KernelPCA(2, kernel="rbf"), ARRAY),
    "estimator_imputing": (lambda: ea.PCA(2, missing="impute").fit(MISSING), MISSING),
    "estimator_incremental": (lambda: ea.IncrementalPCA(2).fit(TABLE), TABLE),
    "estimator_svd_frame": (lambda: ea.TruncatedSVD(2).fit(TABLE), TABLE),
    "estimator_svd_sparse": (lambda: ea.TruncatedSVD(2).fit(SPARSE), SPARSE),
    "estimator_from_steps": (
        lambda: ea.PCA.from_model(ea.fit(TABLE, 2, preprocess="log", top=4, ddof=0)),
        TABLE,
    ),
    "estimator_from_mixed": (lambda: ea.PCA.from_model(ea.fit(MIXED, 2, mixed=True)), MIXED),
    "partial_incremental": (lambda: ea.IncrementalPCA(2).partial_fit(ARRAY), ARRAY),
    "partial_divisors": (lambda: ea.PCA(2, scale=[1, 2, 3, 4, 5]).partial_fit(ARRAY), ARRAY),
    "partial_dropping": (lambda: ea.PCA(2, missing="drop").partial_fit(MISSING), MISSING),
    "kernel_linear": (lambda: fit_kernel(TABLE), TABLE),
    "kernel_cosine": (lambda: fit_kernel(kernel="cosine"), ARRAY),
    "kernel_constant": (lambda: fit_kernel(np.ones((12, 5))), ARRAY),
    "kernel_poly": (lambda: fit_kernel(kernel="poly", degree=2), ARRAY),
    "kernel_sigmoid": (lambda: fit_kernel(kernel="sigmoid", gamma=0.01, coef0=0.1), ARRAY),
    "kernel_rbf": (lambda: fit_kernel(TABLE, kernel="rbf", gamma=2.0), TABLE),
    "kernel_rbf_small_gamma": (lambda: fit_kernel(kernel="rbf", gamma=0.01), ARRAY),
    "kernel_rbf_sparse": (lambda: fit_kernel(VERY_SPARSE, kernel="rbf"), VERY_SPARSE),
    "kernel_callable": (lambda: fit_kernel(kernel=compute_laplacian), ARRAY),
    "kernel_precomputed": (lambda: ea.KernelPCA(2, kernel="precomputed").fit(GRAM[:12]), GRAM),
    "model_steps": (lambda: ea.fit(TABLE, 2, preprocess=ALL_STEPS, top=4), TABLE),
    "model_half_min": (lambda: ea.fit(MISSING, 2, preprocess="log", missing="half-min"), MISSING),
    "model_mean": (lambda: ea.fit(MISSING, 2, missing="mean", scale="pareto"), MISSING),
    "model_zca": (lambda: ea.fit(ARRAY, whiten="zca", scale=[1, 2, 3, 4, 5]), ARRAY),
    "model_mixed": (lambda: ea.fit(MIXED, 2, mixed=True), MIXED),
    "model_genotypes": (lambda: ea.fit(GENOTYPES, 2), GENOTYPES),
    "model_covariance": (
        lambda: ea.fit(TABLE.cov(), 2, matrix="covariance", n_samples=40),
        TABLE - TABLE.mean(),
    ),
    "eof": (lambda: ea.eof(create_field(), 3), None),
    "eof_rotated": (
        lambda: access_cache(ea.eof(create_field(), 3).rotate(), "transform", create_field()),
        None,
    ),
    "pcoa_frame": (lambda: ea.pcoa(DISTANCES, 2), None),
    "pcoa_condensed": (lambda: ea.pcoa(np.float32(pdist(ARRAY[:6], "chebyshev"))), None),
}


def compute_outputs(name, instance):
    """Return the results of the object of a case, as a list of arrays."""
    data = CASES[name][1]
    match name.partition("_")[0]:
        case "unfitted":
            outputs = [instance.fit_transform(data)]
        case "estimator":
            outputs = [instance.transform(data), getattr(instance, "explained_variance_", 0)]
        case "partial":
            outputs = [instance.partial_fit(data).explained_variance_, instance.transform(data)]
        case "kernel":
            outputs = [instance.transform(data), instance.certificate_.variance_errors]
            if instance.fit_inverse_transform:
                outputs.append(instance.inverse_transform(outputs[0]))
        case "model":
            outputs = [instance.transform(data), instance.t2(data), instance.q(data)]
            outputs += [instance.variances, instance.certificate.residuals, instance.weight]
        case "moments":
            outputs = [instance.merge(ea.Moments.of(data[25:])).fit(2).transform(data)]
        case "monitor":
            outputs = [instance.check(data).drop(columns="variables"), instance.training]
        case "certificate":
            outputs = [instance.residuals, instance.passes, len(instance.failures)]
        case "csv":
            outputs = [ord(instance.sep), len(instance.na)]
        case "eof":
            outputs = [instance.transform(create_field()), instance.scores, instance.patterns]
        case "pcoa":
            outputs = [instance.scores, instance.variance_ratios, instance.smallest_eigenvalue]
            outputs += [instance.negative_share, instance.certificate.variance_errors]
    return [np.asarray(output, np.float64) for output in outputs]
