import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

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
