"""A GPU thread's vectors of an array, in registers and in the array's own dtype."""

import itertools
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.script import consecutive, divide, remainder, store, variable, widen


class RegisterFragment:
    def __init__(self, dtype: Any, steps: int, size: int) -> None:
        self._dtype, self._size = dtype, size
        self._registers = T.alloc_buffer((steps * size,), dtype, scope="local", align=16)
        self._step_words = size * self._registers.dtype.itemsize // 4
        shape, data = (steps * self._step_words,), self._registers.data
        if self._step_words:
            self._words = T.decl_buffer(shape, "uint32", data=data, scope="local")

    def __getitem__(self, step: Any) -> list[Any]:
        return [self._registers[step * self._size + lane] for lane in range(self._size)]

    def widened(self, step: Any) -> list[Any]:
        """In float32. CUDA's own conversion would keep each bfloat16 in a register of its own."""
        if self._dtype != "bfloat16" or self._size == 1:
            return [widen(each) for each in self[step]]
        pairs = [(word << T.uint32(16), word & T.uint32(0xFFFF0000)) for word in self.words(step)]
        return [T.reinterpret("float32", bits) for pair in pairs for bits in pair]

    def disguise(self, step: Any, zero: Any) -> None:
        """Add a zero that the compiler cannot see.

        It must then widen halves again, where it would have kept them in twice the registers.
        """
        if self._dtype != "float32":
            self._set(step, [word + zero for word in self.words(step)])

    def fill(self, step: Any, value: Callable[[int], Any]) -> None:
        for lane in range(self._size):
            store(self._registers, step * self._size + lane, value(lane))

    def clear(self, step: Any) -> None:
        if self._step_words:
            self._set(step, [T.uint32(0)] * self._step_words)
        else:
            self.fill(step, lambda lane: 0.0)

    def load(self, step: Any, buffer: Any, vector: Any) -> None:
        """`vector` counts whole vectors, which is how TVM knows that the access is aligned."""
        pieces = max(1, self._step_words // 4)  # an access has at most 16 bytes
        for piece in range(pieces):
            own, theirs = (self._index(each * pieces + piece, pieces) for each in (step, vector))
            T.buffer_store(self._registers, buffer[theirs], [own])

    def store(self, step: Any, buffer: Any, vector: Any) -> None:
        T.buffer_store(buffer, self._registers[self._index(step)], [self._index(vector)])

    def gather(self, step: Any, buffer: Any, start: Any) -> None:
        """Load from any element on, one at a time."""
        self.fill(step, lambda lane: buffer[start + lane])

    def load_between(self, buffer: Any, start: Any) -> Callable[[Any], None]:
        """Fetch the two vectors that hold the elements from `start` on.

        Returns a function that shifts those elements into a step.
        """
        both, size = RegisterFragment(self._dtype, 2, self._size), self._size
        both.load(0, buffer, divide(start, size))
        both.load(1, buffer, divide(start + size - 1, size))

        def shift(step: Any) -> None:
            offset = variable(T.Cast("uint32", remainder(start, size) * (16 // size)))  # in bytes
            words = both.words(0) + both.words(1)
            for distance in (2, 1):
                moves = (offset & T.uint32(4 * distance)) != 0
                words = [
                    variable(T.Select(moves, b, a))
                    for a, b in zip(words, words[distance:], strict=False)
                ]
            bits = (offset & T.uint32(2)) * T.uint32(8)
            self._set(step, [_funnel(*pair, bits) for pair in itertools.pairwise(words)])

        return shift

    def words(self, step: Any) -> list[Any]:
        return [self._words[step * self._step_words + i] for i in range(self._step_words)]

    def _set(self, step: Any, words: list[Any]) -> None:
        for i, word in enumerate(words):
            T.buffer_store(self._words, word, [step * self._step_words + i])

    def _index(self, vector: Any, pieces: int = 1) -> Any:
        size = self._size // pieces
        return consecutive(vector * size, size)


def _funnel(low: Any, high: Any, bits: Any) -> Any:
    return T.call_pure_extern("uint32", "__funnelshift_r", low, high, bits)
