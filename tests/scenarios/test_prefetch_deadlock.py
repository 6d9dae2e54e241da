import math
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import cluster, optim, train
from outsize.feed import Feed

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefetch_deadlock.py"
BATCH, EPOCHS = 6, 2


class Augmented:
    """A sample is its index, beside a number that is drawn anew each time."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())]), index % 3


def shares_and_weights(size, prefetch, readers=1):
    """This worker's share of each step that it had one in, and the trained weights."""
    torch.manual_seed(0)
    model, shares = nn.Linear(2, 3), {}
    feed = Feed(Augmented(size), BATCH, shuffle=True, prefetch=prefetch, readers=readers)

    def forward(model, batch):
        shares[feed.epoch, feed.position] = batch[0].tolist()
        return model(batch[0] / size), batch[1]

    optimizer = optim.SGD(model.parameters(), lr=0.5)
    train.fit(
        model, feed, nn.CrossEntropyLoss(), optimizer, epochs=EPOCHS, forward=forward, quiet=True
    )
    return shares, model.state_dict()


def check(workers, cases):
    results = cluster.run(lambda: [shares_and_weights(*case) for case in cases], workers=workers)
    for (size, _), outcomes in zip(cases, zip(*results, strict=True), strict=True):
        expected, weights = shares_and_weights(size, prefetch=1, readers=0)
        assert len(expected) == EPOCHS * math.ceil(size / BATCH)
        indices = sorted(index for batch in expected.values() for index, _ in batch)
        assert indices == sorted([*range(size)] * EPOCHS)
        batches = {}
        for shares, trained in outcomes:
            assert_close(trained, weights)
            for step, share in shares.items():
                batches.setdefault(step, []).extend(share)
        assert batches == expected


def test_four_workers_finish_with_the_same_global_batches():
    check(4, [(3, 8), (37, 1), (37, 8), (13, 64)])


@pytest.mark.big
def test_alexnet_trains_on_four_workers_with_eight_batches_prefetched():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    assert "24 steps on 4 workers" in done.stdout
    # It starts at log(1000), which is 6.9.
    assert float(re.search(r"validation loss (\S+),", done.stdout)[1]) < 3


@pytest.mark.big
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_the_whole_grid_finishes_with_the_same_global_batches(workers):
    check(workers, list(product([1, 2, 3, 7, 37, 409], [1, 2, 8, 64])))
