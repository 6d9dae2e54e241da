"""Time the tables alone with their rows split, and as if each table lay whole on one worker.

Id `i` lies on worker `i % workers`, so a table is in effect whole if all its ids have one
remainder. The tables are dealt in turn, since their bags are not known when they are made.
"""

import functools

import torch
from torch import Tensor

from benchmarks.sharded.dlrm import BAGS
from benchmarks.tables.cases import WORKLOADS
from benchmarks.tables.contenders import RATE
from benchmarks.tables.dlrm import BATCHES
from benchmarks.tables.timing import draw_ids, interleave
from outsize import cluster, optim
from outsize.tables import EmbeddingBagCollection

WORKERS, ROWS = 2, 250_000


def compare(sizes: tuple[int, ...]) -> dict[str, float]:
    load, workers = WORKLOADS["B"], cluster.size()
    shapes = {f"t{number}": (ROWS * workers, load.width) for number in range(load.tables)}
    tables = EmbeddingBagCollection(shapes, "sum", sharded=True)
    optimizer = optim.SGD(tables.parameters(), RATE)
    ids = draw_ids("Zipf", ROWS, (BATCHES, load.bags, sum(sizes)))
    ids = ids.tensor_split(workers, dim=1)[cluster.rank()]
    owners = torch.arange(load.tables).repeat_interleave(torch.tensor(sizes)) % workers
    gradient = torch.randn(ids.shape[1], load.tables * load.width) * 1e-6

    def batches(every: Tensor) -> list[dict[str, Tensor]]:
        parts = (map(Tensor.contiguous, batch.split(sizes, dim=1)) for batch in every)
        return [dict(zip(shapes, each, strict=True)) for each in parts]

    def step(batches: list[dict[str, Tensor]], number: int) -> None:
        optimizer.zero_grad()
        torch.cat(list(tables(batches[number % BATCHES]).values()), 1).backward(gradient)
        optimizer.step()

    placed = {"split": batches(ids), "whole": batches(ids * workers + owners)}
    return interleave({name: functools.partial(step, own) for name, own in placed.items()})


def main() -> None:
    print("| Bags | Split | Whole |\n|---|---|---|")
    for case, sizes in BAGS.items():
        each = cluster.run(compare, sizes, workers=WORKERS)
        cells = (f"{max(own[name] for own in each) * 1e3:.1f} ms" for name in each[0])
        print(f"| {case.replace('-', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
