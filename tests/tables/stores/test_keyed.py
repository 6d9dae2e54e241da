import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from outsize import optim
from outsize.errors import OutOfMemoryError, UnsupportedError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection

KEYS = st.sampled_from([0, -1, -2, 1, 2**32, 2**63 - 1, -(2**63)]) | st.integers(
    -(2**63), 2**63 - 1
)
tensor = torch.tensor


@given(st.lists(st.lists(KEYS, max_size=40), max_size=6))
def test_a_keyed_table_behaves_as_a_dictionary(batches):
    table, counts = Embedding(None, 1), {}
    nn.init.zeros_(table.weight)
    for batch in batches:
        table.add(tensor(batch, dtype=torch.int64), torch.ones(len(batch), 1))
        for key in batch:
            counts[key] = counts.get(key, 0) + 1
    assert table.keys().tolist() == list(counts)
    assert table(table.keys()).flatten().tolist() == list(counts.values())


def test_a_million_keys_that_share_their_low_bits_do_not_collide():
    table, keys = Embedding(None, 1), torch.randperm(1_000_000) << 40
    for part in keys.split(70_000):
        table.put(part, (part >> 40).float()[:, None])
    assert table.row_count == len(keys)
    assert torch.equal(table.take(keys)[:, 0].long(), keys >> 40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01),
        lambda p: optim.Adagrad(p, 0.1, initial_accumulator_value=0.5),
        lambda p: optim.RowwiseAdagrad(p, 0.1),
        lambda p: optim.Adam(p, 0.1),
    ],
)
def test_keyed_and_plain_tables_give_the_same_bits(make, dtype):
    tables = [EmbeddingBag(rows, 19, seed=4, dtype=dtype, padding_idx=3) for rows in (None, 50_000)]
    optimizers = [make(table.parameters()) for table in tables]
    for step in range(1, 7):
        ids, gradient = torch.randint(6**step, (600, 5)), torch.randn(600, 19).to(dtype)
        for table, optimizer in zip(tables, optimizers, strict=True):
            optimizer.zero_grad()
            table(ids).backward(gradient)
            optimizer.step()
    keys = tables[0].keys()
    assert torch.equal(tables[0].take(keys), tables[1].take(keys))


def test_eval_mode_gives_zeros_for_unseen_keys_and_never_inserts():
    table = Embedding(None, 19, padding_idx=-1)
    optimizer = optim.SGD(table.parameters(), lr=1)
    known = table(tensor(5)).detach()
    found = table.eval()(tensor([5, 0]))
    assert torch.equal(found, torch.stack([known, torch.zeros(19)]))
    with pytest.raises(UnsupportedError, match=r"looked up in eval mode.*Call train\(\)"):
        found.sum().backward()
    table(tensor([5, -1])).sum().backward()
    optimizer.step()
    assert table.keys().tolist() == [5]
    assert torch.equal(table.take(tensor(5)), known - 1)


def test_a_mean_leaves_unseen_keys_out():
    table = EmbeddingBag(None, 19, mode="mean")
    known = table(tensor([[5]]))
    assert torch.equal(table.eval()(tensor([[5, 6, 7]])), known)


def test_the_padding_key_has_no_row():
    table = Embedding(None, 19, padding_idx=-1)
    assert table(tensor([-1, 0])).any(1).tolist() == [False, True]
    assert table.keys().tolist() == [0]


def test_initialisers_apply_to_present_and_later_rows():
    table = Embedding(None, 150)
    table(torch.arange(100))
    nn.init.normal_(table.weight, 3.0, 0.01)
    rows = table(torch.arange(200))
    assert abs(rows.mean() - 3) < 1e-3
    assert abs(rows.std() - 0.01) < 1e-3
    table.weight.data.uniform_(-2, 1)
    rows = table(torch.arange(300))
    assert -2 <= rows.min() < -1.99 < 0.99 < rows.max() <= 1
    nn.init.constant_(table.weight, 7)
    assert table(torch.arange(400)).unique().tolist() == [7]


