"""The kernel of `CpuGemv`. A task computes some columns of the result, for all its rows."""

import itertools
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.ir.gemm import Gemm
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules import script
from tvmops.schedules.cpu.gemm.gemv import Config
from tvmops.schedules.cpu.gemm.matrices import Matrix
from tvmops.schedules.cpu.gemm.operands import Operands
from tvmops.schedules.cpu.primitives import blocks
from tvmops.schedules.cpu.primitives.blocks import Block
from tvmops.schedules.cpu.primitives.tasks import LINE_BYTES, for_vectors, limit_tasks, prefetch
from tvmops.schedules.cpu.primitives.vector_math import VectorMath, across_lanes
from tvmops.schedules.script import assign, divide, steps, store, unravel, variable

_ELEMENTS_PER_TASK = 1 << 15  # of B, below which waking a thread does not pay
#: Of a task. Along B's rows they are a stream, which must be long.
_COLUMNS = {True: 96, False: 2048}
_AHEAD = 512  # elements of a stream along k
_RUN = 128  # terms that are summed in one chain, where each lane is a column


def gemv(config: Config, variant: Gemm, lanes: int) -> Any:
    def body() -> None:
        problem, most = variant.symbolic(script.symbol), _COLUMNS[variant.transpose_b]
        alignment, (batch, m, n, k) = ITEM_BYTES[problem.dtype], problem.sizes
        arrays = script.flat_arguments(problem.arguments, alignment, (), problem.integers)
        useful = divide(batch * n * k * steps(m, 4), _ELEMENTS_PER_TASK)
        threads = limit_tasks(useful)
        # Equal shares of whole vectors, and as many for each thread.
        wanted = steps(steps(n, most), threads) * threads
        size = variable(most if variant.transpose_b else steps(steps(n, wanted), 64) * 64)
        shares = variable(steps(n, size))
        a = _widened_a(problem, arrays, lanes)
        with T.parallel(batch * shares) as task:
            share, matrix = unravel(task, shares)
            left = variable(share * size)
            columns, totals = variable(T.min(size, n - left)), Block(m + 8, most, lanes)
            operands = Operands(problem, arrays, matrix, merges_taps=False)
            own = _Task(config, problem, operands, a, matrix * m, totals, left, columns)
            own.along_k() if variant.transpose_b else own.along_n()
            own.store()

    return script.build(body, "cpu")


def _widened_a(problem: Gemm, arrays: dict[str, Any], lanes: int) -> Matrix:
    """The rows of every matrix of the batch, in float32."""
    batch, m, _, k = problem.sizes
    pitch = (steps(k, 2 * lanes) * 2 + 1) * lanes
    wide = Matrix(T.alloc_buffer((batch * m * pitch,), "float32"), 0, pitch)
    with T.serial(batch) as matrix:
        a = Operands(problem, arrays, matrix, merges_taps=False).a
        assert isinstance(a, Matrix)
        write = wide._replace(start=matrix * m * pitch).write
        if problem.transpose_a:
            with T.serial(k) as depth, T.serial(m) as row:
                write(row, depth, a.read(depth, row))
        else:
            blocks.copy(a.read, write, m, k, lanes)
    return wide


