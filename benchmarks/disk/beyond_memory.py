"""Train a table of 1,000,000,000 × 128 until its rows outgrow the memory, and check them.

    python -m benchmarks.disk.beyond_memory FOLDER --memory 4GiB --steps 860

Each step meets 65,536 new rows and 16,384 of the first step's. The folder is left in place, and a
later run with `--start` goes on from it.
"""

import argparse
import ctypes
import json
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from outsize import optim
from outsize.kernels.ahead import peak_bytes
from outsize.tables import EmbeddingBag

ROWS, WIDTH, NEW, OLD, BAGS = 10**9, 128, 65_536, 16_384, 4096
RATE, GRADIENT = 0.5, torch.ones(BAGS, WIDTH)


def ids_of(numbers: Tensor) -> Tensor:
    """Scatter numbers over the table, one to one."""
    return numbers * 387_420_489 % ROWS


def train(table: EmbeddingBag, steps: range) -> None:
    optimizer = optim.SGD(table.parameters(), lr=RATE)
    for step in steps:
        numbers = torch.cat([torch.arange(NEW) + OLD + step * NEW, torch.arange(OLD)])
        table(ids_of(numbers).view(BAGS, -1)).backward(GRADIENT)
        optimizer.step()
        optimizer.zero_grad()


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory", default="4GiB")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--steps", type=int, default=860)
    options = parser.parse_args()

    ids, rows = expected(options.steps)
    with tempfile.TemporaryDirectory() as scratch:  # The compiler's memory is not the table's.
        warm = EmbeddingBag(ROWS, WIDTH, mode="sum", path=scratch, memory="64MiB")
        train(warm, range(3))
        warm.take(ids)
        warm.close()
    before, start = restart_peak(), time.perf_counter()
    table = EmbeddingBag(
        ROWS, WIDTH, mode="sum", seed=0, path=options.folder, memory=options.memory
    )
    opened = time.perf_counter()
    train(table, range(options.start, options.steps))
    table.flush()
    trained = time.perf_counter()
    assert torch.equal(table.take(ids), rows)
    result = {
        "touched_bytes": (OLD + options.steps * NEW) * WIDTH * 4,
        "disk_bytes": sum(path.stat().st_size for path in options.folder.rglob("*")),
        "added_bytes": peak_bytes() - before,
        "peak_bytes": peak_bytes(),
        "opening_seconds": opened - start,
        "training_seconds": trained - opened,
        "cpu_seconds": time.process_time(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
