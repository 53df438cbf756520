"""A contraction's epilogue on a CPU, with its arithmetic on arrays that broadcast done first."""

from dataclasses import replace
from typing import Any, TypeVar

from tvm.tirx.script import builder as T

from tvmops.ir.expression import evaluate, names_in
from tvmops.ir.gemm import Contraction
from tvmops.schedules.cpu.primitives.tasks import for_vectors
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.hoisting import hoist
from tvmops.schedules.script import consecutive, store, widen

Fused = TypeVar("Fused", bound=Contraction)


def hoist_epilogue(problem: Fused, arrays: dict[str, Any], lanes: int) -> Fused:
    """Computes the hoisted inputs, adds them to `arrays`, and returns the problem that is left."""
    fusion, derived = hoist(problem.fusion)
    for tensor in (each for each in fusion.inputs if each.name in derived):
        size = T.int64(1) * tensor.spec(problem.domain).size
        arrays[tensor.name] = T.alloc_buffer((size,), "float32")

        def compute(start: Any, width: int, name: str = tensor.name) -> None:
            at = consecutive(start, width)
            sources = {each: widen(arrays[each][at]) for each in names_in(derived[name])}
            store(arrays[name], at, evaluate(derived[name], VectorMath(), sources))

        for_vectors(T.int64(0), size, (lanes, 1), compute)
    return replace(problem, fusion=fusion)
