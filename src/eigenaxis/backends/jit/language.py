"""A tracing language of loops, SIMD vectors and array views that emits LLVM IR.

A kernel's body runs once, at trace time. A `Value` represents a run-time number, and each operation
on it emits an instruction. Python's ``for``, ``if`` and function calls are evaluated at trace time
and have no run-time cost, whereas `loop` and `emit_if` become machine code::

    @kernel
    def sum_vector(x, out, *, width):
        sums = Variable(splat(0.0, x.dtype, width))
        for i in loop(0, x.shape[0], width):
            sums.value += x[Lanes(i, width)]
        out[0] = sums.value.sum()

A value that changes in a loop, or outlives it, must be a `Variable`. No index is checked, unless
EIGENAXIS_CHECK_BOUNDS is set: then a load or store outside an array's allocation raises IndexError.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

type Number = Any
"""A `Value`, or a Python number, which is converted to the type of the other operand."""

_BOOL, _INDEX = np.dtype(bool), np.dtype(np.int64)
OUT_OF_BOUNDS = -(2**63)
"""The return value of a kernel whose bounds check failed."""

_FLOAT_TYPES = {2: "half", 4: "float", 8: "double"}


class _Trace:
    """The IR of the function being traced. The loader's lock allows only one trace at a time."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.name_count = 0

    def create_name(self) -> str:
        self.name_count += 1
        return f"%v{self.name_count}"

    def emit(self, instruction: str) -> str:
        name = self.create_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_branch(self, branch: str, next_label: str) -> None:
        self.lines += [branch, f"{next_label[1:]}:"]


_trace = _Trace()


def _format_type(dtype: np.dtype[Any], width: int = 1) -> str:
    bits = 1 if dtype == _BOOL else 8 * dtype.itemsize
    scalar = _FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


