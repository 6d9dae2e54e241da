import os
from pathlib import Path

import pytest

from outsize import cluster


@pytest.fixture(autouse=True)
def kernels_for_any_size(monkeypatch):
    """These tests' small files stand for large ones."""
    monkeypatch.setattr("outsize.feed.records.delimited._WORTH_KERNELS", 0)


@pytest.fixture
def as_worker(monkeypatch):
    """Pass for one worker of several. Shares come from arithmetic, so no other need exist."""

    def as_worker(rank, workers):
        monkeypatch.setattr(cluster, "rank", lambda: rank)
        monkeypatch.setattr(cluster, "size", lambda: workers)

    return as_worker


@pytest.fixture
def children():
    """Lists the processes that this one has started since the test began, and not yet reaped."""

    def everyone():
        found = set()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            try:
                parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                continue
            if parent == os.getpid():
                found.add(int(stat.parent.name))
        return found

    before = everyone()
    return lambda: sorted(everyone() - before)
