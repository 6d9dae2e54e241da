"""Take SGD steps on a 10,000,000 × 150 table, which needs 5.6 GiB.

A kernel that addresses rows with 32-bit offsets cannot reach most of this table.
"""

import time

import torch
from torch.nn import functional

from outsize import optim
from outsize.tables import Embedding


def step(table: torch.nn.Module, optimizer: torch.optim.Optimizer, row: int) -> float:
    optimizer.zero_grad()
    output = functional.normalize(table(torch.tensor([row])))
    loss = functional.mse_loss(output, torch.full_like(output, 0.5), reduction="sum")
    loss.backward()
    optimizer.step()
    return loss.item()


def main(rows: int = 10_000_000) -> None:
    start = time.perf_counter()
    table = Embedding(rows, 150, seed=0)
    print(f"created {rows:,} × 150 in {time.perf_counter() - start:.1f} s")
    optimizer = optim.SGD(table.parameters(), lr=0.001)
    for row in (128, rows - 1):
        losses = [step(table, optimizer, row) for _ in range(100)]
        print(f"row {row:,}: loss {losses[0]:.4f} -> {losses[-1]:.4f} in {len(losses)} steps")


if __name__ == "__main__":
    main()
