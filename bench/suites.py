"""Named lists of workloads, for `tvmops tune` and `tvmops bench`."""

import itertools
import math
from collections.abc import Callable, Iterable

from tvmops.bench import attention, coverage, training
from tvmops.device import Kind
from tvmops.logs.parsing import parse_workload
from tvmops.ops.operator import Workload

Suite = Callable[[Kind], list[Workload]]

RIVALS = ("mxnet", "torch")  # in the suite `frameworks`

_MI = 1 << 20
_ROWS = ["softmax 32x4096", "softmax 128x16384", "layernorm 32x128x768", "layernorm 8x1024x4096"]
_WIDTHS = [128, 1024, 4096, 4097, 16384, 50257, 131072]
_SWEEP = range(1000, 1100, 4)
_FEW_ROWS = [f"dot {rows}x4096 4096x4096" for rows in (1, 16, 64)]


def _in(dtype: str, calls: Iterable[str], options: str = "") -> list[Workload]:
    return [parse_workload(f"{call} {dtype} {options}") for call in calls]


def _square_dots(dtype: str, sizes: Iterable[int]) -> list[Workload]:
    return _in(dtype, (f"dot {n}x{n} {n}x{n}" for n in sizes))


def _streams(dtype: str, sizes: list[int], names: str) -> list[Workload]:
    return _in(
        dtype,
        (
            f"{name} {size} {size if name in ('add', 'mul') else ''}"
            for name in names.split()
            for size in sizes
        ),
    )


def _wide_rows(dtype: str, elements: int, name: str) -> list[Workload]:
    return _in(dtype, (f"{name} {math.ceil(elements / width)}x{width}" for width in _WIDTHS))


def _operators(dtype: str, sizes: list[int], elements: int) -> list[Workload]:
    return _streams(dtype, sizes, "copy add sum") + _wide_rows(dtype, elements, "softmax")


def _groupnorms(dtype: str, sides: list[int]) -> list[Workload]:
    grid = itertools.product(
        ["none", "silu", "relu", "gelu", "gelu_tanh"],
        ["", "backward"],
        sides,
        [1, 8],
        [32, 128],
        ["", "channels_last"],
    )
    return [
        parse_workload(
            f"groupnorm {batch}x{channels}x{side}x{side} {dtype} num_groups=32 {layout} "
            f"activation={activation} {step}"
        )
        for activation, step, side, batch, channels, layout in grid
    ]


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


def _standard(kind: Kind) -> list[Workload]:
    if kind == "cuda":
        return [
            *_square_dots("float16", [1024, 4096, 8192]),
            *_square_dots("float32", [1024]),
            *_convolutions("float16", [32, 64, 128], [""]),
            *_in("float16", _ROWS),
            *_in("bfloat16", ["groupnorm 8x128x64x64"], "num_groups=32 channels_last"),
            *_streams("float16", [_MI, 4 * _MI, 16 * _MI], "add mul"),
            *_streams("float16", [16 * _MI], "copy sum"),
        ]
    return [
        *_square_dots("float32", [256, 512, 1024, 2048]),
        *_convolutions("float32", [4], [""]),
        *_in("float32", _ROWS),
        *_in("float32", ["groupnorm 8x128x64x64"], "num_groups=32"),
        *_streams("float32", [_MI], "add mul copy sum"),
    ]


def _frameworks(kind: Kind) -> list[Workload]:
    if kind == "cuda":
        halves = [each for each in _standard(kind) if each.dtype == "float16"]
        return [each for each in halves if each.operator.name not in ("copy", "sum")]
    return [  # small GEMMs, since PyTorch's can run at 2 GFLOP/s in float16
        *_square_dots("float16", [256, 512]),
        *_in("float16", ["conv2d 1x64x32x32 64x64x3x3"], "padding=1 bias"),
        *_in("float16", _ROWS[:3]),
        *_streams("float16", [_MI], "add mul"),
    ]


def _contractions(kind: Kind) -> list[Workload]:
    if kind == "cuda":
        return [
            *_convolutions("float16", [32, 64, 128], ["", "channels_last"]),
            *_square_dots("float16", [1024, 4096, 8192]),
            *_in("float16", [*_FEW_ROWS, "batch_dot 96x1024x64 96x64x1024"]),
            *_dense_layers("float16", 1024),
        ]
    return [
        *_convolutions("float32", [4], ["", "channels_last"]),
        *_in("float32", [*_FEW_ROWS, "batch_dot 96x128x64 96x64x128"]),
        *_dense_layers("float32", 64),
    ]


def _either(make: Callable[..., list[Workload]], **arguments: tuple[object, ...]) -> Suite:
    return lambda kind: make(*arguments[kind])


SUITES: dict[str, Suite] = {
    "standard": _standard,
    "frameworks": _frameworks,
    "operators": _either(
        _operators,
        cuda=("float16", [_MI, 4 * _MI, 16 * _MI], 64 * _MI),
        cpu=("float32", [_MI, 4 * _MI], 4 * _MI),
    ),
    "groupnorm": _either(_groupnorms, cuda=("bfloat16", [64, 512]), cpu=("float32", [16, 64])),
    "dispatch": lambda kind: _square_dots("float32", _SWEEP),
    "models": lambda kind: [],  # see models/
    "alignment": lambda kind: _square_dots("float16", _SWEEP),
    "products": _contractions,
    "resnet50": _either(_resnet50, cuda=("float16", 32, "channels_last"), cpu=("float32", 1, "")),
    "layernorm": _either(
        _wide_rows, cuda=("float16", 64 * _MI, "layernorm"), cpu=("float32", 4 * _MI, "layernorm")
    ),
    "training": lambda kind: list(map(parse_workload, training.suite(kind))),
    "attention": lambda kind: list(map(parse_workload, attention.suite(kind))),
    "coverage": coverage.grid,
}
