"""The kernel of `PackedGemm`.

The threads pack a block of B together, into panels as wide as a register tile. Then each takes
bands of A, packs them into strips as tall as one, and multiplies every strip by every panel.
"""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.gemm import Contraction, GemmSizes
from tvmops.ir.problem import Fusion
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.gemm.epilogue import hoist_epilogue
from tvmops.schedules.cpu.gemm.matrices import Matrix, PackedRow
from tvmops.schedules.cpu.gemm.operands import Operands
from tvmops.schedules.cpu.gemm.packed import Config, partial_accumulators, task_sizes
from tvmops.schedules.cpu.gemm.phases import PhaseFilters, PhaseResult
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.registers import RegisterTile
from tvmops.schedules.cpu.primitives.tasks import (
    LINE,
    WORK_PER_TASK,
    for_vectors,
    limit_tasks,
    share_of,
)
from tvmops.schedules.cpu.primitives.vector_math import VectorMath
from tvmops.schedules.script import (
    assign,
    consecutive,
    divide,
    steps,
    store,
    unravel,
    variable,
    when,
)

K_UNROLL = 8
RUN = 384  # terms summed in one chain; longer ones would be less accurate than a BLAS


def packed_gemm(config: Config, variant: Contraction, lanes: int) -> Any:
    def body() -> None:
        problem = variant.symbolic(script.symbol)
        arguments = *problem.arguments, *partial_accumulators(problem)
        arrays = script.flat_arguments(arguments, ITEM_BYTES[problem.dtype], (), problem.integers)
        problem = hoist_epilogue(problem, arrays, lanes)
        gemm, columns = task_sizes(problem), config.vectors * lanes
        work = T.max(gemm.m, config.rows) * steps(gemm.n, columns) * columns * gemm.k
        tasks = divide(work * gemm.batch if config.apart else work, WORK_PER_TASK)
        threads = limit_tasks(tasks)
        with (T.parallel if config.apart else T.serial)(gemm.batch) as batch:
            operands = Operands(problem, arrays, batch, bool(config.merged))
            accumulators = arrays.get("accumulators", arrays[problem.result])
            threads = 1 if config.apart else threads
            own, may_be_empty = operands.sizes, isinstance(operands.y, PhaseResult)
            with when(own.m > 0) if may_be_empty else contextlib.nullcontext():
                _Multiplication(
                    config, problem.fusion, lanes, own, operands, accumulators, threads
                ).emit()

    return script.build(body, "cpu")


