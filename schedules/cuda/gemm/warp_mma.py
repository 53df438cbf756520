"""A warp's share of an mma.sync main loop: its accumulators, and two slices' fragments."""

from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm.subtiles import BAND
from tvmops.schedules.cuda.gemm.variant import Variant
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.script import store

MMA_K = 16  # of a slice: half-precision elements, or half as many of TF32
_MMA_COLUMNS = 8

#: Fills four registers, from so far into the warp's rows or columns, and from a k of the stage.
LoadFragment = Callable[[list[Any], Any, int], None]


class WarpMma:
    """One slice's fragments load while those of the slice before it are multiplied."""

    def __init__(self, variant: Variant, rows: int, columns: int) -> None:
        self._variant = variant
        # The warp's grid of mma.syncs.
        self._down, self._across = rows // BAND, columns // _MMA_COLUMNS
        self.accumulators = T.alloc_local((4 * self._down * self._across,), "float32")
        self._a_words = T.alloc_local((2 * 4 * self._down,), "uint32")
        self._b_words = T.alloc_local((2 * 2 * self._across,), "uint32")

    def clear(self) -> None:
        with T.unroll(self.accumulators.shape[0]) as i:
            store(self.accumulators, i, 0.0)

    def load(self, index: int, load_a: LoadFragment, load_b: LoadFragment) -> None:
        """Slice `index` of a stage, into the half of the registers that is not in use."""
        with T.unroll(self._down) as i:
            load_a(self._a_fragment(index, i), BAND * i, MMA_K * index)
        with T.unroll(self._across // 2) as j:
            words = self._b_fragment(index, 2 * j) + self._b_fragment(index, 2 * j + 1)
            load_b(words, 2 * _MMA_COLUMNS * j, MMA_K * index)

    def round_to_tf32(self, index: int, capability: int) -> None:
        a = ptx.elements(self._a_words, index % 2 * 4 * self._down, 4 * self._down)
        b = ptx.elements(self._b_words, index % 2 * 2 * self._across, 2 * self._across)
        for word in a + b:
            ptx.round_to_tf32(word, T.reinterpret("float32", word), capability)

    def multiply(self, index: int) -> None:
        with T.unroll(self._down) as i, T.unroll(self._across) as j:
            own = ptx.elements(self.accumulators, 4 * (i * self._across + j), 4)
            a, b = self._a_fragment(index, i), self._b_fragment(index, j)
            ptx.mma_sync(self._variant.dtype, own, a, b)

    def _a_fragment(self, index: int, i: Any) -> list[Any]:
        return ptx.elements(self._a_words, 4 * (index % 2 * self._down + i), 4)

    def _b_fragment(self, index: int, j: Any) -> list[Any]:
        return ptx.elements(self._b_words, 2 * (index % 2 * self._across + j), 2)
