"""A grid of common shapes, from which the dispatcher predicts others; and others to test that."""

import itertools
import math
import random
from collections.abc import Container, Iterator

from tvmops.bench import attention, training
from tvmops.device import Kind
from tvmops.logs.parsing import parse_workload
from tvmops.ops.operator import Workload

_DTYPES = {"cuda": ["float16", "bfloat16", "float32"], "cpu": ["float32"]}
_LARGEST = {"cuda": 32 << 20, "cpu": 4 << 20}  # elements
_LONGEST_SIDE = {"cuda": 4096, "cpu": 1024}  # of a GEMM
_SEED = 2026


def grid(kind: Kind) -> list[Workload]:
    texts = [*_rows(kind), *_groupnorms(kind), *_gemms(kind), *training.grid(kind)]
    texts += attention.suite(kind)
    texts += _transformer_layers() if kind == "cuda" else []
    return list(map(parse_workload, texts))


def random_shapes(kind: Kind, count: int, logged: Container[str]) -> list[Workload]:
    """As many of each of four operators, and none that is logged."""
    draw = random.Random(_SEED)
    found: dict[Workload, None] = {}
    while len(found) < count:
        operator = ("softmax", "layernorm", "groupnorm", "dot")[len(found) % 4]
        workload = parse_workload(_random_shape(operator, kind, draw))
        if str(workload) not in logged:
            found[workload] = None
    return list(found)


def _rows(kind: Kind) -> Iterator[str]:
    """A row's kernel serves the narrower rows of its alignment."""
    powers = [1 << exponent for exponent in range(7, 16)]
    widths = sorted([*powers, 768, 1536, 3072, 6144, *(width - 1 for width in powers)])
    largest = _LARGEST[kind]
    sizes = [largest // 128, largest * 3 // 32, largest]
    for name, dtype, width, size in itertools.product(
        ["softmax", "layernorm"], _DTYPES[kind], widths if kind == "cuda" else powers[::2], sizes
    ):
        yield f"{name} {math.ceil(size / width)}x{width} {dtype}"


def _groupnorms(kind: Kind) -> Iterator[str]:
    on_gpu = kind == "cuda"
    for dtype, layout, channels, batch, side in itertools.product(
        _DTYPES[kind],
        ["", "channels_last"],
        [128, 256, 320, 512] if on_gpu else [128],
        [1, 8],
        [32, 64, 128] if on_gpu else [16, 64],
    ):
        yield f"groupnorm {batch}x{channels}x{side}x{side} {dtype} num_groups=32 {layout}"


def _gemms(kind: Kind) -> Iterator[str]:
    """A kernel for odd rows serves all unaligned ones. On aligned halves, cuBLAS is as fast."""
    longest = _LONGEST_SIDE[kind]
    sizes = [*itertools.product([longest // 8, longest // 2], repeat=3), (longest,) * 3]
    oddities = list(itertools.product([0, 1], repeat=2)) if kind == "cuda" else [(0, 0)]
    for dtype, (odd_n, odd_k), (m, n, k) in itertools.product(_DTYPES[kind], oddities, sizes):
        if odd_n or odd_k or dtype == "float32":
            yield f"dot {m}x{k - odd_k} {k - odd_k}x{n - odd_n} {dtype}"
            if not odd_k:
                yield f"dense {m}x{k} {n - odd_n}x{k} {dtype} bias"


def _transformer_layers() -> Iterator[str]:
    """What training adds, and aligned dense layers, whose bias MXNet adds in a pass of its own."""
    largest = _LARGEST["cuda"]
    for dtype, width, size in itertools.product(
        _DTYPES["cuda"], [256, 1024, 4096], [largest * 3 // 32, largest]
    ):
        rows = f"{size // width}x{width} {dtype}"
        yield from (f"softmax {rows} backward", f"layernorm {rows} backward", f"sum {rows} axis=0")
    widths = {"rmsnorm": [1024, 4096], "log_softmax": [1024, 32768, 50257]}
    for name, dtype, size in itertools.product(
        widths, _DTYPES["cuda"], [largest * 3 // 32, largest]
    ):
        for width, step in itertools.product(widths[name], ["", "backward"]):
            yield f"{name} {size // width}x{width} {dtype} {step}"
    for dtype, m, (n, k) in itertools.product(
        ["float16", "bfloat16"], [2048, 8192, 32768], [(1024, 1024), (4096, 1024), (1024, 4096)]
    ):
        yield f"dense {m}x{k} {n}x{k} {dtype} bias"


def _random_shape(operator: str, kind: Kind, draw: random.Random) -> str:
    """Sizes are log-uniform. Half of the shapes have round ones, and the rest have any."""
    dtype, is_round, largest = draw.choice(_DTYPES[kind]), draw.random() < 0.5, _LARGEST[kind]

    def size(least: int, most: int, unit: int = 1) -> int:
        drawn: float = least * (most / least) ** draw.random()
        return unit * round(drawn / unit) if is_round else round(drawn)

    if operator == "dot":
        m, n, k = (size(_LONGEST_SIDE[kind] // 16, _LONGEST_SIDE[kind], 64) for _ in range(3))
        return f"dot {m}x{k} {k}x{n} {dtype}"
    elements = size(largest // 256, largest)
    if operator != "groupnorm":
        width = size(128, 32768, 64)
        return f"{operator} {math.ceil(elements / width)}x{width} {dtype}"
    channels, side = draw.choice([64, 128, 256, 320, 512, 640]), size(16, 128, 8)
    batch = min(32, math.ceil(elements / (channels * side * side)))
    layout = draw.choice(["", "channels_last"])
    return f"groupnorm {batch}x{channels}x{side}x{side} {dtype} num_groups=32 {layout}"
