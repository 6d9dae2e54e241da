"""The same tables in Outsize, FBGEMM and torch, each fed in the form that suits it best."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outsize import optim
from outsize.devices.choice import HOST
from outsize.tables import EmbeddingBag, EmbeddingBagCollection

RATE = 0.01


class Workload(NamedTuple):
    tables: int
    rows: int
    width: int
    bags: int
    length: int
    device: torch.device = HOST


class Contender:
    """`prepare` turns ids of shape (tables, bags, length) into the input of the other methods."""

    gradient: Any
    optimizer: torch.optim.Optimizer

    def prepare(self, ids: Tensor) -> Any:
        raise NotImplementedError

    def forward(self, batch: Any) -> Any:
        raise NotImplementedError

    def step(self, batch: Any) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(self.forward(batch), self.gradient)
        self.optimizer.step()


def _gradients(load: Workload) -> list[Tensor]:
    return [torch.randn(load.bags, load.width).to(load.device) * 0.01 for _ in range(load.tables)]


class Outsize(Contender):
    def __init__(
        self, load: Workload, rule: str, *, keyed: bool = False, host: bool = False, **limits: int
    ) -> None:
        size = (None if keyed else load.rows, load.width)
        self.names = [f"t{number}" for number in range(load.tables)]
        self.keyed = keyed
        self.module: nn.Module
        options = {"mode": "sum", "device": load.device, "host": host, **limits}
        if load.tables == 1:
            self.module = EmbeddingBag(*size, **options)
        else:
            self.module = EmbeddingBagCollection(dict.fromkeys(self.names, size), **options)
        if keyed:  # Give it every row, so that it and its index are as big as the plain table.
            with torch.no_grad():
                for part in torch.randperm(load.rows).split(1 << 14):
                    ids = part.expand(load.tables, -1)[..., None]
                    self.forward(self.prepare(ids.expand(-1, -1, limits.get("min_count", 1))))
        self.optimizer = getattr(optim, rule)(self.module.parameters(), lr=RATE)
        self.gradient = _gradients(load)

    def prepare(self, ids: Tensor) -> Any:
        ids = ids * 0x5851F42D4C957F2D if self.keyed else ids  # Keys use all 64 bits.
        return ids[0] if len(ids) == 1 else dict(zip(self.names, ids, strict=True))

    def forward(self, batch: Any) -> Any:
        result = self.module(batch)
        return list(result.values()) if isinstance(result, dict) else [result]


class Torch(Contender):
    def __init__(self, load: Workload, rule: str) -> None:
        size = (load.rows, load.width)
        self.bags = [
            nn.EmbeddingBag(*size, mode="sum", sparse=True, _weight=weight)
            for weight in (torch.full(size, 0.5, device=load.device) for _ in range(load.tables))
        ]
        kind = getattr(torch.optim, "SparseAdam" if rule == "Adam" else rule)
        self.optimizer = kind([bag.weight for bag in self.bags], lr=RATE)
        self.offsets = torch.arange(load.bags, device=load.device) * load.length
        self.gradient = _gradients(load)

    def prepare(self, ids: Tensor) -> Any:
        return list(ids.flatten(1))

    def forward(self, batch: Any) -> Any:
        return [bag(ids, self.offsets) for bag, ids in zip(self.bags, batch, strict=True)]


class Fbgemm(Contender):
    """All tables in one operator, with the optimizer fused and bounds checks off."""

    def __init__(self, load: Workload, rule: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        kinds = {
            "SGD": tbe.OptimType.EXACT_SGD,
            "Adagrad": tbe.OptimType.EXACT_ADAGRAD,
            "RowwiseAdagrad": tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            "Adam": tbe.OptimType.ADAM,
        }
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if load.device != HOST:
            place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(load.rows, load.width, *place)] * load.tables,
            optimizer=kinds[rule],
            learning_rate=RATE,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
            device=load.device,
        )
        self.offsets = torch.arange(load.tables * load.bags + 1, device=load.device) * load.length
        self.gradient = torch.cat(_gradients(load), dim=1)

    def prepare(self, ids: Tensor) -> Any:
        return ids.flatten()

    def forward(self, batch: Any) -> Any:
        return self.module(batch, self.offsets)

    def step(self, batch: Any) -> None:
        self.forward(batch).backward(self.gradient)
