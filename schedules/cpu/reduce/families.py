"""Reductions on a CPU, in vectors along rows or across columns."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.problem import Problem
from tvmops.ir.reduction import Reduction
from tvmops.schedules.cpu.reduce.total import is_whole_total
from tvmops.schedules.family import Candidate
from tvmops.schedules.reduction import ReductionFamily, has_readable_inputs

#: The most elements that a task reduces in one go, to find them in the cache again.
_WHOLE_ROW, _WHOLE_COLUMN = 1 << 18, 1 << 11


@dataclass(frozen=True)
class Variant:
    problem: Reduction
    lanes: int

    @property
    def is_contiguous(self) -> bool:
        return self.problem.geometry.is_contiguous


@dataclass(frozen=True)
class Tiling:
    is_contiguous: bool
    widths: tuple[int, ...]  # of vectors: the narrower ones finish what the widest leaves
    span: int | None  # positions in a tile; None for whole rows
    prefetches: bool = False

    @property
    def is_split(self) -> bool:
        return self.span is not None

    def parts(self, length: Any) -> Any:
        return (length + self.span - 1) // self.span if self.span else 1

    def merged(self, pool: Any) -> Any:
        return 1 if self.is_split else pool


@dataclass(frozen=True)
class WholeConfig:
    vectors: int  # registers that are worked on at once
    prefetch: int  # whether a row fetches the next one while it is computed


@dataclass(frozen=True)
class SplitConfig:
    vectors: int
    depth: int  # steps along a row in one tile


class _CpuReduction(ReductionFamily[Variant, Any]):
    revision = 1
    kind = "cpu"

    def variant(self, problem: Reduction, device: Device) -> Variant | None:
        lanes = VECTOR_UNITS[device.arch].lanes
        return Variant(problem.unsized, lanes) if has_readable_inputs(problem) else None

    def space(self, problem: Problem, device: Device) -> list[Candidate]:
        """A sum for `CpuTotal` could win here, and then be refused for its error."""
        return [] if is_whole_total(problem) else super().space(problem, device)

    def default_candidate(self, problem: Problem, device: Device) -> Candidate | None:
        return None if is_whole_total(problem) else super().default_candidate(problem, device)

    def works_in_place(self, config: Any, variant: Variant) -> bool:
        """No two vectors overlap, and once softmax has kept an exponential it needs x no more."""
        return variant.problem.works_in_place

    @abstractmethod
    def tilings(self, config: Any, variant: Variant) -> tuple[Tiling, Tiling]: ...

    def prim_func(self, config: Any, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cpu.reduce.kernel import reduction_kernel

        return reduction_kernel(variant, self.tilings(config, variant))


class CpuWholeRows(_CpuReduction):
    """A task takes a row or a strip of columns, and finds it in the cache on its later passes."""

    name = "cpu.whole_lines"
    config_type = WholeConfig
    choices = {"vectors": (2, 4), "prefetch": (0, 1)}

    def suits(self, config: WholeConfig, variant: Variant, problem: Reduction) -> bool:
        geometry = problem.geometry
        if geometry.is_contiguous:
            is_cached = geometry.pool * geometry.length <= _WHOLE_ROW
        else:
            is_cached = geometry.pool == 1 and geometry.length <= _WHOLE_COLUMN
        return bool(is_cached) and super().suits(config, variant, problem)

    def fits(self, config: WholeConfig, variant: Variant, device: Device) -> bool:
        return variant.is_contiguous or not config.prefetch

    def default(self, problem: Reduction, device: Device) -> WholeConfig:
        return WholeConfig(vectors=4, prefetch=int(problem.geometry.is_contiguous))

    def tilings(self, config: WholeConfig, variant: Variant) -> tuple[Tiling, Tiling]:
        tiling = Tiling(
            variant.is_contiguous, _widths(config, variant), None, bool(config.prefetch)
        )
        return tiling, _split(not variant.is_contiguous, tiling.widths, depth=128)


class CpuSplitRows(_CpuReduction):
    """Tasks take parts of rows, so a few long ones occupy every thread."""

    name = "cpu.split_lines"
    config_type = SplitConfig
    choices = {"vectors": (2, 4, 8), "depth": (64, 256, 1024)}

    def default(self, problem: Reduction, device: Device) -> SplitConfig:
        return SplitConfig(vectors=4, depth=256)

    def tilings(self, config: SplitConfig, variant: Variant) -> tuple[Tiling, Tiling]:
        widths = _widths(config, variant)
        return _split(variant.is_contiguous, widths, config.depth), _split(
            not variant.is_contiguous, widths, 128
        )


def _widths(config: WholeConfig | SplitConfig, variant: Variant) -> tuple[int, ...]:
    return config.vectors * variant.lanes, variant.lanes, 1


def _split(is_contiguous: bool, widths: tuple[int, ...], depth: int) -> Tiling:
    return Tiling(is_contiguous, widths, depth * widths[0] if is_contiguous else depth)
