"""Tiles of a factor that a block's threads copy into shared memory together, with cp.async."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda import ptx
from tvmops.schedules.cuda.product_kernel import Step
from tvmops.schedules.cuda.staging import Source
from tvmops.schedules.cuda.strided import Axes
from tvmops.schedules.cuda.tensor_cores import VECTOR
from tvmops.schedules.script import divide, narrow, remainder, unravel, variable, within

#: For a step: the offset of each of a thread's vectors in the factor, and whether it has one there.
_Places = Callable[[Step], list[tuple[Any, Any]]]


@dataclass(frozen=True)
class CopiedTiles:
    """One factor's stages, each `extent` (along m or n) by `depth`, in the factor's own order."""

    source: Source
    shared: Any
    offset: int
    extent: int
    depth: int

    def loader(self, start: Any, thread: Any, threads: int) -> Callable[[Any, Step], None]:
        """A function that starts the copy into a stage. What lies outside the factor is zero."""
        across, size = self._width // VECTOR, self.extent * self.depth
        column = variable(remainder(thread, across) * VECTOR)
        rows = [
            divide(thread, across) + i for i in range(0, size // self._width, threads // across)
        ]
        locate = self._in_images if self.source.factor.images else self._in_matrices
        places = locate(start, rows, column)

        def load(stage: Any, step: Step) -> None:
            vector_bytes = self._vector_bytes(start, step, column)
            for row, (offset, is_inside) in zip(rows, places(step), strict=True):
                target = self._address(stage, row, column)
                source = self.source.array.ptr_to([offset])
                size = T.Select(is_inside, vector_bytes, T.uint32(0))
                ptx.run("cp.async.cg.shared.global", target, source, 16, size)

        return load

    def load_fragment(self, words: list[Any], stage: Any, start: Any, k: Any, lane: Any) -> None:
        """Four 8x8 matrices; each eight lanes name their own `start` (along m or n) and `k`."""
        k_major, own = self.source.factor.k_major, remainder(lane, 8)
        row, column = (start + own, k) if k_major else (k + own, start)
        instruction = f"ldmatrix.sync.aligned.m8n8.x4{'' if k_major else '.trans'}.shared.b16"
        ptx.run(instruction, *words, self._address(stage, row, column))

    @property
    def _width(self) -> int:
        return self.depth if self.source.factor.k_major else self.extent

    def _vector_bytes(self, start: Any, step: Step, column: Any) -> Any:
        """That a copy reads, if it begins inside the factor. cp.async fills the rest with zeros."""
        factor = self.source.factor
        if not self.source.ends_mid_vector:
            return T.uint32(16)
        left = step.k if factor.k_major else start
        columns = T.min(narrow(factor.sizes.column) - left - column, VECTOR)
        return variable(T.Cast("uint32", columns) * T.uint32(2))

    def _address(self, stage: Any, row: Any, column: Any) -> Any:
        place = ptx.swizzled(row, column, self._width)
        return self.shared.ptr_to([self.offset + stage * (self.extent * self.depth) + place])

    def _in_matrices(self, start: Any, rows: list[Any], column: Any) -> _Places:
        factor = self.source.factor
        height, width = narrow(factor.sizes.row), narrow(factor.sizes.column)
        own = [variable(factor.offset(Axes(0, row, 0, column))) for row in rows]

        def places(step: Step) -> list[tuple[Any, Any]]:
            top, left = (start, step.k) if factor.k_major else (step.k, start)
            corner = variable(factor.offset(Axes(step.batch, top, step.tap, left)))
            return [
                (corner + offset, T.And(top + row < height, left + column < width))
                for row, offset in zip(rows, own, strict=True)
            ]

        return places

    def _in_images(self, start: Any, rows: list[Any], column: Any) -> _Places:
        factor = self.source.factor
        assert factor.images
        sizes, (down, across) = factor.images[1], factor.slides
        stops = narrow(sizes.y_width), narrow(sizes.y_height)

        def patch(row: Any) -> tuple[Any, Any, Any]:
            """Patches past the last repeat those of the last sample."""
            x, y, sample = unravel(variable(start + row), *stops)
            top, left = variable(down.source(y, 0)), variable(across.source(x, 0))
            sample = T.min(sample, narrow(sizes.samples) - 1)
            return (
                variable(factor.offset(Axes(0, sample, top * sizes.width + left, column))),
                top,
                left,
            )

        patches = [patch(row) for row in rows]

        def places(step: Step) -> list[tuple[Any, Any]]:
            x_tap, y_tap = unravel(step.tap, across.taps)
            dy, dx = y_tap * down.dilation, x_tap * across.dilation
            shift = variable(factor.offset(Axes(step.batch, 0, dy * sizes.width + dx, step.k)))
            has_channel = step.k + column < narrow(factor.sizes.column)

            def is_inside(top: Any, left: Any) -> Any:
                is_in_image = T.And(within(top + dy, sizes.height), within(left + dx, sizes.width))
                return T.And(has_channel, is_in_image)

            return [(offset + shift, is_inside(top, left)) for offset, top, left in patches]

        return places
