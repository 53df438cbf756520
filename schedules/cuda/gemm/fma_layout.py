"""How `FmaGemm` spreads a tile over threads and shared memory. Nothing here imports TVM."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmops.ir.gemm import Contraction
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.cuda import limits

VECTOR = 4  # elements in 16 bytes
LANES_M, LANES_N = 4, 8  # a warp's grid of thread tiles
_BANKS = 32
_SECTOR = 8  # elements in 32 bytes
_OTHER_REGISTERS = 20  # for counters and addresses in shared memory


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    tile_k: int
    thread_m: int  # the rows and the columns of a thread's accumulators
    thread_n: int
    slices: int = 1  # sliced-K: the groups of warps that share each k tile
    split: int = 1  # split-K: the blocks that share a tile's k
    registers: int = limits.THREAD_REGISTERS  # that the compiler may give a thread

    @property
    def threads_m(self) -> int:
        return self.tile_m // self.thread_m

    @property
    def threads_n(self) -> int:
        return self.tile_n // self.thread_n

    @property
    def threads(self) -> int:
        return self.threads_m * self.threads_n * self.slices

    @property
    def resident(self) -> int:
        """The blocks whose registers fit a multiprocessor."""
        return limits.REGISTER_FILE // (self.registers * self.threads)

    @property
    def accumulators(self) -> int:
        return self.thread_m * self.thread_n

    @property
    def slice_k(self) -> int:
        return self.tile_k // self.slices

    @property
    def subtile_pitch(self) -> int:
        """With this padding, neighbouring lanes' rows begin in different banks."""
        return self.tile_n + VECTOR

    @property
    def shared_bytes(self) -> int:
        """Two stages, which then make way for each slice's epilogue subtile."""
        stages = 2 * (self.stage_size(self.tile_m) + self.stage_size(self.tile_n))
        return 4 * max(stages, self.slices * VECTOR * self.threads_m * self.subtile_pitch)

    def stage_size(self, extent: int) -> int:
        """Of one operand, with room for any padding."""
        return self.tile_k * (extent + VECTOR)

    def workspaces(self, problem: Contraction) -> tuple[TensorSpec, ...]:
        partials = TensorSpec("partials", (self.split, *problem.gemm_sizes[:3]), "float32")
        return (partials,) if self.split > 1 else ()


class Loads(NamedTuple):
    """How an operand is read from global memory."""

    k_major: bool  # whether memory runs along k, or else along m or n
    vector: int
    is_im2col: bool = False


@dataclass(frozen=True)
class ThreadMap:
    """Which vectors of an operand's tile each thread copies. `extent` is along m or n."""

    config: Config
    loads: Loads
    extent: int

    @property
    def vector_k(self) -> int:
        return self.loads.vector if self.loads.k_major else 1

    @property
    def vector_mn(self) -> int:
        return 1 if self.loads.k_major else self.loads.vector

    @property
    def threads_k(self) -> int:
        """Neighbours read whole sectors, and write to different banks."""
        if self.loads.vector == 1:
            return _SECTOR
        return min(self.config.tile_k // self.vector_k, self.config.threads // 8)

    @property
    def threads_mn(self) -> int:
        return self.config.threads // self.threads_k

    @property
    def along_k(self) -> range:
        """From a thread's first vector to each of its others."""
        return range(0, self.config.tile_k, self.threads_k * self.vector_k)

    @property
    def along_mn(self) -> range:
        """The last may lie past the tile."""
        return range(0, self.extent, self.threads_mn * self.vector_mn)

    @property
    def registers(self) -> int:
        """For the prefetched elements and their addresses."""
        addresses = (3 if self.loads.is_im2col else 2) * len(self.along_mn)
        return len(self.along_k) * len(self.along_mn) * self.loads.vector + addresses

    def row_start(self, k: Any) -> Any:
        """In a stage, which has a row for each k. Padding spreads a transpose over the banks."""
        if self.vector_k == 1:
            return k * (self.extent + VECTOR)
        skew = _BANKS // self.threads_k
        return k * self.extent + k // VECTOR * skew


@dataclass(frozen=True)
class Variant:
    problem: Contraction
    a: Loads
    b: Loads
    y_vector: int

    @property
    def vectors(self) -> tuple[int, int, int]:
        return self.a.vector, self.b.vector, self.y_vector

    def thread_maps(self, config: Config) -> tuple[ThreadMap, ThreadMap]:
        return ThreadMap(config, self.a, config.tile_m), ThreadMap(config, self.b, config.tile_n)

    def registers(self, config: Config) -> int:
        """An estimate, for one thread."""
        fragments = 2 * (config.thread_m + config.thread_n)
        copies = sum(each.registers for each in self.thread_maps(config))
        return config.accumulators + fragments + copies + _OTHER_REGISTERS


class Piece(NamedTuple):
    """Neighbouring rows or columns of a thread tile, which one access to shared memory moves.

    All threads' first pieces lie side by side in the block's tile, then their second ones.
    """

    first: int
    size: int


def pieces(length: int) -> list[Piece]:
    return [Piece(first, min(VECTOR, length - first)) for first in range(0, length, VECTOR)]
