"""A warpgroup's GEMMs, which run asynchronously, and its turns on the tensor cores."""

import math
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention import hopper, hopper_backward
from tvmops.schedules.cuda.attention.layout import FRAGMENT
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.attention.tma_tiles import Slices, StagedTiles, TilePipeline
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.gemm.wgmma import WARPGROUP
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.warpgroup import pin
from tvmops.schedules.script import assign, remainder, when


def start_gemm(
    c: Accumulators, a: Slices, b: Slices, depth: int, dtype: str, accumulates: bool = False
) -> None:
    """C = A Bᵀ, or C += A B if it `accumulates`. A warp's 16 rows lie as they do for mma.sync."""
    kind = ptx.TYPES[dtype]
    wgmma = f"wgmma.mma_async.sync.aligned.m64n{c.shape[1]}k16.f32.{kind}.{kind}"
    ptx.run("wgmma.fence.sync.aligned")
    for k in range(0, depth, FRAGMENT):
        own, adds = a(k), T.ptx.pred(T.int32(accumulates or k > 0))
        transposes = [0] * (len(own) == 1) + [int(accumulates)]  # registers have no such option
        ptx.run(wgmma, *c.registers, *own, *b(k), adds, 1, 1, *transposes)
    ptx.run("wgmma.commit_group.sync.aligned")


def finish(*results: Accumulators, later: int = 0) -> None:
    """GEMMs finish in order, and the `later` ones may stay in flight."""
    ptx.run("wgmma.wait_group.sync.aligned", later)
    for each in results:
        pin(each.array)


class RegisterOperand:
    """A warp's rows of A. No GEMM that reads them may be in flight while they change."""

    def __init__(self, depth: int) -> None:
        self._slices = range(0, depth, FRAGMENT)
        self._array = T.alloc_local((4 * math.ceil(depth / FRAGMENT),), "uint32")

    def words(self, k: int) -> list[Any]:
        return ptx.elements(self._array, k // 4, 4)

    def round(self, source: Accumulators, dtype: str) -> None:
        for k in self._slices:
            for register, word in zip(self.words(k), source.packed(0, k, dtype), strict=True):
                assign(register, word)
        pin(self._array)

    def load(self, source: StagedTiles, thread: Thread) -> None:
        for k in self._slices:
            source.load_fragment(self.words(k), thread, k)
        pin(self._array)


class WarpgroupGemms:
    """Those of the forward pass: S = Q Kᵀ and Y += P V."""

    def __init__(self, layout: hopper.SharedLayout) -> None:
        self._dtype, self._width = layout.problem.dtype, layout.problem.width
        self.s = Accumulators(FRAGMENT, layout.config.tile_n)
        self.y = Accumulators(FRAGMENT, layout.columns("v"))
        self._p = RegisterOperand(layout.config.tile_n)

    def start_scores(self, q: TilePipeline, q_place: Any, k: TilePipeline, k_place: Any) -> None:
        pin(self.s.array)
        start_gemm(self.s, q.slices(q_place), k.slices(k_place), self._width, self._dtype)

    def start_result(self, v: TilePipeline, place: Any) -> None:
        operands = self._p.words, v.slices(place)
        start_gemm(self.y, *operands, self.s.shape[1], self._dtype, accumulates=True)

    def keep_weights(self) -> None:
        """Round S to P, which frees S for the next tile. No GEMM may be in flight."""
        self._p.round(self.s, self._dtype)
        pin(self.y.array)


class PingPong:
    """The consumers start their GEMMs in turn, so that one multiplies during another's softmax.

    Each waits at a named barrier of its own, where the one before it arrives. All must take the
    same number of turns.
    """

    def __init__(self, config: hopper.Config | hopper_backward.Config, consumer: Any) -> None:
        self._is_on, self._count, self._own = config.pingpong, config.consumers, consumer

    def begin(self) -> None:
        with when(self._own == self._count - 1):
            self.pass_turn()

    def await_turn(self) -> None:
        self._meet("bar.sync", self._own)

    def pass_turn(self) -> None:
        self._meet("bar.arrive", remainder(self._own + 1, self._count))

    def end(self) -> None:
        """Leave no barrier half full."""
        with when(self._own == 0):
            self.await_turn()

    def _meet(self, instruction: str, consumer: Any) -> None:
        if self._is_on:  # barrier 0 is the whole block's
            ptx.run(instruction, T.Cast("uint32", consumer + 1), T.uint32(2 * WARPGROUP))
        else:
            T.evaluate(0)
