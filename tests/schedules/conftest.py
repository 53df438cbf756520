import contextlib

import pytest

from tests.schedules import targets
from tvmops.worker import Worker

pytest.register_assert_rewrite("tests.schedules.checks")


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker()) as worker:
        yield worker


@pytest.fixture(params=targets.NAMES)
def target(request, worker):
    return targets.Target(request.param, worker)
