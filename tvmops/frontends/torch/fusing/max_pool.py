"""Max pooling's backward pass on a GPU, lowered so that Inductor's kernel is bound by memory.

The forward pass saves where in its window each maximum lay. Inductor turns those offsets into
indices again, with a division and a range check for each window of each element. This compares
the offsets themselves.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._inductor import ir, lowering, virtualized
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

_DEVICE = "cuda"  # on a CPU, a scatter is faster
_MOST_WINDOWS = 9  # that hold one pixel

_BACKWARD = torch.ops.aten.max_pool2d_with_indices_backward.default
_TO_INDICES = torch.ops.prims._low_memory_max_pool_offsets_to_indices.default
_ops: Any = virtualized.ops


def keep_whole(decompositions: dict[Any, Callable[..., Any]]) -> None:
    """Some versions of PyTorch would make it a scatter before `rewrite` sees it."""
    if not (own := decompositions.get(_BACKWARD)):
        return

    def unless_suited(dy: Tensor, x: Tensor, kernel: Any, stride: Any, *others: Any) -> Any:
        is_suited = _suits(x, kernel, stride or kernel, dilation=others[1])
        return NotImplemented if is_suited else own(dy, x, kernel, stride, *others)

    decompositions[_BACKWARD] = unless_suited


def rewrite(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_BACKWARD):
        dy, x, *_, indices = node.args
        if indices.target is not _TO_INDICES:
            continue
        offsets, kernel, _, stride, padding, dilation = indices.args
        if _suits(x.meta["val"], kernel, stride, dilation):
            node.target, node.args = _FROM_OFFSETS, (dy, x, offsets, kernel, stride, padding)


def _suits(x: Tensor, kernel: Any, stride: Any, dilation: Any) -> bool:
    if not all(isinstance(each, int) for each in (*kernel, *stride, *dilation)):
        return False
    windows = math.prod(math.ceil(kernel[axis] / stride[axis]) for axis in (0, -1))
    return x.device.type == _DEVICE and set(dilation) == {1} and windows <= _MOST_WINDOWS


class _Window(NamedTuple):
    """Along one axis."""

    position: Any
    offset: Any  # of the pixel in it
    holds_pixel: Any


def _lower(dy: Any, x: Any, offsets: Any, kernel: Any, stride: Any, padding: Any) -> Any:
    dy.realize_hint()  # each element is read several times
    load_dy, load_offset = dy.make_loader(), offsets.make_loader()
    accumulator = torch.promote_types(dy.get_dtype(), torch.float32)

    def gradient(index: Sequence[Any]) -> Any:
        def term(row: _Window, column: _Window) -> Any:
            def selected() -> Any:
                window = [*index[:-2], row.position, column.position]
                own = _ops.index_expr(row.offset * kernel[1] + column.offset, torch.int32)
                is_maximum = _ops.eq(_ops.to_dtype(load_offset(window), torch.int32), own)
                value = _ops.to_dtype(load_dy(window), accumulator)
                return _ops.where(is_maximum, value, _ops.constant(0, accumulator))

            return _ops.masked(_ops.and_(row.holds_pixel, column.holds_pixel), selected, 0.0)

        axes = map(_windows, index[-2:], dy.get_size()[-2:], kernel, stride, padding)
        first, *others = itertools.starmap(term, itertools.product(*axes))
        return _ops.to_dtype(sum(others, first), dy.get_dtype())

    return ir.Pointwise.create(
        device=dy.get_device(), dtype=dy.get_dtype(), inner_fn=gradient, ranges=x.get_size()
    )


def _windows(pixel: Any, count: Any, kernel: int, stride: int, padding: int) -> Iterator[_Window]:
    """The last that begins at or before the pixel, then the one before that, and so on."""

    def is_less(a: Any, b: Any) -> Any:
        return _ops.lt(*(_ops.index_expr(sympy.sympify(each), torch.int32) for each in (a, b)))

    for back in range(math.ceil(kernel / stride)):
        position = FloorDiv(pixel + padding, stride) - back
        offset = ModularIndexing(pixel + padding, 1, stride) + back * stride
        exists = _ops.and_(is_less(-1, position), is_less(position, count))
        yield _Window(position, offset, _ops.and_(exists, is_less(offset, kernel)))


_LIBRARY = torch.library.Library("tvmops", "FRAGMENT")
_LIBRARY.define(
    "_max_pool_backward(Tensor dy, Tensor x, Tensor offsets, int[] kernel, int[] stride,"
    " int[] padding) -> Tensor",
    tags=torch.Tag.flexible_layout,
)
_FROM_OFFSETS = torch.ops.tvmops._max_pool_backward.default
torch.library.register_fake(_FROM_OFFSETS, lambda dy, x, *_: torch.empty_like(x), lib=_LIBRARY)
lowering.register_lowering(_FROM_OFFSETS, type_promotion_kind=None)(_lower)
