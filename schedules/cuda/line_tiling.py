"""How a GPU's blocks and threads cover lines. Nothing here imports TVM."""

import math
from dataclasses import dataclass
from typing import Any

from tvmops.ops.formula import Formula
from tvmops.ops.lines import Geometry
from tvmops.workload import ITEM_BYTES

_SHARED_BYTES = 48 << 10  # that a kernel may declare statically, on any GPU


@dataclass(frozen=True)
class Access:
    """How a thread reads memory."""

    rows: bool
    vector: int  # elements
    is_ragged: bool = False  # rows begin between vectors, so their ends are read one by one

    @staticmethod
    def of(geometry: Geometry, dtype: str) -> "Access":
        widest = 16 // ITEM_BYTES[dtype]
        if not geometry.rows:
            return Access(False, math.gcd(widest, geometry.width))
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

    @property
    def along(self) -> int:
        return self.threads // self.across

    @property
    def lines(self) -> int:
        return self.across if self.access.rows else self.across * self.access.vector

    def parts(self, length: Any) -> Any:
        span = self.along * self.depth * (self.access.vector if self.access.rows else 1)
        return (length + span - 1) // span if self.is_split else self.cluster

    def merged(self, pool: int) -> int:
        return math.gcd(pool, self.lines)

    def team(self, merged: int) -> tuple[int, int]:
        """The bits of a thread's index that its team spans, and the states that each thread has."""
        if self.access.rows:
            return self.along * merged - 1, 1
        neighbours = max(merged // self.access.vector, 1)
        mask = (self.threads - self.across) | (neighbours - 1)
        return mask, max(self.access.vector // merged, 1)

    def blocks(self, geometry: Geometry) -> Any:
        if self.access.rows:
            strips = (geometry.outer * geometry.width + self.lines - 1) // self.lines
        else:
            strips = geometry.outer * ((geometry.width + self.lines - 1) // self.lines)
        return strips * self.parts(geometry.length)

    def shared_bytes(self, formula: Formula, pool: int) -> int:
        def exchange(fields: int, merged: int) -> int:
            mask, states = self.team(merged)
            return 4 * fields * states * (self.threads >> (mask & 31).bit_count())

        sums = exchange(len(formula.parameter_gradients), 1) if formula.per_channel else 0
        return self.cluster * exchange(formula.state_size, self.merged(pool)) + sums

    def is_possible(self, formula: Formula, pool: int) -> bool:
        most_vectors = 8 if self.threads == 1024 else 16  # that leave a thread registers to work in
        return (
            self.along >= (3 * self.access.vector if self.access.is_ragged else 1)
            and (self.is_split or self.merged(pool) == pool)
            and self.depth * len(formula.inputs) <= most_vectors
            and self.shared_bytes(formula, pool) <= _SHARED_BYTES
        )
