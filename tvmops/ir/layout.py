"""Where the elements of a reshaped, transposed, sliced or broadcast array lie in the original."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tvmops.errors import InputError
from tvmops.ir.tensor import Shape, contiguous_strides


class Mode(NamedTuple):
    size: int
    stride: int


class Layout(NamedTuple):
    """The nested loops that visit the elements in order. A reshape therefore changes nothing.

    Each method that is given the array's shape raises InputError if no loops could do it.
    """

    modes: tuple[Mode, ...]
    offset: int = 0

    @staticmethod
    def of(modes: Iterable[Mode], offset: int = 0) -> "Layout":
        """With as few modes as there can be."""
        merged: list[Mode] = []
        for size, stride in (each for each in modes if each.size > 1):
            is_nested = merged and merged[-1].stride == size * stride
            merged.append(Mode(size * merged.pop().size if is_nested else size, stride))
        return Layout(tuple(merged), offset)

    @staticmethod
    def contiguous(size: int) -> "Layout":
        return Layout.of([Mode(size, 1)])

    @property
    def size(self) -> int:
        return math.prod(each.size for each in self.modes)

    def by_axis(self, shape: Shape) -> list[list[Mode]]:
        left, axes = list(self.modes), []
        for size in reversed(shape):
            axis: list[Mode] = []
            while size > 1:
                mode = left.pop()
                inner = min(size, mode.size)
                if max(size, mode.size) % inner:
                    raise InputError("an axis ends in the middle of a mode")
                left += [Mode(mode.size // inner, mode.stride * inner)] * (mode.size > inner)
                axis.insert(0, Mode(inner, mode.stride))
                size //= inner
            axes.append(axis)
        return axes[::-1]

    def strides(self, shape: Shape) -> Shape:
        """That of an axis of one element is zero."""
        axes = self.by_axis(shape)
        if any(len(axis) > 1 for axis in axes):
            raise InputError("an axis has no one stride")
        return tuple(axis[0].stride if axis else 0 for axis in axes)

    def transposed(self, shape: Shape, order: Sequence[int]) -> "Layout":
        axes = self.by_axis(shape)
        return Layout.of((mode for axis in order for mode in axes[axis]), self.offset)

    def sliced(self, shape: Shape, axis: int, start: int, size: int) -> "Layout":
        axes = self.by_axis(shape)
        if size == shape[axis]:
            return self
        outer, *inner = axes[axis]
        unit = shape[axis] // outer.size
        if start % unit or size % unit:
            raise InputError("a slice ends in the middle of a mode")
        axes[axis] = [Mode(size // unit, outer.stride), *inner]
        modes = (mode for each in axes for mode in each)
        return Layout.of(modes, self.offset + start // unit * outer.stride)

    def broadcast(self, shape: Shape, target: Shape) -> "Layout":
        axes = zip(self.by_axis((1,) * (len(target) - len(shape)) + shape), target, strict=True)
        modes = (mode for axis, size in axes for mode in axis or [Mode(size, 0)])
        return Layout.of(modes, self.offset)

    def inverse(self) -> "Layout":
        """Of one that visits each element of an array once."""
        own = contiguous_strides(tuple(each.size for each in self.modes))
        pairs = sorted(zip(self.modes, own, strict=True), key=lambda pair: -pair[0].stride)
        if Layout.of((mode for mode, _ in pairs), self.offset) != Layout.contiguous(self.size):
            raise InputError("it skips or repeats elements")
        return Layout.of(Mode(mode.size, stride) for mode, stride in pairs)
