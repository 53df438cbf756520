"""A warpgroup's share of a Hopper main loop: the wgmmas of each stage."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm.hopper import TILE_K
from tvmops.schedules.cuda.gemm.tma_tiles import OperandTiles
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.pipeline import Pipeline
from tvmops.schedules.cuda.primitives.warpgroup import pin
from tvmops.schedules.script import divide, remainder, variable, when

WARPGROUP, WGMMA_ROWS = 128, 64

_WGMMA_K = 16  # half-precision elements, or half as many of TF32
_SLICES = TILE_K // _WGMMA_K


class SharedWgmma:
    """Multiplies `bands` of WGMMA_ROWS of `a`, from `first_row` on, by the whole of `b`."""

    def __init__(
        self,
        pipeline: Pipeline,
        a: OperandTiles,
        b: OperandTiles,
        first_row: Any,
        bands: int,
        thread: Any,
    ) -> None:
        self._pipeline, self._bands, self._thread, self._columns = pipeline, bands, thread, b.extent
        self.accumulators = T.alloc_local((bands * b.extent // 2,), "float32")
        operand, k = ptx.TYPES[b.dtype], _WGMMA_K // b.halves
        self._wgmma = f"wgmma.mma_async.sync.aligned.m64n{b.extent}k{k}.f32.{operand}.{operand}"
        transposes = (int(not a.k_major), int(not b.k_major)) if b.halves == 1 else ()
        self._options = 1, 1, *transposes
        self._prepare(a, first_row)
        self._b = b.describer(pipeline.shared, 0)

    def multiply(self, count: Any) -> None:
        """Set the accumulators to the sum of the next `count` stages' products."""
        pipeline = self._pipeline
        pin(self.accumulators)
        with T.serial(count, unroll=False) as step:
            stage = variable(pipeline.stage)
            pipeline.wait_until_full()
            self._multiply_stage(stage, step)
            pipeline.advance()
        ptx.run("wgmma.wait_group.sync.aligned", 0)
        pin(self.accumulators)
        pipeline.release_previous(self._thread)

    def _prepare(self, a: OperandTiles, first_row: Any) -> None:
        self._describe_a = a.describer(self._pipeline.shared, first_row)

    def _a(self, stage: Any, band: Any, j: Any) -> list[Any]:
        return [self._describe_a(stage, WGMMA_ROWS * band, _WGMMA_K * j)]

    def _multiply_stage(self, stage: Any, step: Any) -> None:
        self._multiply_slices(stage, step, 0, _SLICES)
        self._release_previous(step)

    def _multiply_slices(self, stage: Any, step: Any, first: int, end: int) -> None:
        """These wgmmas stay in flight. All that came before them have finished."""
        size = self._columns // 2
        ptx.run("wgmma.fence.sync.aligned")
        with T.unroll(first, end) as j, T.unroll(self._bands) as band:
            own = ptx.elements(self.accumulators, band * size, size)
            operands = *self._a(stage, band, j), self._b(stage, 0, _WGMMA_K * j)
            adds = T.ptx.pred(T.Cast("int32", T.Or(j > 0, step > 0)))
            ptx.run(self._wgmma, *own, *operands, adds, *self._options)
        ptx.run("wgmma.commit_group.sync.aligned")
        ptx.run("wgmma.wait_group.sync.aligned", 1)

    def _release_previous(self, step: Any) -> None:
        with when(step > 0):
            self._pipeline.release_previous(self._thread)


class RegisterWgmma(SharedWgmma):
    """For TF32 whose `a` is not k-major, which wgmma can take only from registers.

    Half of a stage's fragments load while the other half's are multiplied.
    """

    @staticmethod
    def row_pair(thread: Any) -> Any:
        """The first of the two neighbouring rows of each band that a thread takes for its own.

        With this order, the 8-byte loads of half a warp meet no bank twice under TMA's swizzle.
        """
        warp, quad = divide(thread, 32), divide(remainder(thread, 32), 4)
        of_warp = 32 * divide(warp, 2) + 8 * remainder(warp, 2)
        of_quad = 4 * divide(quad, 4) + 16 * remainder(divide(quad, 2), 2) + 2 * remainder(quad, 2)
        return of_warp + of_quad

    def _prepare(self, a: OperandTiles, first_row: Any) -> None:
        self._fragments = T.alloc_local((4 * _SLICES * self._bands,), "uint32")
        row, k = first_row + self.row_pair(self._thread), remainder(self._thread, 4)
        self._places = [variable(a.offset_of(row, k + 4 * half)) for half in range(2)]
        self._stage_size = a.size

    def _a(self, stage: Any, band: Any, j: Any) -> list[Any]:
        return ptx.elements(self._fragments, 4 * (j * self._bands + band), 4)

    def _multiply_stage(self, stage: Any, step: Any) -> None:
        for first in (0, _SLICES // 2):
            end = first + _SLICES // 2
            with T.unroll(first, end) as j, T.unroll(self._bands) as band:
                self._load_fragment(stage, band, j)
            self._multiply_slices(stage, step, first, end)
            if first == 0:
                self._release_previous(step)

    def _load_fragment(self, stage: Any, band: Any, j: Any) -> None:
        """The swizzle repeats with each slice's eight rows of k."""
        words = self._a(stage, band, j)
        start = stage * self._stage_size + (WGMMA_ROWS * band + 8 * j) * TILE_K
        for half, place in enumerate(self._places):
            address = self._pipeline.shared.ptr_to([start + place])
            ptx.run("ld.shared.v2.b32", *words[2 * half : 2 * half + 2], address)
