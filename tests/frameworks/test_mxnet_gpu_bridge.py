"""The MXNet bridge on a GPU, driven by fake_engine.cc where no GPU build of MXNet is at hand."""

import ctypes
import math
from pathlib import Path

import numpy as np
import pytest

from tests.fake_families import ThroughWorkspace
from tvmops import device, schedules
from tvmops.errors import TvmopsError
from tvmops.frameworks.mxnet_engine import Engine
from tvmops.ops.dot import DOT
from tvmops.parsing import parse_workload
from tvmops.runtime import glue
from tvmops.runtime.launch import Launch
from tvmops.tuning import verify
from tvmops.tuning.memory import open_memory

WORKLOAD = parse_workload("dot 520x264 264x392 float16")
FAMILIES = [family for family in schedules.FAMILIES if family.kind == "cuda"] + [ThroughWorkspace()]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    library = tmp_path_factory.mktemp("engine") / "fake_engine.so"
    source = Path(__file__).with_name("fake_engine.cc")
    glue.run_compiler(library, [str(source)], [f"-I{glue.include_dir()}", "-pthread", "-ldl"])
    return ctypes.CDLL(str(library))


def run_jobs(engine, family, *, hides_stream=False, offset=0):
    """Four different products, two on each of the engine's threads. Raises if one is wrong."""
    gpu = device.gpus()[0]
    candidate = family.candidate(family.default(WORKLOAD, gpu), WORKLOAD, gpu)
    if candidate is None:
        pytest.skip(f"{family.name} is not for {gpu}")
    launch, memory = Launch(candidate, WORKLOAD, 0), open_memory(gpu)

    def new_array(size, content=None):
        data, source = memory.allocate(size + offset) + offset, 0
        memory.fill(data, size, 0xFF)
        if content is not None:
            source = memory.allocate(size)
            memory.copy(source, content.ctypes.data, size)
        return (ctypes.c_uint64 * 3)(data, size, source)

    jobs = []
    for _ in range(4):
        example = DOT.example(WORKLOAD)
        result = np.empty(example.reference.shape, np.float16)
        arrays = [new_array(result.nbytes)]
        if launch.workspace:
            arrays.append(new_array(4 * math.prod(launch.workspace)))
        arrays[:0] = [new_array(each.nbytes, each) for each in example.inputs]
        Engine(engine).pusher(launch)([ctypes.addressof(array) for array in arrays])
        jobs.append((example, result, arrays[2][0]))
    assert engine.RunJobs(hides_stream) == 0
    for example, result, address in jobs:
        memory.copy(result.ctypes.data, address, result.nbytes)
        verify.check(result, example)
    memory.free_all()


def test_the_fake_engine_offers_all_that_the_bridge_needs(engine):
    assert all(Engine(engine)._entry_points[:6])


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_kernels_run_on_the_engines_stream_and_are_wrong_on_any_other(engine, family):
    run_jobs(engine, family)  # both threads meet the kernel for the first time, at once
    run_jobs(engine, family)
    with pytest.raises(TvmopsError, match="wrong result"):
        run_jobs(engine, family, hides_stream=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES[:2], ids=lambda family: family.name)
def test_slices_that_begin_one_element_into_their_buffers(engine, family):
    run_jobs(engine, family, offset=2)
