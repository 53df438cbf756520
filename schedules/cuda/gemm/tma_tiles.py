"""The tiles of shared memory that TMA fills and empties, and that wgmma or ldmatrix reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm import tensor_maps
from tvmops.schedules.cuda.gemm.hopper import STORE_SUBTILES, TILE_K
from tvmops.schedules.cuda.gemm.k_loop import Step
from tvmops.schedules.cuda.gemm.source import Source
from tvmops.schedules.cuda.gemm.subtiles import BAND
from tvmops.schedules.cuda.gemm.variant import LINE
from tvmops.schedules.cuda.gemm.warp_mma import LoadFragment
from tvmops.schedules.cuda.primitives import ptx, warpgroup
from tvmops.schedules.cuda.primitives.pipeline import Pipeline
from tvmops.schedules.script import assign, divide, remainder, unravel, variable, when


class OperandTiles:
    """One operand's stages, each `extent` (along m or n) by a cache line's worth of k.

    With k along its rows a tile is one box; otherwise it is a box for every line of its extent.
    Each of the blocks that share the tile loads a slice of every box for all of them.
    The stages follow each other, unless they are `pitch` apart.
    """

    def __init__(
        self, source: Source, offset: int, extent: int, sharers: int, pitch: int | None = None
    ) -> None:
        self._offset, self.extent, self._sharers = offset, extent, sharers
        self.dtype, self.halves = str(source.array.dtype), source.item_bytes // 2
        self.k_major, self.size = source.operand.k_major, extent * TILE_K
        self._line, self._pitch = LINE // self.halves, pitch or self.size
        self._box_rows = (extent if self.k_major else self._line) // sharers
        self.tensor_map = tensor_maps.of_operand(source, self._box_rows)

    def loader(
        self, pipeline: Pipeline, start: Any, sharer: Any, mask: Any
    ) -> Callable[[Step], None]:
        """A function that fills the pipeline's stage, of the tile at `start` along m or n."""
        row = sharer * self._box_rows
        shifts = [row] if self.k_major else range(0, self.extent, self._line)
        boxes = [self.tensor_map.loader(start + shift) for shift in shifts]

        def load(step: Step) -> None:
            own = step if self.k_major else step._replace(k=step.k + row)
            for box, load_box in enumerate(boxes):
                at = self._offset + pipeline.stage * self._pitch + (box * self._line + row) * LINE
                load_box(
                    pipeline.shared.ptr_to([at]),
                    pipeline.full,
                    mask if self._sharers > 1 else None,
                    own,
                )

        return load

    def offset_of(self, place: Any, k: Any) -> Any:
        """Of an element in the first stage of a tile that is not k-major."""
        column, box = unravel(place, self._line)
        return self._offset + ptx.swizzled(box * self._line + k, column * self.halves, LINE)

    def describer(self, shared: Any, start: Any) -> Callable[[Any, Any, Any], Any]:
        """A function from a stage, a further start and k to wgmma's descriptor of that place."""
        between_boxes = 1 if self.k_major else 8 * TILE_K
        first = warpgroup.tile_place(shared.ptr_to([self._offset + start * TILE_K]), between_boxes)

        def describe(stage: Any, further: Any, k: Any) -> Any:
            along_k = k // 8 if self.k_major else k * 8
            place = first + stage * (self._pitch // 8) + further * (TILE_K // 8) + along_k
            return warpgroup.descriptor(place)

        return describe

    def fragment_loader(
        self, shared: Any, stage: Any, start: Any, lane: Any, is_k_first: bool
    ) -> LoadFragment:
        """ldmatrix of two by two matrices, for a warp whose share of the tile begins at `start`.

        Unless the tile is k-major, that share must be a box or an aligned power-of-two part of one.
        """
        # Each eight lanes name the rows of one matrix.
        low, high, own = remainder(divide(lane, 8), 2) * 8, divide(lane, 16) * 8, remainder(lane, 8)
        place, deeper = (start + high, low) if is_k_first else (start + low, high)
        if self.k_major:
            at = self._offset + ptx.swizzled(place + own, deeper, LINE)
        else:
            at = self.offset_of(place, deeper + own)
        first = variable(T.cuda.cvta_generic_to_shared(shared.ptr_to([at])))
        ldmatrix = f"ldmatrix.sync.aligned.m8n8.x4{'' if self.k_major else '.trans'}.shared.b16"

        def load(words: list[Any], further: Any, k: int) -> None:
            # Under the swizzle a move along a row is an XOR, and one of 16 rows is a constant.
            rows, columns = (further, k) if self.k_major else (k, further)
            in_stage = first + T.Cast("uint32", stage * (2 * self._pitch))
            address = (in_stage ^ T.Cast("uint32", 2 * columns)) + T.Cast("uint32", 2 * LINE * rows)
            ptx.run(ldmatrix, *words, variable(address))

        return load


class _Storable(Protocol):
    def store(self, address: Any, batch: Any, top: Any, left: Any, /) -> None: ...


@dataclass
class TmaSubtiles:
    """TMA stores one subtile while the warp fills the other."""

    shared: Any
    start: Any
    width: int
    results: _Storable
    lane: Any

    def __post_init__(self) -> None:
        self._turn = variable(T.int32(0))

    def next(self) -> Any:
        self.wait(unsent=STORE_SUBTILES - 1)
        T.evaluate(T.cuda.warp_sync())
        assign(self._turn, (self._turn + 1) % STORE_SUBTILES)
        return variable(self.start + self._turn * (BAND * self.width))

    def send(self, subtile: Any, batch: Any, top: Any, left: Any) -> None:
        ptx.run("fence.proxy.async.shared::cta")
        T.evaluate(T.cuda.warp_sync())
        with when(self.lane == 0):
            self.results.store(self.shared.ptr_to([subtile]), batch, top, left)
            ptx.run("cp.async.bulk.commit_group")

    def wait(self, unsent: int) -> None:
        with when(self.lane == 0):
            ptx.run("cp.async.bulk.wait_group.read", unsent)
