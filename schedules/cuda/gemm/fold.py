"""Staging images or filters as `FoldedWindows`."""

import math
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm.folded_windows import FoldedWindows
from tvmops.schedules.cuda.gemm.source import Source
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.script import narrow, steps, unravel, variable, when, within

_ROWS = 4  # of the staged images, that share a thread's arithmetic


class Fold:
    """A thread gathers the same vector of a few rows. A warp's stores fill whole sectors."""

    def __init__(self, source: Source, target: Source, windows: FoldedWindows) -> None:
        self._source, self._target, self._windows = source, target, windows
        samples, rows, columns, depth = windows.shape(source.operand)
        self._rows, self._vectors = narrow(rows), depth // target.vector  # of a staged pixel
        sizes = columns * self._vectors, steps(rows, _ROWS)
        self._row_vectors, self._bands = map(FastDivmod.of, sizes)
        self.threads = narrow(samples * math.prod(sizes))

    def run(self, launcher: Launcher, thread: Any) -> None:
        array, strides, size = self._source.array, self._source.operand.strides, self._target.vector
        height, width, down, across = self._windows.source(self._source.operand)
        own, band, sample = fast_unravel(thread, self._row_vectors, self._bands)
        part, column = unravel(own, self._vectors)
        x, top = variable(column - across.padding), variable(down.source(band * _ROWS, 0))
        pitch, plane = variable(narrow(width * strides.tap)), variable(narrow(strides.column))
        corner = variable(sample * narrow(strides.row) + x * narrow(strides.tap))
        launcher.wait_for_grid_dependency()

        def gather(lane: int) -> list[Any]:
            """Its element of each row."""
            channel, tap = unravel(variable(part * size + lane), self._windows.channels)
            y = variable(top + tap * down.dilation)
            at = variable(corner + y * pitch + channel * plane)
            is_in_window = T.And(tap < down.taps, within(x, width))
            elements = RegisterFragment(array.dtype, _ROWS, 1)
            for row in range(_ROWS):
                elements.clear(row)
                with when(T.And(is_in_window, within(y + row * down.stride, height))):
                    elements.load(row, array, at + row * down.stride * pitch)
            return [elements[row][0] for row in range(_ROWS)]

        first = variable(sample * self._rows + band * _ROWS)
        for row, elements in enumerate(zip(*map(gather, range(size)), strict=True)):
            vector = RegisterFragment(array.dtype, 1, size)
            vector.fill(0, elements.__getitem__)
            at = T.Cast("int64", (first + row) * self._row_vectors.divisor + own)
            with when(band * _ROWS + row < self._rows):
                vector.store(0, self._target.array, at)
