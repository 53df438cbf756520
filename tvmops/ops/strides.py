"""A GEMM operand that is a view: its columns are contiguous, but its rows and matrices are not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from tvmops.ops.operator import Operand
from tvmops.workload import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Strides(NamedTuple):
    """In elements, of a stack of matrices as it is stored. They may be symbolic."""

    batch: Any
    row: Any  # the leading dimension

    @staticmethod
    def compact(shape: Shape) -> Strides:
        _, rows, columns = shape
        return Strides(rows * columns, columns)

    def normalised(self, shape: Shape) -> Strides:
        """An axis of one element has no stride of its own, so it gets the compact one."""
        batch, rows, columns = shape
        row = self.row if rows > 1 else columns
        own = Strides(self.batch if batch > 1 else rows * row, row)
        if own.row < columns or own.batch < 0:
            raise ValueError(f"no kernel takes an operand of {shape} with strides {tuple(self)}")
        return own

    def span(self, shape: Shape) -> int:
        """The elements from the view's first to its last."""
        batch, rows, columns = shape
        return int((batch - 1) * self.batch + (rows - 1) * self.row + columns)


def draw_view(
    operand: Operand, strides: Strides, scale: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A random view's memory, with NaN in its padding, and its values in float64."""
    import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
    import numpy as np

    def view(memory: NDArray[Any]) -> NDArray[Any]:
        byte_strides = [each * memory.itemsize for each in (*strides, 1)]
        return np.lib.stride_tricks.as_strided(memory, operand.shape, byte_strides)

    exact = np.full(strides.span(operand.shape), np.nan)
    view(exact)[...] = np.random.default_rng().standard_normal(operand.shape) * scale
    memory = exact.astype(operand.dtype)
    return memory, view(memory.astype(np.float64))
