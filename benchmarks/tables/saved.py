"""Searching a table against faiss, and int8 lookups in a bundle against FBGEMM's."""

import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.tables.contenders import Outsize, Workload
from benchmarks.tables.timing import THREADS, draw_ids, interleave
from outsize import bundles
from outsize.tables import Embedding

_BATCHES = 41


def search(rows: int, width: int, counts: tuple[int, ...]) -> Iterator[dict[str, float]]:
    """For each number of queries. faiss takes the faster of its two ways to multiply."""
    import faiss

    faiss.omp_set_num_threads(THREADS)
    table, index = Embedding(rows, width), faiss.IndexFlatIP(width)
    index.add(table.weight.detach().numpy())
    for count in counts:
        queries = torch.randn(count, width)

        def theirs(threshold: int, queries: Tensor = queries) -> Tensor:
            faiss.cvar.distance_compute_blas_threshold = threshold
            return torch.from_numpy(index.search(queries.numpy(), 10)[1])

        assert (table.search(queries, 10)[1] == theirs(0)).float().mean() > 0.999
        calls = {"outsize": lambda _, queries=queries: table.search(queries, 10)}
        calls["blas"] = lambda _: theirs(0)
        if count < 100:
            calls["loop"] = lambda _: theirs(2**30)
        seconds = interleave(calls, rounds=1 if count > 1 else 4, turn=3)
        yield {"outsize": seconds.pop("outsize"), "faiss": min(seconds.values())}


class _Pooling(nn.Module):
    def __init__(self, load: Workload) -> None:
        super().__init__()
        self.contender = Outsize(load, "SGD")
        self.tables = self.contender.module

    def forward(self, ids: Tensor) -> list[Tensor]:
        return self.contender.forward(self.contender.prepare(ids.transpose(0, 1)))


def int8_lookups(load: Workload, kinds: tuple[str, ...]) -> Iterator[dict[str, float]]:
    """For each kind of ids. Both give float32, and FBGEMM checks no bounds."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe
    from fbgemm_gpu.split_embedding_configs import SparseType

    with tempfile.TemporaryDirectory() as folder:
        example = torch.zeros(2, load.tables, load.length, dtype=torch.int64)
        ours = bundles.load(bundles.save(_Pooling(load), (example,), folder, table_dtype="int8"))
    table = "", load.rows, load.width, SparseType.INT8, tbe.EmbeddingLocation.HOST
    theirs = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [table] * load.tables,
        device="cpu",
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        output_dtype=SparseType.FP32,
    )
    theirs.fill_random_weights()
    offsets = torch.arange(load.tables * load.bags + 1, dtype=torch.int32) * load.length
    for kind in kinds:
        ids = draw_ids(kind, load.rows, (_BATCHES, load.tables, load.bags, load.length))
        by_bag, flat = ids.transpose(1, 2).contiguous(), ids.flatten(1).int()
        with torch.no_grad():
            yield interleave(
                {
                    "outsize": lambda n, by_bag=by_bag: ours(by_bag[n % _BATCHES]),
                    "fbgemm": lambda n, flat=flat: theirs(flat[n % _BATCHES], offsets),
                }
            )
