"""Named lists of workloads, for `tvmops tune` and `tvmops bench`."""

import itertools
import math
from collections.abc import Iterable

from tvmops.bench import coverage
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


def _convolutions(dtype: str, batches: list[int], layouts: list[str]) -> list[Workload]:
    calls = [f"conv2d {batch}x256x32x32 256x256x3x3" for batch in batches]
    return [each for layout in layouts for each in _in(dtype, calls, f"padding=1 bias {layout}")]


def _dense_layers(dtype: str, tokens: int) -> list[Workload]:
    hidden = _in(dtype, [f"dense {4 * tokens}x768 3072x768"], "bias activation=gelu")
    return hidden + _in(dtype, [f"dense {tokens}x768 50257x768"])


def _resnet50(dtype: str, batch: int, layout: str) -> list[Workload]:
    """All 53, with the stride in each block's 3x3 convolution as torchvision has it."""

    def conv(channels: int, side: int, filters: int, taps: int, stride: int = 1) -> Workload:
        shapes = f"{batch}x{channels}x{side}x{side} {filters}x{channels}x{taps}x{taps}"
        options = f"stride={stride} padding={taps // 2} bias activation=relu {layout}"
        return parse_workload(f"conv2d {shapes} {dtype} {options}")

    layers, channels, side = [conv(3, 224, 64, 7, stride=2)], 64, 56
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            layers += [conv(channels, side, 4 * width, 1, stride)] if block == 0 else []
            layers += [conv(channels, side, width, 1), conv(width, side, width, 3, stride)]
            channels, side = 4 * width, side // stride
            layers.append(conv(width, side, channels, 1))
    return layers


_SIZES = range(1000, 1100, 4)
_SWEEP = _square_dots("float32", _SIZES)
_FEW_ROWS = [f"dot {rows}x4096 4096x4096" for rows in (1, 16, 64)]

SUITES: dict[str, dict[Kind, list[Workload]]] = {
    "standard": {
        "cuda": [
            *_square_dots("float16", [1024, 4096, 8192]),
            *_square_dots("float32", [1024]),
            *_convolutions("float16", [32, 64, 128], [""]),
            *_in("float16", _ROWS),
            *_in("bfloat16", ["groupnorm 8x128x64x64"], "num_groups=32 channels_last"),
            *_streams("float16", [_MI, 4 * _MI, 16 * _MI]),
        ],
        "cpu": [
            *_square_dots("float32", [256, 512, 1024, 2048]),
            *_convolutions("float32", [4], [""]),
            *_in("float32", _ROWS),
            *_in("float32", ["groupnorm 8x128x64x64"], "num_groups=32"),
            *_streams("float32", [_MI]),
        ],
    },
    "dispatch": {"cuda": _SWEEP, "cpu": _SWEEP},
    "alignment": dict.fromkeys(("cuda", "cpu"), _square_dots("float16", _SIZES)),
    "products": {
        "cuda": [
            *_convolutions("float16", [32, 64, 128], ["", "channels_last"]),
            *_square_dots("float16", [1024, 4096, 8192]),
            *_in("float16", [*_FEW_ROWS, "batch_dot 96x1024x64 96x64x1024"]),
            *_dense_layers("float16", 1024),
        ],
        "cpu": [
            *_convolutions("float32", [4], ["", "channels_last"]),
            *_in("float32", [*_FEW_ROWS, "batch_dot 96x128x64 96x64x128"]),
            *_dense_layers("float32", 64),
        ],
    },
    "resnet50": {
        "cuda": _resnet50("float16", 32, "channels_last"),
        "cpu": _resnet50("float32", 1, ""),
    },
    "operators": {
        "cuda": _wide_rows("float16", 64 * _MI) + _streams("float16", [_MI, 4 * _MI, 16 * _MI]),
        "cpu": _wide_rows("float32", 4 * _MI) + _streams("float32", [_MI, 4 * _MI]),
    },
    "groupnorm": {"cuda": _groupnorms("bfloat16", [64, 512]), "cpu": _groupnorms("float32", [64])},
    "coverage": {"cuda": coverage.grid("cuda"), "cpu": coverage.grid("cpu")},
    "models": {"cuda": [], "cpu": []},  # see models/
}
