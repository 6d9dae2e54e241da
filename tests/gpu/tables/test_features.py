"""Searching, limits and shared tables with a GPU, against the same on the CPU."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from outsize import optim
from outsize.errors import UnsupportedError
from outsize.tables import Embedding, EmbeddingBagCollection

ROWS, WIDTH = 11, 19
IDS = tensor([3, 1, 3, 10, 0, 1])
pytestmark = pytest.mark.first


@pytest.mark.parametrize(("rows", "host"), [(ROWS, False), (ROWS, True), (None, False)])
def test_a_search_answers_where_its_queries_are(gpu, rows, host):
    table, queries = Embedding(rows, WIDTH, 1, seed=0, host=host), torch.randn(2, WIDTH)
    table(IDS)
    twin = copy.deepcopy(table).to(gpu)
    for given in (queries, queries.to(gpu)):
        found = twin.search(given, 3)
        assert [part.device for part in found] == [given.device] * 2
        assert_close(found, table.search(queries, 3), rtol=0, atol=0, check_device=False)


def test_a_bounded_table_admits_evicts_and_removes_the_same_keys(gpu):
    outcomes = []
    for device in (gpu, "cpu"):
        table = Embedding(None, WIDTH, seed=0, min_count=2, max_rows=6, max_age=3).to(device)
        optimizer = optim.AdamW(table.parameters(), lr=0.1)
        for step in range(8):
            optimizer.zero_grad()
            table((IDS + step).to(device)).sum().backward()
            optimizer.step()
        table.remove(table.keys()[:1].to(device))
        assert 0 < table.row_count < 6
        outcomes.append([table.keys(), table.take(table.keys())])
    assert_close(*outcomes, rtol=0, atol=0, check_device=False)
    with pytest.raises(UnsupportedError, match="none can be removed"):
        Embedding(ROWS, WIDTH, device=gpu).remove(IDS)


@pytest.mark.parametrize("host", [False, True])
def test_features_of_a_keyed_jagged_tensor_share_a_table(gpu, host):
    jagged = runpy.run_path(str(Path(__file__).parents[2] / "tables/test_collection.py"))[
        "KeyedJagged"
    ]
    sizes = {"item": (ROWS, WIDTH), "user": (None, WIDTH)}
    many = EmbeddingBagCollection(sizes, "sum", features={"seen": "item"}, seed=0, host=host)
    outcomes = []
    for model, device in ((copy.deepcopy(many).to(gpu), gpu), (many, "cpu")):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        parts = {"values": IDS, "lengths": tensor([1, 0, 2, 1, 1, 1]), "weights": IDS.cos()}
        moved = {name: part.to(device) for name, part in parts.items()}
        results = model(jagged(keys=["item", "seen", "user"], **moved))
        sum(result.square().sum() for result in results.values()).backward()
        optimizer.step()
        outcomes.append([results, model.state_dict()])
    assert_close(*outcomes, check_device=False)
