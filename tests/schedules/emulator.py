"""Runs a CUDA kernel's generated source on the CPU, to check its logic without a GPU.

It says nothing of speed, and finds only some data races.
These functions import TVM, so only workers call them.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.schedules import launching
from tvmops import device
from tvmops.compiler import binaries, cache, codegen, toolchain
from tvmops.runtime import launch
from tvmops.tuning.kernel_harness import KernelHarness

PTX = "tvm_builtin_ptx_"
WRAPPERS = {
    PTX + r"griddepcontrol\w+\(\)": "",
    PTX + r"barrier_cluster_(arrive|wait)\w*": r"cluster_\1",
    PTX + r"mapa\w+": "map_to_rank",
    PTX + r"st_shared__cluster\w+": "store_in_cluster",
    r"tvm_builtin_\w*ctaid_y\w*\(\)": "0",
    r'extern "C" __global__ void __launch_bounds__\(.*?\)': "static void",
    r"alignas\(64\) ": "",
    r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\]": r"\1* \2 = (\1*)Shared(0)",
    r"const __grid_constant__ CUtensorMap": "const CUtensorMap&",
    r"tvm_builtin_elect\w+": "elect",
    r"\bpin(_word)?\(.*\);": "",
    PTX + r"cvt_(b?f16)x2\w+": r"pack_pair<\1>",
    PTX + r"st_shared_b32": "store_word",
    PTX + r"st_async\w+": "send_accumulators",
    PTX + r"cvt_tf32_f32_(rna?)_\w+": r"round_to_tf32_\1",
    PTX + r"mma\w+_tf32_f32": "mma_tf32",
    PTX + r"wgmma_tf32_(ss|rs)\w+m64n(\d+)k8\w+": r"wgmma_tf32_\1<\2>",
    PTX + r"ld_\w*shared\w*_b32": "load_words",
    PTX + r"ld_\w+": "load_accumulators",
    PTX + r"st_vec_(shared|global)\w+": r"store_\1",
    PTX + r"cp_async_cg\w+": "copy_async",
    PTX + r"cp_async_commit\w+": "commit_copies",
    PTX + r"cp_async_wait\w+_(\d+)\(\)": r"await_copies(\1)",
    PTX + r"ldmatrix\w+_trans_\w+": "load_matrices<true>",
    PTX + r"ldmatrix\w+": "load_matrices<false>",
    PTX + r"stmatrix\w+": "store_matrices",
    PTX + r"mma\w+_(b?f16)_f32": r"mma<\1>",
    PTX + r"mbarrier_init\w+": "barrier_init",
    PTX + r"mbarrier_arrive\w+cluster\w+": "barrier_arrive_in_cluster",
    PTX + r"mbarrier_arrive\w+": "barrier_arrive",
    PTX + r"cp_async_bulk_tensor_g2s\w+im2col\w+": "load_im2col",
    PTX + r"cp_async_bulk_tensor_g2s\w+": "load_box",
    PTX + r"cp_async_bulk_tensor_s2g\w+": "store_box",
    PTX + r"wgmma\w+m64n(\d+)k16\w+_(b?f16)_1_1_(\d)_(\d)": r"wgmma<\2, \1, \3, \4>",
    PTX + r"wgmma\w+m64n(\d+)k16\w+_(b?f16)_1_1_(\d)": r"wgmma_rs<\2, \1, \3>",
    PTX + r"bar_(sync|arrive)\w*": r"named_barrier_\1",
    PTX + r"wgmma_wait\w+": "await_wgmma",
    PTX + r"(fence|prefetch|setmaxnreg|wgmma|cp_async_bulk)\w+": "nothing",
    r"<f16\b": "<half",
    r"<bf16\b": "<nv_bfloat16",
}
C_TYPES = {"int": ctypes.c_int, "int64_t": ctypes.c_int64, "float": ctypes.c_float}
C_TYPES |= {"uint": ctypes.c_uint, "uint64_t": ctypes.c_uint64}


def verify(candidate, workload):
    """As the tuner would, between guard bands."""
    with _emulating(candidate, workload.problem) as run:
        return KernelHarness(workload, device.cpu()).verify(run)


def compute(candidate, workload, *inputs):
    """The first output."""
    with _emulating(candidate, workload.problem) as run:
        outputs = [np.empty(each.shape, each.dtype) for each in (run.outputs[0], *run.extras)]
        run([array.ctypes.data for array in (*inputs, *outputs)])
        return outputs[0]


def run_each(candidate, problem, calls):
    """The outputs of each call, which is what `launching.run` takes after the device."""
    with _emulating(candidate, problem) as run:
        return [launching.run(run, device.cpu(), *call) for call in calls]


@contextlib.contextmanager
def _emulating(candidate, problem):
    codegen.start()
    import tvm

    host, device_code, declarations = _built(candidate)
    library = ctypes.CDLL(str(device_code), ctypes.RTLD_GLOBAL)  # the runtime finds a driver in it
    # TVM's host code looks among the global functions for those that its module lacks.
    tvm.register_global_func("__tvm_set_device", lambda *device: None, override=True)
    describe = functools.partial(_describe_tiles, library)
    tvm.register_global_func("runtime.cuTensorMapEncodeTiled", describe, override=True)
    for name, parameters in json.loads(cache.content_of(declarations)).items():
        tvm.register_global_func(name, _launcher(library, name, parameters), override=True)
    with tempfile.TemporaryDirectory() as folder:  # a copy, since it remembers those functions
        copy = cache.Binary(Path(shutil.copy(host, folder)), "")
        toolchain.load_cuda_runtime, launch.binaries.obtain = lambda: None, lambda candidate: copy
        launch._load.cache_clear()
        yield launch.Launch(candidate, problem, 0)


def _built(candidate):
    """The host's code, the kernels for the CPU and their parameters, in the kernel cache."""
    recipe = binaries._path(candidate), cache.digest_files(Path(__file__).parent.glob("emulat*.*"))
    paths = [cache.path_for(f"emulated-{part}", recipe) for part in ("host", "device", "names")]
    if not all(map(cache.find, paths)):
        module = codegen._compile(candidate.prim_func(), candidate)
        source = module.imports[0].inspect_source("cuda")
        kernels = dict(re.findall(r"__launch_bounds__\(.*?\) (\w+)\((.*)\);", source))
        module.clear_imports()
        writers = [
            lambda draft: module.export_library(draft, fcompile=codegen._link),
            lambda draft: _compile_for_host(source, kernels, draft),
            lambda draft: draft.write_text(json.dumps(kernels)),
        ]
        for path, write in zip(paths, writers, strict=True):
            cache.publish(path, cache.digest(b""), write)
    return paths


