"""The kernel of `CpuTotal`. Pairs are added in float32, which halves the conversions."""

import functools
import operator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.compute.values import ExactMath
from tvmops.ir.reduction import Reduction
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.primitives.tasks import for_vectors, prefetch, share_out
from tvmops.schedules.cpu.primitives.vector_math import across_lanes
from tvmops.schedules.cpu.reduce.total import CHUNK, Config, partial_totals
from tvmops.schedules.script import assign, consecutive, store, variable

_AHEAD = 512  # elements


def total(config: Config, variant: Reduction, lanes: int) -> Any:
    def body() -> None:
        problem, chunks = variant.symbolic(script.symbol), script.symbol("chunks")
        tensors = *problem.arguments, partial_totals(chunks)
        x, y, partials = script.flat_arguments(tensors, ITEM_BYTES[problem.dtype]).values()
        size = tensors[0].size
        share_out(size)
        with T.parallel(chunks) as chunk:
            vectors = [variable(T.Broadcast(T.float64(0), lanes)) for _ in range(config.vectors)]
            rest = variable(T.float64(0))

            def add(start: Any, count: int) -> None:
                if count == 1:
                    assign(rest, rest + T.Cast("float64", x[start]))
                    return
                prefetch(x, start + _AHEAD, count, for_writing=False)
                for i, own in enumerate(vectors):
                    first, second = (
                        x[consecutive(start + (2 * i + j) * lanes, lanes)] for j in (0, 1)
                    )
                    assign(own, own + (first + second).astype(own.ty.dtype))

            end = variable(T.min((chunk + 1) * CHUNK, size))
            for_vectors(chunk * CHUNK, end, (2 * config.vectors * lanes, 1), add)
            joined = variable(functools.reduce(operator.add, vectors))
            store(partials, chunk, across_lanes(T.Add, joined) + rest)
        whole = variable(T.float64(0))
        with T.serial(chunks) as chunk:
            assign(whole, whole + partials[chunk])
        store(y, 0, *problem.formula.summary(ExactMath(count=T.Cast("float64", size)), (whole,)))

    return script.build(body, "cpu")
