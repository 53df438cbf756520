"""The epilogue of the convolutions in which a thread has a column of results."""

import itertools
from collections.abc import Iterable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.expression import Expression, evaluate, names_in
from tvmops.ir.problem import Input
from tvmops.schedules.cuda.gemm.planes import Plane
from tvmops.schedules.cuda.primitives.lanes import math_for
from tvmops.schedules.hoisting import hoist
from tvmops.schedules.script import variable, when, widen


def write_column(
    column: Iterable[list[Any]],
    rows: int,
    result: Plane,
    arrays: dict[str, Any],
    top: Any,
    x: Any,
    exists: Any = None,
) -> None:
    """Each row of `column` has one access's accumulators. Unless it `exists`, nothing is stored."""
    conv, channels, pixels = result.conv, result.channels, result.pixels

    def read(tensor: Input, y: Any) -> list[Any]:
        """An input of the epilogue, for each lane."""
        array = arrays[tensor.name]
        if tensor.is_full:
            loaded = result.fragment(tensor.dtype)
            loaded.load(0, array, result.offset(y, x))
            return loaded.widened(0)
        places = (
            result.place(result.vector * channels + i, y, x * pixels + j)
            for j, i in itertools.product(range(pixels), range(channels))
        )
        return [variable(widen(array[tensor.offset(conv.domain, each)])) for each in places]

    def derive(expression: Expression, y: Any) -> list[Any]:
        own = {
            each.name: read(each, y)
            for each in conv.fusion.inputs
            if each.name in names_in(expression)
        }
        by_lane = (dict(zip(own, lane, strict=True)) for lane in zip(*own.values(), strict=True))
        return [variable(evaluate(expression, m, named)) for named in by_lane]

    def obtain(tensor: Input, y: Any) -> list[Any]:
        return derive(derived[tensor.name], y) if tensor.name in derived else read(tensor, y)

    m, (fusion, derived) = math_for(conv.dtype), hoist(conv.fusion)
    inputs, is_row = fusion.inputs, conv.image(False, False, False, True, False)
    shared = {each.name: obtain(each, 0) for each in inputs if not any(each.followed(is_row))}
    ys = [T.min(top + row, result.height - 1) for row in range(rows)]
    # The compiler cannot move a load ahead of the stores of the rows before it.
    full = [{each.name: read(each, y) for each in inputs if each.is_full} for y in ys]
    for row, (totals, y, loaded) in enumerate(zip(column, ys, full, strict=True)):
        ready = shared | loaded
        at = {each.name: ready.get(each.name) or obtain(each, y) for each in inputs}
        values = [
            fusion.after(m, total, {name: lanes[lane] for name, lanes in at.items()})
            for lane, total in enumerate(totals)
        ]
        rounded = result.fragment(conv.dtype)
        rounded.fill(0, values.__getitem__)
        is_inside = top + row < result.height
        with when(is_inside if exists is None else T.And(is_inside, exists)):
            rounded.store(0, arrays[conv.result], result.offset(top + row, x))
