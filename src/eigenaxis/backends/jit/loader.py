"""Compile a kernel for this CPU, cache its machine code on disk, and call it without the GIL.

This uses llvmlite, Numba's LLVM binding, directly. Importing and initializing Numba takes about a
second, and a kernel compiles here in a tenth of that.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from eigenaxis.backends.jit.language import OUT_OF_BOUNDS, View, trace_kernel
from eigenaxis.errors import CompileError
from eigenaxis.runtime.forks import create_fork_safe_lock

# A built-in function that returns the address of an array's first element. It uses only the buffer
# protocol and CPython's stable ABI. The entry point `kernel` creates the function object.
_ADDRESS_GETTER_IR = """
%Py_buffer = type {ptr, ptr, i64, i64, i32, i32, ptr, ptr, ptr, ptr, ptr}
%PyMethodDef = type {ptr, ptr, i32, ptr}
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)

@name = internal constant [12 x i8] c"get_address\\00"
@method = internal global %PyMethodDef {ptr @name, ptr @get_address, i32 8, ptr null} ; METH_O

define internal ptr @get_address(ptr %self, ptr %array) nounwind {
  %view = alloca %Py_buffer
  %status = call i32 @PyObject_GetBuffer(ptr %array, ptr %view, i32 24) ; PyBUF_STRIDES
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %failure, label %success
failure:
  ret ptr null
success:
  %buf = load ptr, ptr %view
  call void @PyBuffer_Release(ptr %view)
  %address = call ptr @PyLong_FromVoidPtr(ptr %buf)
  ret ptr %address
}

define ptr @kernel() nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @method, ptr null, ptr null)
  ret ptr %function
}
"""

# Indexed by the number of dimensions. Each packs an array's address, shape and strides.
_PACKERS = [struct.Struct(f"{1 + 2 * dimensions}q").pack for dimensions in range(5)]

_check_bounds = bool(os.environ.get("EIGENAXIS_CHECK_BOUNDS"))

# Fork-safe, because a child forked during a compilation would otherwise deadlock on it.
_lock = create_fork_safe_lock()


class Cpu(NamedTuple):
    """The processor that code is compiled for."""

    triple: str
    name: str
    features: frozenset[str]
    """LLVM feature flags, such as ``+avx2`` or ``-avx512f``."""

    def has_features(self, *features: str) -> bool:
        return all(f"+{feature}" in self.features for feature in features)

    @property
    def vector_bytes(self) -> int:
        """The size of a vector register, or of two with NEON, which has 32 16-byte registers."""
        if self.has_features("avx512f", "avx512bw"):
            return 64
        return (
            32 if self.has_features("avx2") or self.triple.startswith(("aarch64", "arm64")) else 16
        )

    def count_lanes(self, dtype: Any) -> int:
        """Return the number of ``dtype`` elements in a vector."""
        return self.vector_bytes // np.dtype(dtype).itemsize


@functools.cache
def detect_cpu() -> Cpu:
    """Return this processor, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    with _lock:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
        features = os.environ.get("NUMBA_CPU_FEATURES")
        if features is None and name != "generic":
            with contextlib.suppress(RuntimeError):  # not every system reports its features
                features = llvm.get_host_cpu_features().flatten()
        return Cpu(llvm.get_process_triple(), name, frozenset((features or "").split(",")) - {""})


