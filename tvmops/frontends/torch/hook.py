"""The hook below PyTorch's autograd, in native/."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from tvmops import device
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends import dispatch
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.hook import Declined, Hook
from tvmops.frontends.torch import gradients, lowering, operators, tensors
from tvmops.frontends.torch.lowering import attention, batch_norm, cuda_attention, reductions, sums
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import Shape
from tvmops.ops.attention import ATTENTION
from tvmops.ops.dot import DOT
from tvmops.ops.operator import Workload
from tvmops.runtime import modes, native_runtime, table
from tvmops.runtime.routing import Lowered

_C: Any = torch._C
_FOLDER = Path(torch.__file__).parent
_CONDITIONS = 3  # words, that native/tensors.h puts before the arguments
_STASH = "tvmops mode"


class TorchHook(Hook):
    operators = [f"aten::{name}" for name in lowering.OPERATORS]
    exercised = {
        ("dense 2x3 4x3 float32 bias", ()),
        ("layernorm 2x4 float32 gamma=none beta=none", (0.25,)),
        ("dot 2x4 2x3 float32 transpose_a", ()),
    }
    _lowerings = list(lowering.OPERATORS.items())

    def recipe(self) -> native_runtime.Library:
        sources = [Path(__file__).parent / "native" / name for name in ("aten.cc", "functions.cc")]
        options = [
            *("-std=c++20", "-fvisibility=hidden", f"-I{_FOLDER / 'include'}"),
            "-DAT_PER_OPERATOR_HEADERS",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-L{_FOLDER / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
        ]
        return native_runtime.Library(
            "torch-hook", sources, options, (torch.__version__, torch.version.git_version)
        )

    def open(self, library: ctypes.CDLL) -> Sequence[Any]:
        if torch.version.cuda:
            cuda = ctypes.CDLL(str(_FOLDER / "lib" / "libtorch_cuda.so"))
            library.tvmops_use_cuda(cuda.aoti_torch_get_current_cuda_stream)
        library.tvmops_functions.restype = ctypes.py_object
        return tuple(library.tvmops_functions(ctypes.py_object(torch.OutOfMemoryError)))

    def replace_operators(self, library: ctypes.CDLL, number: int) -> None:
        library.tvmops_replace.restype = ctypes.c_char_p
        for position, full_name in enumerate(lowering.OPERATORS):
            name, _, overload = full_name.encode().partition(b".")
            only_on_gpu = full_name in reductions.ONLY_ON_GPU
            if error := library.tvmops_replace(number, position, name, overload, only_on_gpu):
                raise TvmopsError(error.decode(errors="replace"))
        modes.observers.append(_stash)
        if modes.thread.mode:
            _stash(modes.thread.mode)

    def lower(self, operator: int, key: list[int]) -> tuple[Lowered, Sequence[Device]]:
        name, lower = self._lowerings[operator]
        is_counted = name not in sums.OPERATORS
        arguments = tensors.arguments(iter(key[_CONDITIONS:]))
        given = [each for each in arguments if isinstance(each, tensors.Tensor)]
        if name in cuda_attention.OPERATORS:  # a random state may be on the CPU, and is not read
            given = [each for each in given if len(each.shape) > 1]
        if not given or any(each.gpu != given[0].gpu for each in given):
            raise Declined("its arguments are unusual" * is_counted)
        # A batch norm's reserve space and unused statistics are empty.
        if any(0 in each.shape for each in (given[:1] if name in batch_norm.OPERATORS else given)):
            raise Declined("an array is empty" * is_counted)
        where = device.find("cuda", given[0].gpu) if given[0].is_cuda else device.cpu()
        return lower(*arguments), [where]

    def exercise(self) -> None:
        x, weight = torch.ones(2, 3), torch.ones(4, 3, requires_grad=True)
        torch.layer_norm(
            torch.nn.functional.linear(x, weight, weight[:, 0] * 1), [4], eps=0.25
        ).sum().backward()
        if any(dispatch.run(DOT, (x, x), (False, True)).tolist() != [[3, 3]] * 2 for _ in range(2)):
            raise TvmopsError("it misreads this build's tensors")

    def layout(self, shape: Shape, dtype: str) -> table.Layout:
        return tensors.layout_of(shape, dtype)

    def result_layout(self, call: Call, first: Array) -> table.Layout:
        return self.layout(call.result_shape, call.dtype)._replace(
            strides=operators.result_strides(call, first)
        )

    def helper(self, call: Call, outputs: Sequence[str]) -> Callable[..., Any]:
        return functools.partial(gradients.of_saved, call, (*call.names, *outputs))

    def as_backward(self, call: Call, gradient: Runner) -> Callable[..., Any]:
        # The forward pass was not cast.
        return lambda *arrays: torch.autocast(call.kind, enabled=False)(gradient)(*arrays)

    def recorded_contraction(self, call: Call, mode: modes.Mode) -> tuple[Runner, int]:
        return operators.as_one_gemm(call), mode.number

    def variants(self, workload: Workload, device: Device) -> Iterable[Problem]:
        if workload.operator is ATTENTION:
            return attention.variants(workload)
        return reductions.variants(workload, device.kind == "cuda")


def _stash(mode: modes.Mode | None) -> None:
    """Autograd hands what is stashed to its own threads."""
    if mode or not hasattr(_C, "_remove_obj_from_tls"):
        number = mode.number if mode else 0
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))  # PyTorch 2.11 steals a reference
        _C._stash_obj_in_tls(_STASH, number)
    elif _C._is_key_in_tls(_STASH):
        _C._remove_obj_from_tls(_STASH)


def stashed_mode() -> modes.Mode | None:
    """In a backward pass, that of the thread that began it. None follows TVMOPS_MODE."""
    number = _C._is_key_in_tls(_STASH) and _C._get_obj_in_tls(_STASH)
    return modes.numbered(number) if number else None
