"""The configs that a search begins with."""

import json

from msgspec.structs import replace

from tests.support import make_record
from tvmops import device, folders, schedules
from tvmops.logs.parsing import parse_workload
from tvmops.tuning import tuner
from tvmops.tuning.seeds import Seeds

HOPPER, BLACKWELL = device.nominal_gpu(90), device.nominal_gpu(120)
TILES = {"consumers": 2, "stages": 4, "cluster_m": 1, "cluster_n": 1, "group": 8}


def won(text, tile_n):
    config = {"tile_m": 128, "tile_n": tile_n} | TILES
    return make_record(parse_workload(text), family="cuda.hopper_gemm", config=config)


def test_neighbours_lend_their_configs_whatever_their_epilogue_or_half_precision():
    records = [
        won("dense 4096x1024 1024x1024 float16", 64),
        won("dense 2048x1024 1024x1024 bfloat16 bias activation=gelu", 128),
        won("dense 64x1024 1024x1024 float16", 192),  # too far
        won("dot 2000x1024 1024x1024 float16", 256),  # B is not transposed
    ]
    records.append(replace(records[0], workload="dense 0x1024 1024x1024 float16"))
    workload = parse_workload("dense 2000x1024 1024x1024 float16 epilogue=y+r r=2000x1024")
    found = list(Seeds(records, HOPPER).of_neighbours(workload))
    assert [each.config.tile_n for each in found] == [128, 64]
    assert all(each.serves(workload.problem) for each in found)


def test_a_gpus_first_trial_is_its_nearest_neighbours_config():
    workload = parse_workload("dense 2000x1024 1024x1024 float16")
    run = tuner._Run(tuner.Request([workload], HOPPER, budget=1), None, [], print)
    run._known = Seeds([won("dense 2048x1024 1024x1024 float16", 64)], HOPPER)
    first, second, *_ = run._first_kernels(run._new_search(workload))
    assert first.config.tile_n == 64
    assert second == schedules.defaults(workload.problem, HOPPER)[0] != first


def test_a_refresh_takes_another_config_where_the_logged_one_cannot_run():
    logged, unknown = (parse_workload(f"dense {m}x1024 1024x1024 float16") for m in (2048, 2000))

    def first_kernels(workload, where):
        run = tuner._Run(tuner.Request([workload], where, 1, refresh=True), None, [], print)
        run._known = Seeds([won(str(logged), 64)], where)
        return run._first_kernels(run._new_search(workload))

    assert [each.config.tile_n for each in first_kernels(logged, HOPPER)] == [64]
    assert first_kernels(logged, BLACKWELL)[0] == schedules.defaults(logged.problem, BLACKWELL)[0]
    assert first_kernels(unknown, BLACKWELL) == first_kernels(logged, device.cpu()) == []


def test_a_gpu_that_cannot_run_the_winner_begins_with_the_starting_point():
    text = "dot 2048x2048 2048x2048 float16"
    config = {"tile_m": 128, "tile_n": 128, "warps_m": 4, "warps_n": 2, "stages": 3}
    path = folders.SHIPPED_LOGS / "starting_points" / "sm_120.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"workload": text, "family": "cuda.tma_mma_gemm", "config": config}))
    workload, records = parse_workload(text), [won(text, 256)]

    def families(found):
        return [each.family.name for each in found]

    assert families(Seeds(records, HOPPER).of(workload, workload))[0] == "cuda.hopper_gemm"
    seeds, near = Seeds(records, BLACKWELL), parse_workload("dot 3000x2048 2048x2048 bfloat16")
    assert families(seeds.of(workload, workload)) == ["cuda.tma_mma_gemm"]
    assert families(seeds.of_neighbours(near)) == ["cuda.tma_mma_gemm"]