def _define_operator(floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Any:
    """Return a binary method of `Value` that emits the opcode for its operands' kind of dtype."""

    def apply(self: Value, other: Number) -> Value:
        a, b = _broadcast_operands(other, self) if swap else _broadcast_operands(self, other)
        name = {"f": floating, "u": unsigned or signed}.get(a.dtype.kind, signed)
        dtype = _BOOL if "cmp" in name else a.dtype
        return Value(_trace.emit(f"{name} {a}, {b.name}"), dtype, a.width)

    return apply


class Value:
    """A number, or a vector of ``width`` numbers. Integer division rounds toward zero."""

    __array_ufunc__ = None

    def __init__(self, name: str, dtype: DTypeLike, width: int = 1) -> None:
        self.name, self.dtype, self.width = name, np.dtype(dtype), width
        self.type = _format_type(self.dtype, width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This value is unknown at trace time. Use `emit_if` or `select`.")

    __add__ = __radd__ = _define_operator("fadd", "add")
    __mul__ = __rmul__ = _define_operator("fmul", "mul")
    __sub__, __rsub__ = _define_operator("fsub", "sub"), _define_operator("fsub", "sub", swap=True)
    __truediv__ = _define_operator("fdiv", "")
    __rtruediv__ = _define_operator("fdiv", "", swap=True)
    __floordiv__ = _define_operator("", "sdiv", "udiv")
    __mod__ = _define_operator("frem", "srem", "urem")
    __and__ = _define_operator("", "and")
    __or__ = _define_operator("", "or")
    __xor__ = _define_operator("", "xor")
    __lshift__, __rshift__ = _define_operator("", "shl"), _define_operator("", "ashr", "lshr")
    __eq__ = _define_operator("fcmp oeq", "icmp eq")
    __ne__ = _define_operator("fcmp une", "icmp ne")
    __lt__ = _define_operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _define_operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _define_operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _define_operator("fcmp oge", "icmp sge", "icmp uge")

    def __abs__(self) -> Value:
        return call_intrinsic(f"fabs.{_format_type_suffix(self)}", self, self)

    def rint(self) -> Value:
        return call_intrinsic(f"rint.{_format_type_suffix(self)}", self, self)

    def sqrt(self) -> Value:
        return call_intrinsic(f"sqrt.{_format_type_suffix(self)}", self, self)

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert each lane. A float outside an integer dtype's range gives an arbitrary value."""
        source, target = self.dtype, np.dtype(dtype)
        if _format_type(source) == _format_type(target):
            return Value(self.name, target, self.width)
        is_wider = source == _BOOL or target.itemsize > source.itemsize
        sign = "s" if "i" in (source.kind, target.kind) else "u"
        cast = {
            (True, True): "fpext" if is_wider else "fptrunc",
            (True, False): f"fpto{sign}i",
            (False, True): f"{sign}itofp",
            (False, False): ("sext" if source.kind == "i" else "zext") if is_wider else "trunc",
        }[source.kind == "f", target.kind == "f"]
        result = Value(
            _trace.emit(f"{cast} {self} to {_format_type(target, self.width)}"), target, self.width
        )
        return (
            Value(_trace.emit(f"freeze {result}"), target, self.width) if "fpto" in cast else result
        )

    def view(self, dtype: DTypeLike) -> Value:
        """Reinterpret the bits as ``dtype``."""
        bits = self.width * (1 if self.dtype == _BOOL else 8 * self.dtype.itemsize)
        width = bits // (8 * np.dtype(dtype).itemsize)
        return Value(
            _trace.emit(f"bitcast {self} to {_format_type(np.dtype(dtype), width)}"), dtype, width
        )

    def extract_lanes(self, lanes: Sequence[int]) -> Value:
        """Return the lanes at the given constant indices."""
        instruction = f"shufflevector {self}, {self}, {_build_int32_vector(lanes)}"
        if len(lanes) == 1:
            instruction = f"extractelement {self}, i32 {lanes[0]}"
        return Value(_trace.emit(instruction), self.dtype, len(lanes))

    def sum(self) -> Value:
        """Return the pairwise sum of the lanes, or their logical OR for booleans."""
        if self.width == 1:
            return self
        half = self.width // 2
        low, high = self.extract_lanes(range(half)), self.extract_lanes(range(half, self.width))
        return (low | high if self.dtype == _BOOL else low + high).sum()


def _build_int32_vector(numbers: Sequence[int]) -> Value:
    return Value(f"<{', '.join(f'i32 {number}' for number in numbers)}>", np.int32, len(numbers))


def splat(number: Number, dtype: DTypeLike, width: int = 1) -> Value:
    """Convert ``number`` to ``dtype``, and broadcast it to ``width`` lanes."""
    dtype = np.dtype(dtype)
    if isinstance(number, Value):
        value = number.astype(dtype)
    elif dtype.kind == "f":
        value = Value("0x" + struct.pack(">d", dtype.type(number)).hex(), dtype)
    else:
        value = Value(str(int(number)), dtype)
    if value.width == width:
        return value
    first = _trace.emit(f"insertelement {_format_type(dtype, width)} poison, {value}, i32 0")
    return Value(first, dtype, width).extract_lanes([0] * width)


def _broadcast_operands(*numbers: Number) -> list[Value]:
    """Convert ``numbers`` to their common dtype and vector width."""
    dtype = np.result_type(*(n.dtype if isinstance(n, Value) else n for n in numbers))
    width = max(getattr(number, "width", 1) for number in numbers)
    return [splat(number, dtype, width) for number in numbers]


def call_intrinsic(name: str, like: Value | None, *arguments: Value | str) -> Any:
    """Call ``llvm.<name>``. The result has the type of ``like``, or is void for None."""
    result = like.type if like is not None else "void"
    types = ", ".join(a.type if isinstance(a, Value) else a.split()[0] for a in arguments)
    _trace.declarations[f"declare {result} @llvm.{name}({types})"] = None
    call = f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"
    if like is None:
        return _trace.lines.append(call)
    return Value(_trace.emit(call), like.dtype, like.width)


def _format_type_suffix(value: Value) -> str:
    kind = "f" if value.dtype.kind == "f" else "i"
    return f"{f'v{value.width}' if value.width > 1 else ''}{kind}{8 * value.dtype.itemsize}"


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    """Return a·b + c for floats, with one rounding where the CPU can."""
    a, b, c = _broadcast_operands(a, b, c)
    return call_intrinsic(f"fmuladd.{_format_type_suffix(c)}", c, a, b, c)


def select(condition: Value, if_true: Number, if_false: Number) -> Value:
    """Return ``if_true`` where ``condition`` holds, else ``if_false``, per lane and branchless."""
    if_true, if_false = (
        splat(n, n.dtype, max(n.width, condition.width))
        for n in _broadcast_operands(if_true, if_false)
    )
    return Value(
        _trace.emit(f"select {condition}, {if_true}, {if_false}"), if_true.dtype, if_true.width
    )


def minimum(a: Number, b: Number) -> Number:
    less = a < b
    return select(less, a, b) if isinstance(less, Value) else min(a, b)


def maximum(a: Number, b: Number) -> Number:
    less = a < b
    return select(less, b, a) if isinstance(less, Value) else max(a, b)


class Variable:
    """A mutable `Value`, in a stack slot that LLVM promotes to a register."""

    def __init__(self, initial: Number) -> None:
        (self._prototype,) = _broadcast_operands(initial)
        self._slot = _trace.create_name()
        _trace.allocas.append(f"{self._slot} = alloca {self._prototype.type}")
        self.value = self._prototype

    @property
    def value(self) -> Value:
        prototype = self._prototype
        name = _trace.emit(f"load {prototype.type}, ptr {self._slot}")
        return Value(name, prototype.dtype, prototype.width)

    @value.setter
    def value(self, number: Number) -> None:
        value = splat(number, self._prototype.dtype, self._prototype.width)
        _trace.lines.append(f"store {value}, ptr {self._slot}")


@contextmanager
def emit_if(condition: Value) -> Iterator[None]:
    """Emit a branch, so that the ``with`` body executes only if ``condition`` holds at run time."""
    body, after = _trace.create_name(), _trace.create_name()
    _trace.emit_branch(f"br {condition}, label {body}, label {after}", body)
    yield
    _trace.emit_branch(f"br label {after}", after)


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a while loop around the body of ``for _ in loop_while(lambda: ...)``."""
    test = _trace.create_name()
    _trace.emit_branch(f"br label {test}", test)
    with emit_if(condition()):
        yield
        _trace.emit_branch(f"br label {test}", _trace.create_name())


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """Emit a run-time loop over ``range(start, stop, step)``, for a positive ``step``."""
    index = Variable(splat(start, _INDEX))
    for _ in loop_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def emit_return(result: Number) -> None:
    """Emit a return of the integer ``result`` from the kernel."""
    _trace.emit_branch(f"ret {splat(result, _INDEX)}", _trace.create_name())


def call_address(function: Value, argument: Value | None = None) -> Value:
    """Call a C function that takes one pointer or nothing, and returns an integer."""
    target = _trace.emit(f"inttoptr {function} to ptr")
    operand = "" if argument is None else "ptr " + _trace.emit(f"inttoptr {argument} to ptr")
    return Value(_trace.emit(f"call i64 {target}({operand})"), _INDEX)


class Lanes(NamedTuple):
    """An index that selects ``width`` consecutive elements as one vector.

    If ``stop`` is given, lanes from that index on are masked: they access no memory, and load
    arbitrary values.
    """

    start: Number
    width: int
    stop: Number = None

    @property
    def mask(self) -> Value:
        """A boolean vector that is true for the lanes before ``stop``."""
        count = splat(minimum(self.stop - self.start, self.width), np.int32)
        return _build_int32_vector(range(self.width)) < count

    def mask_to_zero(self, vector: Value) -> Value:
        """Return a vector with zeros in the lanes from ``stop`` on."""
        return vector if self.stop is None else select(self.mask, vector, 0)


class View:
    """An array, indexed as in NumPy by numbers, slices without a step, and one `Lanes`.

    Strides are in bytes. A stride that is a Python integer is a compile-time constant. ``bounds``
    is the half-open address range of the allocation, if loads and stores are to be checked.
    """

    def __init__(
        self,
        address: str,
        dtype: DTypeLike,
        shape: Any,
        strides: Any,
        bounds: tuple[Value, Value] | None = None,
    ) -> None:
        self.address, self.dtype, self.bounds = address, np.dtype(dtype), bounds
        self.shape, self.strides = tuple(shape), tuple(strides)

    @property
    def T(self) -> View:
        return self.with_strides(self.shape[::-1], self.strides[::-1])

    def with_strides(self, shape: Any, strides: Any) -> View:
        """Return a view at the same address with another ``shape`` and ``strides``."""
        return View(self.address, self.dtype, shape, strides, self.bounds)

    def is_contiguous(self, axis: int) -> bool:
        return isinstance(self.strides[axis], int) and self.strides[axis] == self.dtype.itemsize

    def prefetch(self, offset: Number = 0, level: int = 1) -> None:
        """Prefetch the byte at ``offset`` into the cache ``level``. Any offset is safe."""
        arguments = f"ptr {self._compute_address(offset)}", "i32 0", f"i32 {4 - level}", "i32 1"
        call_intrinsic("prefetch.p0", None, *arguments)

    def atomic_add(self, index: int, number: Number) -> Value:
        """Add ``number`` with sequentially consistent ordering, and return the previous value."""
        address, amount = self._locate(index)[0].address, splat(number, self.dtype)
        return Value(_trace.emit(f"atomicrmw add ptr {address}, {amount} seq_cst"), self.dtype)

    def compare_and_swap(self, index: int, expected: Value, replacement: Value) -> Value:
        """Atomically store ``replacement`` if the element is ``expected``. Return True if so."""
        address = self._locate(index)[0].address
        pair = _trace.emit(f"cmpxchg ptr {address}, {expected}, {replacement} seq_cst seq_cst")
        return Value(_trace.emit(f"extractvalue {{{expected.type}, i1}} {pair}, 1"), _BOOL)

    def _compute_address(self, offset: Number) -> str:
        return _trace.emit(f"getelementptr i8, ptr {self.address}, {splat(offset, _INDEX)}")

    def _locate(self, index: Any) -> tuple[View, Lanes | None]:
        """Return the view that ``index`` selects, and the `Lanes` in it, if there is one."""
        index = index if type(index) is tuple else (index,)
        offset: Number = 0
        shape, strides, lanes = [], [], None
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            start = item = index[axis] if axis < len(index) else slice(None)
            if isinstance(item, slice):
                start = 0 if item.start is None else item.start
                shape.append((size if item.stop is None else minimum(item.stop, size)) - start)
                strides.append(stride)
            elif isinstance(item, Lanes):
                start, lanes = item.start, item
                shape.append(item.width)
                strides.append(stride)
            offset = offset + splat(start, _INDEX) * stride
        return View(self._compute_address(offset), self.dtype, shape, strides, self.bounds), lanes

    def _check_bounds(self, lanes: Lanes | None) -> None:
        """Return OUT_OF_BOUNDS from the kernel if this element or its ``lanes`` exceed `bounds`."""
        if self.bounds is None:
            return
        count = 1 if lanes is None else lanes.width
        if lanes is not None and lanes.stop is not None:
            count = minimum(lanes.stop - lanes.start, count)
        start = Value(_trace.emit(f"ptrtoint ptr {self.address} to i64"), _INDEX)
        stop = start + count * self.dtype.itemsize
        with emit_if((stop > start) & ((start < self.bounds[0]) | (stop > self.bounds[1]))):
            emit_return(OUT_OF_BOUNDS)

    def _load(self, width: int = 1) -> Value:
        self._check_bounds(Lanes(0, width))
        instruction = f"load {_format_type(self.dtype, width)}, ptr {self.address}, align 1"
        return Value(_trace.emit(instruction), self.dtype, width)

    def __getitem__(self, index: Any) -> Any:
        view, lanes = self._locate(index)
        if lanes is None and view.shape:
            return view
        if self.dtype == _BOOL:  # any nonzero byte is true, not only 1
            return View(self.address, np.uint8, self.shape, self.strides, self.bounds)[index] != 0
        if lanes is None:
            return view._load()
        if isinstance(view.strides[0], int) and view.strides[0] == 0:
            return splat(view._load(), self.dtype, lanes.width)
        if view.is_contiguous(0) and lanes.stop is None:
            return view._load(lanes.width)
        vector = splat(0, self.dtype, lanes.width)
        if view.is_contiguous(0):
            view._check_bounds(lanes)
            arguments = f"ptr {view.address}", "i32 1", lanes.mask, vector
            return call_intrinsic(
                f"masked.load.{_format_type_suffix(vector)}.p0", vector, *arguments
            )
        # Scalar loads are faster than gather instructions on most CPUs.
        for lane in range(lanes.width):
            element = view[
                lane if lanes.stop is None else minimum(lane, lanes.stop - lanes.start - 1)
            ]
            name = _trace.emit(f"insertelement {vector}, {element}, i32 {lane}")
            vector = Value(name, self.dtype, lanes.width)
        return vector

    def __setitem__(self, index: Any, number: Number) -> None:
        view, lanes = self._locate(index)
        assert view.is_contiguous(0) if lanes else not view.shape, "a store must be contiguous"
        value = splat(number, self.dtype, lanes.width if lanes else 1)
        view._check_bounds(lanes)
        if lanes is None or lanes.stop is None:
            _trace.lines.append(f"store {value}, ptr {view.address}, align 1")
        else:
            arguments = value, f"ptr {view.address}", "i32 1", lanes.mask
            call_intrinsic(f"masked.store.{_format_type_suffix(value)}.p0", None, *arguments)


def trace_kernel(body: Callable[[Callable[[DTypeLike | None], Any]], Number]) -> str:
    """Trace ``body``, and return the LLVM IR of ``i64 kernel(ptr arguments)``.

    ``body`` receives a function that loads the next 8-byte argument as a given dtype, or as a
    pointer for None.
    """
    global _trace
    _trace = _Trace()
    offsets = iter(range(0, 1 << 16, 8))

    def load_argument(dtype: DTypeLike | None) -> Any:
        slot = _trace.emit(f"getelementptr i8, ptr %arguments, i64 {next(offsets)}")
        if dtype is None:
            return _trace.emit(f"load ptr, ptr {slot}, align 1")
        return View(slot, dtype, (), ())._load()

    result = body(load_argument)
    emit_return(0 if result is None else result)
    signature = 'define i64 @kernel(ptr %arguments) nounwind "prefer-vector-width"="512" {'
    return "\n".join(
        [*_trace.declarations, signature, *_trace.allocas, *_trace.lines, "unreachable", "}"]
    )
