"""Write the fixtures of `test_pickles.py`, with the release that is on ``PYTHONPATH``.

Run it from ``tests`` as ``python -m stored.write_pickles COMMIT``.
"""

import pickle
import sys
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import joblib
import numpy as np
from stored.cases import CASES, FIRST_CASES, compute_outputs


def write_pickles(commit):
    directory = Path(__file__).parent / commit
    directory.mkdir(exist_ok=True)
    cases, expected = FIRST_CASES if commit == "d9b885a" else CASES, {}
    with ZipFile(directory / "pickles.zip", "w", ZIP_DEFLATED) as archive:
        for name, (build, _) in cases.items():
            archive.writestr(name, pickle.dumps(instance := build()))
            outputs = compute_outputs(name, instance)
            expected[name] = np.concatenate([output.ravel() for output in outputs])
    np.savez_compressed(directory / "expected.npz", **expected)
    joblib.dump(cases["estimator_pipeline"][0](), directory / "pipeline.joblib")
    if commit == "d9b885a":
        for name in ("model_imputed", "monitor"):
            cases[name][0]().save(directory / f"{name}.npz")


if __name__ == "__main__":
    write_pickles(sys.argv[1])
