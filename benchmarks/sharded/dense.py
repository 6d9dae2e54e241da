"""One worker's part: the same perceptron under `train.parallel` and `DistributedDataParallel`."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.tables.timing import interleave
from outsize import cluster
from outsize.cluster.rendezvous import without_preempting
from outsize.train.parallel import parallel

LAYERS, WIDTH, BATCH = 6, 1024, 128  # 25 MB of weights; the batch is one worker's


def compare(clock: Callable[[], float]) -> dict[str, float]:
    """Check that the models agree, and return the seconds of each one's step."""
    torch.manual_seed(cluster.rank())
    layers = [part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    ours = parallel(nn.Sequential(*layers))
    with without_preempting():  # Gloo's threads get the setting that ours have.
        group = dist.new_group()
    theirs = nn.parallel.DistributedDataParallel(
        copy.deepcopy(ours), process_group=group, gradient_as_bucket_view=True
    )
    batch = torch.randn(BATCH, WIDTH)

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, _: int) -> None:
        optimizer.zero_grad()
        model(batch).square().sum(1).mean().backward()
        optimizer.step()

    steps = {
        name: functools.partial(step, model, torch.optim.SGD(model.parameters(), 1e-3))
        for name, model in (("outsize", ours), ("DDP", theirs))
    }
    seconds = interleave(steps, rounds=6, clock=clock)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    return seconds
