import contextlib
import importlib
import random

import pytest
from hypothesis import HealthCheck, settings

from tvmops import device, folders, frontends
from tvmops.frontends import dispatch
from tvmops.runtime import counters

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="not a seeded few")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not device.gpus():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("--all-samples"):
        pytest.skip("it runs with --all-samples")


@pytest.fixture(autouse=True)
def log_dir(request, tmp_path, monkeypatch):
    """Each test starts with no logs. All share one kernel cache, apart from the user's."""
    monkeypatch.setenv("TVMOPS_LOG_DIR", str(tmp_path / "logs"))
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(request.config.cache.mkdir("kernels")))
    monkeypatch.delenv("TVMOPS_MODE", raising=False)
    monkeypatch.setattr(folders, "SHIPPED_LOGS", tmp_path / "shipped")
    counters.wait()  # for what an earlier test left in an engine
    dispatch.forget()
    counters.reset()
    return tmp_path / "logs"


@pytest.fixture
def sample(request):
    """Gives a seeded few of some cases, or with `--all-samples` all of them."""
    takes_all = request.config.getoption("--all-samples")
    return lambda cases, few: (
        cases if takes_all else random.Random(0).sample(cases, min(few, len(cases)))
    )


@pytest.fixture
def four_trials(monkeypatch):
    """Searches end by count. With a budget of an hour, the machine's speed then decides nothing."""
    from tvmops.tuning.search import Search

    class Enough(Exception):
        pass

    def explore(search, seeds, deadline, report, until_deadline=Search.explore):
        def count():
            if len(search.times) >= 4:
                raise Enough

        with contextlib.suppress(Enough):
            until_deadline(search, seeds, deadline, count)

    monkeypatch.setattr(Search, "explore", explore)
    monkeypatch.setattr("tvmops.tuning.tuner._COMPARISON_SECONDS", (0.3, 0.3))


@pytest.fixture
def no_tf32():
    """cuDNN's default would make the fallback too loose to check."""
    if not device.gpus() or "torch" not in frontends.installed():
        yield
        return
    convolutions = importlib.import_module("torch").backends.cudnn.conv
    convolutions.fp32_precision = "ieee"
    yield
    convolutions.fp32_precision = "tf32"


@pytest.fixture(
    params=[
        ("numpy", "cpu"),
        ("torch", "cpu"),
        ("mxnet", "cpu"),
        ("mxnet.np", "cpu"),
        pytest.param(("torch", "cuda"), marks=pytest.mark.gpu),
        pytest.param(("mxnet", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def front(request):
    from tests.support import Front

    name, kind = request.param
    if name.partition(".")[0] not in frontends.installed():
        pytest.skip(f"{name} is not installed")
    front = Front(name, kind)
    if not front.framework.benchmarking.reaches(front.device):
        pytest.skip(f"{name} does not reach {front.device}")
    with front.scope():
        yield front
