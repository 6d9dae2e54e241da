"""Order, shares and state."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from outsize import cluster
from outsize.errors import ArgumentError, ClusterError, DataError, UnsupportedError
from outsize.feed import Feed


class Augmented:
    def __init__(self, count):
        self.count, self.reads = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        noise = [torch.randn(1).item(), np.random.normal(), random.gauss()]
        return torch.tensor([index, *noise], dtype=torch.float64)


def listed(batches):
    return [batch.tolist() for batch in batches]


def joined(shares):
    return [list(itertools.chain(*parts)) for parts in zip(*shares, strict=True)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_in_order_are_those_of_torch(drop_last):
    samples = [{"x": torch.rand(2), "y": at, "name": str(at)} for at in range(11)]
    feed, loader = (
        Feed(samples, 4, drop_last=drop_last),
        DataLoader(samples, 4, drop_last=drop_last),
    )
    assert len(feed) == len(loader)
    for ours, theirs in zip(feed, loader, strict=True):
        assert ours.pop("name") == theirs.pop("name")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_each_pass_is_a_new_epoch_with_every_sample_once_and_new_noise():
    feed = Feed(Augmented(50), 8, shuffle=True)
    first, second = (torch.cat(list(feed)) for _ in range(2))
    other = torch.cat(list(Feed(Augmented(50), 8, shuffle=True, seed=1)))
    assert (feed.epoch, feed.position) == (2, 0)
    for epoch in (second, other):
        assert sorted(epoch[:, 0].tolist()) == list(range(50))
        assert (epoch[:, 0] == first[:, 0]).sum() < 6
    assert len(torch.cat([first, second, other])[:, 1:].unique()) == 450


@pytest.mark.parametrize(
    ("samples", "workers", "readers", "prefetch"),
    [(23, 1, 3, 1), (23, 2, 0, 2), (23, 3, 1, 64), (23, 4, 2, 8), (3, 4, 2, 2), (23, 7, 0, 1)],
)
def test_global_batches_are_the_same_however_they_are_read(
    as_worker, samples, workers, readers, prefetch
):
    def epoch(**options):
        feed = Feed(Augmented(samples), 5, shuffle=True, seed=3, **options)
        feed.rewind(2)
        return listed(feed)

    alone, shares = epoch(), []
    for rank in range(workers):
        as_worker(rank, workers)
        shares.append(epoch(readers=readers, prefetch=prefetch))
    assert joined(shares) == alone
    assert epoch(sharded=False) == alone


def test_weights_make_the_average_of_workers_the_mean_of_the_batch(as_worker):
    values = torch.rand(9, dtype=torch.float64)
    average = torch.zeros(2, dtype=torch.float64)
    for rank in range(3):
        as_worker(rank, 3)
        feed = Feed(values, 7)
        for step, batch in enumerate(feed):
            assert (feed.count, feed.total) == (len(batch), [7, 2][step])
            average[step] += batch.mean().nan_to_num() * feed.weight / 3
    torch.testing.assert_close(average, torch.stack([values[:7].mean(), values[7:].mean()]))


@pytest.mark.parametrize("stop", [1, 3, 5, 6])
def test_a_state_resumes_exactly_and_reads_nothing_twice(as_worker, stop):
    def run(feed):
        for epoch in range(feed.epoch, 2):
            for batch in feed:
                yield batch.tolist()
            yield [f"end of epoch {epoch}"] * (cluster.rank() == 0)

    whole = list(run(Feed(Augmented(23), 5, shuffle=True)))
    feed = Feed(Augmented(23), 5, shuffle=True, readers=1, prefetch=8)
    running = run(feed)
    assert list(itertools.islice(running, stop)) == whole[:stop]
    state = json.loads(json.dumps(feed.state_dict()))

    shares, reads = [], 0
    for rank in range(2):
        as_worker(rank, 2)
        resumed = Feed(Augmented(23), 5, shuffle=True)
        resumed.load_state_dict(state)
        shares.append(list(run(resumed)))
        reads += len(resumed.dataset.reads)
    assert joined(shares) == whole[stop:]
    assert reads == 46 - min(5 * stop, 23)


def test_a_pass_after_break_goes_on_unless_rewound():
    feed = Feed(range(6), 2)
    assert listed(next(iter(feed)) for _ in range(4)) == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert (feed.epoch, feed.position) == (1, 1)
    feed.rewind()
    for epoch in (1, 2):  # a loop that counts batches never sees the end of its pass
        assert feed.epoch == epoch
        assert listed(itertools.islice(feed, len(feed))) == [[0, 1], [2, 3], [4, 5]]


def test_an_older_pass_does_not_end_silently():
    feed = Feed(range(6), 2)
    older = iter(feed)
    next(older)
    newer = iter(feed)
    assert next(newer).tolist() == [2, 3]
    with pytest.raises(ArgumentError, match="one pass at a time"):
        next(older)
    assert listed(newer) == [[4, 5]]


def test_waiting_counts_the_reading_and_not_the_loop(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    feed = Feed(range(6), 2, collate_fn=lambda _: clock.__setitem__(0, clock[0] + 1))
    for _ in feed:
        clock[0] += 100
    assert feed.waited == 3


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Feed(range(11), 2), "the number of samples is 10 here but 11 in the state"),
        (Feed(range(10), 3, seed=4), "batch_size is 2 here but 3 in the state; seed is 0 here"),
        (Feed(range(10), 2, shuffle=True), "shuffle is False here but True in the state"),
        ({"position": 6}, "epoch 0 has no position 6"),
        ({"epoch": "1"}, "damaged"),
        ({"format": 2}, "Upgrade Outsize"),
        (None, "not a feed's state"),
    ],
)
def test_the_state_of_another_feed_is_refused(other, message):
    feed = Feed(range(10), 2)
    state = other.state_dict() if isinstance(other, Feed) else other and feed.state_dict() | other
    with pytest.raises(ArgumentError, match=message):
        feed.load_state_dict(state)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (Stream(), {}, UnsupportedError, "Stream cannot be indexed.*replaying"),
        (iter([1]), {}, UnsupportedError, "cannot be indexed"),
        ("rows.csv", {}, ArgumentError, "Open a path with Records"),
        (Path("rows.csv"), {}, ArgumentError, "Open a path with Records"),
        ([1], {"batch_size": 0}, ArgumentError, "batch_size must be a whole number, at least 1"),
        ([1], {"readers": 1.5}, ArgumentError, "readers must be a whole number"),
        ([1], {"prefetch": 0}, ArgumentError, "prefetch must be"),
        ([1], {"seed": None}, ArgumentError, "seed must be"),
        ([1], {"timeout": 0}, ArgumentError, "timeout must be"),
    ],
)
def test_bad_arguments_are_refused(dataset, options, error, message):
    with pytest.raises(error, match=message):
        Feed(dataset, **{"batch_size": 2, **options})


def test_datasets_that_give_nothing_or_change_length():
    assert list(Feed([], 2, shuffle=True, readers=2)) == []
    with pytest.warns(UserWarning, match="drop_last leaves no batch"):
        assert list(Feed([1], 2, drop_last=True)) == []
    feed = Feed([1], 2)
    feed.dataset.append(2)
    with pytest.raises(DataError, match="had 1 samples when the feed was made, and now has 2"):
        list(feed)


def read_in_a_cluster():
    def collate(samples):
        return torch.stack(samples) * torch.ones(1 << 20).mean()

    torch.set_num_threads(2)
    collate([torch.ones(1)])  # starts OpenMP's threads, which a fork does not copy
    feed = Feed(Augmented(11), 5, shuffle=True, readers=2, prefetch=8, collate_fn=collate)
    batches, refusals = listed(feed), []
    rank = cluster.rank()
    feed.rewind(rank)
    for odd in (feed, Feed(range(9 + rank), 2), Feed(range(9), 2 + rank, seed=rank)):
        with pytest.raises(ClusterError) as caught:
            list(odd)
        refusals.append(str(caught.value))
    return batches, refusals


def test_real_workers_share_batches_and_notice_feeds_that_differ():
    shares, refusals = zip(*cluster.run(read_in_a_cluster, workers=2), strict=True)
    assert joined(shares) == listed(Feed(Augmented(11), 5, shuffle=True))
    assert refusals[0] == refusals[1]
    epoch, length, both = refusals[0]
    assert "epoch is 0 on worker 0 but 1 on worker 1" in epoch
    assert "the number of samples is 9 on worker 0 but 10 on worker 1" in length
    assert "batch_size is 2 on worker 0 but 3 on worker 1; seed is 0" in both
