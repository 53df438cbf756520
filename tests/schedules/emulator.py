"""Runs a memory-bound CUDA kernel's generated source on the CPU, to check its logic without a GPU.

It says nothing of speed or of races. These functions import TVM, so only workers call them.
"""

import ctypes
import itertools
import re
import tempfile
from pathlib import Path

from tvmops import device
from tvmops.runtime import cache, compiler, glue, launch
from tvmops.tuning.testbed import Testbed

STAND_INS = {
    r"tvm_builtin_ptx_griddepcontrol\w+\(\)": "",
    r"tvm_builtin_ptx_barrier_cluster_(arrive|wait)\w*": r"cluster_\1",
    r"tvm_builtin_ptx_mapa\w+": "map_to_rank",
    r"tvm_builtin_ptx_st_shared__cluster\w+": "store_in_cluster",
    r"tvm_builtin_\w*ctaid_y\w*\(\)": "0",
    r'extern "C" __global__ void __launch_bounds__\(.*?\)': "static void",
    r"alignas\(64\) ": "",
}
C_TYPES = {"int": ctypes.c_int, "int64_t": ctypes.c_int64, "float": ctypes.c_float}


def verify(candidate, workload):
    """As the tuner would, between guard bands."""
    compiler.start()
    import tvm

    module = compiler._compile(candidate.prim_func(), candidate)
    source = module.imports[0].inspect_source("cuda")
    kernels = dict(re.findall(r"__launch_bounds__\(.*?\) (\w+)\((.*)\);", source))
    with tempfile.TemporaryDirectory() as folder:
        library = _compile_for_host(source, kernels, Path(folder))
        # TVM's host code looks among the global functions for those that its module lacks.
        tvm.register_global_func("__tvm_set_device", lambda *device: None, override=True)
        for name, parameters in kernels.items():
            tvm.register_global_func(name, _launcher(library, name, parameters), override=True)
        module.clear_imports()
        host = cache.Binary(Path(folder, "host.so"), "")
        module.export_library(host.path, fcompile=compiler._link)
        glue.load_cuda_runtime, launch.binaries.obtain = lambda: None, lambda candidate: host
        launch._load.cache_clear()
        return Testbed(workload, device.cpu()).verify(launch.Launch(candidate, workload, 0))


def _compile_for_host(source, kernels, folder):
    code = source[source.index('extern "C" __global__') :]
    for pattern, stand_in in STAND_INS.items():
        code = re.sub(pattern, stand_in, code)
    code = "".join(map(_place_shared_arrays, re.split(r"(?=static void)", code)))
    for name, parameters in kernels.items():
        names = ", ".join(each.split()[-1] for each in parameters.split(","))
        code += f"""extern "C" void run_{name}({parameters}, int grid, int ranks, int threads) {{
            Launch(grid, ranks, threads, [=] {{ {name}({names}); }}); }}\n"""
    header = Path(__file__).with_name("emulated_cuda.h")
    (folder / "kernels.cc").write_text(f'#include "{header}"\n{code}')
    options = [
        "-w",
        "-U_FORTIFY_SOURCE",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]
    glue.run_compiler(folder / "kernels.so", [str(folder / "kernels.cc")], options)
    return ctypes.CDLL(str(folder / "kernels.so"))


def _place_shared_arrays(kernel):
    declaration = r"__shared__ float (\w+)\[(\d+)\]"
    offsets = itertools.accumulate([0, *(int(size) for _, size in re.findall(declaration, kernel))])
    return re.sub(declaration, lambda found: f"float* {found[1]} = Shared({next(offsets)})", kernel)


def _launcher(library, name, parameters):
    types = [
        C_TYPES.get(each.split()[0]) if "*" not in each else None for each in parameters.split(",")
    ]

    def run(*arguments):
        own, sizes = arguments[: len(types)], arguments[len(types) :]
        *cluster, grid, threads = sizes
        values = [kind(value) if kind else value for kind, value in zip(types, own, strict=True)]
        library[f"run_{name}"](*values, grid, *(cluster or [1]), threads)

    return run
