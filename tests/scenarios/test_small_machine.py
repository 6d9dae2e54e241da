import re
import subprocess
import sys
from pathlib import Path

from outsize.kernels.ahead import compile_ahead
from outsize.kernels.catalog import Kernel

EXAMPLE = Path(__file__).parents[2] / "examples" / "small_machine.py"


def test_a_first_run_compiles_only_what_it_uses_in_little_memory():
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", run.stdout).groups())
    assert last < first / 50
    used = "adam-float32-32, fill-float32-32, group, insert, pool-float32-32, resolve, scatter"
    assert f"compiled 7 kernels: {used}" in run.stdout
    assert 0 < int(re.search(r"(\d+) MB added", run.stdout)[1]) < 300


def test_the_heaviest_kernel_compiles_in_300_megabytes_at_any_width(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path))
    assert compile_ahead(Kernel("adam", "float16", 1_000_003)).peak_bytes < 300e6
