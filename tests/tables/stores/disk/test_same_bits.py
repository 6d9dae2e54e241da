"""An on-disk table that keeps evicting gives the bits of one in memory."""

import functools

import pytest
import torch
from torch import nn

from outsize import optim
from outsize.errors import IdError, OutOfMemoryError, UnsupportedError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection

ROWS, WIDTH, MEMORY = 3000, 8, "64KiB"  # The budget holds 260 to 390 rows.
EVERY = torch.arange(ROWS)


def every_row(table):
    return torch.cat([table.take(ids) for ids in EVERY.split(150)])


def train(table, make, steps=25, batch=(24, 3)):
    generator = torch.Generator().manual_seed(0)
    optimizer, losses = make(table.parameters()), []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            ids = (torch.rand(batch, generator=generator) ** 3 * ROWS).long()
            losses.append(table(ids).float().sub(1).square().mean())  # Kept, as users do.
            losses[-1].backward()
        nn.utils.clip_grad_norm_(table.parameters(), 0.05)
        optimizer.step()
    optimizer.zero_grad()
    return every_row(table), torch.stack(losses).detach()


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (functools.partial(optim.SGD, lr=1), torch.float32, {"mode": "max"}),
        (functools.partial(optim.SGD, lr=1), torch.bfloat16, {"mode": "sum"}),
        (functools.partial(optim.SGD, lr=1, momentum=0.9), torch.float32, {"max_norm": 2.0}),
        (functools.partial(optim.Adagrad, initial_accumulator_value=0.1), torch.float32, {}),
        (optim.RowwiseAdagrad, torch.float32, {}),
        (optim.Adam, torch.float32, {}),
    ],
)
def test_in_memory_keyed_and_on_disk_tables_train_alike(make, dtype, options, tmp_path):
    build = functools.partial(EmbeddingBag, embedding_dim=WIDTH, seed=1, dtype=dtype, **options)
    expected = train(build(ROWS), make)
    for table in (
        build(None),
        build(ROWS, path=tmp_path / "numbered", memory=MEMORY),
        build(None, path=tmp_path / "keyed", memory=MEMORY),
    ):
        torch.testing.assert_close(train(table, make), expected, rtol=0, atol=0)
    assert any(tmp_path.glob("numbered/segments/*"))


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
@pytest.mark.parametrize("rows", [ROWS, None])
def test_padding_and_initialisers_work_as_in_memory(kind, rows, tmp_path):
    results = []
    for options in ({"sharded": True}, {"path": tmp_path, "memory": MEMORY}):
        table = kind(rows, WIDTH, padding_idx=2, seed=1, **options)
        fresh = table.take(EVERY[:9])
        table.put(EVERY[:5], torch.ones(5, WIDTH))
        nn.init.uniform_(table.weight, -0.1, 0.1)
        results.append([fresh, *train(table, optim.Adam, steps=10), table.keys().sort().values])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_keys_appear_only_in_training_and_may_be_any_int64(tmp_path):
    keys = torch.cat([torch.tensor([-(2**63), -2, -1, 2**63 - 1]), EVERY * 7919])
    results = []
    for options in ({}, {"path": tmp_path, "memory": MEMORY}):
        table = Embedding(None, WIDTH, seed=1, **options)
        for some in keys[:2000].split(200):
            table(some)
            table.add(some[::2], torch.ones(100, WIDTH))
        table.eval()
        rows = torch.cat([table(some).detach() for some in keys.split(200)])
        results.append([rows, table.take(keys[-5:]), table.keys().sort().values, table.row_count])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_rows_stay_put_between_lookup_and_step_whatever_comes_between(tmp_path):
    results = []
    for options in ({}, {"path": tmp_path, "memory": MEMORY}):
        table = EmbeddingBag(ROWS, WIDTH, mode="sum", seed=1, **options)
        optimizer = optim.Adam(table.parameters(), lr=0.1)
        every_row(table)  # The cache is full before the optimizer's state shrinks it.
        scales = torch.ones(40, 2, requires_grad=True)
        first = table(EVERY[-80:].view(40, 2), per_sample_weights=scales).square().sum()
        later = table(EVERY[:80].view(40, 2)).square().sum()
        every_row(table)
        first.backward(retain_graph=True)
        every_row(table)
        first.backward()
        every_row(table)
        optimizer.step()
        optimizer.zero_grad()
        later.backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append([every_row(table), scales.grad])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    once = table(EVERY[None, :3])
    once.backward(torch.ones_like(once))
    with pytest.raises(UnsupportedError, match="retain_graph=True"):
        once.backward(torch.ones_like(once))


def test_a_collection_shares_its_budget_and_may_tie_tables(tmp_path):
    results = []
    for options in ({}, {"path": tmp_path, "memory": "200KiB"}):
        shapes = {
            "a": (ROWS, WIDTH),
            "b": (ROWS, WIDTH),
            "user.id": (None, WIDTH),
            "few": (3, WIDTH),
        }
        tables = EmbeddingBagCollection(shapes, seed=1, **options)
        tables["b"].weight = tables["a"].weight
        optimizer = optim.Adagrad(tables.parameters())
        for ids in EVERY.split(100):
            optimizer.zero_grad()
            found = tables({"a": ids, "b": ids.int().flip(0), "user.id": -ids, "few": ids % 3})
            torch.stack(list(found.values())).prod(0).sum().backward()
            optimizer.step()
        results.append([every_row(tables["a"]), tables["user.id"].take(-EVERY[:99])])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    tables.flush()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "few", "user_id"]


def test_pretrained_rows_and_state_dicts_pass_through_the_budget(tmp_path):
    rows = torch.randn(ROWS, WIDTH)
    table = Embedding.from_pretrained(rows, path=tmp_path / "a", memory=MEMORY)
    assert torch.equal(every_row(table), rows)
    table.load_state_dict({"weight": -rows})
    table.load_state_dict(table.state_dict())
    assert torch.equal(every_row(table), -rows)

    source, keyed = (
        Embedding(None, WIDTH),
        Embedding(None, WIDTH, path=tmp_path / "b", memory=MEMORY),
    )
    source.put(EVERY, rows)
    keyed(torch.tensor([-5]))
    keyed.load_state_dict(source.state_dict())
    assert torch.equal(keyed.keys(), EVERY)
    assert torch.equal(every_row(keyed), rows)


def test_a_bad_batch_is_refused_and_the_table_goes_on(tmp_path):
    table = Embedding(ROWS, WIDTH, seed=1, path=tmp_path, memory=MEMORY)
    with pytest.raises(OutOfMemoryError, match=r"needs 3,000 rows .* budget is 64\.0 KiB"):
        table(EVERY)
    for bad in (-1, ROWS):
        with pytest.raises(IdError, match=f"id {bad} at position 1 is outside"):
            table(torch.tensor([0, bad]))
    assert table(EVERY[:0]).shape == (0, WIDTH)
    assert torch.equal(every_row(table), Embedding(ROWS, WIDTH, seed=1).weight)
    assert not any(tmp_path.glob("segments/*"))  # Rows that never changed take no disk.
