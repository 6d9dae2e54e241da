"""Bundles of big tables: how soon they answer, how fast, and what a new version adds."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.disk.cases import LENGTH, WIDTH, Row, _drop_from_page_cache, _written_out
from benchmarks.tables.timing import draw_ids, interleave
from outsize import bundles
from outsize.tables import EmbeddingBag
from outsize.units import format_size

KINDS = ("memory", "disk")
_FIRST_ANSWER = f"""
import sys, time, torch
from outsize import bundles

ids = torch.randint(int(sys.argv[2]), (1, {LENGTH}))
start = time.perf_counter()
bundles.load(sys.argv[1])(ids)
print(time.perf_counter() - start)
"""


def _disk_bytes(folder: Path) -> int:
    found = (path.stat() for path in folder.rglob("*"))
    return sum({status.st_ino: status.st_size for status in found}.values())


def save_versions(rows: int, folder: Path) -> Iterator[Row]:
    """Of each kind, a version with every row, and one in which a hundredth have changed."""
    in_memory = EmbeddingBag(rows, WIDTH, mode="sum")
    on_disk = _written_out(in_memory, folder, "1GiB")
    changed, example = torch.arange(0, rows, 100), (torch.zeros(2, LENGTH, dtype=torch.int64),)
    for kind, table in zip(KINDS, (in_memory, on_disk), strict=True):
        costs = []
        for _ in range(2):
            before, start = _disk_bytes(folder / kind), time.perf_counter()
            bundles.save(table, example, folder / kind)
            seconds = time.perf_counter() - start
            costs.append(f"{format_size(_disk_bytes(folder / kind) - before)}, {seconds:.1f} s")
            table.add(changed, torch.ones(len(changed), WIDTH))
        yield f"New version, 1% changed, {kind}", costs[1], f"first version: {costs[0]}", ""
    on_disk.close()


def _first_answer(version: Path, rows: int) -> float:
    _drop_from_page_cache(version)
    command = [sys.executable, "-c", _FIRST_ANSWER, str(version), str(rows)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def first_answers(rows: int, folder: Path, tiny: Path) -> Iterator[Row]:
    """Load and look up once, in a new process, with none of the files in the page cache."""
    for kind in KINDS:
        least = statistics.median(_first_answer(tiny / kind / "2", 100) for _ in range(3))
        for version, label in (("1", "whole"), ("2", "patched")):
            seconds = _first_answer(folder / kind / version, rows)
            verdict = f"{seconds - least:+.2f} s" + (" (over 2 s)" if seconds - least > 2 else "")
            measure = f"First answer, {kind}, {label}"
            yield measure, f"{seconds:.2f} s", f"100 rows: {least:.2f} s", verdict


def lookups(rows: int, folder: Path) -> Iterator[Row]:
    """Calls of a loaded bundle whose rows are in the page cache."""
    names = ("memory/1", "memory/2", "disk/1", "disk/2")
    loaded = {name: bundles.load(folder / name) for name in names}
    for bags in (1, 256):
        batches = draw_ids("Zipf", rows, (21, bags, LENGTH))
        for bundle in loaded.values():
            for ids in batches:
                bundle(ids)
        found = interleave(
            {name: lambda n, b=b, ids=batches: b(ids[n % 21]) for name, b in loaded.items()}
        )
        plain = found.pop("memory/1")
        for name, seconds in found.items():
            label = name.replace("/1", ", whole").replace("/2", ", patched")
            cells = f"{seconds * 1e6:,.0f} µs", f"memory, whole: {plain * 1e6:,.0f} µs"
            yield f"Call with {bags} × {LENGTH} ids, {label}", *cells, f"{plain / seconds:.2f}×"


def serving(rows: int, folder: Path) -> Iterator[Row]:
    """A fifth more rows than the other cases have make 6 GB."""
    rows += rows // 5
    list(save_versions(100, folder / "tiny"))
    yield from save_versions(rows, folder / "big")
    yield from first_answers(rows, folder / "big", folder / "tiny")
    yield from lookups(rows, folder / "big")
