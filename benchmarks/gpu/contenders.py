"""What `benchmarks.tables.contenders` lacks for a GPU: torch at its fastest, and a model."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.tables.contenders import RATE, Contender, Fbgemm, Torch, Workload


class Merged(Torch):
    """All tables in one `EmbeddingBag`, which saves torch a set of launches for each."""

    def __init__(self, load: Workload, rule: str) -> None:
        whole = load._replace(tables=1, rows=load.tables * load.rows, bags=load.tables * load.bags)
        super().__init__(whole, rule)
        self.firsts = torch.arange(load.tables, device=load.device)[:, None, None] * load.rows

    def prepare(self, ids: Tensor) -> Any:
        return [(ids + self.firsts).flatten()]


class WithModel(Contender):
    """Tables on either device, whose results feed a perceptron on the GPU."""

    def __init__(self, tables: Contender, load: Workload) -> None:
        self.tables, self.load = tables, load
        first = nn.Linear(load.tables * load.width, 16 * load.width)
        self.model = nn.Sequential(first, nn.ReLU(), nn.Linear(16 * load.width, 1)).to(load.device)
        self.optimizers = [torch.optim.SGD(self.model.parameters(), lr=RATE)]
        if not isinstance(tables, Fbgemm):  # It steps in its backward pass.
            self.optimizers.append(tables.optimizer)

    def prepare(self, ids: Tensor) -> Any:
        return self.tables.prepare(ids)

    def forward(self, batch: Any) -> Tensor:
        tables, _, width, bags, _, device = self.load
        pooled = self.tables.forward(batch)
        if isinstance(self.tables, Merged):
            pooled = pooled[0].to(device).view(tables, bags, width).transpose(0, 1).flatten(1)
        elif not isinstance(self.tables, Fbgemm):
            pooled = torch.cat([result.to(device) for result in pooled], 1)
        return self.model(pooled)

    def step(self, batch: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.forward(batch).sigmoid().mean().backward()
        for optimizer in self.optimizers:
            optimizer.step()
