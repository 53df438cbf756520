"""Every family of dot against float64, between guard bands, with no framework and no dispatcher."""

import random

import pytest

from tests.support import DTYPES, FLAGS
from tvmops import device, schedules
from tvmops.ops.dot import GemmLayout
from tvmops.runtime.launch import Launch
from tvmops.tuning import testbed
from tvmops.workload import Workload

ALIGNED = [(8, 8, 8), (136, 264, 72), (520, 1032, 776), (2568, 2056, 136)]
RAGGED = [(1, 1, 1), (1, 127, 523), (131, 1, 7), (67, 311, 1031), (134, 70, 258), (132, 68, 260)]
FAMILIES = [
    pytest.param(family, id=family.name, marks=[pytest.mark.gpu] * (family.kind == "cuda"))
    for family in schedules.FAMILIES
    if "dot" in family.operators
]


def workload_of(sizes, dtype, flags):
    m, n, k = sizes
    options = tuple((flag, True) for flag in flags)
    layout = GemmLayout.of(Workload("dot", (), dtype, options))
    return Workload("dot", (layout.a(m, k), layout.b(k, n)), dtype, options)


def check(family, choose_config, workloads, threads=(2,)):
    where, ran = device.find(family.kind, 0), 0
    for workload in workloads:
        if family.variant(workload, where) is None:
            continue
        bed = testbed.Testbed(workload, where)
        candidate = family.candidate(choose_config(workload, where), workload, where)
        for count in threads:
            assert bed.verify(Launch(candidate, workload, count)) < 0.005, workload
            ran += 1
        bed.memory.free_all()
    if not ran:
        pytest.skip(f"{family.name} takes none of these on {where}")


@pytest.mark.parametrize("flags", FLAGS, ids="+".join)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_config(family, dtype, flags):
    sizes = RAGGED + (ALIGNED if family.kind == "cuda" else ALIGNED[:2])
    check(family, family.default, [workload_of(each, dtype, flags) for each in sizes])


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("family", FAMILIES)
def test_other_configs(family, seed):
    if family.kind == "cpu" and seed >= 4:
        pytest.skip("the CPU families' configs change only constants")

    def choose_config(workload, where):
        space = [each for each in schedules.space(workload, where) if each.family == family]
        return random.Random(seed).choice(space).config

    dtype, flags = DTYPES[1 + seed // 4 % 2], FLAGS[seed % 4]
    sizes = [ALIGNED[1], RAGGED[3 + seed % 3]] + (ALIGNED[2:] if family.kind == "cuda" else [])
    check(family, choose_config, [workload_of(each, dtype, flags) for each in sizes])


def test_any_number_of_threads_covers_the_whole_result():
    family = schedules.named("cpu.packed_gemm")
    workloads = [workload_of(sizes, "float32", ()) for sizes in [(301, 203, 90), (3, 2000, 300)]]
    check(family, family.default, workloads, threads=[1, 2, 3, 5, 7, 16])
