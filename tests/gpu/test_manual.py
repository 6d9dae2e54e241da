"""The examples that name a GPU. tests/docs runs the others."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def names_a_gpu(page):
    return "cuda" in "".join(examples(page))


@pytest.mark.parametrize("page", [*filter(names_a_gpu, PAGES)], ids=lambda page: page.name)
def test_python_examples_run(page, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, example in enumerate(examples(page)):
        if number == 0 or "cuda" in example:  # It may go on from the page's first.
            exec(example.replace("cuda", gpu.type), names)


@pytest.mark.long
def test_commands_run(gpu, tmp_path, monkeypatch):
    for module in ("nibabel", "PIL", "trustme"):
        pytest.importorskip(module)
    shell = runpy.run_path(str(ROOT / "tests/docs/test_commands.py"))
    typed = [command for page in PAGES for command in shell["commands"](page, gpu=True)]
    assert typed
    shell["run_commands"](typed, tmp_path, monkeypatch)
