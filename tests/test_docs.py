import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The other pages with examples are run by the tests of the feed and the trainer.
PAGES = "cluster disk-tables optimizers sharding snapshots tables volumes"


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES.split())])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    names = {"__name__": "__main__"}  # A page's later examples may go on from its earlier ones.
    for example in examples:
        exec(example, names)


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M
            )
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in ["", *anchors], f"{page.name}: {path}#{anchor}"
