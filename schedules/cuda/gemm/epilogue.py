"""From a warp's float32 accumulators to the result: the expression, rounding and stores.

mma.sync and wgmma spread their accumulators over a warp alike. Of each 16 rows by 8 columns, a lane
has two neighbours in row `lane / 4` and the two that are 8 rows below.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm.destination import Destination
from tvmops.schedules.cuda.gemm.subtiles import BAND, Residual, Subtiles
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.cuda.primitives.fragment import RegisterFragment
from tvmops.schedules.epilogue_inputs import EpilogueInput
from tvmops.schedules.script import divide, remainder, store, variable, when

#: A lane's two pairs of one block of 8 columns.
Pairs = list[list[Any]]

_SECTOR_BYTES = 32
_WORKING_REGISTERS = 40  # that the first subtile needs, before any accumulator is free


@dataclass
class Epilogue:
    """Of `bands` that are `pitch` rows apart. Making it starts its inputs on their way."""

    destination: Destination
    batch: Any
    top: Any
    left: Any
    bands: int
    pitch: int
    width: int
    lane: Any
    subtiles: Subtiles | None  # without them, float32 is stored straight from the accumulators
    spare_registers: int = 0  # during the main loop
    uses_stmatrix: bool = False  # for half precision, from Hopper on

    def __post_init__(self) -> None:
        self._held: dict[str, Any] = {}
        self._piece_width = self.subtiles.width if self.subtiles else self.width
        self._pieces = self.width // self._piece_width
        self._count = self.bands * self._pieces
        for tensor in self.destination.inputs:
            if not (tensor.follows_rows and tensor.follows_columns):
                self._held[tensor.name] = self._hold(tensor)
        held = sum(int(each.shape[0]) for each in self._held.values())
        spare = max(0, self.spare_registers - held - _WORKING_REGISTERS)
        room = spare // (2 * self._piece_width // self.destination.widest)
        #: The residual's subtiles that load during the main loop. A prefetch beats a single one.
        self._early = min(room, self._count) if room > 1 else 0
        self._residual = self._new_residual()
        self._fetch(self._early)
        on_its_way = self._residual.name if self._residual and self._early else None
        for tensor in self.destination.inputs:
            if tensor.is_full and tensor.name != on_its_way:
                self._prefetch(tensor)

    def write(self, accumulators: Any) -> None:
        if not self.subtiles:
            with T.unroll(self.bands) as band:
                self._store_directly(accumulators, band)
            return
        self._fetch(0 if self._early else 1)
        with T.unroll(self.bands) as band, T.unroll(self._pieces) as piece:
            self._store_through(self.subtiles, accumulators, band, piece)

    def _new_residual(self) -> Residual | None:
        y = self.destination
        alike = [each for each in y.inputs if each.is_full and each.array.dtype == y.array.dtype]
        if not alike or y.vector < y.widest or not self.subtiles:
            return None
        return Residual(alike[0], y, self.subtiles, self.lane, slots=max(1, self._early))

    def _fetch(self, count: int) -> None:
        """The residual's first subtiles."""
        if self._residual:
            for number in range(count):
                self._residual.fetch(number, *self._corner(*divmod(number, self._pieces)))

    def _corner(self, band: Any, piece: Any) -> tuple[Any, Any, Any]:
        return self.batch, self.top + band * self.pitch, self.left + piece * self._piece_width

    def _hold(self, tensor: EpilogueInput) -> Any:
        """In registers: a thread's own rows, or else its share of the warp's columns."""
        count = self.width // 32 if tensor.follows_columns else 2 * self.bands
        held = T.alloc_local((count,), "float32")
        for i in range(count):
            place = self._row(i // 2, i % 2), self.left + 32 * i + self.lane
            store(held, i, self.destination.read(tensor, self.batch, *place))
        return held

    def _prefetch(self, tensor: EpilogueInput) -> None:
        """Into L2, while the main loop runs."""
        sector = _SECTOR_BYTES // tensor.array.dtype.itemsize
        for band, first in itertools.product(range(self.bands), range(0, self.width, 2 * sector)):
            row = self.top + band * self.pitch + remainder(self.lane, BAND)
            column = self.left + first + divide(self.lane, BAND) * sector
            at = self.destination.offset_in(tensor, self.batch, row, column)
            ptx.run("prefetch.global.L2", tensor.array.ptr_to([at]))

    def _store_directly(self, accumulators: Any, band: Any) -> None:
        """Four lanes' pairs fill a sector."""
        y, size = self.destination, min(2, self.destination.vector)
        starts = [variable(y.row_start(self.batch, self._row(band, half))) for half in range(2)]
        with T.unroll(self.width // 8) as block:
            values = self._finished(accumulators, band, block, {})
            for first in range(0, 2, size):
                column = variable(self.left + self._column(block) + first)
                along = variable(y.along_row(column))
                for half, start in enumerate(starts):
                    vector = RegisterFragment("float32", 1, size)
                    vector.fill(0, values[half][first:].__getitem__)
                    with when(y.has(self._row(band, half), column)):
                        vector.store(0, y.array, divide(start + along, size))

    def _store_through(self, subtiles: Subtiles, accumulators: Any, band: Any, piece: Any) -> None:
        residual, blocks, subtile = self._residual, subtiles.width // 8, subtiles.next()
        if residual:
            self._bring_in(residual, band * self._pieces + piece, subtile)
        layout, dtype = (subtiles.width, self.destination.widest), str(self.destination.array.dtype)

        def places(block: Any) -> list[Any]:
            rows = [divide(self.lane, 4) + 8 * half for half in range(2)]
            return [subtile + ptx.swizzled(row, self._column(block), *layout) for row in rows]

        def finished(block: Any, own: list[Any]) -> Pairs:
            known = {residual.name: list(map(residual.pair, own))} if residual else {}
            return self._finished(accumulators, band, piece * blocks + block, known)

        if self.uses_stmatrix and dtype != "float32":
            with T.unroll(blocks // 2) as i:
                pairs = [pair for at in (2 * i, 2 * i + 1) for pair in finished(at, places(at))]
                row, column = remainder(self.lane, BAND), 16 * i + 8 * divide(self.lane, BAND)
                address = subtiles.shared.ptr_to([subtile + ptx.swizzled(row, column, *layout)])
                words = [_packed(pair, dtype) for pair in pairs]
                ptx.run("stmatrix.sync.aligned.m8n8.x4.shared.b16", address, *words)
        else:
            with T.unroll(blocks) as block:
                own = places(block)
                for at, pair in zip(own, finished(block, own), strict=True):
                    _store_pair(subtiles.shared, at, pair, dtype)
        subtiles.send(subtile, *self._corner(band, piece))

    def _bring_in(self, residual: Residual, number: Any, subtile: Any) -> None:
        residual.place(number, subtile)
        later, pieces = number + residual.slots, self._pieces
        with when(later < self._count):
            residual.fetch(later, *self._corner(divide(later, pieces), remainder(later, pieces)))

    def _finished(self, accumulators: Any, band: Any, block: Any, known: dict[str, Pairs]) -> Pairs:
        y, first = self.destination, band * (self.width // 2) + 4 * block
        inputs = {
            each.name: known.get(each.name) or self._read(each, band, block) for each in y.inputs
        }

        def finish(half: int, own: int) -> Any:
            at = {name: pairs[half][own] for name, pairs in inputs.items()}
            return y.finish(accumulators[first + 2 * half + own], at)

        return [[finish(half, own) for own in range(2)] for half in range(2)]

    def _read(self, tensor: EpilogueInput, band: Any, block: Any) -> Pairs:
        held = self._held.get(tensor.name)
        if held is None:
            y, left = self.destination, self.left + self._column(block)
            rows = (self._row(band, half) for half in range(2))
            return [
                [y.read(tensor, self.batch, row, left + own) for own in range(2)] for row in rows
            ]
        if not tensor.follows_columns:
            return [[held[2 * band + half]] * 2 for half in range(2)]
        holders = (self._column(block % 4) + own for own in range(2))
        shuffled = (
            T.tvm_warp_shuffle(ptx.ALL_LANES, held[block // 4], each, 32, 32) for each in holders
        )
        return [list(map(variable, shuffled))] * 2

    def _row(self, band: Any, half: int) -> Any:
        return self.top + band * self.pitch + divide(self.lane, 4) + 8 * half

    def _column(self, block: Any) -> Any:
        return 8 * block + 2 * remainder(self.lane, 4)


def _store_pair(shared: Any, at: Any, pair: list[Any], dtype: str) -> None:
    if dtype == "float32":
        both = RegisterFragment(dtype, 1, 2)
        both.fill(0, pair.__getitem__)
        both.store(0, shared, at >> 1)
    else:
        ptx.run("st.shared.b32", shared.ptr_to([at]), _packed(pair, dtype))


def _packed(pair: list[Any], dtype: str) -> Any:
    return ptx.pack_pair(variable(pair[0]), variable(pair[1]), dtype)
