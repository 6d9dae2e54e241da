"""One of the two processes of test_ddp.py. It fails by raising."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from outsize import optim
from outsize.errors import UnsupportedError
from outsize.tables import Embedding


def train(model, kind, batches):
    optimizer = kind(model.parameters(), lr=0.5)
    for ids in batches:
        optimizer.zero_grad()
        model(ids).square().mean().backward()
        optimizer.step()


def main(rank, store):
    wait = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", wait, world_size=2, rank=rank)
    torch.manual_seed(0)
    weight, batches = torch.randn(30, 19), torch.randint(30, (3, 2, 8))
    whole = nn.Embedding.from_pretrained(weight.clone(), False)
    train(whole, torch.optim.SGD, batches)
    for kind in (optim.SGD, torch.optim.SGD):
        for sparse in (False, True):
            table = Embedding.from_pretrained(weight.clone(), False, sparse=sparse)
            train(DistributedDataParallel(table), kind, batches[:, rank])
            torch.testing.assert_close(table.weight, whole.weight)

    table = Embedding.from_pretrained(torch.zeros(3, 19), False)
    optimizer = optim.SGD(table.parameters(), lr=1)
    table(torch.tensor([rank])).sum().backward()
    dist.all_reduce(table.weight.grad)
    optimizer.step()
    assert table.weight[:, 0].tolist() == [-1, -1, 0]

    for arguments in ({}, {"init_sync": False}):
        keyed = nn.Sequential(Embedding(None, 19), nn.Linear(19, 1))
        with pytest.raises(UnsupportedError, match="DistributedDataParallel"):
            train(DistributedDataParallel(keyed, **arguments), optim.SGD, batches[:, rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
