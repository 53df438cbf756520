"""A warpgroup's two GEMMs, which run asynchronously, and its turns on the tensor cores."""

import math
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.hopper import Config, SharedLayout
from tvmops.schedules.cuda.attention.layout import FRAGMENT
from tvmops.schedules.cuda.attention.tma_tiles import TilePipeline
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.gemm.wgmma import WARPGROUP
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.warpgroup import pin
from tvmops.schedules.script import assign, remainder, when


class WarpgroupGemms:
    """S = Q Kᵀ and Y += P V. Each warp's 16 rows lie in its registers as they do for mma.sync."""

    def __init__(self, layout: SharedLayout) -> None:
        self._dtype, self._width = layout.problem.dtype, layout.problem.width
        self.s = Accumulators(FRAGMENT, layout.config.tile_n)
        self.y = Accumulators(FRAGMENT, layout.columns("v"))
        self._p = T.alloc_local((layout.config.tile_n // 4,), "uint32")

    def start_scores(self, q: TilePipeline, q_place: Any, k: TilePipeline, k_place: Any) -> None:
        pin(self.s.array)
        ptx.run("wgmma.fence.sync.aligned")
        for depth in range(0, math.ceil(self._width / FRAGMENT) * FRAGMENT, FRAGMENT):
            operands = q.descriptor(q_place, depth), k.descriptor(k_place, depth)
            self._multiply(self.s, operands, adds=depth > 0, transposes=(0, 0))
        ptx.run("wgmma.commit_group.sync.aligned")

    def start_result(self, v: TilePipeline, place: Any) -> None:
        ptx.run("wgmma.fence.sync.aligned")
        for depth in range(0, self.s.shape[1], FRAGMENT):
            operands = *self._weights(depth), v.descriptor(place, depth)
            self._multiply(self.y, operands, adds=True, transposes=(1,))
        ptx.run("wgmma.commit_group.sync.aligned")

    def finish(self, accumulators: Accumulators, later: int = 0) -> None:
        """GEMMs finish in order, and the `later` ones may stay in flight."""
        ptx.run("wgmma.wait_group.sync.aligned", later)
        pin(accumulators.array)

    def keep_weights(self) -> None:
        """Round S to P, which frees S for the next tile. No GEMM may be in flight."""
        for depth in range(0, self.s.shape[1], FRAGMENT):
            words = self.s.packed(0, depth, self._dtype)
            for register, word in zip(self._weights(depth), words, strict=True):
                assign(register, word)
        pin(self._p)
        pin(self.y.array)

    def _weights(self, depth: int) -> list[Any]:
        return ptx.elements(self._p, depth // 4, 4)

    def _multiply(
        self, c: Accumulators, operands: tuple[Any, ...], adds: bool, transposes: tuple[int, ...]
    ) -> None:
        kind = ptx.TYPES[self._dtype]
        wgmma = f"wgmma.mma_async.sync.aligned.m64n{c.shape[1]}k16.f32.{kind}.{kind}"
        ptx.run(wgmma, *c.registers, *operands, T.ptx.pred(T.int32(adds)), 1, 1, *transposes)


class PingPong:
    """The consumers start their GEMMs in turn, so that one multiplies during another's softmax.

    Each waits at a named barrier of its own, where the one before it arrives. All must take the
    same number of turns.
    """

    def __init__(self, config: Config, consumer: Any) -> None:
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