def _compile_for_host(source, kernels, output):
    code = source[source.index('extern "C" __global__') :]
    for name, parameters in kernels.items():
        names = ", ".join(each.split()[-1] for each in parameters.split(","))
        code += f"""extern "C" void run_{name}({parameters}, const int* s) {{
            Launch(s[0], s[1], s[2], s[3], [&] {{ {name}({names}); }}); }}\n"""
    for pattern, wrapper in WRAPPERS.items():
        code = re.sub(pattern, wrapper, code)
    code = "".join(map(_place_shared_arrays, re.split(r"(?=static void)", code)))
    header = Path(__file__).with_name("emulated_tensor_cores.h")
    output.with_suffix(".cc").write_text(f'#include "{header}"\n{code}')
    options = [
        "-w",
        "-Og",
        "-std=c++17",
        "-fno-strict-aliasing",
        "-Wl,-Bsymbolic",
        "-U_FORTIFY_SOURCE",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]
    toolchain.run_compiler(output, [str(output.with_suffix(".cc"))], options)


def _place_shared_arrays(kernel):
    declaration = r"__shared__ (?:alignas\(\d+\) )?(\w+) (\w+)\[(\d+)\]"
    sizes = (int(size) for *_, size in re.findall(declaration, kernel))
    offsets = itertools.accumulate([0, *sizes])
    return re.sub(
        declaration,
        lambda found: f"auto {found[2]} = ({found[1]}*)Shared({next(offsets)})",
        kernel,
    )


def _describe_tiles(library, tensor_map, dtype, rank, data, *numbers):
    numbers = (*numbers, -1)  # the last, TMA's own type, is optional
    library.describe_tiles(tensor_map, data, (ctypes.c_int64 * len(numbers))(*numbers))


def _launcher(library, name, parameters):
    types = [
        C_TYPES.get(each.split()[0]) if "*" not in each else None for each in parameters.split(",")
    ]

    def run(*arguments):
        own, sizes = arguments[: len(types)], arguments[len(types) :]
        # No block has more than 1024 threads, and no kernel as little dynamic shared memory.
        *cluster, grid, threads, shared = sizes if sizes[-1] > 1024 else (*sizes, 48 << 10)
        values = [kind(value) if kind else value for kind, value in zip(types, own, strict=True)]
        library[f"run_{name}"](
            *values, (ctypes.c_int * 4)(grid, *(cluster or [1]), threads, shared)
        )

    return run
