"""The hook below MXNet's autograd and graph executors, in native/."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_char_p, c_int32, c_void_p, py_object
from itertools import islice
from pathlib import Path
from typing import Any

import mxnet as mx

from tvmops import device
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends import dispatch
from tvmops.frontends.call import Call, Runner
from tvmops.frontends.hook import Declined, Hook
from tvmops.frontends.mxnet import builds, engine, gluon, gradients, lowering, operators
from tvmops.frontends.mxnet.lowering import reductions
from tvmops.frontends.mxnet.lowering.replacement import Signature
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import Shape
from tvmops.ops.dot import DOT
from tvmops.ops.operator import Workload
from tvmops.runtime import counters, modes, native_runtime, table
from tvmops.runtime.routing import Lowered

_LIBRARY_FILE = Path(builds.LIBRARY._name)
#: An instance of std::function as only GCC 4.8 mangles it, with its argument passed by value.
_OF_GCC48 = (
    "_ZNSt17_Function_handlerIFvPN4dmlc3anyEEZN4nnvm2Op7GetAttrIbEERKNS4_5OpMapIT_EERKSsEUlS2_E_E9"
    "_M_invokeERKSt9_Any_dataS2_"
)
_WITH_OLD_STRINGS = "_ZN4nnvm2Op3GetERKSs"
_UNPREPARED = "an array is sparse, or its executor was bound in another mode"


# These two mirror native/operators.h and native/functions.cc.
class _Replacement(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("forward", "backward", "parameters")),
        *((name, c_int32) for name in ("shapes", "shapes_in_backward")),
        *((name, ctypes.c_bool) for name in ("has_mixed_dtypes", "follows_training")),
    )


class _Interface(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("create", "is_tracing")),
        *((name, py_object) for name in ("array_type", "modules", "amp_module")),
    )


class MXNetHook(Hook):
    operators = [each.forward for each in lowering.OPERATORS]
    may_accumulate = True
    exercised = {
        ("dot 2x3 4x3 float32 transpose_b", ()),
        ("dense 2x3 4x3 float32", ()),
        ("conv2d 1x2x9x9 2x1x3x3 float32 stride=2,1 padding=0,1 dilation=1,2 groups=2", ()),
        ("softmax 2x3 float32 axis=0", (0.25,)),
        ("layernorm 2x3 float32 axis=0 backward", (0.5,)),
        ("groupnorm 1x2x9x9 float32 num_groups=2", (0.125,)),
        ("batchnorm 1x2x9x9 float32 inference", (0.5, 0.75)),
        ("sum 2x81 float32 axis=1", ()),
    }

    def recipe(self) -> native_runtime.Library:
        headers = Path(mx.__file__).parent / "include"
        if not headers.is_dir():  # a build that is used from its source tree
            headers = Path(mx.__file__).parents[2] / "include"
        settings = {
            "_GLIBCXX_USE_CXX11_ABI": not hasattr(builds.LIBRARY, _WITH_OLD_STRINGS),
            "TVMOPS_GCC48": hasattr(builds.LIBRARY, _OF_GCC48),
            "MSHADOW_INT64_TENSOR_SIZE": "INT64_TENSOR_SIZE" in builds.FEATURES,
            **{f"MSHADOW_USE_{each}": False for each in ("CUDA", "CBLAS", "MKL", "SSE", "F16C")},
            "DMLC_LOG_STACK_TRACE": False,
        }
        options = [
            *("-fvisibility=hidden", "-fno-access-control", "-w", f"-I{headers}"),
            *(f"-D{name}={int(value)}" for name, value in settings.items()),
            *("-Wl,--no-as-needed", str(_LIBRARY_FILE)),
        ]
        sources = [
            Path(__file__).parent / "native" / name for name in ("fcompute.cc", "functions.cc")
        ]
        return native_runtime.Library(
            "mxnet-hook", sources, options, (mx.__version__, _LIBRARY_FILE.stat().st_size)
        )

    def open(self, library: ctypes.CDLL) -> Sequence[Any]:
        functions = [engine.find(*engine.CREATE), engine.find("MXNDArrayIsDeferredCompute")]
        self._interface = _Interface(
            *engine.addresses(functions), mx.nd.NDArray, sys.modules, builds.AMP_MODULE
        )
        counters.waiters.append(mx.nd.waitall)
        library.tvmops_functions.restype = py_object
        return tuple(library.tvmops_functions(ctypes.byref(self._interface)))

    def replace_operators(self, library: ctypes.CDLL, number: int) -> None:
        methods = [
            engine.find(*names)
            for names in (engine.IS_BLOCKED, engine.IN_PLAIN_LAYOUT, engine.FORGET_LAYOUT)
        ]
        if builds.HAS_ONEDNN and not all(methods):
            raise TvmopsError("this build hides how it leaves oneDNN's layouts")
        library.tvmops_use_one_dnn(engine.addresses(methods))
        library.tvmops_replace.restype = c_char_p
        for position, each in enumerate(lowering.OPERATORS):
            if not engine.has_operator(each.forward):  # a build may leave some out
                continue
            names = (
                name.encode() if name is not None else None
                for name in (each.forward, each.backward, each.parameters)
            )
            replacement = _Replacement(
                *names,
                each.shapes,
                each.shapes_in_backward,
                each.has_mixed_dtypes,
                each.follows_training,
            )
            unprepared = counters.lasting(counters.Outcome(each.forward, "fallback", _UNPREPARED))
            if error := library.tvmops_replace(
                number, position, ctypes.byref(replacement), c_void_p(unprepared.address)
            ):
                raise TvmopsError(error.decode(errors="replace"))
        gluon.follow_modes()

    def lower(self, operator: int, key: list[int]) -> tuple[Lowered, Sequence[Device]]:
        replacement, words = lowering.OPERATORS[operator], iter(key)
        is_backward, on_gpu, dtype = islice(words, 3)
        shapes = tuple([tuple(islice(words, next(words))) for _ in range(replacement.shapes)])
        if dtype not in engine.DTYPES:
            raise Declined("its arrays have different dtypes")
        if any(min(shape, default=1) < 1 for shape in shapes):
            raise Declined("an array is empty")
        call = Signature(bool(is_backward), bool(on_gpu), engine.DTYPES[dtype], shapes)
        # MXNet does not say which GPU until the engine runs the operator.
        return replacement.lower(call, *words), device.gpus() if on_gpu else [device.cpu()]

    def number_route(self, route: table.Route) -> int:
        """By which a node of native/fused.h names it, for as long as it lasts."""
        assert self._library
        return int(self._library.tvmops_number_route(c_void_p(route.handle)))

    def exercise(self) -> None:
        nd = mx.nd
        x, weight, image, two = (nd.ones(shape) for shape in [(2, 3), (4, 3), (1, 2, 9, 9), 2])
        nd.dot(x, weight, transpose_b=True)
        nd.FullyConnected(x, weight, num_hidden=4, no_bias=True)
        window = {"kernel": (3, 3), "stride": (2, 1), "pad": (0, 1), "dilate": (1, 2)}
        nd.Convolution(
            image, nd.ones((2, 1, 3, 3)), num_filter=2, num_group=2, no_bias=True, **window
        )
        nd.softmax(x, axis=0, temperature=4)
        nd.GroupNorm(image, two, two, num_groups=2, eps=0.125)
        frozen = {"fix_gamma": False, "use_global_stats": True}
        nd.BatchNorm(image, two, two, nd.ones(2), nd.ones(2), eps=0.5, momentum=0.25, **frozen)
        nd.sum(image, axis=1, exclude=True)
        x.attach_grad()
        with mx.autograd.record():
            nd.LayerNorm(x, two, two, axis=0, eps=0.5).backward()
        if any((dispatch.run(DOT, (x, x), (False, True)).asnumpy() != 3).any() for _ in range(2)):
            raise TvmopsError("it misreads this build's arrays")

    def layout(self, shape: Shape, dtype: str) -> table.Layout:
        return table.Layout(engine.NUMBERS[dtype], shape)

    def helper(self, call: Call, outputs: Sequence[str]) -> Callable[..., Any]:
        array_type = call.array_type
        return lambda handle: array_type(c_void_p(handle))

    def as_backward(self, call: Call, gradient: Runner) -> Callable[..., Any]:
        return functools.partial(gradients.write, call.array_type, gradient)

    def recorded_contraction(self, call: Call, mode: modes.Mode) -> tuple[Runner, int] | None:
        run = operators.as_one_gemm(call, {"__tvmops_mode__": mode.number})
        return run and (run, table.BYPASS)

    def variants(self, workload: Workload, device: Device) -> Iterable[Problem]:
        return reductions.variants(workload, device.kind == "cuda")
