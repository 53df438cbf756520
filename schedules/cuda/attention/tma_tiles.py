"""How TMA brings attention's operands to wgmma, and takes its result away."""

from collections.abc import Callable
from typing import Any, Protocol

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.hopper import SharedLayout
from tvmops.schedules.cuda.attention.hopper_backward import BackwardLayout
from tvmops.schedules.cuda.attention.kernel import AttentionKernel, Rows
from tvmops.schedules.cuda.attention.layout import FRAGMENT, LINE_BYTES
from tvmops.schedules.cuda.attention.shared_tile import Thread
from tvmops.schedules.cuda.attention.warp_gemm import Accumulators
from tvmops.schedules.cuda.gemm.tensor_maps import TensorMap
from tvmops.schedules.cuda.gemm.tma_tiles import TmaSubtiles
from tvmops.schedules.cuda.gemm.variant import LINE, VECTOR
from tvmops.schedules.cuda.primitives import ptx, warpgroup
from tvmops.schedules.cuda.primitives.pipeline import Pipeline

Head = tuple[Any, Any]  # with its batch first
#: From where a wgmma's slice of k begins to its descriptor or its registers.
Slices = Callable[[int], list[Any]]


class Heads(TensorMap):
    """An operand's view. Each head is a matrix of its own, so a box never reaches into the next."""

    def __init__(self, kernel: AttentionKernel, operand: str, box_rows: int) -> None:
        super().__init__(operand, rounds=False)
        view, sizes = kernel.problem.view(operand), list(kernel.problem.shape(operand))
        strides, box = list(view.strides[::-1]), [LINE, box_rows, 1, 1]
        self._describe(kernel.array(operand), sizes[::-1], strides, box, view.offset)
        self.box_bytes = box_rows * LINE_BYTES

    def load(self, address: Any, barrier: Any, head: Head, top: Any, left: int) -> None:
        self._load("", address, [left, top, *head[::-1]], barrier, mask=None)

    def store(self, address: Any, head: Head, top: Any, left: Any, /) -> None:
        self._store(address, [left, top, *head[::-1]])


class _Loadable(Protocol):
    box_bytes: int

    def load(self, address: Any, barrier: Any, head: Head, top: Any, left: int) -> None: ...


class StagedTiles:
    """One operand's stages. A tile is a box of all its rows for each line of its width."""

    def __init__(
        self, layout: SharedLayout | BackwardLayout, operand: str, source: _Loadable, shared: Any
    ) -> None:
        self._source, self._shared, self._offset = source, shared, layout.offset(operand)
        self._rows, self._columns = layout.rows(operand), layout.columns(operand)
        self._size = self._rows * self._columns
        #: What one load brings.
        self.nbytes = self._columns // LINE * source.box_bytes

    def address(self, stage: Any, within: Any = 0) -> Any:
        return self._shared.ptr_to([self._offset + stage * self._size + within])

    def load(self, pipeline: Pipeline, head: Head, top: Any) -> None:
        for left in range(0, self._columns, LINE):
            address = self.address(pipeline.stage, left * self._rows)
            self._source.load(address, pipeline.full, head, top, left)

    def place(self, stage: Any, k_major: bool, top: Any = 0) -> Any:
        """From row `top` on. If it is `k_major`, k runs along the rows, and otherwise down them."""
        between_boxes = 1 if k_major else self._rows * LINE // VECTOR
        return warpgroup.tile_place(self.address(stage, top * LINE), between_boxes)

    def slices(self, place: Any, k_major: bool) -> Slices:
        def describe(k: int) -> list[Any]:
            within = k % LINE
            step = (k - within) * self._rows + within if k_major else k * LINE
            return [warpgroup.descriptor(place + T.int32(step // VECTOR))]

        return describe

    def describer(self, stage: Any, k_major: bool, top: Any = 0) -> Slices:
        return self.slices(self.place(stage, k_major, top), k_major)

    def load_fragment(self, words: list[Any], thread: Thread, k: int) -> None:
        """Of the warp's rows in the first stage, as an A operand."""
        lane, within = thread.lane, k % LINE
        in_warp = ptx.swizzled(lane & 15, within + (lane >> 4) * 8, LINE)
        address = self.address(0, (k - within) * self._rows + thread.top * LINE + in_warp)
        ptx.run("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *words, address)


class TilePipeline:
    """One operand of the forward pass, with barriers of its own."""

    def __init__(self, layout: SharedLayout, operand: str, heads: Heads, shared: Any) -> None:
        self._tiles, self._k_major = StagedTiles(layout, operand, heads, shared), operand != "v"
        barriers = layout.offset(f"{operand}_barriers")
        self.pipeline = Pipeline(shared, barriers, layout.stages(operand), cluster=1)

    def load(self, head: Head, top: Any) -> None:
        self.pipeline.begin_filling(self._tiles.nbytes)
        self._tiles.load(self.pipeline, head, top)
        self.pipeline.advance()

    def acquire(self, top: Any = 0) -> Any:
        """Waits for the next tile. Returns its place, from row `top` on."""
        self.pipeline.wait_until_full()
        place = self._tiles.place(self.pipeline.stage, self._k_major, top)
        self.pipeline.advance()
        return place

    def slices(self, place: Any) -> Slices:
        return self._tiles.slices(place, self._k_major)

    def release(self, lane: Any) -> None:
        """Each warp does, once its wgmmas have finished with the tile that it last acquired."""
        self.pipeline.release_previous(lane)


def write_result(
    subtiles: TmaSubtiles, result: Accumulators, dtype: str, rows: Rows, thread: Thread
) -> None:
    """A line of the warp's rows at a time. TMA drops what lies outside the head."""
    lane = thread.lane
    for left in range(0, result.shape[1], LINE):
        subtile = subtiles.next()
        for column in range(0, LINE, FRAGMENT):
            at = subtile + ptx.swizzled(lane & 15, column + (lane >> 4) * 8, LINE)
            operands = subtiles.shared.ptr_to([at]), *result.packed(0, left + column, dtype)
            ptx.run("stmatrix.sync.aligned.m8n8.x4.shared.b16", *operands)
        subtiles.send(subtile, (rows.batch, rows.head), rows.first + thread.top, left)
