"""The MXNet bridge on a GPU, driven by fake_engine.cc where no GPU build of MXNet is at hand."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from tests.fake_families import ThroughWorkspace
from tvmops import device, schedules
from tvmops.errors import TvmopsError
from tvmops.frameworks.mxnet_engine import Engine
from tvmops.ops import OPERATORS
from tvmops.parsing import parse_workload
from tvmops.runtime import glue
from tvmops.runtime.launch import Launch
from tvmops.tuning import verify
from tvmops.tuning.memory import open_memory

PRODUCT = "dot 520x264 264x392 float16"
CONVOLUTION = "conv2d 2x64x20x20 72x64x3x3 float16 padding=1 bias"
GROUPNORM = "groupnorm 2x64x20x20 float16 num_groups=8 channels_last backward"
CASES = [
    *(
        (schedules.named(f"cuda.{name}"), PRODUCT)
        for name in ["hopper_gemm", "mma_gemm", "generic_dot"]
    ),
    (schedules.named("cuda.hopper_gemm"), CONVOLUTION),
    (ThroughWorkspace(), PRODUCT),
    (schedules.named("cuda.split_lines"), GROUPNORM),
]
every_case = pytest.mark.parametrize(
    ("family", "text"), CASES, ids=[each.name for each, _ in CASES]
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    library = tmp_path_factory.mktemp("engine") / "fake_engine.so"
    source = Path(__file__).with_name("fake_engine.cc")
    glue.run_compiler(library, [str(source)], [f"-I{glue.include_dir()}", "-pthread", "-ldl"])
    return ctypes.CDLL(str(library))


def run_jobs(engine, family, text, *, hides_stream=False, offset=0):
    """Four different calls, two on each of the engine's threads. Raises if one is wrong."""
    gpu, workload = device.gpus()[0], parse_workload(text)
    candidate = family.candidate(family.default(workload, gpu), workload, gpu)
    if candidate is None:
        pytest.skip(f"{family.name} is not for {gpu}")
    launch, memory = Launch(candidate, workload, 0), open_memory(gpu)

    def new_array(operand, content=None):
        size, source = operand.nbytes, 0
        data = memory.allocate(size + offset) + offset * (operand.dtype == workload.dtype)
        memory.fill(data, size, 0xFF)
        if content is not None:
            source = memory.allocate(size)
            memory.copy(source, content.ctypes.data, size)
        return (ctypes.c_uint64 * 3)(data, size, source)

    jobs = []
    for _ in range(4):
        example = OPERATORS[workload.operator].example(workload)
        inputs = [new_array(each, example.inputs[each.name]) for each in launch.inputs]
        outputs = [new_array(each) for each in (*launch.outputs, *launch.workspaces)]
        Engine(engine).pusher(launch)([ctypes.addressof(array) for array in inputs + outputs])
        jobs.append((example, outputs))
    assert engine.RunJobs(hides_stream) == 0
    for example, outputs in jobs:
        results = [np.empty(each.shape, each.dtype) for each in launch.outputs]
        for result, (address, *_) in zip(results, outputs, strict=False):
            memory.copy(result.ctypes.data, address, result.nbytes)
        verify.check(results, example)
    memory.free_all()


def test_the_fake_engine_offers_all_that_the_bridge_needs(engine):
    assert all(Engine(engine)._entry_points[:6])


@pytest.mark.gpu
@every_case
def test_kernels_run_on_the_engines_stream_and_are_wrong_on_any_other(engine, family, text):
    run_jobs(engine, family, text)  # both threads meet the kernel for the first time, at once
    run_jobs(engine, family, text)
    with pytest.raises(TvmopsError, match="wrong result"):
        run_jobs(engine, family, text, hides_stream=True)


@pytest.mark.gpu
@every_case
def test_slices_that_begin_one_element_into_their_buffers(engine, family, text):
    run_jobs(engine, family, text, offset=2)
