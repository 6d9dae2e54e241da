import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

from outsize import kernels
from outsize.kernels import cache, target
from outsize.kernels.catalog import Kernel

HASH_ONE_TEXT = """
import sys
import numpy as np
from outsize.kernels.text import hash_texts
[found] = hash_texts(np.array([0, 7]), np.frombuffer(b"outsize", np.uint8))[0].view(np.uint64)
print(found, "compiled" if "numba" in sys.modules else "cached", "torch" in sys.modules)
"""
EXPECTED = str(xxhash.xxh64_intdigest(b"outsize"))


def start(folder):
    return subprocess.Popen(
        [sys.executable, "-c", HASH_ONE_TEXT],
        env={**os.environ, "OUTSIZE_CACHE": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(folder):
    out, errors = start(folder).communicate(timeout=120)
    return *out.split(), errors


def test_a_kernel_is_compiled_once_and_again_if_damaged(tmp_path):
    assert run(tmp_path) == (EXPECTED, "compiled", "False", "")
    assert run(tmp_path) == (EXPECTED, "cached", "False", "")
    [entry] = tmp_path.rglob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(tmp_path) == (EXPECTED, "compiled", "False", "")
    assert run(tmp_path)[1] == "cached"


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    found, _, _, warning = run(tmp_path / "file" / "cache")
    assert found == EXPECTED
    assert "Set OUTSIZE_CACHE to a writable folder" in warning


def test_eight_processes_may_start_at_once(tmp_path):
    children = [start(tmp_path) for _ in range(8)]
    assert [child.communicate(timeout=240)[0].split()[0] for child in children] == [EXPECTED] * 8
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["xxh64.bin"]


@pytest.mark.parametrize("place", [0, 31, 32, -1])
def test_any_flipped_byte_is_a_miss(tmp_path, monkeypatch, place):
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path))
    kernel = Kernel("pool", "float32", 3)
    cache.write(kernel, b"machine code")
    assert cache.read(kernel) == b"machine code"
    stored = bytearray(cache.path_of(kernel).read_bytes())
    stored[place] ^= 1
    cache.path_of(kernel).write_bytes(stored)
    assert cache.read(kernel) is None


def test_another_kernels_file_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path))
    narrow, wide = Kernel("pool", "float32", 3), Kernel("pool", "float32", 300)
    cache.write(wide, b"machine code")
    shutil.copy(cache.path_of(wide), cache.path_of(narrow))
    assert cache.read(narrow) is None


def test_the_key_covers_helper_files_versions_and_the_processor(tmp_path, monkeypatch):
    sources = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "kernels")
    fingerprint = cache.fingerprint.__wrapped__
    seen = [fingerprint(sources)]
    assert seen == [cache.fingerprint()]
    with (sources / "loops" / "shares.py").open("a") as helper:
        helper.write("AHEAD = 8\n")
    seen.append(fingerprint(sources))
    monkeypatch.setattr(cache, "host", lambda: target.host()._replace(features="+other"))
    seen.append(fingerprint(sources))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.0")
    seen.append(fingerprint(sources))
    assert len(set(seen)) == 4
