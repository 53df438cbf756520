"""The kernel of `CpuElementwise`."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.elementwise import Elementwise
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.primitives.tasks import for_vectors, share_out
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.script import consecutive, store, variable, widen

_CHUNK = 1 << 12


def elementwise(variant: Elementwise, width: int) -> Any:
    def body() -> None:
        problem = variant.symbolic(script.symbol)
        (size,), arrays = (
            problem.shape,
            script.flat_arguments(problem.arguments, ITEM_BYTES[problem.dtype]),
        )

        def apply(start: Any, count: int) -> None:
            index = consecutive(start, count)
            loaded = {each.name: arrays[each.name][index] for each in problem.inputs}
            at = loaded if problem.is_copy else {name: widen(each) for name, each in loaded.items()}
            for output, value in zip(
                problem.outputs, problem.results(VectorMath(), at), strict=True
            ):
                store(arrays[output.name], index, value)

        share_out(size)
        with T.parallel(T.ceildiv(size, _CHUNK)) as chunk:
            end = variable(T.min((chunk + 1) * _CHUNK, size))
            for_vectors(chunk * _CHUNK, end, (width, 1), apply)

    return script.build(body, "cpu")
