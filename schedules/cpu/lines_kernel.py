"""The CPU's tiles: a task is a part of a row, a pool of rows, or a strip of columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ops.formula import Element, Math, State, Value
from tvmops.ops.lines import Geometry, Lines
from tvmops.schedules import script
from tvmops.schedules.cpu.lines import Tiling, Variant
from tvmops.schedules.cpu.tasks import for_steps, for_vectors, prefetch, share_out
from tvmops.schedules.cpu.vector_math import Pause, VectorGroup, VectorMath, Visit
from tvmops.schedules.lines_kernel import ByLine, Combine, LineKernel, Term, Then, Tile, View
from tvmops.schedules.script import consecutive, divide, remainder, store, variable, when, widen
from tvmops.workload import ITEM_BYTES

#: Called in a loop with the index of some elements, their number and their operands.
VisitElements = Callable[[Any, int, Element], None]

_ROWS_AHEAD = 8  # the processor does not follow a strip of columns from page to page


def line_kernel(variant: Variant, tilings: tuple[Tiling, Tiling]) -> Any:
    def body() -> None:
        # Unnamed sizes would be printed in any order, and the kernel's hash with them.
        outer, groups, length = (T.Var(name, "int64") for name in ("outer", "groups", "length"))
        pool = T.Var("pool", "int64") if variant.formula.per_channel else 1
        geometry = Geometry(outer, groups, pool, length, variant.rows)
        lines = Lines(variant.formula, geometry, variant.dtype)
        kernel = LineKernel(lines, tilings, ITEM_BYTES[variant.dtype], "int64")
        share_out(outer * geometry.width * length)
        m = VectorMath(kernel.scalar, kernel.count)
        keeps = variant.formula.repeats_exponential and variant.dtype == "float32"
        kernel.emit(_Cpu(m, tilings[0].widths, kernel.output, keeps))

    return script.build(body, "cpu")


@dataclass
class _Cpu:
    m: VectorMath
    widths: Sequence[int]
    output: Any
    keeps_exponentials: bool

    def for_tiles(
        self, view: View, tiling: Tiling, visit: Callable[[Tile], None], backwards: bool = False
    ) -> None:
        geometry = view.geometry
        parts, strips = tiling.parts(geometry.length), _count_strips(geometry.width, tiling.widths)
        if tiling.rows:
            per_slab = geometry.width if tiling.is_split else geometry.groups
        else:
            per_slab = sum(strips.values())
        tasks = geometry.outer * parts * per_slab
        with T.parallel(tasks) as turn:
            task = variable(tasks - 1 - turn if backwards else turn)
            if tiling.rows:
                visit(_Rows(self, view, tiling, divide(task, parts), remainder(task, parts)))
                return
            strip, rest = variable(remainder(task, per_slab)), variable(divide(task, per_slab))
            first_strip, first_line = 0, 0
            for width, count in strips.items():
                with when(T.And(first_strip <= strip, strip < first_strip + count)):
                    line = first_line + (strip - first_strip) * width
                    where = divide(rest, parts), line, remainder(rest, parts)
                    visit(_Columns(self.m, view, tiling, width, *where))
                first_strip, first_line = first_strip + count, first_line + count * width

    def merge(
        self,
        items: Any,
        members: Any,
        state: Callable[[Any], State],
        combine: Combine,
        then: Callable[[Math, Any, State], None],
    ) -> None:
        widths = self.widths[1:]
        with T.parallel(items) as item:
            first, count = variable(item * members), variable(members)

            def sweep(visit: Visit, pause: Pause) -> None:
                def visit_vector(at: Any, width: int) -> None:
                    visit(width, state(consecutive(at, width)))

                for_vectors(first, first + count, widths, visit_vector, pause)

            then(self.m, item, combine(self.m, VectorGroup(widths, sweep, is_one_line=True)))


@dataclass
class _KeptExponentials(VectorMath):
    """The result's memory holds the exponentials from the pass that sums them to the last one."""

    output: Any = None
    index: Any = None  # of the elements at hand
    are_kept: bool = False

    def exp(self, x: Value) -> Value:
        if self.are_kept:
            return self.output[self.index]
        value = super().exp(x)
        store(self.output, self.index, value)
        return value


