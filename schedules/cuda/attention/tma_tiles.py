"""How TMA brings attention's operands to wgmma, and takes its result away."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.attention.hopper import SharedLayout
from tvmops.schedules.cuda.attention.kernel import AttentionKernel
from tvmops.schedules.cuda.gemm.tensor_maps import TensorMap
from tvmops.schedules.cuda.gemm.variant import LINE, VECTOR
from tvmops.schedules.cuda.primitives import warpgroup
from tvmops.schedules.cuda.primitives.pipeline import Pipeline

Head = tuple[Any, Any]  # with its batch first


class Heads(TensorMap):
    """An operand's view. Each head is a matrix of its own, so a box never reaches into the next."""

    def __init__(self, kernel: AttentionKernel, operand: str, box_rows: int) -> None:
        super().__init__(operand, rounds=False)
        view, sizes = kernel.problem.view(operand), list(kernel.problem.shape(operand))
        strides, box = list(view.strides[::-1]), [LINE, box_rows, 1, 1]
        self._describe(kernel.array(operand), sizes[::-1], strides, box, view.offset)

    def load(self, address: Any, barrier: Any, head: Head, top: Any, left: int) -> None:
        self._load("", address, [left, top, *head[::-1]], barrier, mask=None)

    def store(self, address: Any, head: Head, top: Any, left: Any, /) -> None:
        self._store(address, [left, top, *head[::-1]])


class TilePipeline:
    """One operand's stages. A tile is a box of all its rows for each line of its width."""

    def __init__(self, layout: SharedLayout, operand: str, heads: Heads, shared: Any) -> None:
        self._heads, self._shared, self._offset = heads, shared, layout.offset(operand)
        self._rows, self._columns = layout.rows(operand), layout.columns(operand)
        self._size, self._k_major = self._rows * self._columns, operand != "v"
        barriers = layout.offset(f"{operand}_barriers")
        self.pipeline = Pipeline(shared, barriers, layout.stages(operand), cluster=1)

    def load(self, head: Head, top: Any) -> None:
        pipeline = self.pipeline
        pipeline.begin_filling(2 * self._size)
        for left in range(0, self._columns, LINE):
            at = self._offset + pipeline.stage * self._size + left * self._rows
            self._heads.load(self._shared.ptr_to([at]), pipeline.full, head, top, left)
        pipeline.advance()

    def acquire(self, top: Any = 0) -> Any:
        """Waits for the next tile. Returns its place, from row `top` on."""
        self.pipeline.wait_until_full()
        at = self._offset + self.pipeline.stage * self._size + top * LINE
        between_boxes = 1 if self._k_major else self._rows * LINE // VECTOR
        place = warpgroup.tile_place(self._shared.ptr_to([at]), between_boxes)
        self.pipeline.advance()
        return place

    def descriptor(self, place: Any, k: int) -> Any:
        """Of one wgmma's slice. k runs along the rows of q and k, and down those of v."""
        within = k % LINE
        step = (k - within) * self._rows + within if self._k_major else k * LINE
        return warpgroup.descriptor(place + T.int32(step // VECTOR))

    def release(self, lane: Any) -> None:
        """Each warp does, once its wgmmas have finished with the tile that it last acquired."""
        self.pipeline.release_previous(lane)
