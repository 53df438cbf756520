"""Arrays as TMA sees them. Making one describes the array, on the host.

A box is a cache line wide and swizzled. TMA reads zeros past an edge and writes nothing there. It
rounds float32 to TF32 on the way in.
"""

from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.cuda.gemm.destination import Destination
from tvmops.schedules.cuda.gemm.k_loop import Step
from tvmops.schedules.cuda.gemm.source import Source
from tvmops.schedules.cuda.gemm.subtiles import BAND
from tvmops.schedules.cuda.primitives import ptx
from tvmops.schedules.script import narrow, unravel

#: Starts the copy of one box to an address, and tells a barrier. It may take a multicast mask.
LoadBox = Callable[..., None]

_LOAD = "cp.async.bulk.tensor.4d.shared::{}.global{}.mbarrier::complete_tx::bytes{}"
_STORE = "cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group"
_TFLOAT32 = 11  # of CUtensorMapDataType


class TensorMap:
    #: Whose shared memory a load names: the "cluster"'s, or the "cta"'s.
    scope = "cluster"

    def __init__(self, name: str, rounds: bool) -> None:
        self._rounds = rounds  # float32 to TF32
        self._map = T.Var(f"{name}_map", T.handle("tensormap").ty)
        T.Bind(T.tvm_stack_alloca("tensormap", 1), var=self._map)

    def prefetch(self) -> None:
        ptx.run("prefetch.tensormap", T.address_of(self._map))

    def _describe(
        self, array: Any, sizes: list[Any], strides: list[Any], box: list[int], offset: Any = None
    ) -> None:
        """The axes run from the contiguous one outwards."""
        item_bytes = int(array.dtype.itemsize)
        byte_strides = [T.int64(item_bytes) * stride for stride in strides]
        data = (
            array.data
            if offset is None
            else T.handle_add_byte_offset(array.data, offset * item_bytes)
        )
        tensor = str(array.dtype), 4, data, *sizes, *byte_strides
        options = 0, 3, 2, 0  # no interleave, swizzle, 128-byte L2 fetches, zero fill
        rounding = [_TFLOAT32] if self._rounds else []
        encode = "runtime.cuTensorMapEncodeTiled"
        T.evaluate(T.call_packed(encode, self._map, *tensor, *box, 1, 1, 1, 1, *options, *rounding))

    def _load(self, mode: str, address: Any, place: list[Any], *rest: Any, mask: Any) -> None:
        masks = [] if mask is None else [T.Cast("uint16", mask)]
        instruction = _LOAD.format(self.scope, mode, ".multicast::cluster" if masks else "")
        ptx.run(instruction, address, T.address_of(self._map), *place, *rest, *masks)

    def _store(self, address: Any, place: list[Any]) -> None:
        ptx.run(_STORE, T.address_of(self._map), *place, address)


class Matrices(TensorMap):
    def __init__(self, source: Source, box_rows: int) -> None:
        super().__init__(source.operand.name, rounds=source.item_bytes == 4)
        self._k_major, sizes = source.operand.k_major, source.operand.sizes
        all_sizes = [sizes.column, sizes.tap, sizes.row, source.terms * sizes.batch]
        strides = list(source.operand.strides[2::-1])
        self._describe(source.array, all_sizes, strides, [8 * source.vector, 1, box_rows, 1])

    def loader(self, start: Any) -> LoadBox:
        """For boxes from `start` on, along m or n."""

        def load(address: Any, barrier: Any, mask: Any, step: Step) -> None:
            column, row = (step.k, start) if self._k_major else (start, step.k)
            self._load("", address, [column, step.tap, row, step.batch], barrier, mask=mask)

        return load


class _Images(TensorMap):
    """A box has one tap of consecutive windows, which TMA follows over rows and samples."""

    def __init__(self, source: Source, box_rows: int, channels: Any, samples: Any) -> None:
        super().__init__(source.operand.name, rounds=source.item_bytes == 4)
        self._source, (down, across) = source, source.operand.traversals
        sizes = channels, across.size, down.size, samples, source.operand.strides.tap
        sizes = tuple(T.int64(each) if isinstance(each, int) else each for each in sizes)
        windows = [narrow(n) for each in (across, down) for n in (*each.corners, each.stride)]
        describe = "tvmops_describe_im2col" + ("_tf32" if self._rounds else "")
        arguments = self._map, source.array.data, *sizes, box_rows, *windows
        status = T.call_extern("int32", describe, *arguments)
        with T.Assert(status == 0, "the driver refused the images' tensor map"):
            pass


class Im2col(_Images):
    """Its channels run along k. Groups and terms are more samples."""

    def __init__(self, source: Source, box_rows: int) -> None:
        batch, samples, _, channels = source.operand.sizes
        super().__init__(source, box_rows, channels, source.terms * batch * samples)

    def loader(self, start: Any) -> LoadBox:
        operand, (down, across) = self._source.operand, self._source.operand.traversals
        column, row, sample = unravel(start, narrow(across.windows), narrow(down.windows))

        def load(address: Any, barrier: Any, mask: Any, step: Step) -> None:
            image = step.batch * narrow(operand.sizes.row) + sample
            place = [step.k, across.origin(column), down.origin(row), image]
            taps = zip(unravel(step.tap, across.window.taps), (across, down), strict=True)
            shifts = [T.Cast("uint16", each.shift(tap)) for tap, each in taps]
            self._load(".im2col", address, place, barrier, *shifts, mask=mask)

        return load


class TransposedIm2col(_Images):
    """A wgrad's, whose windows run along k. Groups and terms are more channels."""

    def __init__(self, source: Source, box_rows: int) -> None:
        batch, samples, _, channels = source.operand.sizes
        others = (source.terms * batch - 1) * source.operand.strides.batch
        super().__init__(source, box_rows, others + channels, samples)

    def loader(self, start: Any) -> LoadBox:
        im2col = self._source.wgrad_im2col
        assert im2col
        channel, *tap = im2col.column(start)
        shifts = [T.Cast("uint16", shift) for shift in tap]

        def load(address: Any, barrier: Any, mask: Any, step: Step) -> None:
            first = narrow(step.batch * self._source.operand.strides.batch + channel)
            place = [first, *im2col.origin(step.k)]
            self._load(".im2col", address, place, barrier, *shifts, mask=mask)

        return load


def of_operand(source: Source, box_rows: int) -> Matrices | Im2col | TransposedIm2col:
    if not source.operand.images:
        return Matrices(source, box_rows)
    return (Im2col if source.operand.k_major else TransposedIm2col)(source, box_rows)


class Results(TensorMap):
    def __init__(self, destination: Destination, batch: Any) -> None:
        super().__init__("y", rounds=False)
        self._result = result = destination.result
        runs = T.truncdiv(destination.columns, result.run)
        run_stride = batch * result.batch_stride if result.run_stride is None else result.run_stride
        sizes = [result.run, destination.rows, batch, runs]
        strides = [result.row_stride, result.batch_stride, run_stride]
        self._describe(destination.array, sizes, strides, [8 * destination.widest, BAND, 1, 1])

    def store(self, address: Any, batch: Any, top: Any, left: Any) -> None:
        has_runs = self._result.run_stride is not None
        within, run = unravel(left, narrow(self._result.run)) if has_runs else (left, 0)
        self._store(address, [within, top, batch, run])
