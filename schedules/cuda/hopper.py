"""Hopper's asynchronous machinery: the barrier ring, and the tiles that TMA fills and empties."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda import ptx, tensor_maps
from tvmops.schedules.cuda.hopper_gemm import SLAB, STORE_SLABS, TILE_K
from tvmops.schedules.cuda.product_kernel import Step
from tvmops.schedules.cuda.staging import Source
from tvmops.schedules.cuda.tensor_cores import LINE
from tvmops.schedules.script import assign, variable, when

# TVM's own T.cuda.wgmma.noop_barrier raises an AttributeError in this release.
_PIN = '__forceinline__ __device__ void pin(float& r) { asm volatile("" : "+f"(r) :: "memory"); }'
#: A wgmma descriptor counts in units of eight elements. This is its upper word: the 128-byte
#: swizzle, and the distance between groups of eight rows.
_SWIZZLED_ROWS = 1 << 62 | LINE << 32


def pin(sums: Any) -> None:
    """Keep the compiler from moving these registers' uses across an asynchronous wgmma."""
    with T.unroll(sums.shape[0]) as i:
        T.evaluate(T.cuda.func_call("pin", sums[i], source_code=_PIN))


class Ring:
    """Stages of shared memory that one producer fills and a cluster's consumers empty in turn.

    Each side counts its steps from the kernel's start; stage and phase follow from the count.
    """

    def __init__(self, shared: Any, offset: int, stages: int, cluster: int) -> None:
        self.shared, self._offset, self._stages, self._cluster = shared, offset, stages, cluster
        self._step = variable(T.uint32(0))

    @property
    def stage(self) -> Any:
        return T.int32(self._step % self._stages)

    @property
    def full(self) -> Any:
        return self._barrier(self._step, is_full=True)

    def initialise(self, consumers: int) -> None:
        for step in range(self._stages):
            for is_full, arrivals in [(True, 1), (False, consumers * self._cluster)]:
                ptx.run(
                    "mbarrier.init.shared.b64", self._barrier(step, is_full), T.uint32(arrivals)
                )
        ptx.run("fence.mbarrier_init.release.cluster")

    def begin_filling(self, size: int) -> None:
        self._wait_until_empty()
        ptx.run("mbarrier.arrive.expect_tx.shared.b64", self.full, T.uint32(size))

    def drain(self) -> None:
        """A block must not end while others may still signal its barriers."""
        with T.serial(self._stages, unroll=False):
            self._wait_until_empty()
            self.advance()

    def wait_until_full(self) -> None:
        T.evaluate(T.cuda.mbarrier_wait(self.full, self._phase))

    def advance(self) -> None:
        assign(self._step, self._step + T.uint32(1))

    def release_previous(self, thread: Any) -> None:
        """Tell every block of the cluster, since each writes into this one's stages."""
        empty = self._barrier(self._step - T.uint32(1), is_full=False)
        with when(thread < self._cluster):
            if self._cluster == 1:
                ptx.run("mbarrier.arrive.shared.b64", empty)
            else:
                ptx.run("mbarrier.arrive.shared::cluster.b64", ptx.in_block(empty, thread))

    def _wait_until_empty(self) -> None:
        T.evaluate(T.cuda.mbarrier_wait(self._barrier(self._step, is_full=False), self._phase ^ 1))

    @property
    def _phase(self) -> Any:
        return T.int32(self._step // self._stages % 2)

    def _barrier(self, step: Any, is_full: bool) -> Any:
        return self.shared.ptr_to([self._offset + 8 * T.int32(step % self._stages) + 4 * is_full])


class FactorTiles:
    """One factor's stages, each `extent` (along m or n) by TILE_K.

    With k along its rows a tile is one box; otherwise it is a box for every LINE of its extent.
    Each of the blocks that share the tile loads a slice of every box for all of them.
    """

    def __init__(self, source: Source, planes: int, offset: int, extent: int, sharers: int) -> None:
        self._offset, self._extent, self._sharers = offset, extent, sharers
        self.k_major, self.size = source.factor.k_major, extent * TILE_K
        self._box_rows = (extent if self.k_major else TILE_K) // sharers
        kind = tensor_maps.Patches if source.factor.images else tensor_maps.Matrices
        self.tensor_map = kind(source, planes, self._box_rows)

    def loader(self, ring: Ring, start: Any, sharer: Any, mask: Any) -> Callable[[Step], None]:
        """A function that fills the ring's stage, of the tile at `start` along m or n."""
        row = sharer * self._box_rows
        shifts = [row] if self.k_major else range(0, self._extent, LINE)
        boxes = [self.tensor_map.loader(start + shift) for shift in shifts]

        def load(step: Step) -> None:
            own = step if self.k_major else step._replace(k=step.k + row)
            for box, load_box in enumerate(boxes):
                at = self._offset + ring.stage * self.size + (box * TILE_K + row) * LINE
                load_box(
                    ring.shared.ptr_to([at]), ring.full, mask if self._sharers > 1 else None, own
                )

        return load

    def describer(self, shared: Any, start: Any) -> Callable[[Any, Any, Any], Any]:
        """A function from a stage, a further start and k to wgmma's descriptor of that place."""
        address = T.cuda.cvta_generic_to_shared(shared.ptr_to([self._offset + start * TILE_K]))
        between_boxes = 1 if self.k_major else 8 * TILE_K
        first = variable(T.Cast("int32", address >> 4 & 0x3FFF) + (between_boxes << 16))

        def describe(stage: Any, further: Any, k: Any) -> Any:
            along_k = k // 8 if self.k_major else k * 8
            place = first + stage * (self.size // 8) + further * (TILE_K // 8) + along_k
            return T.uint64(_SWIZZLED_ROWS) | T.Cast("uint64", variable(T.Cast("uint32", place)))

        return describe


@dataclass
class SentSlabs:
    """TMA stores one slab while the warp fills the other."""

    shared: Any
    start: Any
    results: tensor_maps.Results
    lane: Any
    width = LINE

    def __post_init__(self) -> None:
        self._turn = variable(T.int32(0))

    def next(self) -> Any:
        self.wait(unsent=STORE_SLABS - 1)
        T.evaluate(T.cuda.warp_sync())
        assign(self._turn, (self._turn + 1) % STORE_SLABS)
        return variable(self.start + self._turn * SLAB)

    def send(self, slab: Any, batch: Any, top: Any, left: Any) -> None:
        ptx.run("fence.proxy.async.shared::cta")
        T.evaluate(T.cuda.warp_sync())
        with when(self.lane == 0):
            self.results.store(self.shared.ptr_to([slab]), batch, top, left)
            ptx.run("cp.async.bulk.commit_group")

    def wait(self, unsent: int) -> None:
        with when(self.lane == 0):
            ptx.run("cp.async.bulk.wait_group.read", unsent)
