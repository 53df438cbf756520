"""The way of `FmaGemm`'s operands: from global memory through registers into shared memory.

Past an edge along m or n, a thread reads the last row or column again. Those accumulators are never
stored, so only k and a convolution's padding need predicates.
"""

import functools
import itertools
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm.fma_layout import Loads, ThreadMap
from tvmops.schedules.cuda.gemm.source import Windows
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.implicit_gemm import Operand
from tvmops.schedules.script import divide, narrow, store, unravel, variable, when, within


class Coordinate(NamedTuple):
    """What an index along one axis adds to an element's place."""

    offset: Any  # in vectors
    y: Any = 0  # in an image
    x: Any = 0


class Matrices:
    """A GEMM's operand, or a weight whose rows are whole filters."""

    def __init__(self, operand: Operand, array: Any, loads: Loads) -> None:
        self.array, self._loads = array, loads
        self._batch_stride, self._row_stride = (
            narrow(divide(each, loads.vector)) for each in operand.strides[:2]
        )

    def at_mn(self, batch: Any, index: Any) -> Coordinate:
        start = batch * self._batch_stride
        return Coordinate(variable(start + self._offset(index, is_row=self._loads.k_major)))

    def at_k(self, k: Any) -> Coordinate:
        return Coordinate(variable(self._offset(k, is_row=not self._loads.k_major)))

    def bounds(self, y: Any, x: Any) -> list[Any]:
        return []

    def _offset(self, index: Any, is_row: bool) -> Any:
        return index * self._row_stride if is_row else index // self._loads.vector


class Im2col:
    """Its k is in the order of the weight's filters. Make it outside a kernel."""

    def __init__(self, operand: Operand, array: Any, loads: Loads) -> None:
        self.array, self._operand, self._loads = array, operand, loads
        self._windows = Windows(operand)
        self._down, self._across = self._windows.down, self._windows.across
        self._channels = FastDivmod.of(operand.sizes.column) if loads.k_major else None

    def at_mn(self, batch: Any, index: Any) -> Coordinate:
        x, y, sample = self._windows.unravel(index)
        strides = self._operand.strides
        start = batch * narrow(strides.batch) + sample * narrow(strides.row)
        return self._coordinate(start, self._down.origin(y), self._across.origin(x))

    def at_k(self, k: Any) -> Coordinate:
        down, across = self._down, self._across
        if self._channels:
            channel, tap = fast_unravel(k, self._channels)
        else:
            tap, channel = unravel(k, down.window.taps * across.window.taps)
        x, y = unravel(tap, across.window.taps)
        start = channel * narrow(self._operand.strides.column)
        return self._coordinate(start, down.shift(y), across.shift(x))

    def bounds(self, y: Any, x: Any) -> list[Any]:
        """The conditions for a pixel not to be padding."""
        axes = (y, self._down), (x, self._across)
        return [within(at, axis.size) for at, axis in axes if axis.window.padding]

    def _coordinate(self, start: Any, y: Any, x: Any) -> Coordinate:
        y, x = variable(y), variable(x)
        offset = start + (y * narrow(self._across.size) + x) * narrow(self._operand.strides.tap)
        return Coordinate(variable(offset // self._loads.vector), y, x)


class TileCopy:
    """A thread's share of one operand's tiles, which begin at `start` of `size` along m or n."""

    def __init__(
        self,
        source: Matrices | Im2col,
        thread_map: ThreadMap,
        thread: Any,
        batch: Any,
        start: Any,
        size: Any,
    ) -> None:
        self._source, self._map = source, thread_map
        if thread_map.loads.k_major:
            k, mn = thread % thread_map.threads_k, thread // thread_map.threads_k
        else:
            mn, k = thread % thread_map.threads_mn, thread // thread_map.threads_mn
        self._k, self._mn = k * thread_map.vector_k, mn * thread_map.vector_mn
        last = size - thread_map.vector_mn
        self._places = [
            source.at_mn(batch, variable(T.min(start + self._mn + further, last)))
            for further in thread_map.along_mn
        ]
        count = len(thread_map.along_k) * len(thread_map.along_mn)
        self._registers = RegisterFragment("float32", count, thread_map.loads.vector)

    def load(self, k: Any, end: Any = None) -> None:
        """Into registers. A tile that may reach past the `end` of k reads zeros there."""
        slots = itertools.count()
        for deeper in self._map.along_k:
            own = variable(k + self._k + deeper)
            step = self._source.at_k(own)
            for place, slot in zip(self._places, slots, strict=False):
                conditions = self._source.bounds(place.y + step.y, place.x + step.x)
                conditions += [] if end is None else [own < end]
                self._load_if(conditions, slot, variable(place.offset + step.offset))

    def store(self, shared: Any, stage: Any) -> None:
        """From registers into the stage that begins at this element."""
        thread_map = self._map
        corner = stage + thread_map.row_start(self._k) + self._mn
        vectors = itertools.product(thread_map.along_k, thread_map.along_mn)
        for slot, (deeper, further) in enumerate(vectors):
            is_whole = further + thread_map.along_mn.step <= thread_map.extent
            with when(is_whole or self._mn + further < thread_map.extent):
                if thread_map.loads.k_major:
                    for k, value in enumerate(self._registers[slot], deeper):
                        store(shared, corner + (thread_map.row_start(k) + further), value)
                else:
                    vector = thread_map.vector_mn
                    offset = (thread_map.row_start(deeper) + further) // vector
                    self._registers.store(slot, shared, corner // vector + offset)

    def _load_if(self, conditions: list[Any], slot: int, vector: Any) -> None:
        if conditions:
            self._registers.fill(slot, lambda lane: 0.0)
        with when(functools.reduce(T.And, conditions, True)):
            self._registers.load(slot, self._source.array, vector)
