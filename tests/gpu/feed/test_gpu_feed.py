import re
import subprocess
import sys
from collections import UserDict
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import TensorDataset

from outsize.errors import ArgumentError, DataError
from outsize.feed import Feed


class Noisy:
    def __init__(self, bad=None):
        self.bad, self.read = bad, []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == self.bad:
            raise ValueError("unreadable")
        self.read.append(index)
        return {"image": torch.rand(3, 150, 150), "more": (index, f"sample {index}")}


@pytest.mark.parametrize("readers", [0, 2])
def test_batches_on_a_gpu_are_those_on_the_host(gpu, readers):
    torch.zeros(1, device=gpu)  # Readers fork from a process that uses the GPU.
    host, there = (Feed(Noisy(), 3, shuffle=True, readers=readers, device=d) for d in (None, gpu))
    for _ in range(2):
        for expected, found in zip(list(host), list(there), strict=True):
            assert found["image"].device == found["more"][0].device == gpu
            assert found["image"].cpu().equal(expected["image"])
            assert found["more"][1] == expected["more"][1]


def test_the_batch_that_is_on_its_way_does_not_count(gpu):
    feed = Feed(dataset := Noisy(), 2, device=gpu)
    for _ in feed:
        assert (dataset.read, feed.position) == ([0, 1, 2, 3], 1)
        break
    assert [batch["more"][0].tolist() for batch in feed] == [[2, 3], [4, 5], [6, 7], [8, 9]]


def test_a_bad_sample_is_raised_in_its_turn(gpu):
    feed, given = Feed(Noisy(bad=4), 2, device=gpu), []
    with pytest.raises(DataError, match="sample 4 raised"):
        given.extend(batch["more"][0].tolist() for batch in feed)
    assert (given, feed.position) == ([[0, 1], [2, 3]], 2)


def as_sequence(data):
    return PackedSequence(data, torch.tensor([1]))


@pytest.mark.parametrize("wrap", [torch.as_tensor, as_sequence])
def test_a_collate_function_may_reuse_its_buffer(gpu, wrap):
    buffer = torch.empty(1, 100_000)
    feed = Feed(range(20), 1, collate_fn=lambda ids: wrap(buffer.fill_(ids[0])), device=gpu)
    assert [batch.data.unique().tolist() for batch in list(feed)] == [[n] for n in range(20)]


def test_what_has_a_way_of_its_own_to_move_takes_it(gpu):
    def collate(samples):
        return UserDict(text=pack_sequence([torch.ones(2)]), ids=torch.tensor(samples))

    (batch,) = Feed(range(2), 2, collate_fn=collate, device=gpu)
    assert batch["ids"].device == batch["text"].data.device == gpu
    assert batch["text"].batch_sizes.is_cpu


def test_a_dataset_on_a_gpu_takes_no_readers(gpu, gpu_count):
    dataset = TensorDataset(torch.arange(3).to(gpu))
    assert [x.tolist() for (x,) in Feed(dataset, 2, device=gpu)] == [[0, 1], [2]]
    with pytest.raises(ArgumentError, match="readers cannot use"):
        Feed(dataset, 2, readers=1)
    with pytest.raises(ArgumentError, match="does not exist"):
        Feed(dataset, 2, device=gpu_count)


@pytest.mark.long
@pytest.mark.first
@pytest.mark.gpu
def test_four_solvers_on_one_gpu_train_alexnet_with_eight_batches_prefetched():
    example = Path(__file__).parents[3] / "examples" / "prefetch_deadlock.py"
    command = [sys.executable, example, "--gpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "24 steps on 4 workers" in done.stdout
    # It starts at log(1000), which is 6.9.
    assert float(re.search(r"validation loss (\S+),", done.stdout)[1]) < 3
