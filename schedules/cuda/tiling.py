"""How the GPU's products cover their output with tiles."""

import math

from tvmops.device import Device
from tvmops.ops import OPERATORS
from tvmops.schedules.products import gemm_of
from tvmops.workload import Workload

#: No tile reaches further past an edge than this.
_OVERHANG = 1024


def index_type(workload: Workload) -> str:
    """One that holds every offset that a generic kernel computes, masked ones too."""
    operands = OPERATORS[workload.operator].operands(workload)
    reach = max(each.size + _OVERHANG * (sum(each.shape) + _OVERHANG) for each in operands)
    return "int32" if reach < 2**29 else "int64"


def count_tiles(tile_m: int, tile_n: int, workload: Workload) -> int:
    gemm = gemm_of(workload)
    return int(gemm.batch * math.ceil(gemm.m / tile_m) * math.ceil(gemm.n / tile_n))


def tile_features(
    tile_m: int, tile_n: int, parts: int, workload: Workload, device: Device
) -> dict[str, float]:
    """Each tile's sum is split into `parts`."""
    batch, m, n, k = gemm_of(workload)
    waves = math.ceil(parts * count_tiles(tile_m, tile_n, workload) / device.multiprocessors)
    return {
        "waves": waves,
        "useful_share": parts * batch * m * n / (waves * device.multiprocessors * tile_m * tile_n),
        "reuse": tile_m * tile_n / (tile_m + tile_n),
        "depth": k / parts,
    }
