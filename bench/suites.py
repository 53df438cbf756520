"""Named lists of workloads, for `tvmops tune` and `tvmops bench`."""

import itertools
import math
from collections.abc import Iterable

from tvmops.device import Kind
from tvmops.parsing import parse_workload
from tvmops.workload import Workload

_MI = 1 << 20
_ROWS = ["softmax 32x4096", "softmax 128x16384", "layernorm 32x128x768", "layernorm 8x1024x4096"]
_WIDTHS = [128, 1024, 4096, 4097, 16384, 50257, 131072]


def _in(dtype: str, calls: Iterable[str], options: str = "") -> list[Workload]:
    return [parse_workload(f"{call} {dtype} {options}") for call in calls]


def _square_dots(dtype: str, sizes: Iterable[int]) -> list[Workload]:
    return _in(dtype, (f"dot {n}x{n} {n}x{n}" for n in sizes))


def _streams(dtype: str, sizes: list[int]) -> list[Workload]:
    arithmetic = [f"{name} {size} {size}" for name in ("add", "mul") for size in sizes]
    return _in(dtype, [*arithmetic, f"copy {sizes[-1]}", f"sum {sizes[-1]}"])


def _wide_rows(dtype: str, elements: int) -> list[Workload]:
    shapes = [f"{math.ceil(elements / width)}x{width}" for width in _WIDTHS]
    return _in(dtype, (f"{name} {shape}" for name in ("softmax", "layernorm") for shape in shapes))


def _groupnorms(dtype: str, sides: list[int]) -> list[Workload]:
    grid = itertools.product(sides, [1, 8], [32, 128])
    calls = [f"groupnorm {batch}x{channels}x{side}x{side}" for side, batch, channels in grid]
    forward = _in(dtype, calls, "num_groups=32 channels_last")
    return forward + [workload.backward() for workload in forward]


_SWEEP = _square_dots("float32", range(1000, 1100, 4))

SUITES: dict[str, dict[Kind, list[Workload]]] = {
    "standard": {
        "cuda": [
            *_square_dots("float16", [1024, 4096, 8192]),
            *_square_dots("float32", [1024]),
            *_in("float16", _ROWS),
            *_in("bfloat16", ["groupnorm 8x128x64x64"], "num_groups=32 channels_last"),
            *_streams("float16", [_MI, 4 * _MI, 16 * _MI]),
        ],
        "cpu": [
            *_square_dots("float32", [256, 512, 1024, 2048]),
            *_in("float32", _ROWS),
            *_in("float32", ["groupnorm 8x128x64x64"], "num_groups=32"),
            *_streams("float32", [_MI]),
        ],
    },
    "dispatch": {"cuda": _SWEEP, "cpu": _SWEEP},
    "operators": {
        "cuda": _wide_rows("float16", 64 * _MI) + _streams("float16", [_MI, 4 * _MI, 16 * _MI]),
        "cpu": _wide_rows("float32", 4 * _MI) + _streams("float32", [_MI, 4 * _MI]),
    },
    "groupnorm": {"cuda": _groupnorms("bfloat16", [64, 512]), "cpu": _groupnorms("float32", [64])},
}
