"""How tables are fitted to piped output."""

import io

import pytest

from tvmops.display import WIDTH, new_table, show


def shown(text, numbers, *rows):
    table, output = new_table(text, numbers), io.StringIO()
    for row in rows:
        table.add_row(*row)
    show(table, file=output)
    return output.getvalue().splitlines()


def test_a_column_that_is_empty_in_every_row_is_dropped():
    rows = ("", "a", "-", "1.0", ""), ("-", "b", "", "-", "")
    heading, _, *lines = shown(["note", "name"], ["before", "after", "later"], *rows)
    assert heading.split() == ["name", "after"]
    assert [line.split() for line in lines] == [["a", "1.0"], ["b", "-"]]


@pytest.mark.parametrize("count", range(1, 9))
def test_text_wraps_at_spaces_and_numbers_stay_whole(count):
    workload = "conv2d 128x256x32x32 256x256x3x3 float16 padding=1 channels-last bias " * 2
    numbers = ["123,456"] * count
    lines = shown(["workload"], ["time of one call"] * count, (workload, *numbers))
    assert max(map(len, lines)) <= WIDTH
    body = " ".join(lines).rpartition("─")[2]
    assert sorted(body.split()) == sorted(workload.split() + numbers)


def test_a_table_of_too_many_numbers_overflows_and_cuts_none():
    numbers = [f"{each},000,000" for each in range(100, 120)]
    *_, line = shown(["name"], ["n"] * len(numbers), ("first", *numbers))
    assert line.split() == ["first", *numbers]


def test_a_path_that_is_longer_than_the_line_is_folded():
    path = "/folder" * 30
    lines = shown(["log"], ["records"], (path, "12"))
    assert max(map(len, lines)) <= WIDTH
    assert "".join(line.split()[0] for line in lines[2:]) == path
