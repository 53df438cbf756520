"""From a compute definition and a trace to a kernel."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import Trace
from tvm.script import tirx as T
from tvm_ffi.dataclasses import replace

from tvmops.device import Kind
from tvmops.ops import OPERATORS
from tvmops.ops.operator import Operand
from tvmops.schedules.generic import GenericCpu, GenericCuda
from tvmops.workload import Workload


def scheduled(workload: Workload, trace: str, kind: Kind, alignment: int) -> Any:
    schedule = Schedule(unscheduled(workload, alignment))
    if trace:
        Trace.apply_json_to_schedule(json.loads(trace), schedule)
    else:
        (GenericCuda() if kind == "cuda" else GenericCpu()).schedule_stages(schedule, tile=256)
    function = schedule.mod["main"]
    return _with_workspaces(function) if kind == "cuda" else function


def unscheduled(workload: Workload, alignment: int) -> Any:
    """TVM would take every array to begin at a multiple of 64 bytes."""
    function = OPERATORS[workload.operator].static_prim_func(workload)
    parameter = r'(T\.Buffer\(.*?"b?float[0-9]+")\)'
    return rewritten(function, lambda script: re.sub(parameter, rf"\1, align={alignment})", script))


def rewritten(function: Any, edit: Callable[[str], str]) -> Any:
    """TVM cannot change a buffer's type, but can read its script, save the largest numbers."""
    script = re.sub(r"T\.float64\(-[0-9]{309}\.0\)", 'T.min_value("float64")', function.script())
    script = re.sub(r"T\.float64\([0-9]{309}\.0\)", 'T.max_value("float64")', script)
    return tvm.script.from_source(edit(script), {"T": T})


def in_global_memory(function: Any) -> list[Any]:
    return [each for each in function.body.block.alloc_buffers if each.scope() == "global"]


def operands_of(buffers: Iterable[Any]) -> tuple[Operand, ...]:
    return tuple(Operand("stage", tuple(map(int, each.shape)), str(each.dtype)) for each in buffers)


def _with_workspaces(function: Any) -> Any:
    """TVM's own pool of GPU memory knows nothing of streams or graphs, so the caller allocates."""
    root, lifted = function.body.block, in_global_memory(function)
    kept = [each for each in root.alloc_buffers if each.scope() != "global"]
    body = replace(function.body, block=replace(root, alloc_buffers=kept))
    arrays = [each for each in function.params if tirx.is_buffer_var(each)]
    parameters = [*arrays, *lifted, *list(function.params)[len(arrays) :]]
    return tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)
