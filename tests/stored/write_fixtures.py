"""Writes the fixtures of `test_stored_objects.py`. Run it with the package at commit 7414d16."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

import eigenaxis as ea

DIRECTORY = Path(__file__).parent / "7414d16"


def write_inputs():
    rng = np.random.default_rng(0)
    values = np.exp(0.3 * rng.normal(size=(40, 2)) @ rng.normal(size=(2, 5)))
    table = pd.DataFrame(values + rng.uniform(0, 0.1, (40, 5)), columns=list("abcde")).round(3)
    table.to_csv(DIRECTORY / "table.csv", index=False)
    table.mask(rng.random(table.shape) < 0.1).to_csv(DIRECTORY / "missing.csv", index=False)
    table.assign(group=list("wxyz") * 10).to_csv(DIRECTORY / "mixed.csv", index=False)
    # 12 samples and 20 variants, in which any byte is four valid calls.
    (DIRECTORY / "calls.bed").write_bytes(b"\x6c\x1b\x01" + rng.bytes(3 * 20))
    (DIRECTORY / "calls.bim").write_text("".join(f"1 rs{i} 0 {i + 1} A G\n" for i in range(20)))
    (DIRECTORY / "calls.fam").write_text("".join(f"f s{i} 0 0 0 -9\n" for i in range(12)))
    (counts := DIRECTORY / "counts").mkdir()
    scipy.io.mmwrite(counts / "matrix.mtx", sp.coo_array(rng.poisson(2, (4, 10))))
    (counts / "barcodes.tsv").write_text("".join(f"AAC{i}-1\n" for i in range(10)))
    (counts / "genes.tsv").write_text("E0\tID2\nE1\tTBCE\nE2\tCD3\nE3\tTBCE\n")
    return table


def write_fixtures():
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir()
    table, results = write_inputs(), {}
    for name, path, options in [
        ("imputed", "missing.csv", {"missing": "impute"}),
        ("preprocessed", "table.csv", {"preprocess": "log", "top": 4}),
        ("mixed", "mixed.csv", {"mixed": True}),
        ("genotypes", "calls.bed", {}),
        ("counts", "counts", {"preprocess": "log1p"}),
    ]:
        model = ea.fit(DIRECTORY / path, 2, **options)
        model.save(DIRECTORY / f"{name}.npz")
        results[name] = model.transform(DIRECTORY / path)

    monitor = ea.analyze(table, 2, scale=True).monitor()
    monitor.save(DIRECTORY / "monitor.npz")
    results["limits"] = [monitor.t2_limit, monitor.q_limit]
    results["monitor"] = monitor.check(table)[["t2", "q"]]

    missing = pd.read_csv(DIRECTORY / "missing.csv")
    estimators = {
        "imputing_pca": (ea.PCA(2, missing="impute").fit(missing), missing),
        "counts_pca": (ea.PCA(2).fit(DIRECTORY / "counts"), DIRECTORY / "counts"),
        "truncated_svd": (ea.TruncatedSVD(2).fit(table), table),
        "kernel_pca": (ea.KernelPCA(2, kernel="rbf").fit(table[:12]), table),
    }
    results |= {name: estimator.transform(data) for name, (estimator, data) in estimators.items()}
    objects = {name: estimator for name, (estimator, _) in estimators.items()}
    objects["genotypes"] = ea.load(DIRECTORY / "genotypes.npz")
    objects["partial_pca"] = ea.PCA(2).partial_fit(table[:25])
    objects["incremental_pca"] = ea.IncrementalPCA(2).partial_fit(table[:25])
    objects["moments"] = ea.Moments.of(table[:25])
    (DIRECTORY / "objects.pickle").write_bytes(pickle.dumps(objects))
    np.savez(DIRECTORY / "results.npz", **results)


if __name__ == "__main__":
    write_fixtures()
