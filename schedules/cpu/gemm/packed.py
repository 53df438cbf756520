"""A CPU GEMM that packs its operands and keeps a tile of accumulators in vector registers."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.convolution import ConvolutionPass, DataGradient, WeightGradient
from tvmops.ir.gemm import Contraction, GemmSizes
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.family import Family
from tvmops.schedules.implicit_gemm import ImplicitGemm

_MANY = 32  # GEMMs, which occupy most teams of threads
_MOST_PHASES = 1024
_FEW_CHANNELS = 16  # below which a pixel is too short a run to copy


@dataclass(frozen=True)
class Config:
    rows: int  # of the register tile
    vectors: int  # across the register tile
    depth: int  # of one packed block, along k
    width: int  # of one packed block of B, which should stay in L2 or L3
    strips: int  # register tiles down one packed band of A
    apart: int = 0  # whether each of a batch's GEMMs is one thread's task
    merged: int = 0  # whether a row of a window is copied at once, as suits a first layer


class PackedGemm(Family[Contraction, Contraction, Config]):
    name = "cpu.packed_gemm"
    revision = 3
    problem_types = (Contraction,)
    kind = "cpu"
    config_type = Config
    choices = {
        "rows": (4, 6, 8, 12, 14),
        "vectors": (2, 3, 4),
        "depth": (256, 384, 768, 1152),
        "width": (192, 384, 576, 1152),
        "strips": (1, 2, 4, 8),
        "apart": (0, 1),
        "merged": (0, 1),
    }

    def variant(self, problem: Contraction, device: Device) -> Contraction | None:
        is_taken = not problem.is_depthwise and ImplicitGemm.of(problem).phases <= _MOST_PHASES
        return problem.unsized if is_taken else None

    def fits(self, config: Config, variant: Contraction, device: Device) -> bool:
        return VECTOR_UNITS[device.arch].is_filled_by(config.rows, config.vectors)

    def suits(self, config: Config, variant: Contraction, problem: Contraction) -> bool:
        if config.merged and not _can_merge_taps(problem):
            return False
        return not config.apart or task_sizes(problem).batch > 1

    def default(self, problem: Contraction, device: Device) -> Config:
        unit, gemm = VECTOR_UNITS[device.arch], task_sizes(problem)
        config = Config(rows=6, vectors=unit.registers // 8, depth=1152, width=1152, strips=4)
        config = replace(config, merged=int(_can_merge_taps(problem)))
        if isinstance(problem, DataGradient | WeightGradient) and gemm.n <= 2 * unit.lanes:
            config = replace(config, rows=unit.registers * 3 // 8, vectors=2)  # as in a first layer
        return replace(config, depth=384, width=384, apart=1) if gemm.batch >= _MANY else config

    def workspaces(
        self, config: Config, variant: Contraction, problem: Contraction
    ) -> tuple[TensorSpec, ...]:
        return partial_accumulators(problem)

    def features(
        self, config: Config, variant: Contraction, problem: Contraction, device: Device
    ) -> dict[str, float]:
        gemm = task_sizes(problem)
        columns = config.vectors * VECTOR_UNITS[device.arch].lanes
        tiles = math.ceil(gemm.m / config.rows) * math.ceil(gemm.n / columns)
        return {
            "useful_share": gemm.m * gemm.n / (tiles * config.rows * columns),
            "block_size": config.depth * config.width,
            "k_blocks": math.ceil(gemm.k / config.depth),
        }

    def prim_func(self, config: Config, variant: Contraction, device: Device) -> Any:
        from tvmops.schedules.cpu.gemm.packed_kernel import packed_gemm

        return packed_gemm(config, variant, VECTOR_UNITS[device.arch].lanes)


def task_sizes(problem: Contraction) -> GemmSizes:
    """Each run of the result's columns is a GEMM of its own, so that its rows are contiguous.

    So is each phase of a dgrad, of which these are the average sizes.
    """
    gemm = ImplicitGemm.of(problem)
    batch, m, _, k = problem.gemm_sizes
    sizes = GemmSizes(gemm.y.runs * batch, m, gemm.y.run, k)
    if gemm.phases == 1:
        return sizes
    shared = "m" if gemm.a.images else "n", "k"
    shares = {name: (getattr(sizes, name) + gemm.phases - 1) // gemm.phases for name in shared}
    return sizes._replace(batch=sizes.batch * gemm.phases, **shares)


def _can_merge_taps(problem: Contraction) -> bool:
    """Whether the taps across a window are short, and neighbours in memory."""
    if not isinstance(problem, ConvolutionPass) or isinstance(problem, DataGradient):
        return False
    are_neighbours = problem.channels_last and problem.sizes.groups == problem.across.dilation == 1
    return are_neighbours and problem.sizes.channels < _FEW_CHANNELS


def partial_accumulators(problem: Contraction) -> tuple[TensorSpec, ...]:
    """Half-precision results keep theirs in float32 between blocks of k."""
    if problem.dtype == "float32":
        return ()
    return (TensorSpec("accumulators", problem.domain, "float32"),)
