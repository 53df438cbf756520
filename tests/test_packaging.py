import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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
        {path.name for path in folder.glob("*.jsonl")}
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
