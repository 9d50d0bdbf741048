import os
import shutil

import pytest
from devices import ALL_DEVICES, SOLVER_DEVICES, use_device

# Triton reads this when it is imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small tables span several chunks, segments, tiles and uploads."""
    for name, size in {
        "products.DEVICE_CHUNK_ELEMENTS": 4000,
        "products.SEGMENT_LENGTH": 64,
        "sparse.TILE_ELEMENTS": 8000,
        "upload.STAGING_BYTES": 8000,
        "_SCORE_ELEMENTS": 4000,
    }.items():
        monkeypatch.setattr(f"eigenaxis.backends.gpu.{name}", size)
    monkeypatch.setattr("eigenaxis.backends.gpu.DeviceBlock.iter_chunks.__defaults__", (0, 1))


@pytest.fixture(params=ALL_DEVICES)
def device(request, monkeypatch, small_chunks):
    with use_device(request.param, monkeypatch) as (device, _):
        yield device


@pytest.fixture(params=SOLVER_DEVICES)
def solver_device(request, monkeypatch):
    """A `SolverDevice`, which also stores the matrices and runs the eigensolvers."""
    with use_device(request.param, monkeypatch) as (device, _):
        yield device


@pytest.fixture
def torch():
    import torch

    return torch
