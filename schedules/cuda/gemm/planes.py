"""A thread's view of a convolution's images, in the kernels that are no GEMM."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm.tirx.script import builder as T

from tvmops.ir.convolution import ConvolutionPass
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.script import divide, when, within
from tvmops.schedules.traversal import Traversal

Pass = TypeVar("Pass", bound=ConvolutionPass)


def at_any_size(variant: Pass) -> Pass:
    return variant.symbolic(
        lambda name: 1 if name in ("channels", "filters") else T.Var(name, "int32")
    )


@dataclass(frozen=True)
class Plane:
    """One sample's image in a vector of channels. An access is of channels, or else of pixels."""

    conv: ConvolutionPass
    height: Any
    width: Any
    sample: Any
    vector: Any  # its index
    channels: int  # in the vector
    columns: int  # of a thread's tile

    @property
    def pixels(self) -> int:
        """In one access. They divide the width."""
        return 1 if self.conv.channels_last else self.columns

    def fragment(self, dtype: str) -> RegisterFragment:
        return RegisterFragment(dtype, 1, self.channels * self.pixels)

    def place(self, channel: Any, y: Any, x: Any) -> tuple[Any, ...]:
        """An element's indices. Either the groups or their channels are just one."""
        is_one_group = isinstance(self.conv.sizes.groups, int)
        group, own = (0, channel) if is_one_group else (channel, 0)
        return self.conv.image(self.sample, group, own, y, x)

    def offset(self, y: Any, x: Any) -> Any:
        """It counts whole accesses, and so does `x`."""
        sizes = self.conv.sizes
        vectors, width = divide(sizes.groups * sizes.filters, self.channels), self.accesses
        axes = zip(
            self.conv.image(0, vectors, 1, self.height, width),
            self.conv.image(self.sample, self.vector, 0, y, x),
            strict=True,
        )
        return functools.reduce(lambda total, axis: total * axis[0] + axis[1], axes, 0)

    @property
    def accesses(self) -> Any:
        """In a row."""
        return divide(self.width, self.pixels) if self.pixels > 1 else self.width

    def read_row(
        self, array: Any, y: Any, left: Any, shifts: Iterable[int], is_inside: bool = False
    ) -> Iterator[tuple[int, list[Any]]]:
        """Each shift with the channels of the pixel so far past access `left`, or with zeros."""
        padding = self.conv.across.padding  # spelled apart, as in the source of the shipped kernels
        for step, own in itertools.groupby(sorted(shifts), lambda shift: shift // self.pixels):
            x, loaded = left + (step + padding) - padding, self.fragment(self.conv.dtype)
            if is_inside:
                loaded.load(0, array, self.offset(y, x))
            else:
                loaded.clear(0)
                with when(T.And(within(y, self.height), within(x, self.accesses))):
                    loaded.load(0, array, self.offset(y, x))
            values = loaded.widened(0)
            for shift in own:
                yield shift, values[shift % self.pixels :][: self.channels]


def readers(traversal: Traversal, windows: int) -> dict[int, list[tuple[int, int]]]:
    """For each pixel that some neighbouring windows read: which result reads it, by which tap."""
    found: dict[int, list[tuple[int, int]]] = {}
    phases = traversal.phases
    for window, (phase, taps) in itertools.product(range(windows), enumerate(phases)):
        for tap in taps:
            pixel = traversal.origin(window) + traversal.shift(tap)
            found.setdefault(pixel, []).append((window * len(phases) + phase, tap))
    return dict(sorted(found.items()))
