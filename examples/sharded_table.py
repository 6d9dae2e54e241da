"""Train a 20,000,000 × 128 table (9.5 GiB) on two workers, each of which holds half of it.

Given a folder, it also saves the model there, as one bundle that a single process can serve.
"""

import sys

import torch
from torch import nn
from torch.nn import functional

from outsize import bundles, cluster, optim, train
from outsize.kernels.ahead import peak_bytes
from outsize.tables import EmbeddingBag

BATCH, STEPS = 4096, 30


def work(rows: int, folder: str | None) -> tuple[list[float], int]:
    torch.manual_seed(0)
    table = EmbeddingBag(rows, 128, mode="sum", sharded=True)
    nn.init.normal_(table.weight, std=0.01)
    model = train.parallel(nn.Sequential(table, nn.Linear(128, 1)))
    optimizer = optim.RowwiseAdagrad(model.parameters(), lr=0.01)

    # Labels are random, so only rows that learn can lower the loss.
    torch.manual_seed(1)
    ids, labels = torch.randint(rows, (BATCH, 4)), torch.rand(BATCH, 1).round()
    ids[0, 0] = rows - 1
    own = slice(cluster.rank(), None, cluster.size())
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(model(ids[own]), labels[own])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if folder is not None:
        bundles.save(model, (ids[:2],), folder)
    return losses, peak_bytes()


def main(folder: str | None = None, rows: int = 20_000_000) -> None:
    for rank, (losses, peak) in enumerate(cluster.run(work, rows, folder, workers=2)):
        print(f"worker {rank}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:2])