class _Rows:
    def __init__(self, cpu: _Cpu, view: View, tiling: Tiling, lines: Any, part: Any) -> None:
        self._view, self._tiling, geometry = view, tiling, view.geometry
        self._merged, self.part = tiling.merged(geometry.pool), variable(part)
        first = variable(lines * self._merged)
        self._slab = variable(divide(first, geometry.width))
        self._line = variable(remainder(first, geometry.width))
        self._range = _positions(tiling, self.part, geometry.length)
        self._kept = _KeptExponentials(cpu.m.scalar, cpu.m.count, cpu.output)
        self.m: Math = self._kept if cpu.keeps_exponentials and not tiling.is_split else cpu.m

    def reduce(self, combine: Combine, term: Term, then: Then, pooled: bool) -> None:
        def reduce_lines(first: Any, count: Any) -> None:
            def sweep(visit: Visit, pause: Pause) -> None:
                self._sweep(
                    first, count, lambda _, width, at: visit(width, term(self.m, at)), pause
                )

            state = combine(self.m, VectorGroup(self._tiling.widths, sweep, is_one_line=True))
            then(state, lambda values, save: save(self._slab, first, values))

        if pooled:
            reduce_lines(self._line, self._merged)
        else:
            with T.serial(self._merged) as member:
                reduce_lines(self._line + member, 1)

    def per_line(self, value: ByLine) -> Value:
        return variable(value(self._slab, self._line))

    def write(self, buffer: Any, value: Callable[[Element], Value]) -> None:
        def write_vector(index: Any, width: int, at: Element) -> None:
            store(buffer, consecutive(index, width), value(at))
            if self._tiling.prefetches and width > 1:
                ahead = index + self._merged * self._view.geometry.length
                for source in self._view.by_element.values():
                    prefetch(source, ahead, width, for_writing=False)

        self._kept.are_kept = True
        self._sweep(self._line, self._merged, write_vector)

    def _sweep(self, first: Any, count: Any, visit: VisitElements, pause: Pause = None) -> None:
        view, slab = self._view, self._slab
        with T.serial(count) as member:
            line = first + member
            start = variable((slab * view.geometry.width + line) * view.geometry.length)
            shared = {
                name: variable(widen(read(slab, line))) for name, read in view.by_line.items()
            }

            def visit_vector(position: Any, width: int) -> None:
                index = self._kept.index = consecutive(start + position, width)
                at = {name: widen(buffer[index]) for name, buffer in view.by_element.items()}
                for name, (buffer, begins) in view.by_position.items():
                    at[name] = widen(buffer[consecutive(begins(slab) + position, width)])
                visit(start + position, width, at | shared)

            for_vectors(*self._range, self._tiling.widths, visit_vector, pause)


class _Columns:
    """Each lane of a vector is a line."""

    def __init__(
        self, m: Math, view: View, tiling: Tiling, width: int, slab: Any, line: Any, part: Any
    ) -> None:
        self.m, self._view, self._width = m, view, width
        self._slab, self._line, self.part = variable(slab), variable(line), variable(part)
        self._range = _positions(tiling, self.part, view.geometry.length)
        self._shared = {name: self.per_line(read) for name, read in view.by_line.items()}

    def reduce(self, combine: Combine, term: Term, then: Then, pooled: bool) -> None:
        def sweep(visit: Visit, pause: Pause) -> None:
            self._sweep(lambda _, width, at: visit(width, term(self.m, at)), pause)

        def keep(values: State, save: Callable[[Any, Any, State], None]) -> None:
            spilled = [T.alloc_buffer((self._width,), "float32") for _ in values]
            for lanes, value in zip(spilled, values, strict=True):
                store(lanes, consecutive(0, self._width), value)
            with T.serial(T.int64(self._width)) as lane:
                save(self._slab, self._line + lane, tuple(lanes[lane] for lanes in spilled))

        then(combine(self.m, VectorGroup([self._width], sweep, is_one_line=False)), keep)

    def per_line(self, value: ByLine) -> Value:
        lanes = T.alloc_buffer((self._width,), "float32")
        with T.serial(T.int64(self._width)) as lane:
            store(lanes, lane, value(self._slab, self._line + lane))
        return variable(lanes[consecutive(0, self._width)])

    def write(self, buffer: Any, value: Callable[[Element], Value]) -> None:
        def write_vector(index: Any, width: int, at: Element) -> None:
            store(buffer, consecutive(index, width), value(at))
            prefetch(buffer, index + _ROWS_AHEAD * self._view.geometry.width, width, True)

        self._sweep(write_vector)

    def _sweep(self, visit: VisitElements, pause: Pause = None) -> None:
        view, slab, (begin, end) = self._view, self._slab, self._range

        def visit_position(step: Any) -> None:
            position = begin + step
            index = (slab * view.geometry.length + position) * view.geometry.width + self._line
            vector = consecutive(index, self._width)
            at = {name: widen(buffer[vector]) for name, buffer in view.by_element.items()}
            for name, (buffer, begins) in view.by_position.items():
                at[name] = widen(buffer[begins(slab) + position])
            visit(index, self._width, at | self._shared)
            for buffer in view.by_element.values():
                prefetch(buffer, index + _ROWS_AHEAD * view.geometry.width, self._width, False)

        for_steps(variable(end - begin), visit_position, pause)


def _positions(tiling: Tiling, part: Any, length: Any) -> tuple[Any, Any]:
    if tiling.span is None:
        return T.int64(0), length
    return variable(part * tiling.span), variable(T.min((part + 1) * tiling.span, length))


def _count_strips(lines: Any, widths: Sequence[int]) -> dict[int, Any]:
    """Of each width: the narrower ones cover what the wider leave."""
    left = [lines, *(remainder(lines, width) for width in widths)]
    return {width: divide(count, width) for count, width in zip(left, widths, strict=False)}
