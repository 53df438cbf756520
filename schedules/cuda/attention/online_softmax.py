"""The softmax of scores that arrive one tile at a time."""

import functools
import math
import operator
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.attention_operands import finite
from tvmops.schedules.cuda.attention.block import across_row
from tvmops.schedules.cuda.attention.scores import Scores, fma
from tvmops.schedules.script import assign, variable


class OnlineSoftmax:
    """Of one query. Each lane keeps the total of its own columns until the end."""

    def __init__(self, scores: Scores, sums_at_once: bool) -> None:
        self._exp, self._sums_at_once = scores.exp, sums_at_once
        self._top, self._total = variable(-math.inf), variable(0.0)

    def update(self, row: list[Any]) -> Any:
        """Turns scores into exponentials. Returns the factor that rescales the earlier ones."""
        top = across_row(functools.reduce(T.max, row, self._top), T.max)
        shift = finite(top)
        factor = variable(self._exp(self._top - shift))
        assign(self._top, top)
        assign(self._total, self._total * factor)
        for first in range(0, len(row), 4):
            own = row[first : first + 4]
            for each in own:
                assign(each, self._exp(each - shift))
            assign(self._total, self._total + functools.reduce(operator.add, own))
            if self._sums_at_once:
                # This adds nothing, but ptxas would put off the sums, and spill their terms.
                shift = variable(fma(self._total, 0.0, shift))
        return factor

    def finish(self) -> tuple[Any, Any]:
        """The whole row's top and total."""
        return self._top, across_row(self._total, operator.add)
