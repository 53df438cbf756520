import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import run_script
from tvmops import frontends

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


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["mxnet", "torch"])
def test_the_examples_of_compiling_run(framework):
    if framework not in frontends.installed():
        pytest.skip("it is not installed")
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "compile.md").read_text(), re.DOTALL
    )
    (example,) = (each for each in examples if f"import {framework}" in each)
    output, _ = run_script(
        example.replace("import tvmops\nimport mx", "import tvmops.mxnet\nimport mx")
    )
    assert output.startswith("(4096, 128)\n")
    assert re.search(r"epilogue=\w+\(y\) .* the kernel took", output)
