"""`tvmops build --output`, `tvmops logs merge` and `tvmops logs export`."""

import pytest

import tvmops
from tests.cli.test_commands import run
from tests.support import log_a_call, make_comparison, make_record, run_script
from tvmops import device
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.logs.records import Settings

ONE, TWO = (parse_workload(f"softmax {rows}x8 float32") for rows in (1, 2))


def test_a_built_folder_serves_read_only_and_without_a_compiler(front, tmp_path):
    log_a_call(tvmops.softmax, (front.random(64, 64),), {}, waited=0.5)
    record = log_a_call(tvmops.softmax, (front.random(64, 64),), {})
    if front.name not in ("torch", "mxnet"):
        pytest.skip("each kind of native library is covered")
    run(f"build --output {(folder := tmp_path / 'built')}")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]}
    script = f"""
        import tvmops
        from tests.support import Front, calls
        front = Front({front.name!r}, {front.device.kind!r})
        for rows in (64, 64, 70):
            assert abs(front.values(tvmops.softmax(front.random(rows, 64))).sum() - rows) < 1e-3
        assert calls("tuned") == 3
    """
    folders = dict.fromkeys(["TVMOPS_LOG_DIR", "TVMOPS_CACHE_DIR"], str(folder))
    threads = str(record.comparisons[0].settings.threads or 1)  # MXNet's import changes PyTorch's
    assert "tvmops" not in run_script(script, CXX="none", OMP_NUM_THREADS=threads, **folders)[1]
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]} == before


def test_merging_adds_each_record_once_to_its_devices_log(tmp_path):
    gpu = device.nominal_gpu(120)
    first, second, other = make_record(ONE), make_record(TWO), make_record(ONE, gpu)
    log.append(log.path_for(device.cpu()), [first])
    log.append(tmp_path / "in" / "a.jsonl", [second, first, other, second])
    for _ in range(2):
        run(f"logs merge {tmp_path}/in")
    assert log.read(log.path_for(device.cpu())).records == [first, second]
    assert log.read(log.path_for(gpu)).records == [other]

    mixed = run(f"logs merge {tmp_path}/in --output {tmp_path}/out.jsonl", status=2)
    assert "one kind of device" in mixed
    assert not (tmp_path / "out.jsonl").exists()


def test_an_export_has_each_workloads_latest_kernel_with_all_its_comparisons(tmp_path):
    def compared(workload, framework, speedup, **changes):
        comparison = make_comparison(framework, Settings(), waited=speedup)
        return make_record(workload, comparisons=[comparison], **changes)

    command = f"logs export --target llvm --output {tmp_path}/mine.jsonl"
    log.append(
        log.path_for(device.cpu()), [make_record(ONE), compared(TWO, "torch", 9, revision=0)]
    )
    assert "no winner" in run(command, status=2)
    generic = {"family": "cpu.generic_dot", "config": {"rows": 4, "columns": 64}}
    records = [compared(ONE, "numpy", 1, **generic), compared(ONE, "torch", 2)]
    records += [compared(ONE, "mxnet", 3), compared(ONE, "torch", 4)]
    log.append(log.path_for(device.cpu()), records)
    run(command)
    assert "exists already" in run(command, status=2)
    (record,) = log.read(tmp_path / "mine.jsonl").records
    speedups = {each.framework: each.timings["waited"].speedup for each in record.comparisons}
    assert (record.workload, speedups) == (str(ONE), {"torch": 4, "mxnet": 3})


def test_merging_names_what_it_leaves_out_and_spares_other_files(tmp_path):
    log.append(source := tmp_path / "a.jsonl", [make_record(ONE)])
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "is no log" in run(f"logs merge {source} --output {notes}", status=2)
    assert notes.read_text() == "mine"
    assert "notes.txt, line 1" in run(f"logs merge {source} {notes} --output {tmp_path}/b.jsonl", 1)
    assert log.read(tmp_path / "b.jsonl").records == [make_record(ONE)]
