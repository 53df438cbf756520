"""The gradient of a depthwise convolution's weight: split-K, with a fixed order of summation."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvmops.device import Device
from tvmops.ir.convolution import WeightGradient
from tvmops.ir.tensor import ITEM_BYTES, TensorSpec
from tvmops.schedules.cuda import limits
from tvmops.schedules.cuda.gemm import depthwise
from tvmops.schedules.family import Family

THREADS = 128
_WORKING_REGISTERS = 56  # for addresses, and for pixels of x on their way
_FEW_TAPS = 25
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Variant:
    shared: depthwise.Variant
    multiprocessors: int


@dataclass(frozen=True)
class Config:
    rows: int  # of a tile of dy, which a thread holds in its registers
    columns: int
    vector: int
    resident: int  # blocks on a multiprocessor. The grid is one wave of them.

    @property
    def registers(self) -> int:
        return limits.REGISTER_FILE // (THREADS * self.resident)


class Grid(NamedTuple):
    """Its sizes may be symbolic."""

    splits: Any  # of the tiles of the batch
    slices: Any  # of the channels
    lanes: Any  # vectors of channels in a slice, which neighbouring threads take

    def partials(self, filters: int) -> TensorSpec:
        """Each block's sums, with this many for a vector. Its shape tells the kernel the grid."""
        return TensorSpec("partials", (*self, filters), "float32")


class DepthwiseWgrad(Family[WeightGradient, Variant, Config]):
    name = "cuda.depthwise_wgrad"
    revision = 1
    problem_types = (WeightGradient,)
    kind = "cuda"
    pipeline = "tirx"
    config_type = Config
    choices = {
        "rows": (1, 3, 4, 5, 7, 8, 14),
        "columns": (1, 2, 4),
        "vector": (1, 2, 4, 8),
        "resident": (2, 3, 4, 6),
    }

    def variant(self, problem: WeightGradient, device: Device) -> Variant | None:
        shared = depthwise.Variant.of(problem)
        return Variant(shared, device.multiprocessors) if shared else None

    def fits(self, config: Config, variant: Variant, device: Device) -> bool:
        held = config.vector * (variant.shared.conv.taps + config.rows * config.columns)
        has_room = held + _WORKING_REGISTERS <= config.registers
        return variant.shared.holds_filters(config.vector) and has_room

    def suits(self, config: Config, variant: Variant, problem: WeightGradient) -> bool:
        """Tiles are whole: past the edge, zeros in dy would meet pixels that may be infinite."""
        *_, y_height, y_width = problem.sizes
        are_whole = y_height % config.rows == 0 and y_width % config.columns == 0
        return are_whole and depthwise.has_whole_vectors(problem, config.columns)

    def default(self, problem: WeightGradient, device: Device) -> Config:
        """The largest tile, then the widest accesses, then the most warps."""
        rows = next(each for each in (7, 8, 5, 4, 3, 1) if problem.sizes.y_height % each == 0)
        sizes = itertools.product((4, 2, 1), (4, 2, 1), (4, 3))
        configs = (Config(rows, columns, vector, blocks) for vector, columns, blocks in sizes)
        able = (each for each in configs if self.candidate(each, problem, device))
        config = max(able, key=lambda each: each.columns * each.vector)
        # A large window of channels-last pixels has so many loads in flight that it would spill.
        has_many_loads = problem.channels_last and problem.taps > _FEW_TAPS
        return replace(config, resident=2) if has_many_loads else config

    def alignment(self, problem: WeightGradient, variant: Variant) -> int:
        return 16

    def workspaces(
        self, config: Config, variant: Variant, problem: WeightGradient
    ) -> tuple[TensorSpec, ...]:
        grid = _grid(config, problem, variant.multiprocessors)
        return (grid.partials(config.vector * problem.taps),)

    def prim_func(self, config: Config, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.gemm.depthwise_wgrad_kernel import depthwise_wgrad

        return depthwise_wgrad(config, variant.shared.conv, device.capability)


def _grid(config: Config, conv: WeightGradient, multiprocessors: int) -> Grid:
    samples, groups, *_, y_height, y_width = conv.sizes
    vectors, vector_bytes = groups // config.vector, config.vector * ITEM_BYTES[conv.dtype]
    lanes = _lanes(vectors, vector_bytes) if conv.channels_last else 1
    slices = math.ceil(vectors / lanes)
    tiles = samples * (y_height // config.rows) * (y_width // config.columns)
    turns = max(1, math.ceil(tiles / (THREADS // lanes)))
    most_splits = max(1, config.resident * multiprocessors // slices)
    return Grid(math.ceil(turns / math.ceil(turns / most_splits)), slices, lanes)


def _lanes(vectors: int, vector_bytes: int) -> int:
    """The fewest that keep the most threads busy, and read whole sectors, at least two in a row."""

    def busy_threads(lanes: int) -> float:
        return THREADS // lanes * vectors / math.ceil(vectors / lanes)

    in_sector = _SECTOR_BYTES // vector_bytes
    widths = range(2 * in_sector, min(vectors, THREADS // 2), in_sector)
    return max([*widths, min(vectors, THREADS // 2)], key=busy_threads)
