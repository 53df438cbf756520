"""The kernel of `CudaElementwise`."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ops.elementwise import Pointwise
from tvmops.schedules import script
from tvmops.schedules.cuda.blocks import Launcher
from tvmops.schedules.cuda.vectors import Vectors
from tvmops.schedules.script import divide, store, variable, when
from tvmops.workload import ITEM_BYTES


def elementwise(definition: Pointwise, threads: int, depth: int, capability: int) -> Any:
    dtype, width = definition.dtype, 16 // ITEM_BYTES[definition.dtype]

    def body() -> None:
        launcher, size = Launcher.for_function(capability), T.int64()
        *inputs, output = script.flat_arguments(definition.operands(size), 16).values()
        with launcher.kernel(T.ceildiv(size, threads * depth * width), threads) as (block, thread):
            whole = variable(divide(size, width))
            first = variable(T.int64(block) * (threads * depth) + T.int64(thread))
            loaded, result = (
                [Vectors(dtype, depth, width) for _ in inputs],
                Vectors(dtype, 1, width),
            )
            with T.unroll(depth) as step, when(first + step * threads < whole):
                for vectors, buffer in zip(loaded, inputs, strict=True):
                    vectors.load(step, buffer, first + step * threads)
            with T.unroll(depth) as step, when(first + step * threads < whole):
                result.fill(
                    0, lambda lane: definition.apply(*(each[step][lane] for each in loaded))
                )
                result.store(0, output, first + step * threads)
            last = whole * width + first
            with when(last < size):
                store(output, last, definition.apply(*(each[last] for each in inputs)))

    return script.build(body, "cuda")