@dataclass
class _Task:
    config: Config
    problem: Gemm
    operands: Operands
    a: Matrix
    first_row: Any  # in `a`
    totals: Block
    left: Any
    columns: Any

    def __post_init__(self) -> None:
        assert isinstance(self.operands.b, Matrix)
        self._b, self._lanes = self.operands.b, self.totals.lanes
        self._line = max(self._lanes, LINE_BYTES // ITEM_BYTES[self.problem.dtype])

    def along_k(self) -> None:
        """B's rows are the result's columns, so each accumulator is summed across its lanes."""
        (_, m, _, k), config, lanes = self.problem.sizes, self.config, self._lanes
        groups = variable(steps(self.columns, config.streams))
        with T.serial(groups) as group, T.serial(steps(m, config.rows)) as band:
            top = band * config.rows
            rows = [self._row_of_a(top + i) for i in range(config.rows)]
            # Each stream goes through neighbouring rows, as the hardware's prefetcher expects.
            own = [T.min(group + j * groups, self.columns - 1) for j in range(config.streams)]
            streams = [self._row_of_b(self.left + each) for each in own]
            places = list(itertools.product(range(config.rows), range(config.streams)))
            vectors = {place: variable(T.Broadcast(T.float32(0), lanes)) for place in places}

            def multiply(start: Any, count: int) -> None:
                for stream in streams if count == self._line else ():
                    self._prefetch(stream, 0, start + _AHEAD, count)
                for depth in (start + each for each in range(0, count, lanes)):
                    weights = [variable(each.read(0, depth, lanes)) for each in streams]
                    for (i, j), total in vectors.items():
                        assign(total, total + rows[i].read(0, depth, lanes) * weights[j])

            for_vectors(T.int64(0), k, list(dict.fromkeys([self._line, lanes])), multiply)
            for (i, j), total in vectors.items():
                self.totals[top + i, own[j]] = across_lanes(T.Add, total)
        done = divide(k, lanes) * lanes
        with T.serial(done, k) as depth, T.serial(m) as i, T.serial(self.columns) as j:
            term = self._row_of_a(i).read(0, depth) * self._b.read(self.left + j, depth)
            self.totals[i, j] = self.totals.read(i, j) + term

    def along_n(self) -> None:
        """A few rows of B at a time are added to the totals, which stay in the cache."""
        (_, m, _, k), config = self.problem.sizes, self.config
        short = Block(self.totals.rows, self.totals.columns, self._lanes)
        self._clear(self.totals)

        def add_rows(first: Any, count: int) -> None:
            streams = [self._row_of_b(first + each, self.left) for each in range(count)]
            with T.serial(steps(m, config.rows)) as band:
                top = band * config.rows
                rows = [self._row_of_a(top + i) for i in range(config.rows)]

                def multiply(start: Any, width: int) -> None:
                    for stream in streams if width == self._line else ():
                        self._prefetch(stream, count, start, width)
                    lanes = min(width, self._lanes)
                    with T.serial(T.int64(width // lanes)) as vector:
                        column = start + vector * lanes
                        weights = [variable(each.read(0, column, lanes)) for each in streams]
                        for i, row in enumerate(rows):
                            total = variable(short.read(top + i, column, lanes))
                            for depth, weight in enumerate(weights):
                                assign(total, total + row.read(0, first + depth) * weight)
                            short[top + i, column] = total

                for_vectors(T.int64(0), self.columns, (self._line, 1), multiply)

        with T.serial(steps(k, _RUN)) as run:
            self._clear(short)
            end = variable(T.min((run + 1) * _RUN, k))
            for_vectors(run * _RUN, end, (config.streams, 1), add_rows)
            with T.serial(m) as i, T.serial(steps(self.columns, self._lanes)) as vector:
                self.totals.add(i, vector * self._lanes, short[i, vector * self._lanes])

    def store(self) -> None:
        operands, widths = self.operands, (self._lanes, 1) if self.operands.reads_vectors else (1,)
        with T.serial(self.problem.sizes.m) as i:

            def store_vector(j: Any, width: int, at: Any) -> None:
                total = self.totals.read(i, j, width)
                inputs = operands.inputs_at(i, self.left + j, width)
                store(operands.y.array, at, self.problem.fusion.after(VectorMath(), total, inputs))

            operands.y.for_vectors(i, self.left, self.columns, widths, store_vector)

    def _clear(self, block: Block) -> None:
        rows = steps(self.problem.sizes.m, self.config.rows) * self.config.rows
        with T.serial(rows) as i, T.serial(steps(self.columns, self._lanes)) as vector:
            block[i, vector * self._lanes] = T.Broadcast(T.float32(0), self._lanes)

    def _row_of_a(self, row: Any) -> Matrix:
        """Those past the last repeat it."""
        own = self.first_row + T.min(row, self.problem.sizes.m - 1)
        return self.a._replace(start=variable(self.a.offset(own, 0)))

    def _row_of_b(self, row: Any, column: Any = 0) -> Matrix:
        return self._b._replace(start=variable(self._b.offset(row, column)))

    def _prefetch(self, stream: Matrix, row: int, column: Any, count: int) -> None:
        if self.config.prefetch:
            prefetch(stream.array, stream.offset(row, column), count, False)
