"""Train a table of 1,000,000,000 × 128 until its rows outgrow the memory, and serve it.

    python -m benchmarks.disk.beyond_memory --memory 2GiB --steps 784

Each step meets 65,536 new rows (32 MiB) and 16,384 of the first step's. A sample of the rows is
checked after training and again in the bundle. The files are removed at the end.
"""

import argparse
import contextlib
import ctypes
import json
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.disk.room import require_disk
from outsize import bundles, optim
from outsize.kernels.ahead import peak_bytes
from outsize.tables import EmbeddingBag

ROWS, WIDTH, NEW, OLD, BAGS = 10**9, 128, 65_536, 16_384, 4096
RATE, GRADIENT = 0.5, torch.ones(BAGS, WIDTH)


def ids_of(numbers: Tensor) -> Tensor:
    """Scatter numbers over the table, one to one."""
    return numbers * 387_420_489 % ROWS


def train(table: EmbeddingBag, steps: int) -> None:
    optimizer = optim.SGD(table.parameters(), lr=RATE)
    for step in range(steps):
        numbers = torch.cat([torch.arange(NEW) + OLD + step * NEW, torch.arange(OLD)])
        table(ids_of(numbers).view(BAGS, -1)).backward(GRADIENT)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 49:
            print(f"{time.strftime('%X')} step {step + 1} of {steps}", file=sys.stderr)


def expected(steps: int) -> tuple[Tensor, Tensor]:
    """Some ids that were trained in every step, once or never, and what their rows must be."""
    numbers = torch.cat([torch.arange(100), torch.randint(OLD + 2 * steps * NEW, (10_000,))])
    rows = EmbeddingBag(None, WIDTH, seed=0).take(ids_of(numbers))
    rows[(numbers >= OLD) & (numbers < OLD + steps * NEW)] -= RATE
    for _ in range(steps):
        rows[numbers < OLD] -= RATE
    return ids_of(numbers), rows


def restart_peak() -> int:
    """Make the peak resident size the present one, and return it."""
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but resident would hide new use.
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def disk_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # A merge has removed it.
            total += path.stat().st_size
    return total


@contextlib.contextmanager
def watching(folder: Path) -> Iterator[list[int]]:
    """Gather the folder's size five times a second."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            sizes.append(disk_bytes(folder))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def measure(folder: Path, memory: str, steps: int) -> dict[str, float]:
    ids, rows = expected(steps)
    bags, path = ids[:, None], folder / "table"
    # The compiler's memory is not the table's.
    warm = EmbeddingBag(ROWS, WIDTH, mode="sum", path=folder / "warm", memory="64MiB")
    train(warm, 3)
    warm.take(ids)
    bundles.load(bundles.save(warm, (bags[:2],), folder / "warm-bundle"))(bags)
    warm.close()
    for name in ("warm", "warm-bundle"):
        shutil.rmtree(folder / name)

    before, start = restart_peak(), time.perf_counter()
    table = EmbeddingBag(ROWS, WIDTH, mode="sum", seed=0, path=path, memory=memory)
    found = {"opening_seconds": time.perf_counter() - start}
    with watching(path) as sizes:
        train(table, steps)
        table.flush()
    found["training_seconds"] = time.perf_counter() - start
    assert torch.equal(table.take(ids), rows)
    found |= {"added_bytes": peak_bytes() - before, "peak_bytes": peak_bytes()}
    found |= {"disk_bytes": disk_bytes(path), "peak_disk_bytes": max(sizes)}
    table.close()

    before, start = restart_peak(), time.perf_counter()
    table = EmbeddingBag(ROWS, WIDTH, mode="sum", path=path, memory=memory)
    version = bundles.save(table, (bags[:2],), folder / "bundle")
    table.close()
    found["bundling_seconds"], start = time.perf_counter() - start, time.perf_counter()
    (bundle := bundles.load(version))(bags[:1])
    found["first_answer_seconds"] = time.perf_counter() - start
    assert torch.equal(bundle(bags), rows)
    return found | {"bundle_added_bytes": peak_bytes() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a place on the disk to be measured")
    parser.add_argument("--memory", default="2GiB")
    parser.add_argument("--steps", type=int, default=784)
    options = parser.parse_args()
    touched = OLD + options.steps * NEW
    # A merge, and later the bundle, holds a second copy of each row and its index entry.
    require_disk(parser, options.folder, 2 * touched * (4 * WIDTH + 16))
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=options.folder) as folder:
        found = measure(Path(folder), options.memory, options.steps)
    print(json.dumps({"touched_bytes": touched * WIDTH * 4, **found}))


if __name__ == "__main__":
    main()
