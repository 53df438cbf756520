"""The steps that a tile's main loop takes along k, and what each operand gives to them.

The last split of a split-K may run past k, where both operands read as zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm import bf16x3
from tvmops.schedules.cuda.gemm.source import Source
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.implicit_gemm import ImplicitGemm
from tvmops.schedules.script import assign, narrow, steps, unravel, variable, when
from tvmops.schedules.traversal import Traversal


class Tile(NamedTuple):
    split: Any
    batch: Any
    top: Any
    left: Any
    phase: tuple[Any, Any] | None = None  # down and across, of a strided dgrad


class Step(NamedTuple):
    """What one operand gives to one step of the main loop."""

    batch: Any
    tap: Any
    k: Any


class KLoop:
    """Every tap of one k tile, then of the next. BF16x3 goes round once for each pair of terms."""

    def __init__(
        self, gemm: ImplicitGemm, sources: Sequence[Source], tile: Tile, tile_k: int, splits: Any
    ) -> None:
        self._gemm, self._sources, self._tile, self._tile_k = gemm, sources, tile, tile_k
        self._is_bf16x3 = sources[0].terms > 1
        self._steps_per_pair = steps(self._count_positions(), splits)
        self.steps = self._steps_per_pair * (len(bf16x3.PAIRS) if self._is_bf16x3 else 1)

    def walk(self, skipped: int = 0) -> Callable[[], list[Step]]:
        """A function that gives the next step, of A and of B, each time that it runs.

        Only a loop of one pair of terms may begin with some steps `skipped`.
        """
        count = variable(self._steps_per_pair)
        end = variable((self._tile.split + 1) * count)
        position, pair = variable(end - count + skipped), variable(T.int32(0))

        def next_step() -> list[Step]:
            terms, places = [0, 0], self._locate(variable(position))
            assign(position, position + 1)
            if self._is_bf16x3:
                terms = [variable(term) for term in bf16x3.terms_of(pair)]
                with when(position == end):
                    assign(position, end - count)
                    assign(pair, pair + 1)
            return [
                Step(source.term(term, self._tile.batch), *place)
                for source, term, place in zip(self._sources, terms, places, strict=True)
            ]

        return next_step

    def accumulate(self, accumulators: Any, multiply: Callable[[Any], None]) -> Any:
        """The tile's totals. `multiply(n)` sets `accumulators` to the sum of its next n steps."""
        if self._is_bf16x3:
            return bf16x3.accumulate(accumulators, self._steps_per_pair, self._tile_k, multiply)
        multiply(self.steps)
        return accumulators

    @property
    def _chunks(self) -> Any:
        return steps(narrow(self._gemm.sizes.k), self._tile_k)

    def _count_positions(self) -> Any:
        return self._chunks * self._gemm.taps

    def _locate(self, position: Any) -> list[tuple[Any, Any]]:
        """Each operand's tap and k."""
        tap, chunk = unravel(position, self._gemm.taps)
        return [(tap, chunk * self._tile_k)] * 2


class KLoopOfRuns(KLoop):
    """Of a wgrad that reads NCHW images in place: the pixels of one sample, then of the next."""

    def __init__(self, chunks_of_run: FastDivmod, *loop: Any) -> None:
        self._chunks_of_run = chunks_of_run
        super().__init__(*loop)

    def _count_positions(self) -> Any:
        return self._chunks_of_run.divisor * narrow(self._gemm.a.sizes.tap)

    def _locate(self, position: Any) -> list[tuple[Any, Any]]:
        chunk, sample = fast_unravel(position, self._chunks_of_run)
        in_runs, in_all = (sample, chunk * self._tile_k), (0, position * self._tile_k)
        return [in_runs if each.operand.has_runs else in_all for each in self._sources]


class KLoopOfPhase(KLoop):
    """Of a strided dgrad: only the taps of the tile's phase.

    A phase that has none takes one step past k, which zeroes the accumulators.
    """

    def __init__(
        self, gemm: ImplicitGemm, sources: Sequence[Source], tile: Tile, tile_k: int, splits: Any
    ) -> None:
        assert tile.phase
        self._down, self._across = map(_PhaseTaps.of, gemm.im2col.traversals, tile.phase)
        self._taps = variable(self._down.count * self._across.count)
        super().__init__(gemm, sources, tile, tile_k, splits)

    def _count_positions(self) -> Any:
        return T.max(self._chunks * self._taps, 1)

    def _locate(self, position: Any) -> list[tuple[Any, Any]]:
        down, across = self._down, self._across
        x, y, chunk = fast_unravel(position, across.divisor, down.divisor)
        tap = variable(down.tap(y) * across.taps + across.tap(x))
        return [(tap, variable(T.Select(self._taps > 0, chunk, self._chunks) * self._tile_k))] * 2


class _PhaseTaps(NamedTuple):
    """Along one axis."""

    first: Any
    count: Any
    divisor: FastDivmod  # the count, or 1 for none
    step: int
    taps: int  # of all phases

    @staticmethod
    def of(traversal: Traversal, phase: Any) -> "_PhaseTaps":
        phases = traversal.phases
        first = _choose(phase, [each.start if each else 0 for each in phases])
        count = _choose(phase, [len(each) for each in phases])
        divisors = (FastDivmod.of(max(len(each), 1)) for each in phases)
        divisor, multiplier, shift = zip(*divisors, strict=True)
        own = _choose(phase, divisor), _choose(phase, multiplier, "uint32"), _choose(phase, shift)
        return _PhaseTaps(first, count, FastDivmod(*own), phases[0].step, traversal.window.taps)

    def tap(self, index: Any) -> Any:
        return self.first + index * self.step


def _choose(index: Any, table: Sequence[int], dtype: str = "int32") -> Any:
    chosen = T.IntImm(dtype, table[0])
    for position, entry in enumerate(table):
        if entry != table[0]:
            chosen = T.Select(index == position, T.IntImm(dtype, entry), chosen)
    return variable(chosen)
