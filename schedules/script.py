"""Writing TIRx from plain Python, for kernels that are put together from parts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvmops.device import Kind
from tvmops.ir.compute.values import constant
from tvmops.ir.tensor import TensorSpec

#: Of a variable that should live in a register. On a CPU, TVM would put a "local" one on the heap.
_register_scope: ContextVar[str] = ContextVar("register_scope")


def build(write_body: Callable[[], None], kind: Kind) -> Any:
    _register_scope.set("local" if kind == "cuda" else "global")
    with IRBuilder() as builder, T.prim_func(s_tir=kind == "cpu"):
        write_body()
    return builder.get()


def flat_arguments(
    tensors: Sequence[TensorSpec],
    alignment: int,
    scalars: Sequence[str] = (),
    integers: Sequence[Any] = (),
) -> dict[str, Any]:
    """Declare the function's arguments, and view each array as a vector."""
    tensors = list(map(_as_launched, tensors))
    arrays = [
        T.match_buffer(T.arg(each.name, T.handle()), each.shape, each.dtype, align=alignment)
        for each in tensors
    ]
    named = {name: T.arg(name, T.float32()) for name in scalars}
    for each in integers:
        T.arg(each.name, each)
    return named | {
        each.name: T.decl_buffer((each.size,), each.dtype, data=array.data, align=alignment)
        for each, array in zip(tensors, arrays, strict=True)
    }


def _as_launched(tensor: TensorSpec) -> TensorSpec:
    shape = (symbol(f"{tensor.name}_span"),) if tensor.strides else tensor.shape
    return TensorSpec(tensor.name, shape, "uint8" if tensor.dtype == "bool" else tensor.dtype)


def symbol(name: str) -> Any:
    """A size or a stride, which an argument or its shape gives."""
    return T.Var(name, "int64")


def variable(value: Any) -> Any:
    """A value that is computed here, once. TVM would inline a `let`, and cancel roundings."""
    value = constant(value)
    if isinstance(value, int):
        return value
    dtype, lanes = value.ty.dtype.with_lanes(1), value.ty.dtype.lanes
    cell = T.alloc_buffer((lanes,), dtype, scope=_register_scope.get())[consecutive(0, lanes)]
    assign(cell, value)
    return cell


def private_array(size: int) -> Any:
    """Of float32 values, for one thread."""
    return T.alloc_buffer((size,), "float32", scope=_register_scope.get())


def assign(variable: Any, value: Any) -> None:
    T.buffer_store(variable.source, value, list(variable.indices))


def store(buffer: Any, index: Any, value: Any) -> None:
    """Rounds the value to the buffer's dtype."""
    value = constant(value)
    lanes = f"x{value.ty.dtype.lanes}" if value.ty.dtype.lanes > 1 else ""
    T.buffer_store(buffer, value.astype(f"{buffer.dtype}{lanes}"), [index])


def widen(value: Any) -> Any:
    lanes = value.ty.dtype.lanes
    return value.astype(f"float32x{lanes}" if lanes > 1 else "float32")


def consecutive(start: Any, count: int) -> Any:
    """The index of a vector."""
    start = T.int32(start) if isinstance(start, int) else start
    return T.Ramp(start, T.IntImm(start.ty.dtype, 1), count) if count > 1 else start


def divide(a: Any, b: Any) -> Any:
    """Of numbers that are not negative, which TVM cannot know."""
    return a // b if isinstance(a, int) and isinstance(b, int) else T.truncdiv(a, b)


def remainder(a: Any, b: Any) -> Any:
    return a % b if isinstance(a, int) and isinstance(b, int) else T.truncmod(a, b)


def narrow(value: Any) -> Any:
    """A count or a coordinate in 32 bits, where dividing is several times quicker."""
    return value if isinstance(value, int) else T.Cast("int32", value)


def unravel(index: Any, *sizes: Any) -> list[Any]:
    """The index along each axis, from the innermost to one that has no size."""
    indices = []
    for size in sizes:
        outer = variable(divide(index, size))
        indices.append(variable(index - outer * size))
        index = outer
    return [*indices, index]


def steps(count: Any, size: Any) -> Any:
    """How many steps of this size cover the count."""
    return divide(count + size - 1, size)


def within(index: Any, size: Any) -> Any:
    """Whether 0 <= index < size, in one comparison."""
    unsigned = f"u{index.ty.dtype}"
    return T.Cast(unsigned, index) < T.Cast(unsigned, size)


@contextlib.contextmanager
def when(condition: Any) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield
