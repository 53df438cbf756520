"""An array as a kernel sees it."""

import math
from typing import Any, NamedTuple

Shape = tuple[int, ...]

#: The dtypes that have kernels, with their sizes in bytes and their machine epsilons.
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
#: Those that labels may have.
INTEGER_BYTES = {"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1}
_ALL_BYTES = ITEM_BYTES | INTEGER_BYTES | {"float64": 8, "bool": 1}

#: That a launch can describe. They are mirrored in runtime/native/launch.h.
MOST_AXES, MOST_TENSORS, MOST_INTEGERS = 5, 16, 48


class TensorSpec(NamedTuple):
    """Its sizes and strides may be symbolic."""

    name: str
    shape: tuple[Any, ...]
    dtype: str
    strides: tuple[Any, ...] | None = None  # in elements; None is contiguous

    @property
    def size(self) -> Any:
        """The elements from its first to its last, with any padding between them."""
        if self.strides is None:
            return math.prod(self.shape)
        axes = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in axes)

    @property
    def nbytes(self) -> int:
        return int(self.size) * _ALL_BYTES[self.dtype]

    @property
    def stored_shape(self) -> tuple[Any, ...]:
        """A launch describes no strides, so to it a view is the vector that it spans."""
        return self.shape if self.strides is None else (self.size,)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def axis_order(shape: Shape, strides: Shape) -> list[int]:
    """From the outermost in memory. If an axis broadcasts, it is that of a contiguous array."""
    long = [axis for axis, size in enumerate(shape[:-1]) if size > 1]
    if not all(strides[axis] for axis in long):
        return list(range(len(shape)))
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in long else axis for axis in range(len(shape))]


def dense_strides_like(shape: Shape, strides: Shape) -> Shape:
    """With no gaps, and with the last axis innermost."""
    order = axis_order(shape, strides)
    dense = contiguous_strides(tuple(shape[axis] for axis in order))
    return tuple(dense[order.index(axis)] for axis in range(len(shape)))


def spell_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
