"""Dividing by a size that is known only at run time, with one multiplication and one shift.

A GPU has no integer divider. A division is some twenty dependent instructions, which the compiler
repeats in every turn of a loop.
"""

from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.schedules.script import narrow, variable


class FastDivmod(NamedTuple):
    """It is exact for dividends from 0 to 2³¹ - 1."""

    divisor: Any
    multiplier: Any  # 2 ** shift / divisor, rounded up, which has 32 bits
    shift: Any

    @staticmethod
    def of(divisor: Any) -> "FastDivmod":
        """Call it outside a kernel, so that the host does the long division.

        If two kernels used one, TVM would widen it on the host, and it cannot pass a uint64.
        """
        if isinstance(divisor, int):
            shift = 31 + (divisor - 1).bit_length()
            return FastDivmod(divisor, -(-(1 << shift) // divisor), shift)
        divisor = narrow(divisor)
        multiplier = T.Bind(T.call_extern("int64", "tvmops_divmod_multiplier", divisor))
        shift = T.Bind(T.call_extern("int32", "tvmops_divmod_shift", divisor))
        return FastDivmod(divisor, multiplier, shift)

    def quotient(self, dividend: Any) -> Any:
        product = _widened(dividend) * _widened(self.multiplier)
        return T.Cast("int32", product >> _widened(self.shift))


def fast_unravel(index: Any, *sizes: FastDivmod) -> list[Any]:
    """The index along each axis, from the innermost to one that has no size."""
    indices = []
    for size in sizes:
        outer = variable(size.quotient(index))
        indices.append(variable(index - outer * size.divisor))
        index = outer
    return [*indices, index]


def _widened(word: Any) -> Any:
    """From 32 bits, which lets the compiler use its short multiplication."""
    return T.uint64(word) if isinstance(word, int) else T.Cast("uint64", T.Cast("uint32", word))
