import json
import subprocess
import sys

import pytest

from outsize.kernels import cache
from outsize.kernels.catalog import kernels_for


def outsize(*arguments):
    command = [sys.executable, "-m", "outsize", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_kernels_are_compiled_into_the_cache_and_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path))
    costs = json.loads(outsize("kernels", "--widths", "24", "--dtypes", "float16", "--json").stdout)
    expected = kernels_for([24], ["float16"])
    assert [cost["name"] for cost in costs] == [kernel.name for kernel in expected]
    assert all(cost.keys() == {"name", "seconds", "peak_bytes"} for cost in costs)
    assert all(cost["seconds"] > 0 and 20e6 < cost["peak_bytes"] < 300e6 for cost in costs)
    assert all(map(cache.read, expected))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--widths", "wide"], '--widths takes whole numbers, as in 16,64, not "wide"'),
        (["--widths", "0"], "a width must be at least 1"),
        (["--dtypes", "float64"], '"float64" is not a row dtype'),
        ([], "Set OUTSIZE_CACHE to a writable folder"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, arguments, text):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path / "file"))
    run = outsize("kernels", *arguments)
    assert run.returncode == 1
    [line] = run.stderr.splitlines()
    assert text in line
