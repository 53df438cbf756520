"""For kernels that issue wgmmas: descriptors of shared memory, and pinned registers."""

from typing import Any

from tvm.tirx.script import builder as T

from tvmops.schedules.script import variable

#: A descriptor's upper word: the 128-byte swizzle, and 1024 bytes between groups of eight rows.
_SWIZZLED_ROWS = 1 << 62 | 1024 // 16 << 32

# TVM's own T.cuda.wgmma.noop_barrier raises an AttributeError in this release.
_PIN = '__forceinline__ __device__ void {}({}& r) {{ asm volatile("" : "+{}"(r) :: "memory"); }}'
_PINS = {"float32": ("pin", "float", "f"), "uint32": ("pin_word", "unsigned", "r")}


def tile_place(pointer: Any, between_boxes: int) -> Any:
    """A descriptor's lower word. It and the distance count 16 bytes, as does a step added to it.

    Only a tile that is not k-major uses the distance, which is from one line of m or n to the next.
    """
    address = T.cuda.cvta_generic_to_shared(pointer)
    return variable(T.Cast("int32", address >> 4 & 0x3FFF) + (between_boxes << 16))


def descriptor(place: Any) -> Any:
    return T.uint64(_SWIZZLED_ROWS) | T.Cast("uint64", variable(T.Cast("uint32", place)))


def pin(registers: Any) -> None:
    """Keep the compiler from moving this array's uses across an asynchronous wgmma."""
    words = _PINS[str(registers.dtype)]
    with T.unroll(registers.shape[0]) as i:
        T.evaluate(T.cuda.func_call(words[0], registers[i], source_code=_PIN.format(*words)))
