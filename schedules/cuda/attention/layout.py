"""What a block of an attention kernel keeps in shared memory and in registers.

Every kernel keeps `tile_m` rows of some operands resident, and streams the others past them,
`tile_n` rows at a time. Nothing here imports TVM.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmops.device import Device
from tvmops.ir.attention import Attention
from tvmops.ir.tensor import ITEM_BYTES, TensorSpec
from tvmops.schedules.cuda import limits

FRAGMENT = 16  # rows and columns of what a warp multiplies at once
VECTOR_BYTES, LINE_BYTES = 16, 128
#: The floats of a query in the workspace `corrections`: its sum of y * dy, then its statistics.
CORRECTIONS = 4

_MOST_REGISTERS = 256  # of a thread
_MOST_THREADS = 256
_MOST_RESIDENT = 4  # blocks that are worth holding registers down for


class Roles(NamedTuple):
    """Of a kernel's operands. Each resident one is multiplied by the streamed one in its place."""

    resident: tuple[str, ...]
    streamed: tuple[str, ...]
    results: tuple[str, ...]


FORWARD = Roles(("q",), ("k", "v"), ("y",))
DQ = Roles(("q", "dy"), ("k", "v"), ("dq",))
DKV = Roles(("k", "v"), ("q", "dy", "corrections"), ("dk", "dv"))


@dataclass(frozen=True)
class Variant:
    problem: Attention  # unsized
    is_grouped: bool  # whether several heads share a key head


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int = 1  # that each take a slice of the head's width
    stages: int = 2
    in_registers: int = 0  # whether the resident operands leave their shared memory to the stages

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def warp_rows(self) -> int:
        return self.tile_m // self.warps_m

    @property
    def is_valid(self) -> bool:
        return self.warp_rows in (FRAGMENT, 2 * FRAGMENT) and self.threads <= _MOST_THREADS

    @property
    def preference(self) -> tuple[int, ...]:
        """The least is likeliest. It is FlashAttention-2's four warps on tiles of 128 by 64."""
        idle_threads, is_single = max(128 - self.threads, 0), self.stages == 1
        area = self.tile_m * min(self.tile_n, 64)
        shape = -area, abs(self.tile_n - 64), self.threads, self.in_registers
        return idle_threads, is_single, self.warps_n, *shape


class TileShape(NamedTuple):
    """Of an operand's rows in shared memory, where zeros pad them to whole slices."""

    rows: int
    width: int
    item_bytes: int
    slice: int  # the columns of one warp
    slices: int = 1

    @property
    def row_bytes(self) -> int:
        return self.slice * self.slices * self.item_bytes

    @property
    def is_swizzled(self) -> bool:
        return self.slice * self.item_bytes % LINE_BYTES == 0

    @property
    def pitch(self) -> int:
        """In bytes. An odd number of vectors avoids bank conflicts as the swizzle does."""
        return self.row_bytes if self.is_swizzled else self.row_bytes | VECTOR_BYTES

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch


@dataclass(frozen=True)
class Layout:
    """Shared memory holds the resident tiles, the stages, then the slices' partial scores.

    Results leave through its start, once all of those are done with.
    """

    problem: Attention
    roles: Roles
    tiling: Tiling

    def shape(self, operand: str) -> TileShape:
        tiling = self.tiling
        rows = tiling.tile_n if operand in self.roles.streamed else tiling.tile_m
        if operand == "corrections":
            return TileShape(rows, CORRECTIONS, 4, CORRECTIONS)
        width = self.problem.shape(operand)[3]
        own = math.ceil(width / (FRAGMENT * tiling.warps_n)) * FRAGMENT
        return TileShape(rows, width, ITEM_BYTES[self.problem.dtype], own, tiling.warps_n)

    def nbytes(self, operands: tuple[str, ...]) -> int:
        return sum(self.shape(each).nbytes for each in operands)

    @property
    def stages_offset(self) -> int:
        return 0 if self.tiling.in_registers else self.nbytes(self.roles.resident)

    @property
    def partial_scores_offset(self) -> int:
        return self.stages_offset + self.tiling.stages * self.nbytes(self.roles.streamed)

    @property
    def shared_bytes(self) -> int:
        tiling, roles = self.tiling, self.roles
        partial_scores = 4 * tiling.threads * self._scores if tiling.warps_n > 1 else 0
        results = 0 if self.problem.dtype == "float32" else self.nbytes(roles.results)
        return max(
            self.partial_scores_offset + partial_scores, self.nbytes(roles.resident), results
        )

    @property
    def registers(self) -> int:
        """Of a thread: an estimate, in which the allowances come from ptxas's reports."""
        problem, tiling, roles = self.problem, self.tiling, self.roles
        row_bytes = sum(4 * self.shape(each).slice for each in roles.results)
        if tiling.in_registers:
            row_bytes += (
                sum(self.shape(each).row_bytes for each in roles.resident) // tiling.warps_n
            )
        allowance = 56 + 32 * (problem.dtype == "float32") + 24 * bool(problem.mask)
        return tiling.warp_rows * row_bytes // (4 * 32) + self._scores + allowance

    @property
    def fits(self) -> bool:
        return self.registers <= _MOST_REGISTERS and self.shared_bytes <= limits.BLOCK_SHARED_BYTES

    @property
    def is_roomy(self) -> bool:
        """Whether it is unlikely to spill. The estimate errs most with a mask and in float32."""
        margin = 24 + 16 * bool(self.problem.mask) + 32 * (self.problem.dtype == "float32")
        return self.registers + margin <= _MOST_REGISTERS

    def resident_blocks(self, device: Device) -> int:
        """On one multiprocessor."""
        by_registers = limits.REGISTER_FILE // (self.registers * self.tiling.threads)
        return min(limits.resident_blocks(self.shared_bytes, device), by_registers, _MOST_RESIDENT)

    @property
    def _scores(self) -> int:
        """That a thread holds at once. A backward pass has their gradients too."""
        return len(self.roles.resident) * self.tiling.warp_rows * self.tiling.tile_n // 32


def workspaces(problem: Attention, split: int) -> tuple[TensorSpec, ...]:
    """Each has a row for each query. A split leaves its accumulators, its top and its total."""
    queries: tuple[Any, ...] = problem.shape("q")[:3]
    if problem.backward:
        return (TensorSpec("corrections", (*queries, CORRECTIONS), "float32"),)
    widths = {"partial_y": problem.value_width, "partial_statistics": 2} if split > 1 else {}
    return tuple(TensorSpec(name, (split, *queries, widths[name]), "float32") for name in widths)
