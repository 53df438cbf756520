"""Whatever the parsers and the log reader are given, they accept it or say what is wrong."""

import json
import re
import warnings

import msgspec
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tvmops
from tests.support import log_a_dot, make_comparison, make_record
from tvmops import device, schedules
from tvmops.errors import InputError, TvmopsError
from tvmops.frontends import dispatch
from tvmops.logs import log, parsing
from tvmops.logs.records import Settings
from tvmops.ops import OPERATORS
from tvmops.ops.options import readers_of
from tvmops.runtime import modes, policy
from tvmops.tuning import limits
from tvmops.tuning.budget import parse_duration
from tvmops.tuning.targets import parse_target

WORKLOADS = [
    "dot 16x16 16x16 float32",
    "dot 16x4096 4096x4096 bfloat16 transpose_b",
    "batch_dot 6x5x4 6x5x7 float16 transpose_a",
    "dense 128x64 32x64 float16 bias activation=gelu",
    "addmm 8x16 16x24 float32 bias",
    "conv2d 2x4x8x8 6x2x3x3 float16 stride=2,1 padding=1 groups=2 channels_last bias",
    "conv2d 1x8x9x9 8x1x3x3 float32 dilation=2 groups=8",
    "softmax 2x21x64 float16 axis=1",
    "layernorm 8x4 float32 beta=none backward",
    "groupnorm 8x16x4x4 bfloat16 num_groups=4 channels_last activation=silu",
    "add 32 32 float16",
    "mul 6x8 1x8 float32",
    "copy 7 float32",
    "sum 3x20 float16 axis=1",
    "rmsnorm 3x20 float16 gamma=none",
    "dense 3x20 7x20 float16 bias epilogue=relu(y*s)+r s=7:float32 r=3x7",
    "layernorm 3x20 float32 prologue=x+r returns_prologue r=3x20",
]
TARGETS = ["cuda", "cuda -arch=sm_120", "gpu --arch sm_90a", "llvm -mcpu=znver4", "cpu -mcpu=neon"]
DEVICES = [device.cpu(), device.nominal_gpu(90)]
OPTIONS = sorted({"calls"}.union(*(readers_of(each.options_type) for each in OPERATORS.values())))

numbers = st.sampled_from([0, 1, 2, 3, 4, 8, -1, -2, 2**31, 10**18 - 1, 2**64, 10**49])
shapes = st.lists(numbers.map(abs).map(str), min_size=1, max_size=6).map("x".join)
values = st.sampled_from(["", "none", "true", "nan", "1e999", "nhwc", "relu", "0,2", "(1,)", "²"])
options = st.builds("{}={}".format, st.sampled_from(OPTIONS), values | numbers)
#: Digits and spaces that are not ASCII's, and letters that grow when their case changes.
marks = st.sampled_from([*"x×*=,#-'\" \t\r\n\0\x85\u2028\ufeff٣İß"]) | st.text(max_size=3)


@st.composite
def mutated(draw, valid, pieces, split=list, join="".join):
    """A few of the parts are dropped, repeated, replaced, or joined by new ones."""
    parts = split(draw(valid))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(parts)))
        old, new = parts[at : at + 1], [draw(pieces)]
        parts[at : at + 1] = draw(st.sampled_from([new, old + new, old * 2, []]))
    return join(parts)


def with_other_numbers(text):
    """Equal numbers stay equal, so most operands still fit each other."""
    number = r"(?<![a-z0-9]{2})[0-9]+|(?<=x)[0-9]+"
    table = st.dictionaries(st.sampled_from(re.findall(number, text)), numbers, max_size=3)
    return table.map(lambda new: re.sub(number, lambda old: str(new.get(old[0], old[0])), text))


def with_other_shapes(text):
    name = text.split()[0]
    count, readers = len(OPERATORS[name].required), sorted(readers_of(OPERATORS[name].options_type))
    own = st.builds("{}={}".format, st.sampled_from(readers), values | numbers)
    return st.builds(
        lambda shape, more: " ".join([name, *[shape] * count, *text.split()[count + 1 :], *more]),
        shapes,
        st.lists(own, max_size=2),
    )


def mutated_bytes(valid):
    return mutated(valid, st.integers(0, 255), join=bytes)


valid_workloads = st.sampled_from(WORKLOADS)
workload_texts = st.one_of(
    valid_workloads.flatmap(with_other_numbers),
    valid_workloads.flatmap(with_other_shapes),
    mutated(valid_workloads, options | shapes | marks, str.split, " ".join),
    mutated(valid_workloads, marks),
    st.text(),
)


