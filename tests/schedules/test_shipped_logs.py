"""What `tuning_logs/` holds is true of today's kernels."""

import dataclasses
import functools
from collections import Counter

import pytest

from tests.schedules import checks
from tvmops import device, folders
from tvmops.compiler import codegen
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.runtime import policy
from tvmops.tuning import seeds

SHIPPED = sorted(folders.SHIPPED_LOGS.glob("*.jsonl"))
#: Persistent grids are sized for the GPU.
MULTIPROCESSORS = {"NVIDIA H100 80GB HBM3": 132, "NVIDIA H200": 132}
MOST_BYTES = 2 << 20
SHARES = 8  # of the kernels, so that test processes can split them


def gpu_of(record):
    assert record.device in MULTIPROCESSORS, "add the GPU to this table"
    nominal = device.nominal_gpu(device.Device("cuda", "", record.arch).capability)
    return dataclasses.replace(nominal, multiprocessors=MULTIPROCESSORS[record.device])


@functools.cache
def records_by_kernel():
    kernels = {}
    for record in (record for path in SHIPPED for record in log.read(path).records):
        kernel = policy.candidate_of(record, parse_workload(record.workload), gpu_of(record))
        assert kernel, f"no kernel has the config of {record.workload} on {record.device}"
        kernels.setdefault(kernel, []).append(record)
    return kernels


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_log_has_one_fresh_and_compared_winner_for_each_workload(path):
    shipped = log.read(path)
    assert shipped.problems == []
    assert path.stat().st_size <= MOST_BYTES
    for record in shipped.records:
        assert log.path_of(record.device, record.arch).name == path.name
        assert record.staleness(dataclasses.replace(gpu_of(record), name=record.device)) == ""
        assert (record.kind, bool(record.comparisons)) == ("winner", True), record.workload
    counts = Counter(record.workload for record in shipped.records)
    assert [workload for workload, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("share", range(SHARES))
def test_each_kernel_is_the_one_that_was_measured(worker, share):
    for kernel, records in list(records_by_kernel().items())[share::SHARES]:
        source_hash = worker.call(codegen.source_hash, kernel)
        assert [each.workload for each in records if each.source_hash != source_hash] == []


@pytest.mark.parametrize("share", range(SHARES))
def test_each_kernel_still_builds(worker, share, sample):
    for kernel in sample(list(records_by_kernel())[share::SHARES], 3):
        assert checks.resources(worker, kernel).registers > 0, kernel


def test_every_starting_point_can_run_on_sm_120(monkeypatch):
    monkeypatch.setattr(folders, "SHIPPED_LOGS", SHIPPED[0].parent)
    points, gpu = seeds.starting_points(), device.nominal_gpu(120)
    assert len({each.workload for each in points}) == len(points) > 50
    for each in points:
        workload = parse_workload(each.workload)
        assert str(workload) == each.workload
        assert policy.candidate_of(each, workload, gpu), each
