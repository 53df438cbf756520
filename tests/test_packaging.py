import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_one_package_that_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "-w", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    shutil.rmtree(source)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["tvmops"]
    logs = [
        {path.name for path in folder.glob("**/*.jsonl")}
        for folder in (ROOT / "tuning_logs", site / "tvmops/tuning_logs")
    ]
    assert logs[0] == logs[1] != set()
    script = """
import numpy as np, tvmops, tvmops.cli
with tvmops.mode("tuned"):
    print(tvmops.__file__, tvmops.dot(np.ones(5, "f"), np.ones(5, "f")))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert output == f"{site}/tvmops/__init__.py 5.0\n"


@pytest.mark.parametrize(
    ("package", "first_to_need_numpy_2"),
    [("contourpy", "1.4"), ("ml_dtypes", "0.6"), ("scipy", "1.18")],
)
def test_the_cuda_extra_leaves_numpy_1_in_place_for_the_fork(package, first_to_need_numpy_2):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"])
    versions = defaultdict(SpecifierSet)
    for each in needed:
        versions[each.name] &= each.specifier
    assert "1.26.4" in versions["numpy"]
    assert first_to_need_numpy_2 not in versions[package]