def assert_round_trips(workload):
    assert parsing.parse_workload(str(workload)) == workload


@given(st.lists(workload_texts, min_size=5))
@example(["copy 1000000000x1000000000 float32"])  # merged, it has 19 digits
@example([f"groupnorm {'1x' * 480}1 f32 num_groups=1 layout=nhwc"])  # its spelling is longer
@example([f"groupnorm {'999999999x' * 40}1 float32 num_groups=1"])  # its bytes overflow a float
def test_any_text_is_a_workload_with_one_spelling_or_a_clear_error(texts):
    for text in texts:
        try:
            workload = parsing.parse_workload(text)
        except InputError:
            continue
        assert_round_trips(workload)
        # The tuner's first question, and then its second.
        if not limits.refusal(workload, device.cpu()):
            assert schedules.defaults(workload.problem, device.cpu())


@given(st.lists(workload_texts, max_size=3), st.booleans())
def test_any_command_line_is_workloads_or_a_clear_error(texts, is_quoted):
    try:
        counted = parsing.parse_arguments(texts if is_quoted else " ".join(texts).split())
    except InputError:
        return
    for workload, calls in counted.items():
        assert_round_trips(workload)
        assert calls > 0


files = st.lists(valid_workloads | workload_texts, max_size=4).map("\n".join).map(str.encode)


@given(mutated_bytes(files) | st.binary())
def test_any_file_is_workloads_or_an_error_with_its_first_bad_line(tmp_path, content):
    def read(content):
        (tmp_path / "shapes.txt").write_bytes(content)
        try:
            return parsing.read_workloads(tmp_path / "shapes.txt"), ""
        except InputError as error:
            return {}, str(error).removeprefix(str(tmp_path / "shapes.txt"))

    counted, error = read(content)
    if found := re.match(r", line ([0-9]+): .", error):
        lines, number = content.splitlines(), int(found[1])
        assert read(lines[number - 1])[1].startswith(", line 1: ")
        counted, error = read(b"\n".join(lines[: number - 1]))
    assert error == ("" if counted else " holds no workload")
    written = "\n".join(f"{workload} calls={calls}" for workload, calls in counted.items())
    assert read(written.encode())[0] == counted


target_words = st.sampled_from(" ".join(TARGETS).split()) | numbers.map("-arch=sm_{}".format)


@given(
    mutated(st.sampled_from(TARGETS), marks | st.sampled_from("0123456789"))
    | mutated(st.sampled_from(TARGETS), target_words, str.split, " ".join)
    | st.text()
)
def test_any_text_is_a_target_with_one_spelling_or_a_clear_error(text):
    try:
        target = parse_target(text)
    except InputError:
        return
    option = "-arch" if target.kind == "cuda" else "-mcpu"
    assert parse_target(f"{target.kind} {option}={target.arch}" if target.arch else text) == target
    assert not target.arch or target.takes(target.nominal())


@given(mutated(st.sampled_from(["90", "1.5 min", ".5h"]), marks | numbers.map(str)) | st.text())
def test_any_text_is_a_duration_or_a_clear_error(text):
    try:
        seconds = parse_duration(text)
    except InputError:
        return
    assert 0 < seconds < 1e6


