"""How the GPU's matrix products cover their output with tiles."""

import math
from typing import Any

from tvmops.device import Device
from tvmops.ops.dot import DOT, Gemm
from tvmops.workload import Workload

#: No tile, with all that its pipeline fetches ahead, reaches further past an edge than this.
_OVERHANG = 1024


def fits_int32(workload: Workload) -> bool:
    """Whether every offset that a kernel computes, masked ones too, fits 32 bits."""
    return all(
        (rows + _OVERHANG) * (columns + _OVERHANG) < 2**31
        for _, (rows, columns), _ in DOT.operands(workload)
    )


def common_vector(workload: Workload) -> int:
    """The most half-precision elements, up to 16 bytes, that divide every stored row."""
    return math.gcd(8, *(operand.shape[1] for operand in DOT.operands(workload)))


def count_tiles(tile_m: int, tile_n: int, workload: Workload) -> int:
    gemm = Gemm.of(workload)
    return math.ceil(gemm.m / tile_m) * math.ceil(gemm.n / tile_n)


def tile_features(tile_m: int, tile_n: int, workload: Workload, device: Device) -> dict[str, float]:
    gemm = Gemm.of(workload)
    waves = math.ceil(count_tiles(tile_m, tile_n, workload) / device.multiprocessors)
    return {
        "waves": waves,
        "useful_share": gemm.m * gemm.n / (waves * device.multiprocessors * tile_m * tile_n),
        "reuse": tile_m * tile_n / (tile_m + tile_n),
    }


def grouped_order(tile: Any, rows: Any, columns: Any, group: int) -> tuple[Any, Any]:
    """The row and column of a tile. Neighbours walk down `group` rows first, to share L2."""
    import tvm.tirx

    divide, remainder = tvm.tirx.truncdiv, tvm.tirx.truncmod
    first_row = divide(tile, group * columns) * group
    height = tvm.tirx.min(group, rows - first_row)
    within = remainder(tile, group * columns)
    return first_row + remainder(within, height), divide(within, height)
