"""What the binary of a GEMM on tensor cores fixes. Nothing here imports TVM.

The main loops read half-precision or TF32 operands whose rows are aligned to 16 bytes. Any other
operand is first staged: copied into a workspace in that form.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tvmops.device import Device
from tvmops.ir.convolution import DataGradient, WeightGradient
from tvmops.ir.gemm import Contraction, Gemm
from tvmops.ir.tensor import ITEM_BYTES, TensorSpec
from tvmops.schedules.cuda.gemm.lowering import Lowering
from tvmops.schedules.implicit_gemm import ImplicitGemm, Operand

VECTOR = 8  # half-precision elements in 16 bytes
LINE = 64  # and in a cache line
#: Vectors along a row that neighbouring lanes transpose. A warp then reads whole cache lines and
#: writes whole sectors.
ABREAST = 4


class Tiled(Protocol):
    @property
    def tile_m(self) -> int: ...
    @property
    def tile_n(self) -> int: ...
    @property
    def extents(self) -> tuple[int, int]:
        """Of the tile that the blocks which share their loads compute together."""

    @property
    def split(self) -> int:
        """The split-K factor: the blocks that share a tile's k. Their sums are added in order."""

    @property
    def joined(self) -> int:
        """Whether those blocks are a cluster. If not, a last kernel adds their sums."""

    @property
    def waves(self) -> int:
        """A wgrad's split-K factor follows its sizes, to give a multiprocessor this many tiles."""


@dataclass(frozen=True)
class Variant:
    problem: Contraction
    lowering: Lowering
    #: The most elements, up to `vector`, that divide each operand's runs and strides.
    vectors: tuple[int, int]
    staged: tuple[bool, bool]
    k_major: tuple[bool, bool]
    y_vector: int
    has_whole_lines: bool  # whether each `line` of a row of the result is contiguous
    phases: int
    multiprocessors: int

    @staticmethod
    def of(problem: Contraction, lowering: Lowering, device: Device) -> "Variant":
        gemm, vector = lowering.gemm(problem), VECTOR // halves(problem)
        a, b, y, line = gemm.a, gemm.b, gemm.y, LINE // halves(problem)
        a_vector, b_vector = (
            1 if lowering.folded(problem, each) else math.gcd(vector, each.run, *each.run_strides)
            for each in (a, b)
        )
        a_is_staged, b_is_staged = (
            bool(lowering.folded(problem, each)) or _needs_staging(each, problem, gemm)
            for each in (a, b)
        )
        is_scattered = isinstance(problem, WeightGradient) or bool(gemm.phases > 1 and b.images)
        return Variant(
            problem.unsized,
            lowering,
            (a_vector, b_vector),
            (a_is_staged, b_is_staged),
            (a.k_major, b.k_major),
            y_vector=1 if is_scattered else math.gcd(16 // ITEM_BYTES[problem.dtype], y.run),
            has_whole_lines=gemm.phases == 1 and (y.run_stride is None or y.run % line == 0),
            phases=gemm.phases,
            multiprocessors=device.multiprocessors,
        )

    @property
    def terms(self) -> int:
        """A full float32 operand is staged as three bfloat16 ones, which add up to it."""
        return 3 if is_bf16x3(self.problem) else 1

    @property
    def dtype(self) -> str:
        """That the tensor cores multiply. They take float32 as TF32."""
        return "bfloat16" if self.terms > 1 else self.problem.dtype

    @property
    def halves(self) -> int:
        return halves(self.problem)

    @property
    def vector(self) -> int:
        return VECTOR // self.halves

    @property
    def line(self) -> int:
        return LINE // self.halves

    @property
    def is_wgrad(self) -> bool:
        return isinstance(self.problem, WeightGradient)

    @property
    def is_for_training(self) -> bool:
        """If so, operands are transposed in tiles, and results leave by `PreloadedSubtiles` or TMA.

        The other problems' kernels do not, since they are still as their records measured them.
        """
        return self.problem.tf32 or isinstance(self.problem, DataGradient | WeightGradient)

    @property
    def has_hungry_epilogue(self) -> bool:
        """Whether its inputs take more registers than 128 accumulators leave."""
        return len(self.problem.fusion.inputs) > 2 or self.loads_full_inputs_to_registers

    @property
    def loads_full_inputs_to_registers(self) -> bool:
        """Only one full input, in whole vectors, comes in through the subtiles. See `Residual`."""
        full = [each.dtype for each in self.problem.fusion.inputs if each.is_full]
        return bool(full) and not (full == [self.problem.dtype] and self.has_whole_y_vectors)

    @property
    def has_whole_y_vectors(self) -> bool:
        return self.y_vector * ITEM_BYTES[self.problem.dtype] == 16

    def has_split_k_workspace(self, config: Tiled) -> bool:
        """A wgrad always has one, since adding it up is what puts n into the weight's order."""
        return self.is_wgrad or (config.split > 1 and not config.joined)

    def workspaces(
        self, problem: Contraction, config: Tiled, pitch: Callable[[Operand], Any], splits: Any
    ) -> tuple[TensorSpec, ...]:
        """`pitch(operand)` is the length of its staged rows."""
        gemm = self.lowering.gemm(problem)
        staged = (
            self.lowering.staged(problem, each, self.terms, pitch(each))
            for each, is_staged in zip((gemm.a, gemm.b), self.staged, strict=True)
            if is_staged
        )
        copies = tuple(TensorSpec(copy.name, shape, self.dtype) for copy, shape in staged)
        partials = TensorSpec("partials", (splits, *gemm.sizes[:3]), "float32")
        return (*copies, partials) if self.has_split_k_workspace(config) else copies


def is_bf16x3(problem: Contraction) -> bool:
    return problem.dtype == "float32" and not problem.tf32


def halves(problem: Contraction) -> int:
    """The room of an element in shared memory, which is counted in half-precision ones."""
    return 2 if problem.tf32 else 1


@functools.lru_cache(maxsize=16)
def multiplied(problem: Contraction, lowering: Lowering) -> Gemm:
    """A plain GEMM with as many tiles as the problem has, and as deep on average."""
    gemm = lowering.gemm(problem)
    batch, _, _, k = gemm.sizes
    sizes = gemm.sizes._replace(batch=batch * gemm.phases, k=math.ceil(k * gemm.taps / gemm.phases))
    return Gemm(sizes, dtype=problem.dtype)


def _needs_staging(operand: Operand, problem: Contraction, gemm: ImplicitGemm) -> bool:
    vector, line = VECTOR // halves(problem), LINE // halves(problem)
    is_aligned = all(stride % vector == 0 for stride in operand.run_strides)
    # A tile would take the next group's channels for its own k.
    has_groups = bool(operand.images) and operand.k_major and operand.sizes.batch > 1
    # A k tile stops at the end of a run, where an im2col matrix goes on.
    run = operand.sizes.column
    is_ragged = operand.has_runs and (run < line if gemm.b.has_runs else run % line > 0)
    is_readable = is_aligned and operand.contiguous == "column" and not (has_groups or is_ragged)
    return is_bf16x3(problem) or not is_readable
