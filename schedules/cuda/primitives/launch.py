"""Launching the kernels of a GPU function."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda import limits


@dataclass(frozen=True)
class Launcher:
    """From Hopper on, each kernel's launch overlaps the end of the one before it."""

    overlaps: bool

    @staticmethod
    def for_function(capability: int) -> "Launcher":
        if capability >= 90:
            T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        return Launcher(capability >= 90)

    @contextlib.contextmanager
    def kernel(
        self, blocks: Any, threads: int, cluster: int = 1, registers: int | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yields the block's index and the thread's. A thread may be held to about `registers`."""
        resident = registers and max(1, limits.resident_threads(registers) // threads)
        with self.pdl_launch(blocks, threads, cluster, resident) as (block, thread):
            if cluster > 1:  # `ReductionGroup` waits for this, to know that the others have started
                T.evaluate(T.ptx.barrier.cluster.arrive.relaxed())
            self.wait_for_grid_dependency()
            yield block, thread

    @contextlib.contextmanager
    def pdl_launch(
        self,
        blocks: Any,
        threads: int,
        cluster: int = 1,
        resident: int | None = None,
        shared_bytes: int = 0,
    ) -> Iterator[tuple[Any, Any]]:
        """Its body must `wait_for_grid_dependency` before it touches global memory."""
        wanted = {"launch_bounds_min_blocks_per_sm": resident, "dyn_smem_bytes": shared_bytes}
        with T.attr(0, "tirx.device_entry", True), contextlib.ExitStack() as attributes:
            for name, value in wanted.items():
                if value:
                    attributes.enter_context(T.attr(0, f"tirx.{name}", value))
            block = T.cta_id([T.Cast("int32", blocks)])
            if cluster > 1:
                T.cta_id_in_cluster([cluster])
            yield block, T.thread_id([threads])

    def wait_for_grid_dependency(self) -> None:
        if self.overlaps:
            T.evaluate(T.ptx.griddepcontrol.wait())
            T.evaluate(T.ptx.griddepcontrol.launch_dependents())
