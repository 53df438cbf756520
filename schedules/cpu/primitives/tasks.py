"""Loops and hints for CPU kernels that are bound by memory."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.script import divide, steps, variable

LINE_BYTES = 64
LINE = LINE_BYTES // 4  # float32 values in a cache line
WORK_PER_TASK = 1 << 17  # multiply-adds below which sharing out work does not pay

_ELEMENTS_PER_TASK = 1 << 14  # below which waking a thread does not pay
_RUN = 32


def limit_tasks(useful: Any) -> Any:
    """Tell the launcher how many tasks are worth making, and learn how many threads run them."""
    return variable(T.call_extern("int64", "tvmops_limit_tasks", useful))


def share_out(elements: Any) -> None:
    limit_tasks(divide(elements, _ELEMENTS_PER_TASK))


def share_of(total: Any, parts: Any, index: Any) -> tuple[Any, Any]:
    """Where a part begins, and its size, when `total` is cut into nearly equal parts."""
    start = variable(divide(total * index, parts))
    return start, variable(divide(total * (index + 1), parts) - start)


def for_steps(count: Any, visit: Callable[[Any], None], pause: Callable[[], None] | None) -> None:
    """If `pause` is given, it is called after each short run of steps."""
    if pause is None:
        with T.serial(count) as step:
            visit(step)
        return
    with T.serial(steps(count, _RUN)) as run:
        with T.serial(variable(T.min(count - run * _RUN, _RUN))) as step:
            visit(run * _RUN + step)
        pause()


def for_vectors(
    begin: Any,
    end: Any,
    widths: Sequence[int],
    visit: Callable[[Any, int], None],
    pause: Callable[[], None] | None = None,
) -> None:
    """Cover the range with as many of the widest vectors as fit, then with narrower ones."""
    width, *narrower = widths
    count = variable(divide(end - begin, width))
    for_steps(count, lambda step: visit(begin + step * width, width), pause)
    if narrower:
        for_vectors(variable(begin + count * width), end, narrower, visit)


def prefetch(buffer: Any, start: Any, count: int, for_writing: bool) -> None:
    """It is harmless outside the buffer."""
    for offset in range(0, count, LINE_BYTES // buffer.dtype.itemsize):
        address = T.address_of(buffer[start + offset])
        T.evaluate(T.call_intrin("void", "tirx.prefetch", address, int(for_writing), 2, 1))
