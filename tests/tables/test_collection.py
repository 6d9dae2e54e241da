"""Features that share a table, and TorchRec's form of input."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import optim
from outsize.errors import ArgumentError
from outsize.tables import EmbeddingBagCollection

TABLES = {"user": (9, 4), "item": (9, 4)}


class KeyedJagged:
    """As much of `torchrec.KeyedJaggedTensor` as a collection may use."""

    def __init__(self, keys, values, lengths, weights=None):
        self._keys, self._values, self._lengths, self._weights = keys, values, lengths, weights

    def lengths(self):
        return self._lengths

    def to_dict(self):
        def jagged(lengths, places):
            return SimpleNamespace(
                values=lambda: self._values[places],
                offsets=lambda: nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
                weights_or_none=lambda: None if self._weights is None else self._weights[places],
            )

        lengths = self._lengths.view(len(self._keys), -1)
        places = torch.arange(len(self._values)).split(lengths.sum(1).tolist())
        return dict(zip(self._keys, map(jagged, lengths, places), strict=True))


try:
    from torchrec import KeyedJaggedTensor
except ImportError:
    KeyedJaggedTensor = KeyedJagged


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("weights", [None, torch.arange(8.0)], ids=["plain", "weighted"])
def test_features_of_a_keyed_jagged_tensor_train_one_table_as_torch_would(is_closed, weights):
    options = {"features": {"history": "item"}, "include_last_offset": is_closed}
    ours = EmbeddingBagCollection(TABLES, "sum", **options)
    theirs = nn.EmbeddingBag.from_pretrained(
        ours["item"].weight.detach().clone(), False, mode="sum"
    )
    ids, lengths = tensor([1, 2, 7, 7, 7, 2, 3, 2]), tensor([1, 1, 2, 1, 0, 3])
    keys = ["item", "elsewhere", "history"]
    found = ours(KeyedJaggedTensor(keys=keys, values=ids, lengths=lengths, weights=weights))
    wanted = {
        name: theirs(ids[own], tensor(starts), None if weights is None else weights[own])
        for name, own, starts in [("item", slice(2), [0, 1]), ("history", slice(5, 8), [0, 0])]
    }
    assert_close(found, wanted)
    for results, optimizer in (
        (found, optim.SGD(ours.parameters(), lr=1)),
        (wanted, torch.optim.SGD(theirs.parameters(), lr=1)),
    ):
        (results["item"] * results["history"]).sum().backward()
        optimizer.step()
    assert_close(ours["item"].weight, theirs.weight)
    assert list(ours.state_dict()) == ["embedding_bags.user.weight", "embedding_bags.item.weight"]


def test_names_that_lead_to_no_table_are_explained():
    with pytest.raises(ArgumentError, match=r'feature "seen": .*Did you mean "item"'):
        EmbeddingBagCollection(TABLES, features={"seen": "items"})
    with pytest.raises(ArgumentError, match="name of another table"):
        EmbeddingBagCollection(TABLES, features={"user": "item"})
    strange = KeyedJaggedTensor(keys=["f1"], values=tensor([1]), lengths=tensor([1]))
    with pytest.raises(ArgumentError, match=r"none of the keys \['f1'\].*features="):
        EmbeddingBagCollection(TABLES)(strange)


@pytest.mark.parametrize("limits", [{}, {"min_count": 2, "max_rows": 300}])
def test_keyed_tables_grow_together_as_each_would_alone(limits):
    sizes = {"a": (None, 4), "b": (None, 19), "c": (None, 4)}
    together, alone = (
        EmbeddingBagCollection(sizes, features={"d": "a"}, seed=1, **limits) for _ in range(2)
    )
    optimizers = [optim.Adagrad(tables.parameters()) for tables in (together, alone)]
    generator = torch.Generator().manual_seed(0)
    for step in range(6):
        ids = {name: torch.randint(500, (200, 2), generator=generator) for name in "abcd"}
        ids["b"], ids["c"] = (ids["b"] + 99 * step).int(), ids["c"].T
        found = together(ids)
        expected = {name: alone({name: ids[name]})[name] for name in ids}
        assert_close(found, expected, rtol=0, atol=0)
        for results, optimizer in zip((found, expected), optimizers, strict=True):
            optimizer.zero_grad()
            sum(result.sum() for result in results.values()).backward()
            optimizer.step()
        assert_close(together.state_dict(), alone.state_dict())
