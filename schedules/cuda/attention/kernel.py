"""An attention function's arguments, and which rows of them each block of a kernel takes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm.tirx.script import builder as T

from tvmops.device import Device
from tvmops.ir.attention import AttentionSizes, View
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules import script
from tvmops.schedules.attention_operands import AttentionOperands
from tvmops.schedules.cuda.attention.layout import DKV, VECTOR_BYTES, Layout, Variant, workspaces
from tvmops.schedules.cuda.primitives.fast_divmod import FastDivmod, fast_unravel
from tvmops.schedules.cuda.primitives.launch import Launcher
from tvmops.schedules.script import narrow, remainder, steps, unravel, variable

#: Blocks that are sorted by their work. The heads that so many read stay in L2 together.
_SORTED_BLOCKS = 512

Place = tuple[Any, Any, Any]  # the batch, the head, and the query or the key
#: A block's tile and its stack, which is a split of a key head. The host prepares its divisions.
_TileScheduler = Callable[[Any], list[Any]]


class Rows(NamedTuple):
    """Those of a tile, which begins at `first` of a head's `count`.

    With a `group`, the head is a key head, and the heads that share it take turns in its rows.
    """

    batch: Any
    head: Any
    first: Any
    count: Any
    group: FastDivmod | None = None

    def has(self, row: Any, down: int = 0) -> Any:
        """Whether the one `down` from a thread's own exists, which so needs no register."""
        return row < variable(self.count - self.first - down)

    def place(self, row: Any) -> Place:
        if self.group is None:
            return self.batch, self.head, self.first + row
        member, query = fast_unravel(self.first + row, self.group)
        return self.batch, self.head * self.group.divisor + member, query

    def nearest(self, row: Any) -> Place:
        """Rows past the end repeat the last."""
        return self.place(variable(T.min(row, self.count - self.first - 1)))


class Work(NamedTuple):
    """Of one block."""

    rows: Rows  # the resident ones
    split: Any


class AttentionKernel(AttentionOperands):
    """Offsets have 64 bits. Sizes and the numbers of rows and blocks have 32."""

    def __init__(self, variant: Variant, split: int, device: Device) -> None:
        self.device, self.split = device, split
        self.launcher = Launcher.for_function(device.capability)
        problem = variant.problem.symbolic(script.symbol)
        scratch = workspaces(problem, split)
        super().__init__(problem, scratch, VECTOR_BYTES)
        self._views = dict(zip(problem.operands, problem.views, strict=True))
        self._views |= {each.name: _view_of(each) for each in scratch}
        self.sizes = AttentionSizes(*map(narrow, problem.sizes))
        self._is_grouped = variant.is_grouped
        self.group = narrow(self.group) if variant.is_grouped else 1

    def pdl_launch(self, *shape: Any) -> contextlib.AbstractContextManager[tuple[Any, Any]]:
        """Two kernels must not share a `FastDivmod`, so each gets its own `by_group`."""
        self.by_group = FastDivmod.of(self.group) if self._is_grouped else None
        return self.launcher.pdl_launch(*shape)

    def array(self, operand: str) -> Any:
        return self.arrays[self._views[operand].array]

    def start(self, operand: str, batch: Any, head: Any, row: Any) -> Any:
        """The splits of a workspace follow each other as further batches."""
        return variable(self._views[operand].start(*map(_widened, (batch, head, row))))

    def start_below(self, operand: str, rows: Rows, row: Any, down: int) -> Any:
        """Of the row `down` from a thread's own."""
        if rows.group:
            return self.start(operand, *rows.place(row + down))
        return self.start(operand, *rows.place(row)) + down * self._views[operand].row

    def seen_keys(self, rows: Rows, row: Any) -> Any:
        """How many the query in this row sees."""
        if not self.problem.causal:
            return self.sizes.keys
        return variable(T.min(self.sizes.keys, rows.nearest(row)[2] + 1))

    def tile_scheduler(self, tiles: Any, stacks: Any) -> _TileScheduler:
        return _last_tiles_first(tiles, stacks) if self.problem.causal else _in_order(tiles)

    @contextlib.contextmanager
    def launch(self, layout: Layout) -> Iterator[tuple[Work, Any]]:
        """Yields the block's work and the thread's index."""
        sizes, tiling, has_keys = self.sizes, layout.tiling, layout.roles == DKV
        count = sizes.keys if has_keys else sizes.queries * self.group
        tiles, stacks = steps(count, tiling.tile_m), sizes.batch * sizes.key_heads * self.split
        schedule = self.tile_scheduler(tiles, stacks)
        key_heads = FastDivmod.of(sizes.key_heads)
        shape = tiling.threads, 1, layout.resident_blocks(self.device), layout.shared_bytes
        with self.pdl_launch(stacks * tiles, *shape) as (block, thread):
            tile, stack = schedule(block)
            if has_keys and self.problem.causal:  # the first keys are seen by the most queries
                tile = tiles - 1 - tile
            split, stack = unravel(stack, self.split)
            head, batch = fast_unravel(stack, key_heads)
            first = variable(tile * tiling.tile_m)
            self.launcher.wait_for_grid_dependency()
            rows = Rows(batch, head, first, count, None if has_keys else self.by_group)
            yield Work(rows, split), thread


def _in_order(tiles: Any) -> _TileScheduler:
    by_tiles = FastDivmod.of(tiles)
    return lambda block: fast_unravel(block, by_tiles)


def _last_tiles_first(tiles: Any, stacks: Any) -> _TileScheduler:
    """Within each section of the stacks, so that the lightest blocks end the kernel."""
    size = steps(_SORTED_BLOCKS, tiles)
    by_section, whole, rest = map(
        FastDivmod.of, (size * tiles, size, remainder(stacks - 1, size) + 1)
    )

    def schedule(block: Any) -> list[Any]:
        within, section = fast_unravel(variable(stacks * tiles - 1 - block), by_section)
        is_whole = (section + 1) * size < stacks
        own = FastDivmod(*(T.Select(is_whole, *pair) for pair in zip(whole, rest, strict=True)))
        stack, tile = fast_unravel(within, own)
        return [tile, variable(section * size + stack)]

    return schedule


def _view_of(workspace: TensorSpec) -> View:
    *_, heads, queries, width = workspace.shape
    return View(workspace.name, workspace.size, 0, heads * queries * width, queries * width, width)


def _widened(index: Any) -> Any:
    """Without a sign, which would lengthen the multiplication."""
    return index if isinstance(index, int) else T.Cast("int64", variable(T.Cast("uint32", index)))