def test_a_state_dict_restores_rows_and_later_initial_values():
    table, other = Embedding(None, 19), Embedding(None, 19)
    nn.init.uniform_(table.weight)
    table.put(tensor([9, -9]), torch.randn(2, 19))
    other(tensor([1, 2, 3]))
    other.load_state_dict(table.state_dict())
    assert other.keys().tolist() == [9, -9]
    assert torch.equal(other(tensor([-9, 1, 9])), table(tensor([-9, 1, 9])))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"keys": tensor([4, 4])}, "1 of the 2 keys repeat"),
        ({"keys": tensor([4])}, "expected n int64 keys"),
        ({"weight": torch.ones(2, 3)}, "weight of n × 19"),
        ({"keys": None}, r"needs both its weight and its keys.* put\(ids"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(change, text):
    table = Embedding(None, 19)
    before = table(tensor([1, 2]))
    state = {k: v for k, v in (table.state_dict() | change).items() if v is not None}
    with pytest.raises(RuntimeError, match=text):
        table.load_state_dict(state)
    assert torch.equal(table.eval()(tensor([1, 2])), before)


def test_a_deep_copy_is_independent_and_keeps_ties():
    model = nn.ModuleList([Embedding(None, 19), Embedding(None, 19)])
    model[1].weight = model[0].weight
    model[0](tensor(1))
    twin = copy.deepcopy(model)
    twin[1](tensor(2))
    assert (model[1].keys().tolist(), twin[0].keys().tolist()) == ([1], [1, 2])
    assert torch.equal(twin[0].take(tensor(1)), model[0].take(tensor(1)))


def test_conversion_keeps_the_parameter_that_an_optimizer_holds():
    table = Embedding(None, 19)
    optimizer = optim.SGD(table.parameters(), lr=1)
    table.put(tensor(1), torch.full((19,), 3.0))
    table.to("cpu").bfloat16()(tensor(1)).sum().backward()
    optimizer.step()
    assert torch.equal(table.take(tensor(1)), torch.full((19,), 2.0).bfloat16())


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_stock_optimizer_is_refused(name, foreach):
    table = Embedding(None, 19)
    table(tensor([1])).sum().backward()
    with pytest.raises(UnsupportedError, match=r"outsize\.optim"):
        getattr(torch.optim, name)(table.parameters(), lr=0.1, foreach=foreach).step()


def test_what_cannot_work_on_a_handle_is_refused():
    table = Embedding(None, 19)
    with pytest.raises(UnsupportedError, match="state_dict"):
        pickle.dumps(table)
    with pytest.raises(UnsupportedError, match="take, put and add"):
        table.weight.square()
    with pytest.raises(UnsupportedError, match="stays in this process"):
        table.share_memory()


@pytest.mark.parametrize(
    "reach",
    [
        lambda weight: weight[3],
        lambda weight: weight[tensor([3])],
        lambda weight: weight.data.__setitem__(3, 0),
        lambda weight: weight.detach().numpy(),
        lambda weight: weight.tolist(),
        list,
    ],
)
def test_reaching_for_rows_as_in_torch_is_told_the_way(reach):
    table = Embedding(None, 19)
    table(tensor([3]))
    with pytest.raises(UnsupportedError, match="take, put and add"):
        reach(table.weight)


def test_growth_that_cannot_fit_loses_nothing(monkeypatch):
    table = Embedding(None, 150)
    before = table(tensor([1, 2]))
    monkeypatch.setattr("outsize.storage.memory.available_bytes", lambda: 2**20)
    with pytest.raises(OutOfMemoryError, match="growing a keyed table"):
        table(torch.arange(100_000))
    assert table.keys().tolist() == [1, 2]
    assert torch.equal(table(tensor([1, 2, 3]))[:2], before)


def test_tables_that_fit_only_one_at_a_time_are_refused_together(monkeypatch):
    tables = EmbeddingBagCollection(dict.fromkeys("abc", (None, 150)))
    monkeypatch.setattr("outsize.storage.memory.available_bytes", lambda: 50 << 20)
    ids = torch.arange(40_000).view(4, -1)  # 23 MiB of rows
    with pytest.raises(OutOfMemoryError, match="growing keyed tables needs 68"):
        tables(dict.fromkeys("abc", ids))
    assert [tables[name].row_count for name in "abc"] == [0, 0, 0]
    tables(dict.fromkeys("ab", ids))
    assert [tables[name].row_count for name in "abc"] == [40_000, 40_000, 0]


@pytest.mark.parametrize("limits", [{}, {"max_rows": 15}])
@pytest.mark.parametrize("sent", ["weight", "keys", "sum"])
def test_training_is_the_same_after_its_state_went_to_another_process(sent, limits):
    """torch's queues move a tensor's storage into shared memory, under all of its views."""

    def train(send):
        table = Embedding(None, 4, seed=0, **limits)
        optimizer, seen = optim.Adagrad(table.parameters(), lr=0.1), []
        for keys in (range(10), range(10), range(5, 20), range(5, 20), range(30), range(30)):
            optimizer.zero_grad()
            table(tensor(keys)).square().sum().backward()
            optimizer.step()
            state = table.state_dict() | optimizer.state_dict()["state"][0]
            seen.append([state[name].tolist() for name in ("weight", "keys", "sum")])
            send(state[sent])
        return seen

    assert train(torch.Tensor.share_memory_) == train(len)
