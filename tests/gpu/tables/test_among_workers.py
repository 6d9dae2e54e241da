"""Two workers train every kind of table together, as one process does on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from outsize import cluster, optim, train
from outsize.tables import Embedding, EmbeddingBag

ROWS, WIDTH = 11, 19


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            [
                EmbeddingBag(ROWS, WIDTH, seed=1, max_norm=4.0),
                EmbeddingBag(ROWS, WIDTH, seed=2, host=True),
                EmbeddingBag(None, WIDTH, seed=3),
                EmbeddingBag(ROWS, WIDTH, seed=4, sharded=True),
                EmbeddingBag(None, WIDTH, seed=5, sharded=True, mode="max"),
            ]
        )
        self.rare = Embedding(ROWS, WIDTH, seed=6)  # Only the first worker uses it.
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        rows = sum(table(ids) for table in self.tables)
        if cluster.rank() == 0:
            rows = torch.cat([rows[:1] + self.rare(ids[:1, 0]), rows[1:]])
        return self.head(rows)


def work(device=None):
    torch.manual_seed(0)
    device = device or cluster.device()
    model = train.parallel(Model().to(device))
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(device.type, 16.0)
    for first, second in torch.randint(ROWS, (2, 2, 4, 2)):
        optimizer.zero_grad()
        own = slice(*(4 * (cluster.rank() + end) // cluster.size() for end in (0, 1)))
        with train.no_sync(model):
            scaler.scale(model(first[own]).square().mean()).backward()
        scaler.scale(model(second[own].to(device)).square().mean()).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    every = torch.arange(ROWS, device=device)
    rows = [table.take(every) for table in (*model.tables, model.rare)]
    return [each.detach().cpu() for each in (*rows, model.head.weight)]


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.first
def test_replicas_and_shards_follow_one_process(gpu, gpu_count, gpus):
    if gpu_count < gpus:
        pytest.skip("needs two GPUs")
    expected = work(torch.device("cpu"))
    if gpus == 1:
        first, second = cluster.run(work, gpu, workers=2)
    else:
        first, second = cluster.run(work, gpus="0,1")
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, expected, rtol=1e-4, atol=1e-5)
