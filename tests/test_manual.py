import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import slow
from tvmops import frontends
from tvmops.logs.parsing import parse_workload
from tvmops.worker import child_environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_plot_shows_the_table_of_headline_results():
    script = runpy.run_path(str(ROOT / "docs" / "draw_headline.py"))
    speedups = script["headlines"]()
    texts = [text.strip() for text in ElementTree.parse(script["PICTURE"]).getroot().itertext()]
    assert [text for text in texts if text in speedups] == list(speedups)
    figures = [float(text[:-1]) for text in texts if re.fullmatch(r"[0-9]+\.[0-9]{2}x", text)]
    assert figures[-len(speedups) :] == list(speedups.values())
    assert min(speedups.values()) < 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert anchor in ["", *anchors], f"{name}#{anchor}"


def opening_example(page):
    """The blocks of code before the first section, with every budget cut to a second."""
    opening = re.sub(r"\b(20s|[12]m)\b", "1s", page.read_text().partition("\n## ")[0])
    blocks = re.findall(r"```(python|sh)\n(.*?)```", opening, re.DOTALL)
    return [(language, code) for language, code in blocks if not code.startswith("make")]


def run_blocks(blocks, folder):
    """A Python block that begins with a file's name is saved under it. Returns all the output."""
    shell = f'set -e; tvmops() {{ "{sys.executable}" -P -m tvmops "$@"; }}\n'
    needed = re.findall(r"(?:import|--framework) (mxnet|torch)", str(blocks))
    if not set(needed) <= set(frontends.installed()):
        pytest.skip("its framework is not installed")
    output = ""
    for language, code in blocks:
        if named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
            continue
        command = ["bash", "-c", shell + code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        output += (done.stdout + done.stderr).decode()
    return output


#: What each page's example shows, if it did its work.
SHOWN = {
    "README.md": r"the kernel( took|.s error).*\(1000, 512\)",
    "architecture.md": r"dense 1024x768 3072x768 float16 bias \d+\ncuda\.tma_mma_gemm",
    "benchmarks.md": "dot 256x256 256x256 float32",
    "compile.md": r"^\(4096, 128\)\n.*epilogue=",
    "custom.md": "Logged in.*rmsnorm 1024x1024 1024",
    "deployment.md": r"kernel\(s\) are ready in tuned.*the kernel took",
    "dispatch.md": "'tuned': 1, 'fallback': 1",
    "fallbacks.md": "is not tuned.*the kernel needs contiguous arrays",
    "figures-cpu.md": "softmax 32x4096 float32",
    "figures-gpu.md": "softmax 32x4096 float16",
    "kernels.md": r"cuda\.tma_mma_gemm.*cuda\.mma_gemm",
    "logs.md": r"Your logs are in.*winner\(s\)",
    "mxnet.md": r"^\[?1000\.",
    "operators.md": r"\[8, 128, 3072\].*layernorm 1024x768",
    "programs.md": "Tuning 3 workload.*to gain|should save",
    "tuning.md": "Logged in.*the kernel took",
    "workloads.md": "softmax 8x21x4096.*layernorm 4096x768.*Nothing was run",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_page_opens_with_an_example_that_runs(page, tmp_path):
    assert re.search(SHOWN[page.name], run_blocks(opening_example(page), tmp_path), re.DOTALL)


@pytest.mark.parametrize("name", ["programs.md", *slow("compile.md")])
def test_the_examples_for_pytorch_run(name, tmp_path):
    text = (ROOT / "docs" / name).read_text()
    (example,) = re.findall(r"```python\n(import torch.*?)```", text, re.DOTALL)
    output = run_blocks([("python", f"{example}print(tvmops.stats())")], tmp_path)
    assert re.search("dense 4096x.*'fallback'|epilogue=gelu", output)


def test_the_listed_workloads_can_be_read():
    text = (ROOT / "docs" / "workloads.md").read_text()
    lines = "".join(re.findall(r"\n\n```\n(.*?)```", text, re.DOTALL)).splitlines()
    assert len({parse_workload(line) for line in lines}) == len(lines) > 10
