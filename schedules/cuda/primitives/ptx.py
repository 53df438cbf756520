"""Small pieces of PTX that the CUDA kernels share."""

from collections.abc import Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.script import variable

#: Each dtype's name in PTX, as an operand of the tensor cores.
TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}
ALL_LANES = T.uint32(0xFFFFFFFF)


def run(instruction: str, *operands: Any) -> None:
    T.evaluate(T.ptx[instruction](*operands))


def mma_sync(dtype: str, c: Sequence[Any], a: Sequence[Any], b: Sequence[Any]) -> None:
    """Adds to a 16x8 tile of accumulators, over a k of 32 bytes."""
    operand, k = TYPES[dtype], 8 if dtype == "float32" else 16
    run(f"mma.sync.aligned.m16n8k{k}.row.col.f32.{operand}.{operand}.f32", *c, *a, *b, *c)


def in_block(address: Any, rank: Any) -> Any:
    """The same place in the shared memory of another block of the cluster."""
    local = variable(T.cuda.cvta_generic_to_shared(address))
    remote = variable(local)
    run("mapa.shared::cluster.u32", remote, local, T.Cast("uint32", rank))
    return remote


def meet_cluster() -> None:
    """It orders only the initialisation of barriers, and so needs no slow fence."""
    run("barrier.cluster.arrive.relaxed")
    run("barrier.cluster.wait")


def pack_pair(low: Any, high: Any, dtype: str) -> Any:
    """Two float32 values, rounded into one 32-bit word."""
    word = variable(T.uint32(0))
    run(f"cvt.rn.{TYPES[dtype]}x2.f32", word, high, low)
    return word


def round_to_tf32(word: Any, value: Any, capability: int) -> Any:
    """Into the word. mma.sync itself would truncate. Only from Hopper on is it one instruction."""
    run(f"cvt.{'rn' if capability >= 90 else 'rna'}.tf32.f32", word, value)
    return word


def registers(count: int, dtype: str) -> list[Any]:
    """New ones, for an instruction's results."""
    return elements(T.alloc_local((count,), dtype), 0, count)


def elements(buffer: Any, first: Any, count: int) -> list[Any]:
    """Consecutive registers, as an instruction's operands."""
    return [buffer[first + offset] for offset in range(count)]


def swizzled(row: Any, column: Any, width: int, vector: int = 8) -> Any:
    """The offset of an element in a shared tile whose rows are `width` long.

    Eight rows' copies of one 16-byte chunk, which has `vector` elements, land in different banks.
    With rows of 128 bytes this is TMA's 128-byte swizzle.
    """
    rows_per_line, chunks = max(1, 8 * vector // width), min(8, width // vector)
    chunk = (column // vector) ^ (row // rows_per_line % chunks)
    return row * width + chunk * vector + column % vector
