"""A whole DLRM: TorchRec's own, and the same network and weights on Outsize's tables."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.tables.contenders import RATE, Workload
from benchmarks.tables.timing import draw_ids, interleave
from outsize import optim
from outsize.tables import EmbeddingBagCollection
from outsize.train.models.interactions import PairProducts

NUMERIC = 13
BOTTOM, TOP = [512, 256, 64], [512, 256, 1]  # the usual sizes for Criteo
BATCHES = 16


def _layers(sizes: list[int]) -> list[nn.Module]:
    pairs = itertools.pairwise(sizes)
    return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]


class Dlrm(nn.Module):
    def __init__(self, load: Workload, names: list[str], *, sharded: bool = False) -> None:
        super().__init__()
        sizes = dict.fromkeys(names, (load.rows, load.width))
        self.tables = EmbeddingBagCollection(sizes, "sum", sharded=sharded)
        self.products = PairProducts(load.tables + 1)
        self.bottom = nn.Sequential(*_layers([NUMERIC, *BOTTOM]))
        self.top = nn.Sequential(*_layers([load.width + self.products.size, *TOP])[:-1])

    def forward(self, numeric: Tensor, ids: dict[str, Tensor]) -> Tensor:
        dense = self.bottom(numeric)
        vectors = torch.stack([dense, *self.tables(ids).values()], dim=1)
        return self.top(torch.cat([dense, self.products(vectors)], 1))


def _torchrec(load: Workload, names: list[str]) -> nn.Module:
    import torchrec
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    configs = [
        torchrec.EmbeddingBagConfig(
            name=name, num_embeddings=load.rows, embedding_dim=load.width, feature_names=[name]
        )
        for name in names
    ]
    tables = FusedEmbeddingBagCollection(
        configs, torch.optim.SGD, {"lr": RATE}, device=torch.device("cpu")
    )
    return DLRM(tables, NUMERIC, BOTTOM, TOP)


def compare(load: Workload, kind: str) -> dict[str, float]:
    """Return each model's seconds for one training step, after checking that they agree."""
    import torchrec

    names = [f"t{number}" for number in range(load.tables)]
    ours, theirs = Dlrm(load, names), _torchrec(load, names)
    their_dense = [*theirs.dense_arch.parameters(), *theirs.over_arch.parameters()]
    their_tables = theirs.sparse_arch.embedding_bag_collection.embedding_bags
    sources = [*(their_tables[name].weight for name in names), *their_dense]
    with torch.no_grad():
        for parameter, source in zip(ours.parameters(), sources, strict=True):
            parameter.copy_(source)

    ids = draw_ids(kind, load.rows, (BATCHES, load.tables, load.bags))
    numeric, labels = torch.randn(load.bags, NUMERIC), torch.rand(load.bags, 1).round()
    lengths = torch.ones(load.tables * load.bags, dtype=torch.int64)
    jagged = functools.partial(torchrec.KeyedJaggedTensor.from_lengths_sync, names, lengths=lengths)
    our_batches = [dict(zip(names, batch, strict=True)) for batch in ids]
    their_batches = [jagged(batch.flatten()) for batch in ids]

    def step(model: nn.Module, optimizer: Any, batches: list[Any], number: int) -> Tensor:
        optimizer.zero_grad()
        scores = model(numeric, batches[number % BATCHES])
        functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()
        return scores.detach()

    steps = {
        "outsize": functools.partial(step, ours, optim.SGD(ours.parameters(), RATE), our_batches),
        "torchrec": functools.partial(
            step, theirs, torch.optim.SGD(their_dense, RATE), their_batches
        ),
    }
    for _ in range(3):
        torch.testing.assert_close(steps["outsize"](0), steps["torchrec"](0))
    return interleave(steps, rounds=6)
