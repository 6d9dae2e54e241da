import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    """Those that name a GPU are run by tests/gpu."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if "cuda" not in block]


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}  # A page's later examples may go on from its earlier ones.
    for example in examples(page):
        exec(example, names)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M
            )
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in ["", *anchors], f"{page.name}: {path}#{anchor}"


def source_paths(page):
    """A bare name such as `net.py` is the reader's own file, except on the architecture page."""
    text = page.read_text()
    found = re.findall(r"(?<![\w./-])(?:\w+/)+\w+\.py\b|(?<=`)tests/[\w./]*", text)
    if page.name == "architecture.md":
        found += re.findall(r"`([\w./]+(?:\.py|/))`", text)
    return found


def test_the_source_paths_that_pages_name_exist():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    named = {(page.name, path) for page in pages for path in source_paths(page)}
    assert ("architecture.md", "tables/table.py") in named
    roots = (ROOT, ROOT / "src/outsize")
    missing = [(page, path) for page, path in named if not any((r / path).exists() for r in roots)]
    assert missing == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_chart_shows_the_readmes_ratios():
    draw = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["draw"]
    assert (ROOT / "docs/speed.svg").read_text() == draw((ROOT / "README.md").read_text())
