import copy
import inspect
import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import optim
from outsize.errors import ArgumentError, IdError, OutOfMemoryError, UnsupportedError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection

PAIRS = [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)]
tensor = torch.tensor


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_arguments_and_defaults_are_torchs(ours, theirs):
    def listed(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert listed(ours) == listed(theirs)
    assert listed(ours.forward) == listed(theirs.forward)
    assert isinstance(ours(3, 19), theirs)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_state_dicts_pass_both_ways(ours, theirs):
    first, middle, last = ours(7, 19), theirs(7, 19), ours(7, 19)
    middle.load_state_dict(first.state_dict())
    last.load_state_dict(middle.state_dict())
    ids = tensor([[0, 6]])
    assert torch.equal(last(ids), first(ids))
    assert_close(middle(ids), first(ids))


def test_initial_values_depend_on_seed_and_row_alone():
    small, large = Embedding(10, 19, seed=5), Embedding(200_000, 19, seed=5)
    assert torch.equal(small.weight, large.weight[:10])
    assert not (small.weight == Embedding(10, 19, seed=6).weight).any()
    assert torch.equal(
        Embedding(10, 19, seed=5, dtype=torch.bfloat16).weight, small.weight.bfloat16()
    )


def test_initial_values_never_change():
    assert Embedding(2, 1, seed=0).weight.view(torch.int32).flatten().tolist() == [
        1037774507,
        1051314705,
    ]


def test_without_a_seed_torchs_generator_decides():
    first, second = Embedding(10, 19), Embedding(10, 19)
    torch.manual_seed(0)
    assert torch.equal(Embedding(10, 19).weight, first.weight)
    assert not torch.equal(first.weight, second.weight)


def test_initial_values_are_independent_and_standard_normal():
    weight = Embedding(20_000, 150, seed=0).weight.detach().double()
    values = weight.flatten().sort().values
    quantiles = torch.arange(len(values)) / len(values)
    kolmogorov = (torch.special.ndtr(values) - quantiles).abs().max() * math.sqrt(len(values))
    assert kolmogorov < 1.95  # exceeded one time in a thousand
    assert values[0] < -4.5 < 4.5 < values[-1]
    for sample in (
        weight.T,
        weight.T.square(),
        weight.view(-1, 100, 150).transpose(0, 1).flatten(1),
    ):
        correlations = torch.corrcoef(sample).fill_diagonal_(0)
        assert correlations.abs().max() < 5 / math.sqrt(sample.shape[1])


def test_the_padding_row_starts_at_zero():
    assert Embedding(4, 19, padding_idx=-1).weight.any(1).tolist() == [True, True, True, False]


def test_torchs_initialisers_and_conversions_apply():
    table = Embedding(4, 19)
    nn.init.constant_(table.weight, 1.5)
    assert torch.equal(table.bfloat16()(tensor(2)), torch.full((19,), 1.5).bfloat16())


def test_a_table_can_be_built_on_the_meta_device():
    table = nn.utils.skip_init(Embedding, 4, 19, seed=1)
    table.reset_parameters()
    assert torch.equal(table.weight, Embedding(4, 19, seed=1).weight)


def test_settings_may_be_changed_after_use():
    table, ids = EmbeddingBag(4, 19, mode="sum"), tensor([[0, 1]])
    total = table(ids)
    table.mode = "mean"
    assert_close(table(ids), total / 2)


def pickled(module):
    torch.save(module, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_trains_alone(duplicate):
    table = Embedding(4, 19)
    before, twin = table.weight.detach().clone(), duplicate(table)
    optimizer = optim.SGD(twin.parameters(), lr=1)
    twin(tensor([1])).sum().backward()
    optimizer.step()
    assert torch.equal(table.weight, before)
    assert torch.equal(twin.weight[1], before[1] - 1)


@pytest.mark.parametrize("rows", [9, None])
def test_take_put_and_add(rows):
    table, start = Embedding(rows, 19, seed=3), Embedding(9, 19, seed=3).weight.detach()
    values = torch.randn(3, 19)
    table.put(tensor([4, 2, 4]), values)
    table.add(tensor([[2, 7, 7]], dtype=torch.int32), values[None])
    found = table.take(tensor([[4, 2], [7, 0]]))
    expected = [values[2], values[1] + values[0], start[7] + (values[1] + values[2]), start[0]]
    assert torch.equal(found, torch.stack(expected).view(2, 2, 19))
    assert not found.requires_grad
    assert table.keys().tolist() == ([4, 2, 7] if rows is None else list(range(9)))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"scale_grad_by_freq": True}, UnsupportedError, "scale_grad_by_freq=True"),
        ({"dtype": torch.float64}, UnsupportedError, "dtype=torch.float64"),
        ({"device": "mps"}, UnsupportedError, 'device "mps" is not supported'),
        ({"device": 99}, ArgumentError, "GPU 99 does not exist"),
        ({"padding_idx": 4}, ArgumentError, "padding_idx=4 is outside a table of 4 rows"),
        ({"mode": "median"}, ArgumentError, "not 'median'"),
        ({"embedding_dim": 0}, ArgumentError, "embedding_dim must be"),
        ({"num_embeddings": 4.0}, ArgumentError, "num_embeddings must be"),
        ({"_weight": torch.ones(4, 2)}, ArgumentError, r"shape \(4, 2\), not \(4, 19\)"),
        ({"num_embeddings": 10**12}, OutOfMemoryError, "1000000000000 × 19 needs 69.1 TiB"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, error, text):
    with pytest.raises(error, match=text):
        EmbeddingBag(**{"num_embeddings": 4, "embedding_dim": 19} | arguments)


