"""Adding the parts of a split sum within a cluster, which spares a kernel and a workspace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda import ptx
from tvmops.schedules.script import store, variable, when

_SEND = "st_async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
_SLOT = 8  # half-precision elements of shared memory, which hold a barrier or four sums


@dataclass(frozen=True)
class ClusterSum:
    """Each block has one part. The first receives the others', thread by thread."""

    shared: Any
    offset: int
    parts: int
    threads: int
    size: int  # of a thread's sums

    def initialise(self) -> None:
        """By one thread, before the cluster synchronises."""
        ptx.run("mbarrier.init.shared.b64", self.shared.ptr_to([self.offset]), T.uint32(1))
        ptx.run("fence.mbarrier_init.release.cluster")

    def add(self, part: Any, thread: Any, sums: Any, then: Callable[[], None]) -> None:
        """The first block calls `then`, once its sums are the whole ones."""
        if self.parts == 1:
            then()
            return
        barrier = self.shared.ptr_to([self.offset])
        with when(part > 0):
            remote_barrier = ptx.in_block(barrier, 0)
            with T.unroll(self.size // 4) as i:
                remote = ptx.in_block(self._slot(part, i, thread), 0)
                ptx.run(_SEND, remote, *ptx.elements(sums, 4 * i, 4), remote_barrier)
        with when(part == 0):
            with when(thread == 0):
                size = 4 * self.size * self.threads * (self.parts - 1)
                ptx.run("mbarrier.arrive.expect_tx.shared.b64", barrier, T.uint32(size))
            T.evaluate(T.cuda.mbarrier_wait(barrier, 0))
            with T.unroll(1, self.parts) as other, T.unroll(self.size // 4) as i:
                received = [variable(0.0) for _ in range(4)]
                ptx.run("ld.shared.v4.f32", *received, self._slot(other, i, thread))
                for own, value in enumerate(received):
                    store(sums, 4 * i + own, sums[4 * i + own] + value)
            then()

    def _slot(self, part: Any, i: Any, thread: Any) -> Any:
        slot = ((part - 1) * (self.size // 4) + i) * self.threads + thread
        return self.shared.ptr_to([self.offset + _SLOT * (1 + slot)])
