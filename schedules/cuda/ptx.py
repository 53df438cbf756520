"""Small pieces of PTX that the CUDA kernels share."""

from typing import Any

from tvm.script import tirx as T

#: Each dtype's name in PTX.
TYPES = {"float16": "f16", "bfloat16": "bf16"}


def pack_pair(word: Any, low: Any, high: Any, dtype: str) -> Any:
    """Round two float32 values into one 32-bit word."""
    return T.ptx[f"cvt.rn.{TYPES[dtype]}x2.f32"](word, high, low)


def elements(buffer: Any, first: Any, count: int) -> list[Any]:
    """Consecutive registers, as an instruction's operands."""
    return [buffer[first + offset] for offset in range(count)]


def swizzled(row: Any, column: Any, width: int) -> Any:
    """The offset of a half-precision element in a shared tile whose rows are `width` long.

    Eight rows' copies of one 16-byte chunk land in different banks. At a width of 64 this is TMA's
    128-byte swizzle.
    """
    rows_per_line, chunks = max(1, 64 // width), min(8, width // 8)
    chunk = (column // 8) ^ (row // rows_per_line % chunks)
    return row * width + chunk * 8 + column % 8
