"""What every attention kernel does with its arguments, on either kind of device."""

import math
from collections.abc import Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.attention import Attention
from tvmops.ir.compute.values import like
from tvmops.ir.functions import Math, Value
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules import script
from tvmops.schedules.script import divide, store, variable


class AttentionOperands:
    """Declares the function's arguments. The problem is symbolic."""

    def __init__(
        self, problem: Attention, workspaces: Sequence[TensorSpec], alignment: int
    ) -> None:
        self.problem, self.sizes = problem, problem.sizes
        tensors = *problem.arguments, *workspaces
        self.arrays = script.flat_arguments(tensors, alignment, ["scale"], problem.integers)
        self.scale = self.arrays["scale"]
        #: The heads that share a key head.
        self.group = divide(self.sizes.heads, self.sizes.key_heads)

    def array(self, operand: str) -> Any:
        return self.arrays[self.problem.view(operand).array]

    def start(self, operand: str, batch: Any, head: Any, row: Any) -> Any:
        """Of a row. The head of k, v and their gradients is a key head."""
        return variable(self.problem.view(operand).start(batch, head, row))

    def save_statistics(self, query: tuple[Any, Any, Any], top: Value, log_total: Value) -> None:
        array, start = self.array("statistics"), self.start("statistics", *query)
        values = [top + log_total] if self.problem.saves_logsumexp else [top, log_total]
        for position, value in enumerate(values):
            store(array, start + position, value)

    def statistics(self, query: tuple[Any, Any, Any]) -> tuple[Value, Value]:
        """A weight is `exp((score - first) - second)`."""
        array, start = self.array("statistics"), self.start("statistics", *query)
        return array[start], T.float32(0) if self.problem.saves_logsumexp else array[start + 1]

    def divisor(self, total: Value) -> Value:
        """Of a query's result, from the sum of its exponentials, which is zero if it saw no key."""
        if not self.problem.zeroes_masked_rows:
            return total
        return variable(T.Select(total == 0.0, like(total, 1.0), total))


def finite(top: Value) -> Value:
    """What to subtract from the scores. Until a query sees a key, its largest is -inf."""
    return variable(T.Select(top == -math.inf, like(top, 0.0), top))


def weight(m: Math, score: Value, statistics: tuple[Value, Value]) -> Value:
    """TVM must not add the statistics first, which would round the second away."""
    top, log_total = statistics
    return m.exp(variable(score - top) - log_total)
