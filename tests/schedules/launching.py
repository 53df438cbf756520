"""Running a kernel on arrays of the test's own choice."""

import numpy as np

from tvmops.tuning.memory import open_memory

_GUARD_BYTES = 1 << 12
_POISON = 0xFF  # a NaN in every dtype


def run(launch, where, inputs, over=None):
    """The outputs, from inputs by name. The first is written over the input named `over`."""
    memory = open_memory(where)

    def allocate(operand):
        size = operand.nbytes + 2 * _GUARD_BYTES
        start = memory.allocate(size)
        memory.fill(start, size, _POISON)
        return start + _GUARD_BYTES

    try:
        addresses = {each.name: allocate(each) for each in launch.inputs}
        for each in launch.inputs:
            values = np.ascontiguousarray(inputs[each.name], each.dtype)
            assert values.size == each.size, each
            memory.copy(addresses[each.name], values.ctypes.data, each.nbytes)
        written = [addresses[over] if over else allocate(launch.outputs[0])]
        written += [allocate(each) if each.size else 0 for each in launch.extras]
        launch([*addresses.values(), *written], memory.stream)
        outputs = [np.empty(each.shape, each.dtype) for each in launch.outputs]
        for array, address in zip(outputs, written, strict=False):
            memory.copy(array.ctypes.data, address, array.nbytes)
        return outputs
    finally:
        memory.free_all()