@pytest.mark.parametrize(
    ("inputs", "error", "text"),
    [
        ([tensor([[0, 4]])], IdError, r"id 4 at position \(0, 1\) is outside \[0, 4\)"),
        ([tensor([1, -1]), tensor([0])], IdError, "id -1 at position 1"),
        ([tensor([2**32]), tensor([0])], IdError, "id 4294967296"),
        ([tensor([1, 2]), tensor([1])], ArgumentError, "must start at 0, not 1"),
        ([tensor([1, 2]), tensor([0, 2, 1])], ArgumentError, "1 at position 2 follows 2"),
        ([tensor([1, 2]), tensor([0, 3])], ArgumentError, "offset 3 at position 1 is past the end"),
        ([tensor([1, 2])], ArgumentError, "1-D ids need offsets"),
        ([tensor([[1, 2]]), tensor([0])], ArgumentError, "must both be 1-D"),
        ([tensor([[[1]]])], ArgumentError, "1-D or 2-D"),
        ([tensor([[1.0]])], ArgumentError, "int64 or int32, not torch.float32"),
        ([[[1]]], ArgumentError, "must be a tensor, not list"),
        ([tensor([[1]], device="meta")], ArgumentError, "on the CPU"),
        ([tensor([[1]]), None, torch.ones(2)], ArgumentError, r"weights have shape \(2,\)"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(inputs, error, text):
    table = EmbeddingBag(4, 19, mode="sum", max_norm=0.1)
    before = table.weight.detach().clone()
    with pytest.raises(error, match=text):
        table(*inputs)
    assert torch.equal(table.weight, before)


@pytest.mark.parametrize("method", ["put", "add"])
def test_a_bad_write_changes_nothing(method):
    table = Embedding(4, 19)
    before = table.weight.detach().clone()
    with pytest.raises(IndexError, match="id 4 at position 1"):
        getattr(table, method)(tensor([0, 4]), torch.ones(2, 19))
    with pytest.raises(ValueError, match=r"shape \(2, 19\), one row per id, not \(19,\)"):
        getattr(table, method)(tensor([0, 1]), torch.ones(19))
    assert torch.equal(table.weight, before)


def test_a_weight_that_kernels_cannot_address_is_refused():
    table = Embedding(4, 19)
    with pytest.raises(UnsupportedError, match="float64"):
        copy.deepcopy(table).double()(tensor(0))
    table.weight = nn.Parameter(torch.ones(19, 4).T)
    with pytest.raises(UnsupportedError, match="contiguous"):
        table(tensor(0))


def test_a_collection_is_its_tables():
    sizes = {"items": (9, 19), "user.id": (None, 19), "user_id": (5, 150), "": (3, 1)}
    many = EmbeddingBagCollection(sizes, mode="sum", seed=0)
    twin = copy.deepcopy(many)
    bagged = (tensor([1, 2, 3]), tensor([0, 0, 2]), torch.randn(3))
    found = many({"user_id": tensor([[0, 4]]), "items": bagged, "user.id": tensor([-7, 2**62])})
    expected = {
        "user_id": twin["user_id"](tensor([[0, 4]])),
        "items": twin["items"](*bagged),
        "user.id": twin["user.id"](tensor([[-7], [2**62]])),
    }
    assert list(many) == list(sizes)
    assert_close(found, expected, rtol=0, atol=0)
    found["items"].sum().backward()
    expected["items"].sum().backward()
    assert torch.equal(many["items"].weight.grad, twin["items"].weight.grad)
    assert many["user_id"].weight.grad is None


def test_a_collections_seeds_follow_names_not_order():
    one = EmbeddingBagCollection({"a": (3, 19), "b": (3, 19)}, seed=1)
    other = EmbeddingBagCollection({"b": (3, 19)}, seed=1)
    assert torch.equal(one["b"].weight, other["b"].weight)
    assert not torch.equal(one["a"].weight, one["b"].weight)
    assert list(one.state_dict()) == ["embedding_bags.a.weight", "embedding_bags.b.weight"]


def test_one_bad_table_stops_a_collection_before_any_key_is_inserted():
    many = EmbeddingBagCollection({"user": (None, 19), "item": (10, 19)})
    with pytest.raises(
        IdError, match=r'table "item": id 10 at position 1 .* EmbeddingBag\(None, 19'
    ):
        many({"user": tensor([1, 2]), "item": tensor([0, 10])})
    with pytest.raises(ArgumentError, match="there is no table 'users'"):
        many({"user": tensor([1]), "users": tensor([1])})
    assert many["user"].row_count == 0


def test_a_collection_that_cannot_fit_is_refused_as_a_whole(monkeypatch):
    monkeypatch.setattr("outsize.storage.memory.available_bytes", lambda: 100 * 2**20)
    with pytest.raises(OutOfMemoryError, match=r"the collection needs 152\.0 MiB"):
        EmbeddingBagCollection({"a": (2**20, 19), "b": (2**20, 19)})
