"""How a GPU's blocks and threads cover rows. Nothing here imports TVM."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.ir.formula import Formula
from tvmops.ir.reduction import Geometry, Reduction
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules.cuda import limits
from tvmops.schedules.reduction import varies_by

BLOCK_MERGE = 256  # the threads in a block of the kernel that merges states


@dataclass(frozen=True)
class Access:
    """How a thread reads memory."""

    is_contiguous: bool
    vector: int  # elements
    is_ragged: bool = False  # rows begin between vectors, so their ends are read one by one

    @staticmethod
    def of(geometry: Geometry, dtype: str) -> "Access":
        widest = 16 // ITEM_BYTES[dtype]
        if geometry.interleaved or not geometry.is_contiguous:
            return Access(geometry.is_contiguous, math.gcd(widest, geometry.run))
        if geometry.length % widest and geometry.length >= 24 * widest:
            return Access(True, widest, is_ragged=True)
        return Access(True, math.gcd(widest, geometry.length))


@dataclass(frozen=True)
class Tiling:
    """A block is `across` rows, or vectors of columns, by `along` threads with `depth` vectors."""

    access: Access
    threads: int
    across: int
    depth: int
    is_split: bool
    cluster: int = 1
    registers: int | None = None  # that a thread is held to, at the cost of some instructions
    merging: int = BLOCK_MERGE  # the threads that merge the states of a split row's parts

    @property
    def along(self) -> int:
        return self.threads // self.across

    @property
    def rows(self) -> int:
        return self.across if self.access.is_contiguous else self.across * self.access.vector

    def parts(self, length: Any) -> Any:
        span = self.along * self.depth * (self.access.vector if self.access.is_contiguous else 1)
        return (length + span - 1) // span if self.is_split else self.cluster

    def merged(self, pool: int) -> int:
        return math.gcd(pool, self.rows)

    def reduction_group(self, merged: int) -> tuple[int, int]:
        """The bits of a thread's index that its group spans, and each thread's states."""
        if self.access.is_contiguous:
            return self.along * merged - 1, 1
        neighbours = max(merged // self.access.vector, 1)
        mask = (self.threads - self.across) | (neighbours - 1)
        return mask, max(self.access.vector // merged, 1)

    def blocks(self, geometry: Geometry) -> Any:
        if self.access.is_contiguous:
            strips = (geometry.outer * geometry.width + self.rows - 1) // self.rows
        else:
            strips = geometry.outer * ((geometry.width + self.rows - 1) // self.rows)
        return strips * self.parts(geometry.length)

    def shared_bytes(self, formula: Formula, pool: int) -> int:
        def exchange(fields: int, merged: int) -> int:
            mask, states = self.reduction_group(merged)
            return 4 * fields * states * (self.threads >> (mask & 31).bit_count())

        sums = exchange(len(formula.parameter_gradients), 1) if formula.per_channel else 0
        states = formula.passes * exchange(formula.state_size, self.merged(pool))
        return self.cluster * states + sums

    def is_possible(self, problem: Reduction, pool: int) -> bool:
        most_vectors = 8 if self.threads == 1024 else 16  # that leave a thread registers to work in
        return (
            self.along >= (3 * self.access.vector if self.access.is_ragged else 1)
            and (self.is_split or self.merged(pool) == pool)
            and self.depth * vectors_per_step(problem) <= most_vectors
            and self.shared_bytes(problem.formula, pool) <= limits.STATIC_SHARED_BYTES
        )


def vectors_per_step(problem: Reduction) -> int:
    """That a thread holds of the inputs with a value for every element."""
    return len(problem.formula.inputs) + vectors_by("element", problem)


def vectors_by(kind: str, problem: Reduction) -> int:
    """Of the fused inputs of one kind. One of float32 takes two beside a vector of halves."""
    own = (each for each in problem.fusion.inputs if varies_by(each, problem.geometry) == kind)
    return sum(math.ceil(ITEM_BYTES[each.dtype] / ITEM_BYTES[problem.dtype]) for each in own)
