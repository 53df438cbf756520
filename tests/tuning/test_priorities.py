from tests.cli.test_commands import ON_CPU, run
from tests.support import make_record
from tvmops import device
from tvmops.logs import log
from tvmops.logs.parsing import parse_workload
from tvmops.tuning.priorities import Priorities


def dense(rows, outputs=384):
    return parse_workload(f"dense {rows}x384 {outputs}x384 float32 bias")


def priorities(calls, *won):
    return Priorities(calls, device.cpu(), list(map(make_record, won)))


def test_varying_lengths_have_a_few_representatives_that_keep_their_cost():
    calls = {dense(rows, outputs): 6 for rows in range(16, 129) for outputs in (384, 1536)}
    chosen = priorities(calls).representatives()
    assert 4 <= len(chosen) <= 12
    before, after = (sum(priorities(each).costs.values()) for each in (calls, chosen))
    assert abs(after / before - 1) < 0.02


def test_a_workload_that_has_won_stays_its_ranges_representative():
    calls = {dense(rows): 2 for rows in range(100, 110)}
    assert list(priorities(calls).representatives()) == [dense(109)]
    assert list(priorities(calls, dense(103)).representatives()) == [dense(103)]


def test_similar_layers_and_a_plain_list_are_all_tuned():
    layers = {dense(64, 1152): 12, dense(64, 1536): 12}
    sweep = {dense(rows): 1 for rows in range(100, 110)}
    for calls in (layers, sweep):
        assert priorities(calls).representatives() == calls


def test_the_unreached_come_first_and_then_the_oldest_winners():
    small, medium, large, huge = map(dense, (1, 10, 100, 1000))
    calls = dict.fromkeys([small, medium, large, huge], 1)
    assert priorities(calls, large, huge).in_order() == [medium, small, large, huge]


def test_only_a_programs_cheapest_workloads_are_minor():
    assert priorities({dense(1): 2, dense(1000): 100}).minor() == {dense(1)}
    assert priorities({dense(1): 1, dense(100_000): 1}).minor() == set()


def test_of_a_long_file_the_costliest_are_tuned_and_one_line_counts_the_rest(tmp_path):
    lines = (f"dot {rows}x8 8x8 float32\n" for rows in range(1, 5001))
    (tmp_path / "shapes.txt").write_text("".join(lines))
    output = run(f"tune --file {tmp_path}/shapes.txt --budget 2s {ON_CPU}")
    won = [each.workload for each in log.read_all() if each.kind == "winner"]
    assert won == [f"dot {5000 - rank}x8 8x8 float32" for rank in range(len(won))] != []
    assert f"dot 1x8 8x8 float32 and {4999 - len(won):,} more" in output
    assert len(output.splitlines()) < 40
