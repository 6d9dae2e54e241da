"""Initialisers, and Hugging Face's way of loading, on tables whose weight is a handle."""

import copy

import pytest
import torch
from torch import nn

from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables import Embedding

IDS, WIDTH = torch.arange(500), 16
ARGUMENTS = {"constant_": (3,), "sparse_": (0.5,)}
INITIALISERS = "normal uniform zeros ones constant xavier_normal xavier_uniform kaiming_normal"
INITIALISERS += " kaiming_uniform trunc_normal orthogonal sparse eye"


@pytest.fixture(params=["keyed", "sharded", "on disk", "keyed on disk"])
def make(request, tmp_path):
    rows = None if "keyed" in request.param else len(IDS)
    home = {"path": tmp_path} if "disk" in request.param else {"sharded": rows is not None}
    return lambda **options: Embedding(rows, WIDTH, **home, **options)


def test_every_initialiser_does_as_torchs_or_is_refused_and_changes_nothing(make):
    table, refused = make(), []
    table(IDS[:100])
    for name in INITIALISERS.split():
        initialise, arguments = getattr(nn.init, f"{name}_"), ARGUMENTS.get(f"{name}_", ())
        expected, before = initialise(torch.empty(len(IDS), WIDTH), *arguments), table.take(IDS)
        try:
            initialise(table.weight, *arguments)
        except UnsupportedError:
            refused.append(name)
            assert torch.equal(table.take(IDS), before)
        else:
            found = torch.std_mean(table.take(IDS))
            torch.testing.assert_close(found, torch.std_mean(expected), rtol=0, atol=found[0] / 16)
    assert refused == INITIALISERS.split()[5 if table.num_embeddings is None else 9 :]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("rows", [None, len(IDS)])
def test_each_initialiser_gives_new_rows_and_follows_its_generator(rows, seed):
    def initialised(table, **options):
        nn.init.normal_(table.weight, **options)
        return tuple(table.take(IDS[3]).tolist())

    table = Embedding(rows, WIDTH, seed=seed, sharded=rows is not None)
    tables = [copy.deepcopy(table), copy.deepcopy(table), table, table]
    assert len(set(map(initialised, tables))) == 4
    assert len({initialised(t, generator=torch.Generator().manual_seed(2)) for t in tables}) == 1


@pytest.mark.parametrize(
    "clear",
    [
        lambda weight: nn.init.zeros_(weight[2]),
        lambda weight: weight.data[2].zero_(),
        lambda weight: weight.data.__setitem__(2, 0),
    ],
)
def test_an_initialiser_may_clear_the_padding_row(clear, make):
    table = make(padding_idx=2)
    with torch.no_grad():
        nn.init.ones_(table.weight)
        clear(table.weight)
        with pytest.raises(UnsupportedError, match="take, put and add"):
            table.weight[2].fill_(1)
    assert table(IDS[:4])[:, 0].tolist() == [1, 1, 0, 1]


def from_pretrained(make, state):
    """The steps that transformers 5 takes."""
    with torch.device("meta"):
        table = make()
    for name, value in sorted(state.items()):
        assert value.shape == getattr(table, name).shape
        parameter = nn.Parameter(value.clone(), requires_grad=value.is_floating_point())
        parameter._is_hf_initialized = True
        setattr(table, name, parameter)
    assert table.weight._is_hf_initialized
    return table


@pytest.mark.parametrize("rows", [None, len(IDS)])
def test_entries_that_are_assigned_fill_the_table_and_do_not_replace_it(rows):
    def make():
        return Embedding(rows, WIDTH, sharded=rows is not None)

    (source := make()).put(IDS[:9], torch.randn(9, WIDTH))
    table = from_pretrained(make, source.state_dict())
    assert repr(table.weight) == repr(source.weight)
    assert table.weight.shape == source.weight.shape
    assert torch.equal(table(IDS), source(IDS))
    if rows is None:
        with pytest.raises(ArgumentError, match="needs both its weight and its keys"):
            from_pretrained(make, {"weight": torch.ones(9, WIDTH)})


def test_save_pretrained_is_refused_where_it_would_miss_rows(tmp_path):
    def save_pretrained(model):
        return model.state_dict()

    with pytest.raises(UnsupportedError, match="save_pretrained cannot reach all the rows"):
        save_pretrained(Embedding(10, WIDTH, path=tmp_path))
