"""How samples of a torch dataset become batches."""

import mmap
import random
import signal
import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

from outsize.errors import DataError
from outsize.feed import Feed
from outsize.feed.order import Span
from outsize.feed.samples import source_for
from outsize.feed.sources import TICKS, Cursor

Pair = namedtuple("Pair", "left right")


class Made:
    """Ten samples, made by a function of the index."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.make(index)


class Batched(Made):
    calls = 0

    def __getitems__(self, indices):
        self.calls += 1
        return [self.make(index) for index in indices]


def draw(_=None):
    return torch.tensor([torch.randn(()).item(), np.random.normal(), random.gauss()])


def test_reading_leaves_the_loop_s_own_generators_threads_and_alarm_alone():
    def loop(batches):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return torch.stack([draw() for _ in batches])

    before = torch.get_num_threads(), signal.getsignal(signal.SIGALRM)
    assert torch.equal(loop(Feed(Made(draw), 2)), loop(range(5)))
    assert (torch.get_num_threads(), signal.getsignal(signal.SIGALRM)) == before
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    signal.alarm(1000)
    list(Feed(Made(draw), 2))
    assert signal.alarm(0) > 0


def test_the_three_generators_give_different_streams():
    def words(_):
        return [torch.randint(2**16, ()).item(), np.random.randint(2**16), random.getrandbits(16)]

    assert len(torch.stack(next(iter(Feed(Made(words), 10)))).unique()) == 30


def test_large_sums_and_a_random_collate_fn_do_not_depend_on_readers():
    def batches(readers):
        dataset = Made(lambda _: torch.randn(100_000).sum())
        mixed = Feed(dataset, 4, readers=readers, collate_fn=lambda sums: [*sums, *draw()])
        return [torch.stack(batch).tolist() for batch in mixed]

    assert batches(0) == batches(2)


def test_getitems_reads_a_whole_batch():
    dataset = Batched(lambda index: index * 2)
    batches = Feed(Subset(dataset, range(1, 9)), 4)
    assert [batch.tolist() for batch in batches] == [[2, 4, 6, 8], [10, 12, 14, 16]]
    assert dataset.calls == 2


@pytest.mark.parametrize("noise", [lambda: torch.randn(()), np.random.normal, random.random])
def test_random_getitems_does_not_depend_on_how_a_batch_is_split(noise):
    dataset = Batched(lambda index: float(noise()) if index % 5 == 3 else 0.0)
    assert torch.equal(*(torch.cat(list(Feed(dataset, size))) for size in (10, 2)))


def test_getitems_may_collate_by_itself():
    dataset = Made(None)
    dataset.__getitems__ = lambda indices: {"id": torch.tensor(indices), "noise": draw()}
    batch = next(iter(Feed(dataset, 2, collate_fn=lambda batch: batch)))
    assert batch["id"].tolist() == [0, 1]
    source = source_for(dataset, lambda batch: batch)  # as after a reader's death
    redone = source.read(Span(0, False, 0, 0, 2), Cursor(), singly=True)
    assert torch.equal(redone["noise"], batch["noise"])


def test_a_tensor_dataset_is_gathered_whole_into_torch_s_batches(monkeypatch):
    tensors = TensorDataset(torch.rand(10, 2, 3).transpose(1, 2), torch.arange(10))
    for dataset in (tensors, Subset(Subset(tensors, [9, -2, 0, 4, 4]), torch.tensor([4, 1, 0]))):
        expected = list(DataLoader(dataset, 2))
        slowly = list(Feed(list(dataset), 2, shuffle=True))
        with monkeypatch.context() as patch:
            patch.setattr(TensorDataset, "__getitem__", None)
            torch.testing.assert_close(list(Feed(dataset, 2)), expected, rtol=0, atol=0)
            torch.testing.assert_close(list(Feed(dataset, 2, shuffle=True)), slowly, rtol=0, atol=0)


@pytest.mark.parametrize("readers", [0, 1])
def test_an_empty_share_has_the_usual_structure(as_worker, readers):
    as_worker(1, 2)
    sample = OrderedDict(x=Pair(np.ones((2, 3), np.float16), [1, 2.5]), names=("a", True))
    (batch,) = Feed([sample], 4, readers=readers)
    assert (type(batch), type(batch["x"])) == (OrderedDict, Pair)
    name, flag = batch["names"]
    found = [(each.shape, each.dtype) for each in (batch["x"].left, *batch["x"].right, flag)]
    kinds = torch.int64, torch.float64, torch.bool
    assert found == [((0, 2, 3), torch.float16), *(((0,), kind) for kind in kinds)]
    assert name == ()


@dataclass(frozen=True)
class Bags:
    padded: torch.Tensor
    ids: torch.Tensor
    offsets: np.ndarray
    raw: list
    size: int


def test_an_empty_share_follows_a_collate_fn_wherever_it_puts_the_rows(as_worker):
    def collate(bags):
        offsets = np.cumsum([0, *map(len, bags)])
        return Bags(pad_sequence(bags), torch.cat(bags), offsets, bags, len(bags))

    as_worker(1, 2)
    (batch,) = Feed([torch.arange(3)], 4, collate_fn=collate)
    assert (batch.padded.shape, batch.ids.shape) == ((3, 0), (0,))
    assert (batch.offsets.tolist(), batch.raw, batch.size) == ([0], [], 0)
    assert list(Feed([1], 4, collate_fn=set)) == [set()]
    with pytest.raises(DataError, match=r"a set cannot be emptied.*drop_last=True"):
        list(Feed([1], 4, collate_fn=lambda samples: {samples[0]}))


@pytest.mark.parametrize("readers", [0, 2])
@pytest.mark.parametrize("kind", [Made, Batched])
def test_a_sample_that_raises_is_named_after_the_batches_before_it(kind, readers, children):
    feed, seen = Feed(kind(lambda index: 1 / (index - 7)), 3, readers=readers), []
    with pytest.raises(DataError, match="sample 7 raised ZeroDivisionError: division") as caught:
        seen.extend(feed)
    assert (len(seen), feed.position, children()) == (2, 2, [])
    if readers:
        assert "1 / (index - 7)" in caught.value.__notes__[0]
    else:
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_samples_that_do_not_fit_together_are_named():
    with pytest.raises(DataError, match=r"collating samples 0, 1, 2 raised .* equal size"):
        list(Feed(Made(torch.ones), 3))


@pytest.mark.parametrize("readers", [0, 1])
@pytest.mark.parametrize("kind", [Made, Batched])
def test_a_sample_that_stalls_is_named(kind, readers, children, monkeypatch):
    def make(index):
        while index == 1:
            try:
                stuck[0] = 1
                threading.Event().wait()
            except Exception:
                continue
        return index

    # A loaded machine may hold up anything for this long, so ticks count once a sample is stuck.
    stuck, stalled = mmap.mmap(-1, 1), Cursor.stalled

    def staged(cursor):
        if found := bool(stuck[0]) and stalled(cursor):
            stuck[0] = 0
        return found

    monkeypatch.setattr(Cursor, "stalled", staged)
    with pytest.raises(DataError, match=r"sample 1 has stalled for 0\.05 s.*`timeout`"):
        list(Feed(kind(make), 3, readers=readers, timeout=0.05))
    assert children() == []


def test_a_slow_batch_of_samples_that_each_finish_is_no_stall():
    cursor = Cursor()
    for index in range(3):
        cursor.move(index)
        assert [cursor.stalled() for _ in range(TICKS)] == [False] * TICKS
    assert cursor.stalled()
