"""Test devices: real GPUs, and CPU tensors with CUDA's restrictions emulated."""

import contextlib
import functools
import importlib
import importlib.util
import os
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from oracle import assert_contract
from threadpoolctl import threadpool_limits

from eigenaxis.backends.gpu import CuPyDevice, Device, JaxDevice, TorchDevice, devices, products
from eigenaxis.linalg import device_costs

H100 = device_costs.DeviceRates(59e12, 51e12, 766e12, 3e12, 80e9)
CONSUMER_CARD = device_costs.DeviceRates(1.3e12, 82e12, 165e12, 1e12, 24e9)

# "torch" and "triton" are CPU tensors, the second with the kernels in Triton's interpreter.
# "alone" is a GPU library as it runs where Triton is not installed.
# "dlpack" is JAX on the CPU, with its arrays handed to PyTorch as they are on a GPU.
SOLVER_DEVICES = ["torch", "torch:cuda", "cupy:cuda", "cupy:alone", "jax:cuda"]
ALL_DEVICES = ["strict", "strict:device1", "jax", "jax:alone", "jax:dlpack", *SOLVER_DEVICES]

# The interpreter is slow, so only the tests that depend on the kernels run in it too.
include_interpreter = pytest.mark.parametrize(
    "solver_device", ["triton", *SOLVER_DEVICES], indirect=True
)

_FACTORIES = {"zeros", "ones", "empty", "full", "eye", "arange", "rand", "randn", "tensor"}
_SYNCHRONIZING = {"numpy", "item", "tolist", "nonzero", "linalg_eigh"}
_SYNCHRONIZING |= {"__bool__", "__float__", "__int__", "__index__"}


@functools.cache
def has_gpu(library):
    if not importlib.util.find_spec(library):
        return False
    module = importlib.import_module(library)
    return module.devices()[0].platform == "gpu" if library == "jax" else module.cuda.is_available()


def find_device(name):
    library, _, variant = name.partition(":")
    if library == "strict":
        import array_api_strict as strict

        return Device(strict.Device(variant or "CPU_DEVICE"), "array_api_strict")
    variant = "" if variant == "dlpack" else variant
    if variant and not has_gpu(library):
        pytest.skip(f"no GPU for {library}")
    if library == "jax":
        jax = importlib.import_module("jax")
        first = jax.devices()[0] if variant else jax.devices("cpu")[0]
        return JaxDevice((first.platform, first.id))
    importlib.import_module("cupy" if library == "cupy" else "torch")
    return CuPyDevice(0) if library == "cupy" else TorchDevice("cuda:0" if variant else "cpu")


@contextlib.contextmanager
def use_device(name, monkeypatch):
    """Yield a device whose arrays use the GPU code path, and a log of its host transfers."""
    device, log = find_device(name), SimpleNamespace(synchronizations=0, bytes=0)
    monkeypatch.setattr(TorchDevice, "is_host", False)
    monkeypatch.setattr(JaxDevice, "is_host", False)
    mode = contextlib.nullcontext()
    if name.endswith(":alone"):
        monkeypatch.setattr(devices, "has_triton", lambda: False)
    if name == "triton":
        interpret_kernels(monkeypatch)
    if name == "jax:dlpack":
        monkeypatch.setattr(JaxDevice, "is_cuda", True)
        monkeypatch.setattr(devices, "has_triton", lambda: True)
    if name in ("torch", "triton", "jax:dlpack"):
        mode = emulate_gpu(monkeypatch, log)
        set_rates(monkeypatch, H100 if name == "triton" else H100._replace(float16_flops=0.0))
    # On small tensors, PyTorch's threads would only spin against those of other test processes.
    with device.activate(), mode, threadpool_limits(1, "openmp"):
        yield device, log


def set_rates(monkeypatch, device_rates):
    for module in ("linalg.device_costs", "solvers.gpu_costs"):
        monkeypatch.setattr(f"eigenaxis.{module}.measure_rates", lambda device: device_rates)


def interpret_kernels(monkeypatch):
    """Run the Triton kernels on CPU tensors, as if on a GPU with one multiprocessor."""
    import torch

    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this CPU does not interpret the kernels, as the machine has a GPU")
    importlib.import_module("triton")
    kernels, launch = (
        products.FusedKernels(TorchDevice("cpu"), 1, 227 << 10),
        products.FusedKernels._launch,
    )

    def launch_without_mode(*arguments, **options):
        with torch._C.DisableTorchFunction():
            launch(*arguments, **options)

    monkeypatch.setattr(products.FusedKernels, "_launch", launch_without_mode)
    monkeypatch.setattr(products, "load_kernels", lambda device, dtype: kernels)
    monkeypatch.setattr(products, "MIN_FUSED_ELEMENTS", 2000)


def emulate_gpu(monkeypatch, log):
    """Return a PyTorch mode that rejects NumPy operands and tensors created without a device."""
    import torch

    get, put = TorchDevice._get, TorchDevice._put
    monkeypatch.setattr(TorchDevice, "_get", lambda self, array: get(self, array).copy())
    monkeypatch.setattr(TorchDevice, "_put", lambda self, array, copy: put(self, array, True))

    class CudaEmulationMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            name, options = function.__name__, options or {}
            operands = arguments[2:] if name in ("__getitem__", "__setitem__") else arguments
            if name == "__array__":
                raise TypeError("NumPy cannot read a tensor that is on a GPU")
            assert not any(isinstance(item, np.ndarray) for item in operands), (
                f"{name} of an ndarray"
            )
            assert name not in _FACTORIES or "device" in options, f"{name} without a device"
            if name in _SYNCHRONIZING:
                log.synchronizations += 1
                log.bytes += arguments[0].nbytes if name in ("numpy", "tolist") else 8
            return function(*arguments, **options)

    return CudaEmulationMode()


def put_sparse(device, data):
    """Return a CSR matrix of the device's library. For JAX, which has none, it is PyTorch's."""
    matrix = sp.csr_array(data)
    if isinstance(device, JaxDevice):
        device = Device.from_array(devices.to_working_array(device.put(np.ones(1))))
    arrays = map(device.put, (matrix.data, matrix.indices, matrix.indptr))
    return device.build_csr(*arrays, matrix.shape)


def to_host(array):
    return Device.from_array(array).get(array)


def assert_device_contract(model, data, exact=None, **options):
    fetched = {name: to_host(getattr(model, name)) for name in ("components", "variances")}
    attributes = {"n_components": model.n_components, "certificate": model.certificate}
    assert_contract(SimpleNamespace(**fetched, **attributes), data, exact, **options)
