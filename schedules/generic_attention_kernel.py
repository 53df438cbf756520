"""The kernel of the generic attention families. It computes each score whenever it needs it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.ir.attention import Attention
from tvmops.ir.compute.values import ExactMath
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.attention_operands import AttentionOperands, finite, weight
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.script import assign, divide, steps, store, unravel, variable, when, widen

Row = tuple[Any, Any, Any]  # the batch, the head, and the query or the key


def attention(rows: int, variant: Attention, device: Device) -> Any:
    def body() -> None:
        launcher = Launcher.for_function(device.capability) if device.kind == "cuda" else None
        operands = AttentionOperands(variant.symbolic(script.symbol), (), ITEM_BYTES[variant.dtype])
        kernel = _Kernel(operands)

        def for_rows(result: str, visit: Callable[[Row], None]) -> None:
            batch, heads, length, _ = operands.problem.shape(result)
            with _in_parallel(batch * heads * length, rows, launcher) as index:
                row, head, sample = unravel(index, length, heads)
                visit((sample, head, row))

        if variant.backward:
            for_rows("dq", kernel.query_gradient)
            for_rows("dk", kernel.key_and_value_gradients)
        else:
            for_rows("y", kernel.forward)

    return script.build(body, device.kind)


@contextlib.contextmanager
def _in_parallel(count: Any, threads: int, launcher: Launcher | None) -> Iterator[Any]:
    if launcher is None:
        with T.parallel(count) as index:
            yield index
        return
    with launcher.kernel(steps(count, threads), threads) as (block, thread):
        index = variable(T.Cast("int64", block) * threads + thread)
        with when(index < count):
            yield index


class _Kernel:
    def __init__(self, operands: AttentionOperands) -> None:
        self._operands, self._problem, self._m = operands, operands.problem, ExactMath()

    def forward(self, query: Row) -> None:
        top, total = variable(-math.inf), variable(0.0)
        with self._keys_of(query) as key:
            assign(top, T.max(top, self._score(query, key)))
        top, y = finite(top), self._zeros("y")
        with self._keys_of(query) as key:
            exponential = variable(self._m.exp(self._score(query, key) - top))
            assign(total, total + exponential)
            self._add(y, exponential, "v", key)
        divisor = self._operands.divisor(total)
        self._store("y", query, y, 1.0 / divisor)
        self._operands.save_statistics(query, top, self._m.log(divisor))

    def query_gradient(self, query: Row) -> None:
        dq = self._zeros("dq")
        with self._keys_of(query) as key:
            self._add(dq, self._weight_and_gradient(query, key)[1], "k", key)
        self._store("dq", query, dq, self._operands.scale)

    def key_and_value_gradients(self, key: Row) -> None:
        (batch, key_head, number), group = key, self._operands.group
        dk, dv, queries = self._zeros("dk"), self._zeros("dv"), self._problem.sizes.queries
        first = T.min(number, queries) if self._problem.causal else T.int64(0)
        with T.serial(group) as member, T.serial(first, queries) as row:
            query = batch, key_head * group + member, row
            p, ds = self._weight_and_gradient(query, key)
            self._add(dv, p, "dy", query)
            self._add(dk, ds, "q", query)
        self._store("dk", key, dk, self._operands.scale)
        self._store("dv", key, dv, 1.0)

    @contextlib.contextmanager
    def _keys_of(self, query: Row) -> Iterator[Row]:
        (batch, head, row), keys = query, self._problem.sizes.keys
        key_head = variable(divide(head, self._operands.group))
        with T.serial(T.min(keys, row + 1) if self._problem.causal else keys) as number:
            yield batch, key_head, number

    def _score(self, query: Row, key: Row) -> Any:
        score, mask = self._dot("q", query, "k", key) * self._operands.scale, self._problem.mask
        if mask:
            element = self._row("mask", query)(key[2] if mask.follows_keys else 0)
            score += mask.bias(self._m, element, widen(key[2]))
        return variable(score)

    def _weight_and_gradient(self, query: Row, key: Row) -> tuple[Any, Any]:
        """That of the score."""
        p = variable(weight(self._m, self._score(query, key), self._operands.statistics(query)))
        excess = self._dot("dy", query, "v", key) - self._dot("dy", query, "y", query)
        return p, variable(p * excess)

    def _row(self, operand: str, row: Row) -> Callable[[Any], Any]:
        array, start = self._operands.array(operand), self._operands.start(operand, *row)
        return lambda column: widen(array[start + column])

    def _dot(self, a: str, a_row: Row, b: str, b_row: Row) -> Any:
        total, first, second = variable(0.0), self._row(a, a_row), self._row(b, b_row)
        with T.serial(self._problem.shape(a)[3]) as i:
            assign(total, total + first(i) * second(i))
        return total

    def _zeros(self, result: str) -> Any:
        accumulators = script.private_array(self._problem.shape(result)[3])
        with T.serial(accumulators.shape[0]) as i:
            store(accumulators, i, 0.0)
        return accumulators

    def _add(self, accumulators: Any, factor: Any, operand: str, row: Row) -> None:
        read = self._row(operand, row)
        with T.serial(accumulators.shape[0]) as i:
            store(accumulators, i, accumulators[i] + factor * read(i))

    def _store(self, result: str, row: Row, accumulators: Any, factor: Any) -> None:
        array, start = self._operands.array(result), self._operands.start(result, *row)
        with T.serial(accumulators.shape[0]) as i:
            store(array, start + i, accumulators[i] * factor)
