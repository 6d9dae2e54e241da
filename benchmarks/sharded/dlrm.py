"""One worker's part: the same DLRM under `train.parallel` and `DistributedModelParallel`."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.tables.contenders import RATE, Workload
from benchmarks.tables.dlrm import BATCHES, BOTTOM, NUMERIC, TOP, Dlrm
from benchmarks.tables.timing import draw_ids, interleave
from outsize import cluster, optim
from outsize.train.parallel import parallel

PLANS = ("table_wise", "column_wise", "row_wise")
# Ids in a bag of each table, as in MLPerf's DLRM v2.
MULTI_HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
BAGS = {"one-id": (1,) * len(MULTI_HOT), "long-bags": MULTI_HOT}


def _torchrec(load: Workload, names: list[str], plan: str) -> Any:
    """Its tables have SGD fused into their backward pass, and no bounds checks."""
    import torchrec
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode, OptimType
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.models.dlrm import DLRM

    class Sharder(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type: str) -> list[str]:
            return list(PLANS)  # It offers row-wise on GPUs only.

    configs = [
        torchrec.EmbeddingBagConfig(
            name=name, num_embeddings=load.rows, embedding_dim=load.width, feature_names=[name]
        )
        for name in names
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharder = Sharder(
        fused_params={
            "optimizer": OptimType.EXACT_SGD,
            "learning_rate": RATE,
            "bounds_check_mode": BoundsCheckMode.NONE,
        }
    )
    workers = cluster.size()
    choose = {
        "table_wise": lambda number: sharding_plan.table_wise(rank=number % workers),
        "column_wise": lambda _: sharding_plan.column_wise(ranks=list(range(workers))),
        "row_wise": lambda _: sharding_plan.row_wise(),
    }[plan]
    choices = {name: choose(number) for number, name in enumerate(names)}
    placed = sharding_plan.construct_module_sharding_plan(
        tables, choices, sharder, local_size=workers, world_size=workers, device_type="cpu"
    )
    for placement in placed.values():
        placement.compute_kernel = "fused"
    return DistributedModelParallel(
        DLRM(tables, NUMERIC, BOTTOM, TOP),
        device=torch.device("cpu"),
        plan=ShardingPlan({"sparse_arch.embedding_bag_collection": placed}),
        sharders=[sharder],
    )


def _shards(ours: Dlrm, theirs: Any, ids: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Yield each of TorchRec's shards, the rows in it that `ids` reach, and our values of them."""
    state = theirs.state_dict()
    for name, used in zip(ours.tables, ids, strict=True):
        rows = ours.tables[name].take(used := used.unique())
        key = f"sparse_arch.embedding_bag_collection.embedding_bags.{name}.weight"
        for shard in state[key].local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.tensor.shape
            inside = (used >= top) & (used < top + height)
            yield shard.tensor.data, used[inside] - top, rows[inside, left : left + width]


def compare(
    load: Workload, kind: str, plan: str, sizes: Sequence[int], clock: Callable[[], float]
) -> dict[str, float]:
    """Check that the models agree. Return the seconds of each one's step, and of its tables' alone.

    `sizes` has the number of ids in a bag of each table.
    """
    import torchrec

    logging.disable(logging.WARNING)
    torch.manual_seed(cluster.rank())
    names = [f"t{number}" for number in range(load.tables)]
    ours, theirs = parallel(Dlrm(load, names, sharded=True)), _torchrec(load, names, plan)
    for name, size in zip(names, sizes, strict=True):  # Or long bags would overflow the products.
        nn.init.normal_(ours.tables[name].weight, std=size**-0.5 / 8)
    their_dense = [*theirs.module.dense_arch.parameters(), *theirs.module.over_arch.parameters()]
    with torch.no_grad():
        our_dense = [*ours.bottom.parameters(), *ours.top.parameters()]
        for parameter, source in zip(their_dense, our_dense, strict=True):
            parameter.copy_(source)
    all_ids = draw_ids(kind, load.rows, (BATCHES, load.bags, sum(sizes)))
    for shard, places, values in _shards(ours, theirs, all_ids.split(sizes, dim=2)):
        shard[places] = values

    ids = all_ids.tensor_split(cluster.size(), dim=1)[cluster.rank()]
    batches = [[part.contiguous() for part in batch.split(sizes, dim=1)] for batch in ids]
    bags = ids.shape[1]
    numeric, labels = torch.randn(bags, NUMERIC), torch.rand(bags, 1).round()
    lengths = torch.tensor(sizes, dtype=torch.int32).repeat_interleave(bags)
    jagged = functools.partial(torchrec.KeyedJaggedTensor.from_lengths_sync, names, lengths=lengths)
    our_batches = [dict(zip(names, batch, strict=True)) for batch in batches]
    their_batches = [jagged(torch.cat([part.flatten() for part in batch])) for batch in batches]

    def step(model: nn.Module, optimizer: Any, batches: list[Any], number: int) -> Tensor:
        optimizer.zero_grad()
        scores = model(numeric, batches[number % BATCHES])
        functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()
        return scores.detach()

    optimizer = optim.SGD(ours.parameters(), RATE)
    gradient = torch.randn(bags, load.tables * load.width) * 1e-6

    def our_tables(number: int) -> None:
        optimizer.zero_grad()
        pooled = ours.tables(our_batches[number % BATCHES])
        torch.cat(list(pooled.values()), 1).backward(gradient)
        optimizer.step()

    def their_tables(number: int) -> None:
        tables = theirs.module.sparse_arch.embedding_bag_collection
        tables(their_batches[number % BATCHES]).wait().values().backward(gradient)

    steps = {
        "outsize": functools.partial(step, ours, optimizer, our_batches),
        "torchrec": functools.partial(
            step, theirs, torch.optim.SGD(their_dense, RATE), their_batches
        ),
    }
    first = all_ids[0].split(sizes, dim=1)
    before = [values for _, _, values in _shards(ours, theirs, first)]
    for _ in range(3):
        torch.testing.assert_close(steps["outsize"](0), steps["torchrec"](0))
    # Three steps move the rows too little to show in the scores.
    after = _shards(ours, theirs, first)
    for (shard, places, values), start in zip(after, before, strict=True):
        assert (shard[places] - values).norm() < 0.01 * (values - start).norm()
    alone = {"outsize tables": our_tables, "torchrec tables": their_tables}
    return interleave(steps | alone, rounds=6, clock=clock)
