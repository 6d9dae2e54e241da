"""Rows on both sides of every offset at which 32-bit arithmetic would wrap."""

import mmap

import pytest
import torch
from torch.testing import assert_close

from outsize import optim
from outsize.storage import memory
from outsize.tables import EmbeddingBag
from outsize.tables.rows import Initial, Rows

_NO_RESERVE = 0x4000


@pytest.fixture(autouse=True)
def untouched_pages_are_free(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: None)
    monkeypatch.setattr(memory, "_MAP_FLAGS", mmap.MAP_PRIVATE | _NO_RESERVE)


def around_the_limits(width, dtype):
    offsets = [2**31 // dtype.itemsize, 2**32 // dtype.itemsize, 2**31, 2**32]
    return torch.tensor(
        [0] + [offset // width + side for offset in offsets for side in (-1, 0, 1)]
    ).unique()


@pytest.mark.parametrize(
    ("width", "dtype"), [(150, torch.float32), (1, torch.float32), (19, torch.bfloat16)]
)
def test_lookups_and_writes_reach_the_right_rows(width, dtype):
    ids = around_the_limits(width, dtype)
    weight = memory.zeros((int(ids[-1]) + 1, width), dtype, "a test")
    values = torch.randint(1, 60, (len(ids), width)).to(dtype)
    table = EmbeddingBag.from_pretrained(weight, mode="sum")
    table.put(ids, values)
    table.add(ids, values)
    assert torch.equal(weight[ids], 2 * values)
    assert torch.equal(table.take(ids), 2 * values)
    narrow = ids[ids < 2**31].int()
    assert torch.equal(table(narrow[:, None]), weight[narrow])
    scales = torch.ones(len(ids), 1, requires_grad=True)
    table(ids[:, None], None, scales).sum().backward()
    assert torch.equal(scales.grad[:, 0], weight[ids].float().sum(1))
    table.mode = "max"
    assert torch.equal(table(ids[None])[0], weight[ids].amax(0))


@pytest.mark.parametrize("width", [150, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1),
        lambda p: optim.SGD(p, 0.1, momentum=0.9),
        lambda p: optim.Adagrad(p, 0.1),
        lambda p: optim.RowwiseAdagrad(p, 0.1),
        lambda p: optim.Adam(p, 0.1),
    ],
)
def test_every_optimizer_and_its_state_reach_the_right_rows(make, width):
    ids = around_the_limits(width, torch.float32)
    gradients = torch.randn(2, len(ids), width)
    results = []
    for rows in (ids, torch.arange(len(ids))):
        weight = memory.zeros((int(rows[-1]) + 1, width), torch.float32, "a test")
        table = EmbeddingBag.from_pretrained(weight, False, mode="sum")
        optimizer = make(table.parameters())
        for gradient in gradients:
            optimizer.zero_grad()
            table(rows[:, None]).backward(gradient)
            optimizer.step()
        state = optimizer.state[table.weight]
        results.append([weight[rows], *(state[name][rows] for name in state if name != "step")])
    assert results[0][0].all()
    assert_close(*results, rtol=0, atol=0)


def test_initial_values_reach_rows_past_every_limit():
    ids = torch.arange(2**32 // 150 - 1, 2**32 // 150 + 2)
    weight, expected = (
        memory.zeros((int(ids[-1]) + 1, 150), torch.float32, "a test"),
        torch.empty(3, 150),
    )
    Initial(7).fill(Rows(weight), first=int(ids[0]))
    Initial(7).fill(Rows(expected, keys=ids))
    assert torch.equal(weight[ids], expected)
    assert not weight[:2].any()
