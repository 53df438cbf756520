"""Named lists of workloads, for `tvmops tune` and `tvmops bench`."""

from collections.abc import Iterable

from tvmops.device import Kind
from tvmops.workload import Workload


def _square_dots(dtype: str, sizes: Iterable[int]) -> list[Workload]:
    return [Workload("dot", ((n, n), (n, n)), dtype) for n in sizes]


_SWEEP = _square_dots("float32", range(1000, 1100, 4))

SUITES: dict[str, dict[Kind, list[Workload]]] = {
    "standard": {
        "cuda": _square_dots("float16", [1024, 4096, 8192]) + _square_dots("float32", [1024]),
        "cpu": _square_dots("float32", [256, 512, 1024, 2048]),
    },
    "dispatch": {"cuda": _SWEEP, "cpu": _SWEEP},
}
