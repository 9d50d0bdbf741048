"""Pickles do not depend on the package's layout, and those of earlier releases still load."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.base import clone
from stored.cases import CASES, FIRST_CASES, MISSING, TABLE, CustomPCA, compute_outputs

import eigenaxis as ea
from eigenaxis import migrations

DIRECTORY = Path(__file__).parent
COMMITS = ["d9b885a", "7414d16"]
STORED_CASES = [("d9b885a", name) for name in FIRST_CASES] + [("7414d16", name) for name in CASES]

# scikit-learn warns whenever its version is not the one that wrote a pickle.
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


class StubUnpickler(pickle.Unpickler):
    """Loads an older pickle as if none of its modules existed any more."""

    def find_class(self, module, name):
        if not module.startswith("eigenaxis."):
            return super().find_class(module, name)
        return migrations.resolve_legacy_class(module.removeprefix("eigenaxis."), name)


class PublicUnpickler(pickle.Unpickler):
    """Fails on any name in the package other than a public class."""

    def find_class(self, module, name):
        if module.partition(".")[0] == "eigenaxis":
            assert (module, name in ea.__all__) == ("eigenaxis", True), name
        return super().find_class(module, name)


def require_library(name):
    if name.endswith("torch"):
        pytest.importorskip("torch")


def read_pickle(commit, name):
    require_library(name)
    with ZipFile(DIRECTORY / commit / "pickles.zip") as archive:
        return archive.read(name)


def build_case(name):
    require_library(name)
    return CASES[name][0]()


def compute_flat_outputs(name, instance):
    return np.concatenate([output.ravel() for output in compute_outputs(name, instance)])


def assert_stored_outputs(commit, name, instance):
    is_float32 = name in ("partial_float32", "model_float32", "pcoa_condensed")
    tolerance = 1e-5 if is_float32 else 1e-9
    with np.load(DIRECTORY / commit / "expected.npz") as expected:
        assert_allclose(compute_flat_outputs(name, instance), expected[name], tolerance, tolerance)


@pytest.mark.parametrize("unpickler", [pickle.Unpickler, StubUnpickler])
@pytest.mark.parametrize(("commit", "name"), STORED_CASES)
def test_stored_pickle_gives_stored_outputs(commit, name, unpickler):
    instance = unpickler(io.BytesIO(read_pickle(commit, name))).load()
    PublicUnpickler(io.BytesIO(pickle.dumps(instance))).load()
    assert_stored_outputs(commit, name, instance)


@pytest.mark.parametrize("commit", COMMITS)
def test_stored_pickles_load_without_prior_import(commit):
    program = (
        "import pickle, sys, zipfile\n"
        "with zipfile.ZipFile(sys.argv[1]) as archive:\n"
        "    for name in ('moments_frame', 'monitor', 'csv_file', 'partial_sparse'):\n"
        "        assert type(pickle.loads(archive.read(name))).__module__ == 'eigenaxis'\n"
    )
    subprocess.run([sys.executable, "-c", program, DIRECTORY / commit / "pickles.zip"], check=True)


def test_stored_pickle_loads_after_package_is_reimported():
    """A hot reloader deletes the modules, which leaves two finders that delegate to each other."""
    program = (
        "import pickle, sys, zipfile, eigenaxis\n"
        "for name in [name for name in sys.modules if name.startswith('eigenaxis')]:\n"
        "    del sys.modules[name]\n"
        "import eigenaxis\n"
        "model = pickle.loads(zipfile.ZipFile(sys.argv[1]).read('model_steps'))\n"
        "assert type(model) is eigenaxis.Model\n"
    )
    archive_path = DIRECTORY / "7414d16" / "pickles.zip"
    subprocess.run([sys.executable, "-c", program, archive_path], check=True)


def test_legacy_module_shadows_no_current_name():
    """Importing ``package.name`` overwrites the attribute ``name`` of the package."""
    program = (
        "import importlib, eigenaxis.migrations\n"
        "for path in sorted(eigenaxis.migrations._LEGACY_MODULES):\n"
        "    parent, _, name = path.rpartition('.')\n"
        "    value = vars(importlib.import_module(parent)).get(name)\n"
        "    assert value is None or value is importlib.import_module(path), path\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("commit", COMMITS)
def test_stored_joblib_pipeline_gives_stored_outputs(commit):
    pipeline = joblib.load(DIRECTORY / commit / "pipeline.joblib")
    assert_stored_outputs(commit, "estimator_pipeline", pipeline)


@pytest.mark.parametrize("commit", COMMITS)
def test_stored_subclass_keeps_its_type_and_attributes(commit):
    estimator = pickle.loads(read_pickle(commit, "estimator_subclass"))
    assert (type(estimator), estimator.comment) == (CustomPCA, "user attribute")
    assert estimator.get_params() == ea.PCA(2).get_params()


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", ["model_torch", "partial_torch"])
def test_stored_pickle_keeps_its_device(commit, name):
    instance = pickle.loads(read_pickle(commit, name))
    assert getattr(instance, "model_", instance).components.device.type == "cpu"


@pytest.mark.parametrize("name", ["estimator_from_steps", "estimator_from_mixed"])
def test_clone_of_stored_estimator_repeats_its_preprocessing(name):
    estimator = pickle.loads(read_pickle("7414d16", name))
    refitted = clone(estimator).fit(CASES[name][1])
    assert_allclose(refitted.explained_variance_, estimator.explained_variance_)


def test_first_release_estimator_transforms_and_refits():
    estimator = pickle.loads((DIRECTORY / "d9b885a" / "usarrests.pickle").read_bytes())
    table = pd.read_csv(ea.sample("usarrests"), index_col=0)
    assert type(estimator) is ea.PCA
    assert_allclose(estimator.explained_variance_, [2.4802416, 0.9897652], rtol=1e-7)
    assert_allclose(estimator.transform(table), clone(estimator).fit_transform(table), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "load"), [("model_imputed", ea.load), ("monitor", ea.Monitor.load)]
)
def test_version_1_file_gives_stored_outputs(name, load):
    assert_stored_outputs("d9b885a", name, load(DIRECTORY / "d9b885a" / f"{name}.npz"))


@pytest.mark.parametrize("name", CASES)
def test_pickle_names_only_public_classes_and_is_bit_exact(name):
    instance = build_case(name)
    copies = [PublicUnpickler(io.BytesIO(pickle.dumps(instance))).load(), copy.deepcopy(instance)]
    expected = compute_flat_outputs(name, instance)
    for restored in copies:
        assert type(restored) is type(instance)
        assert_array_equal(compute_flat_outputs(name, restored), expected)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("kernel", "part"))])
def test_estimator_state_has_no_private_attribute(name):
    estimator = build_case(name)
    state = estimator.__getstate__()
    # Earlier releases expect an object under this key, so they fail instead of ignoring the fit.
    assert type(state.pop("_fitted")) is dict
    assert not [key for key in state if key.startswith("_")]
    assert estimator.__sklearn_is_fitted__()


def test_pickle_keeps_subclass_and_user_attributes():
    estimator = pickle.loads(pickle.dumps(build_case("estimator_subclass")))
    assert (type(estimator), estimator.comment) == (CustomPCA, "user attribute")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_is_supported(protocol):
    estimator = ea.PCA(2, missing="impute").fit(MISSING)
    restored = pickle.loads(pickle.dumps(estimator, protocol))
    assert_array_equal(restored.transform(MISSING), estimator.transform(MISSING))


def test_memory_mapped_estimator_continues_partial_fit(tmp_path):
    estimator = ea.PCA(2).fit(TABLE).partial_fit(TABLE[:5])
    joblib.dump(estimator, path := tmp_path / "pca.joblib")
    restored = joblib.load(path, mmap_mode="r").partial_fit(TABLE)
    assert_array_equal(restored.components_, estimator.partial_fit(TABLE).components_)


def test_coordinates_with_several_tiles_are_restored():
    rows = np.random.default_rng(0).normal(size=(1100, 3))
    result = ea.pcoa(pdist(rows, "cityblock"), 2)
    restored = pickle.loads(pickle.dumps(result))
    assert restored.total == result.total
    assert restored.smallest_eigenvalue == result.smallest_eigenvalue


@pytest.mark.parametrize(
    "name",
    ["unfitted_pca", "model_frame", "moments_frame", "monitor", "certificate", "eof", "pcoa_frame"],
)
def test_newer_format_version_raises(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "FORMAT_VERSION", 99)
        content = pickle.dumps(build_case(name))
    with pytest.raises(ea.DataError, match=r"format version 99.*Upgrade"):
        pickle.loads(content)
