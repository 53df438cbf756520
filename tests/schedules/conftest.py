import contextlib

import pytest

from tvmops.worker import Worker

pytest.register_assert_rewrite("tests.schedules.checks")


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker()) as worker:
        yield worker
