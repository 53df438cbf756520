"""The kernel of `CpuElementwise`."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ops.elementwise import Pointwise
from tvmops.schedules import script
from tvmops.schedules.cpu.tasks import for_vectors, share_out
from tvmops.schedules.script import consecutive, store, variable
from tvmops.workload import ITEM_BYTES

_CHUNK = 1 << 12


def elementwise(definition: Pointwise, width: int) -> Any:
    def body() -> None:
        size = T.int64()
        arrays = script.flat_arguments(definition.operands(size), ITEM_BYTES[definition.dtype])
        *inputs, result = arrays.values()

        def apply(start: Any, count: int) -> None:
            index = consecutive(start, count)
            store(result, index, definition.apply(*(each[index] for each in inputs)))

        share_out(size)
        with T.parallel(T.ceildiv(size, _CHUNK)) as chunk:
            end = variable(T.min((chunk + 1) * _CHUNK, size))
            for_vectors(chunk * _CHUNK, end, (width, 1), apply)

    return script.build(body, "cpu")