@dataclass
class _Multiplication:
    config: Config
    fusion: Fusion
    lanes: int
    gemm: GemmSizes
    operands: Operands
    partial: Any  # holds the accumulators between blocks of k
    threads: Any

    def emit(self) -> None:
        config, gemm = self.config, self.gemm
        self._columns = config.vectors * self.lanes
        self._most_panels = max(1, config.width // self._columns)
        self._b = T.alloc_buffer((self._b_row(self._most_panels, 0), self._columns), "float32")
        panels = variable(steps(gemm.n, self._columns))
        n_blocks = variable(steps(panels, self._most_panels))
        k_blocks = variable(T.max(steps(gemm.k, config.depth), 1))
        with T.serial(n_blocks) as n_block, T.serial(k_blocks) as k_block:
            first_panel, self._panels = share_of(panels, n_blocks, n_block)
            self._left = variable(first_panel * self._columns)
            self._k, self._depth = share_of(gemm.k, k_blocks, k_block)
            self._pack_transposed_b() if self.operands.transpose_b else self._pack_b()
            self._multiply_block()

    def _together(self, count: Any) -> Any:
        return T.serial(count) if self.config.apart else T.parallel(count)

    def _b_row(self, panel: Any, k: Any) -> Any:
        """The spare row keeps the panels out of each other's cache sets."""
        return panel * (self.config.depth + 1) + k

    def _a_at(self, strip: Any, i: Any, k: Any) -> Any:
        """Packed A keeps A's own order, so that packing it is a plain copy."""
        rows, pitch = self.config.rows, self.config.depth + self.lanes
        return strip * rows * pitch + (k * rows + i if self.operands.transpose_a else i * pitch + k)

    def _pack_b(self) -> None:
        """Columns past the edge repeat the last one. Their accumulators are never stored."""
        b, columns = self.operands.b, self._columns
        count = variable(T.min(self._panels * columns, self.gemm.n - self._left))
        whole = variable(divide(count, columns))
        with self._together(self._depth) as k:
            if isinstance(b, Matrix):
                row = b._replace(start=variable(b.offset(self._k + k, self._left)))
            else:
                row = Matrix(T.alloc_buffer((self._most_panels * columns,), "float32"), 0, 0)
                b.copy(self._k + k, self._left, count, PackedRow(row.array, 0, self.lanes))
            with T.serial(whole) as panel:
                for j in range(0, columns, self.lanes):
                    place = [self._b_row(panel, k), consecutive(T.int64(j), self.lanes)]
                    T.buffer_store(self._b, row.read(0, panel * columns + j, self.lanes), place)
            with T.serial((self._panels - whole) * columns) as j:
                value = row.read(0, T.min(whole * columns + j, count - 1))
                T.buffer_store(self._b, value, [self._b_row(whole, k), j])

    def _pack_transposed_b(self) -> None:
        b, columns = self.operands.b, self._columns
        with self._together(self._panels) as panel:

            def column(j: Any) -> Any:
                return variable(T.min(self._left + panel * columns + j, self.gemm.n - 1))

            if not isinstance(b, Matrix):
                pitch = self.config.depth + self.lanes
                copies = Matrix(T.alloc_buffer((columns * pitch,), "float32"), 0, pitch)
                with T.serial(T.int64(columns)) as j:
                    row = PackedRow(copies.array, j * pitch, self.lanes)
                    b.copy(column(j), self._k, self._depth, row)

            def read(j: Any, k: Any, width: int) -> Any:
                if isinstance(b, Matrix):
                    return b.read(column(j), self._k + k, width)
                return copies.read(j, k, width)

            def write(k: Any, j: Any, value: Any) -> None:
                place = [self._b_row(panel, k), consecutive(j, value.ty.dtype.lanes)]
                T.buffer_store(self._b, value, place)

            blocks.copy_transposed(read, write, columns, self._depth, self.lanes)

    def _pack_a(self, packed: Any, strip: Any, top: Any) -> None:
        """Rows past the edge repeat the last one too."""
        a, rows, last = self.operands.a, self.config.rows, self.gemm.m - 1
        if self.operands.transpose_a:
            assert isinstance(a, Matrix | PhaseFilters)
            with T.serial(self._depth) as k, T.unroll(rows) as i:
                store(packed, self._a_at(strip, i, k), a.read(self._k + k, T.min(top + i, last)))
            return
        with T.serial(rows) as i:
            packed_row = PackedRow(packed, variable(self._a_at(strip, i, 0)), self.lanes)
            a.copy(variable(T.min(top + i, last)), self._k, self._depth, packed_row)

    def _multiply_block(self) -> None:
        """Every band of A by one packed block of B. Few bands are cut up, to occupy the threads."""
        config, rows = self.config, self.config.rows
        bands = variable(steps(self.gemm.m, config.strips * rows))
        cuts = variable(steps(4 * self.threads - 3, bands))
        with self._together(bands * cuts) as task:
            a = T.alloc_buffer((self._a_at(config.strips, 0, 0),), "float32")
            tile = T.alloc_buffer((rows, self._columns), "float32")
            band, cut = unravel(task, bands)
            top = variable(band * (config.strips * rows))
            strips = variable(T.min(config.strips, steps(self.gemm.m - top, rows)))
            first, panels = share_of(self._panels, cuts, cut)
            with when(panels > 0), T.serial(strips) as strip:
                self._pack_a(a, strip, top + strip * rows)
            with T.serial(first, first + panels) as panel, T.serial(strips) as strip:
                corner = variable(top + strip * rows), variable(self._left + panel * self._columns)
                self._prefetch_tile(*corner)
                self._multiply_tile(tile, a, strip, panel)
                self._store_tile(tile, *corner)

    def _prefetch_tile(self, top: Any, left: Any) -> None:
        """It is harmless outside the matrix."""
        arrays = [(self.partial, True), *((each, False) for each in self.operands.residuals)]
        columns = *range(0, self._columns, LINE), self._columns - 1
        with T.unroll(self.config.rows) as i:
            for (array, is_written), j in itertools.product(arrays, columns):
                address = T.address_of(array[self.operands.y.offset(top + i, left + j)])
                T.evaluate(T.call_intrin("void", "tirx.prefetch", address, int(is_written), 3, 1))

    def _multiply_tile(self, tile: Any, a: Any, strip: Any, panel: Any) -> None:
        with T.serial(T.max(steps(self._depth, RUN), 1)) as run:
            start = variable(run * RUN)
            end = variable(T.min(start + RUN, self._depth))
            accumulators = RegisterTile(self.config.rows, self.config.vectors, self.lanes)

            def multiply(first: Any, count: int) -> None:
                with T.unroll(count) as u:
                    row = self._b_row(panel, first + u)
                    accumulators.add_outer_product(
                        lambda i: a[self._a_at(strip, i, first + u)], self._b, row
                    )

            for_vectors(start, end, (K_UNROLL, 1), multiply)
            with when(run > 0):
                accumulators.add_from(tile)
            accumulators.store(tile)

    def _store_tile(self, tile: Any, top: Any, left: Any) -> None:
        operands, gemm = self.operands, self.gemm
        is_last = variable(self._k + self._depth >= gemm.k)
        with T.serial(T.min(self.config.rows, gemm.m - top)) as i:

            def store_vector(j: Any, width: int, at: Any) -> None:
                total = variable(tile[i, consecutive(j, width)])
                with when(self._k > 0):
                    assign(total, total + self.partial[at])
                with when(is_last):
                    inputs = operands.inputs_at(top + i, left + j, width)
                    store(operands.y.array, at, self.fusion.after(VectorMath(), total, inputs))
                with when(T.Not(is_last)):
                    store(self.partial, at, total)

            count = variable(T.min(self._columns, gemm.n - left))
            widths = (self.lanes, 1) if operands.reads_vectors else (1,)
            operands.y.for_vectors(top + i, left, count, widths, store_vector)