CALLER = policy.Caller("numpy", Settings(2))
WON = make_comparison("numpy", CALLER.settings, kernel=2, waited=2)
RECORDS = [
    msgspec.to_builtins(make_record(parsing.parse_workload(text), where, [WON]))
    for text in WORKLOADS
    for where in DEVICES
]
json_values = st.recursive(
    st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
#: What a field may hold and still be read, which lets a record reach the dispatcher.
lookalikes = {
    int: numbers | st.sampled_from([16, 32, 64, 128, 256]),
    float: st.sampled_from([0.0, 5e-324, 1.0, 1.7e308, -1.0]),
    str: st.sampled_from(["", "trial", *WORKLOADS, *(each.name for each in schedules.FAMILIES)]),
}


@st.composite
def edited(draw, value):
    """With one part, at any depth, changed or left out."""
    if not (value and isinstance(value, dict | list | tuple)):
        return draw(lookalikes.get(type(value), json_values) | json_values)
    parts = dict(value if isinstance(value, dict) else enumerate(value))
    key = draw(st.sampled_from(list(parts)))
    parts[key] = draw(edited(parts[key]))
    if draw(st.integers(0, 9)) == 9:
        del parts[key]
    return parts if isinstance(value, dict) else list(parts.values())


def as_line(record):
    return json.dumps(record).encode()


def with_another_workload(record):
    texts = with_other_numbers(record["workload"]) | workload_texts
    extras = st.sampled_from([{}, {}, {"definition": "0123"}, {"revision": 0}])
    return st.builds(lambda text, extra: record | {"workload": text} | extra, texts, extras)


def with_another_kernel(record):
    kernels = st.sampled_from([each for each in schedules.FAMILIES if each.is_listed]).flatmap(
        lambda family: st.fixed_dictionaries(
            {
                "family": st.just(family.name),
                "revision": st.just(family.revision),
                "config": st.fixed_dictionaries(
                    {name: st.sampled_from(each) for name, each in family.choices.items()}
                ),
            }
        )
    )
    return kernels.map(lambda kernel: record | kernel)


def lines_like(record):
    changed = edited(record) | with_another_workload(record) | with_another_kernel(record)
    return changed.map(as_line) | mutated_bytes(st.just(as_line(record)))


def write_log(content):
    path = log.path_for(device.cpu())
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    dispatch.forget()
    return path


log_lines = st.lists(st.sampled_from(RECORDS).flatmap(lines_like) | st.binary(), max_size=8)


@given(log_lines)
@example([b"[" * 100_000, b'{"format":1,"later":' + b"[" * 100_000])
@example([as_line(RECORDS[0] | {"workload": "dot 16x16 16x16 fp32"})])
def test_each_line_of_any_log_is_a_record_or_a_named_problem(lines):
    content = b"\n".join([as_line(RECORDS[0]), *lines, as_line(RECORDS[1])])
    found = log.read(path := write_log(content))
    filled = {number for number, line in enumerate(content.split(b"\n"), 1) if line.strip()}
    named = [re.match(rf"{re.escape(str(path))}, line ([0-9]+): .", p) for p in found.problems]
    assert all(named), found.problems
    assert len(filled - {int(each[1]) for each in named}) == len(found.records)
    assert [found.records[0], found.records[-1]] == msgspec.convert(RECORDS[:2], list[log.Record])
    for record in found.records:  # or no call would ever find it
        assert record.definition or str(log.workload_of(record)) == record.workload

    path.unlink()
    log.append(path, found.records)
    assert log.read(path) == log.Log(path, found.records)


@pytest.mark.filterwarnings("ignore:tvmops skips")
@pytest.mark.parametrize("checked", [0, 100], ids=["past the checked workloads", "checked"])
@given(log_lines)
@example([as_line(RECORDS[0] | {"workload": "dense 3x0 7x0 float16 bias epilogue=relu(y)"})])
def test_any_log_chooses_a_kernel_that_serves_the_call_or_none(monkeypatch, checked, lines):
    monkeypatch.setattr(policy, "_CHECKED_AT_FIRST_CALL", checked)
    write_log(b"\n".join(lines))
    for text in policy.winners():
        try:
            logged = parsing.parse_workload(text)
        except InputError:
            continue
        # With twice the rows, most have the logged one as their neighbour.
        doubled = re.sub(r"(?<= )[0-9]{1,9}\b|(?<= )[0-9]{1,9}(?=x)", twice, text, count=1)
        for workload in {logged, *accepted(doubled), *map(parsing.parse_workload, WORKLOADS)}:
            if workload.operator == logged.operator:
                assert_choices_serve(workload)


def twice(found):
    return str(2 * int(found[0]))


def accepted(text):
    try:
        return [parsing.parse_workload(text)]
    except InputError:
        return []


def assert_choices_serve(workload):
    for where in DEVICES:
        for mode in (modes.AUTO, modes.TUNED):
            try:
                choice = policy.choose(workload, where, CALLER, mode)
            except TvmopsError:
                assert mode is modes.TUNED
                continue
            assert choice.explanation().reason
            assert choice.candidate is None or choice.candidate.serves(workload.problem)


@given(st.data())
def test_a_call_is_right_whatever_became_of_its_record(data):
    a = np.ones((16, 16), np.float32)
    write_log(b"")
    record = msgspec.to_builtins(log_a_dot(a, a))
    # Any other kernel would take seconds to compile.
    kernel = {name: record.pop(name) for name in ("family", "config")}
    write_log(as_line(kernel | data.draw(edited(record))))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (16, 12):
            assert (tvmops.dot(a[:rows], a) == 16).all()
            assert tvmops.explain(tvmops.dot, a[:rows], a).reason
    assert [".jsonl, line 1: " in str(each.message) for each in caught] in ([], [True])
