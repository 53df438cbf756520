"""softmax, the normalisations and sum on a CPU, in vectors along rows or across columns."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ops.formula import Formula
from tvmops.schedules.lines import LineFamily, lines_of
from tvmops.workload import Workload

#: The most elements that a task reduces in one go, to find them in the cache again.
_WHOLE_ROW, _WHOLE_COLUMN = 1 << 18, 1 << 11


@dataclass(frozen=True)
class Variant:
    formula: Formula
    dtype: str
    rows: bool
    lanes: int


@dataclass(frozen=True)
class Tiling:
    rows: bool
    widths: tuple[int, ...]  # of vectors: the narrower ones finish what the widest leaves
    span: int | None  # positions in a tile; None for whole lines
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
    depth: int  # steps along a line in one tile


class _CpuLines(LineFamily[Variant, Any]):
    revision = 1
    kind = "cpu"

    def variant(self, workload: Workload, device: Device) -> Variant | None:
        if not self.takes(workload):
            return None
        lines, lanes = lines_of(workload), VECTOR_UNITS[device.arch].lanes
        return Variant(lines.formula, lines.dtype, lines.geometry.rows, lanes)

    def works_in_place(self, config: Any, variant: Variant) -> bool:
        """No two vectors overlap, and once softmax has kept an exponential it needs x no more."""
        return variant.formula.works_in_place

    @abstractmethod
    def tilings(self, config: Any, variant: Variant) -> tuple[Tiling, Tiling]: ...

    def prim_func(self, config: Any, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cpu.lines_kernel import line_kernel

        return line_kernel(variant, self.tilings(config, variant))


class WholeLines(_CpuLines):
    """A task takes a row or a strip of columns, and finds it in the cache on its later passes."""

    name = "cpu.whole_lines"
    config_type = WholeConfig
    choices = {"vectors": (2, 4), "prefetch": (0, 1)}

    def suits(self, config: WholeConfig, variant: Variant, workload: Workload) -> bool:
        geometry = lines_of(workload).geometry
        if geometry.rows:
            is_cached = geometry.pool * geometry.length <= _WHOLE_ROW
        else:
            is_cached = geometry.pool == 1 and geometry.length <= _WHOLE_COLUMN
        return bool(is_cached) and super().suits(config, variant, workload)

    def fits(self, config: WholeConfig, variant: Variant, device: Device) -> bool:
        return variant.rows or not config.prefetch

    def default(self, workload: Workload, device: Device) -> WholeConfig:
        return WholeConfig(vectors=4, prefetch=int(lines_of(workload).geometry.rows))

    def tilings(self, config: WholeConfig, variant: Variant) -> tuple[Tiling, Tiling]:
        tiling = Tiling(variant.rows, _widths(config, variant), None, bool(config.prefetch))
        return tiling, _split(not variant.rows, tiling.widths, depth=128)


class SplitLines(_CpuLines):
    """Tasks take parts of lines, so a few long ones occupy every thread."""

    name = "cpu.split_lines"
    config_type = SplitConfig
    choices = {"vectors": (2, 4, 8), "depth": (64, 256, 1024)}

    def default(self, workload: Workload, device: Device) -> SplitConfig:
        return SplitConfig(vectors=4, depth=256)

    def tilings(self, config: SplitConfig, variant: Variant) -> tuple[Tiling, Tiling]:
        widths = _widths(config, variant)
        return _split(variant.rows, widths, config.depth), _split(not variant.rows, widths, 128)


def _widths(config: WholeConfig | SplitConfig, variant: Variant) -> tuple[int, ...]:
    return config.vectors * variant.lanes, variant.lanes, 1


def _split(rows: bool, widths: tuple[int, ...], depth: int) -> Tiling:
    return Tiling(rows, widths, depth * widths[0] if rows else depth)