class kernel:
    """Decorator for a function written in `language`, compiled once per argument signature.

    The body receives arrays as `View` objects, integers and floats as 64-bit `Value` objects, and
    named tuples field by field. None and all keyword arguments are compile-time constants. The body
    may return an integer.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body, self.__doc__ = body, body.__doc__
        self.compiled: dict[Any, Callable[[bytes], int]] = {}

    def __call__(self, *arguments: Any, **constants: Any) -> int:
        return self.bind(*arguments, **constants).run()

    def bind(self, *arguments: Any, **constants: Any) -> BoundKernel:
        """Compile if necessary and pack the arguments, so that the call needs no interpreter."""
        words: list[bytes] = []
        signature = tuple([_pack_argument(argument, words) for argument in arguments])
        key = (detect_cpu(), signature, *constants.items())
        function = self.compiled.get(key) or self._compile(key, signature, constants)
        return BoundKernel(function, b"".join(words), arguments)

    def _compile(self, key: Any, signature: Any, constants: Any) -> Callable[[bytes], int]:
        with _lock:
            if key not in self.compiled:
                code = trace_kernel(
                    lambda load_argument: self.body(
                        *[_unpack_argument(descriptor, load_argument) for descriptor in signature],
                        **constants,
                    )
                )
                try:
                    address = _load_code(code)
                except (RuntimeError, OSError) as error:
                    raise CompileError(f"{self.body.__name__}: {error}") from error
                function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address)
                function.address = address
                self.compiled[key] = function
            return self.compiled[key]


class BoundKernel(NamedTuple):
    """A compiled function with its packed arguments. It keeps the original arguments alive."""

    function: Any
    packed_arguments: bytes
    arguments: tuple[Any, ...]

    @property
    def addresses(self) -> tuple[int, int]:
        """The addresses of the machine code and of the packed arguments."""
        pointer = ctypes.c_char_p(self.packed_arguments)
        return self.function.address, ctypes.c_int64.from_buffer(pointer).value

    def run(self) -> int:
        result = self.function(self.packed_arguments)
        if result < OUT_OF_BOUNDS // 2:  # the results of several calls may have been combined
            raise IndexError("A JIT kernel accessed memory outside the bounds of an array.")
        return result


def _pack_argument(argument: Any, words: list[bytes]) -> Any:
    """Append the 8-byte words of ``argument`` to ``words``, and return its type descriptor."""
    if argument is None:
        return None
    if isinstance(argument, np.ndarray):
        shape, strides, static_candidates = argument.shape, argument.strides, (0, argument.itemsize)
        words.append(_PACKERS[len(shape)](get_address(argument), *shape, *strides))
        if _check_bounds:
            words.append(struct.pack("2q", *_get_allocation_bounds(argument)))
        static_strides = tuple(
            [stride if stride in static_candidates else None for stride in strides]
        )
        return View, argument.dtype, static_strides, _check_bounds
    if isinstance(argument, tuple):
        return type(argument), *[_pack_argument(field, words) for field in argument]
    code = "d" if isinstance(argument, float) else "q"
    words.append(struct.pack(code, argument))
    return code


def get_address(array: np.ndarray[Any, Any]) -> int:
    """Return ``array.ctypes.data`` several times as fast. JIT compilation must be available."""
    return _load_address_getter()(array)


@functools.cache
def _load_address_getter() -> Callable[[np.ndarray[Any, Any]], int]:
    with _lock:
        import llvmlite.binding as llvm

        # LLVM cannot find these by itself where Python is a DLL or was loaded privately.
        for name in re.findall(r"declare \w+ @(\w+)", _ADDRESS_GETTER_IR):
            llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        return ctypes.PYFUNCTYPE(ctypes.py_object)(_load_code(_ADDRESS_GETTER_IR))()


def _get_allocation_bounds(array: np.ndarray[Any, Any]) -> tuple[int, int]:
    """Return the address range of the base array of a view, whose padding kernels may access."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return byte_bounds(array)


def _unpack_argument(descriptor: Any, load_argument: Callable[[Any], Any]) -> Any:
    """Rebuild at trace time the argument for which `_pack_argument` returned ``descriptor``."""
    if not isinstance(descriptor, tuple):
        return descriptor and load_argument(descriptor)
    if descriptor[0] is not View:
        return descriptor[0](*[_unpack_argument(field, load_argument) for field in descriptor[1:]])
    _, dtype, static_strides, has_bounds = descriptor
    address = load_argument(None)
    shape = [load_argument("q") for _ in static_strides]
    strides = [load_argument("q") for _ in static_strides]
    strides = [
        dynamic if static is None else static
        for static, dynamic in zip(static_strides, strides, strict=True)
    ]
    bounds = (load_argument("q"), load_argument("q")) if has_bounds else None
    return View(address, dtype, shape, strides, bounds)


def _load_code(code: str) -> int:
    """Compile the LLVM IR ``code``, or read it from the cache. Return the address of `kernel`."""
    import llvmlite.binding as llvm

    # Where executable memory is forbidden, LLVM reports no error and the first call segfaults.
    llvm.check_jit_execution()
    target = detect_cpu()
    features = ",".join(sorted(target.features))
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.name, features, jit=True
    )
    context = llvm.create_context()  # Numba may be using the global one on another thread

    def parse(text: str) -> Any:
        header = (
            f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        )
        return llvm.parse_assembly(header + text, context)

    def build() -> bytes:
        module = parse(code)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)

    key = repr((llvm.llvm_version_info, target.triple, target.name, features, code))
    machine_code = _load_or_build(hashlib.sha256(key.encode()).hexdigest(), build)
    engine = llvm.create_mcjit_compiler(parse(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    # Never free the code: a thread may still be executing it during interpreter shutdown.
    engine.detach()
    context.detach()
    return address


def _load_or_build(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the cache file ``name``. If it is missing or corrupt, call ``build`` and store it."""
    try:
        cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # no home directory
        return build()
    directory = Path(os.environ.get("EIGENAXIS_CACHE_DIR") or cache_root / "eigenaxis")

    def add_checksum(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest() + content

    with contextlib.suppress(OSError), (directory / name).open("rb") as file:
        # Never execute code from a file that another user owns.
        is_owned = not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid == os.geteuid()
        if is_owned and (stored := file.read()) == add_checksum(stored[32:]):
            return stored[32:]
    content = build()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_path = Path(temporary_directory, name)
            temporary_path.touch(0o600)
            temporary_path.write_bytes(add_checksum(content))
            temporary_path.replace(directory / name)
    return content
