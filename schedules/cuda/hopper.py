"""Hopper's asynchronous machinery: the barrier ring, and operand tiles that TMA fills."""

from dataclasses import dataclass
from typing import Any, no_type_check

from tvm.script import tirx as T

from tvmops.schedules.cuda.hopper_gemm import TILE_K

_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
# TVM's own T.cuda.wgmma.noop_barrier raises an AttributeError in this release.
_PIN = '__forceinline__ __device__ void pin(float& r) { asm volatile("" : "+f"(r) :: "memory"); }'


@no_type_check
@T.inline
def encode_tensor_map(tensor_map, buffer, box_rows):
    """On the host: describe a matrix to TMA, in boxes 64 wide with the 128-byte swizzle."""
    rows, columns = T.meta_var(tuple(buffer.shape))
    matrix = T.meta_var((str(buffer.dtype), 2, buffer.data, columns, rows, T.int64(columns) * 2))
    box = T.meta_var((64, box_rows, 1, 1))
    options = T.meta_var((0, 3, 2, 0))  # no interleave, swizzle, 128-byte L2 fetches, zero fill
    T.call_packed("runtime.cuTensorMapEncodeTiled", tensor_map, *matrix, *box, *options)


@no_type_check
@T.inline
def pin(sums, count):
    """Keep the compiler from moving these registers' uses across an asynchronous wgmma."""
    for i in T.unroll(count):
        T.cuda.func_call("pin", sums[i], source_code=_PIN)


@no_type_check
@T.inline
def cluster_sync():
    T.ptx.barrier.cluster.arrive()
    T.ptx.barrier.cluster.wait()


@dataclass(frozen=True)
class Ring:
    """Stages of shared memory that one producer fills and a cluster's consumers empty in turn.

    Each side counts its `step`s from the kernel's start; stage and phase follow from the count.
    """

    shared: Any
    offset: int
    stages: int
    cluster: int

    def stage(self, step: Any) -> Any:
        return T.int32(step % self.stages)

    def phase(self, step: Any) -> Any:
        return T.int32(step // self.stages % 2)

    def full(self, step: Any) -> Any:
        return self.shared.ptr_to([self.offset + 8 * self.stage(step)])

    def empty(self, step: Any) -> Any:
        return self.shared.ptr_to([self.offset + 8 * self.stage(step) + 4])

    @no_type_check
    @T.inline
    def initialise(self, consumers):
        for step in T.unroll(self.stages):
            T.ptx.mbarrier.init.shared.b64(self.full(step), T.uint32(1))
            T.ptx.mbarrier.init.shared.b64(self.empty(step), T.uint32(consumers * self.cluster))
        T.ptx.fence.mbarrier_init.release.cluster()

    @no_type_check
    @T.inline
    def begin_filling(self, step, size):
        T.cuda.mbarrier_wait(self.empty(step), self.phase(step) ^ 1)
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(self.full(step), T.uint32(size))

    @no_type_check
    @T.inline
    def wait_until_full(self, step):
        T.cuda.mbarrier_wait(self.full(step), self.phase(step))

    @no_type_check
    @T.inline
    def release(self, step, thread):
        """Tell every block of the cluster, since each writes into this one's stages."""
        if self.cluster == 1:
            if thread == 0:
                T.ptx.mbarrier.arrive.shared.b64(self.empty(step))
        elif thread < self.cluster:
            remote: T.uint32
            local: T.let = T.cuda.cvta_generic_to_shared(self.empty(step))
            T.ptx.mapa.shared__cluster.u32(remote, local, T.uint32(thread))
            T.ptx.mbarrier.arrive.shared__cluster.b64(remote)


@dataclass(frozen=True)
class OperandTiles:
    """One operand's stages, each `extent` (along m or n) by TILE_K.

    With k along its rows a tile is one box; otherwise it is a box for every 64 of its extent.
    Each of the blocks that share the tile loads a slice of every box for all of them.
    """

    offset: int
    extent: int
    k_major: bool
    sharers: int

    @property
    def size(self) -> int:
        return self.extent * TILE_K

    @property
    def box_rows(self) -> int:
        return (self.extent if self.k_major else TILE_K) // self.sharers

    @no_type_check
    @T.inline
    def load(self, ring, step, tensor_map, start, k, sharer, sharer_mask):
        row = T.meta_var(sharer * self.box_rows)
        for box in T.unroll(1 if self.k_major else self.extent // 64):
            at = T.meta_var(self.offset + ring.stage(step) * self.size + (box * TILE_K + row) * 64)
            x, y = T.meta_var((k, start + row) if self.k_major else (start + 64 * box, k + row))
            copy = T.meta_var((ring.shared.ptr_to([at]), T.address_of(tensor_map), x, y))
            if self.sharers == 1:
                T.ptx[_LOAD](*copy, ring.full(step))
            else:
                T.ptx[_LOAD + ".multicast::cluster"](*copy, ring.full(step), T.uint16(sharer_mask))

    @no_type_check
    @T.inline
    def describe(self, descriptor, shared, start):
        """Write wgmma's descriptor of the first stage, from `start` along the extent."""
        between_boxes = T.meta_var(1 if self.k_major else 8 * TILE_K)
        address = T.meta_var(shared.ptr_to([self.offset + start * TILE_K]))
        T.cuda.wgmma.encode_matrix_descriptor(
            T.address_of(descriptor), address, between_boxes, 64, 3
        )

    def advance(self, descriptor: Any, stage: Any, start: Any, k: Any) -> Any:
        """The descriptor moved on; it counts addresses in units of eight elements."""
        moved = (
            stage * (self.size // 8) + start * (TILE_K // 8) + (k // 8 if self.k_major else k * 8)
        )
        return descriptor + T.uint64(moved)
