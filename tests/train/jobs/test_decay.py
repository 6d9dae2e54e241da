import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import optim
from outsize.errors import ArgumentError
from outsize.tables import Embedding
from outsize.train.jobs.optimizers import add_l1_decay


def test_our_optimizers_apply_it_once_a_step():
    model = nn.Linear(3, 2)
    optimizer, before = optim.SGD(model.parameters(), lr=0.5), model.weight.detach().clone()
    add_l1_decay(optimizer, model, {"weight": 0.1})
    model(torch.zeros(3)).sum().backward()
    optimizer.step()
    assert_close(model.weight, before - 0.05 * before.sign())


@pytest.mark.parametrize("make", [Embedding, lambda *size: nn.Embedding(*size, sparse=True)])
def test_a_table_is_refused(make):
    model = nn.Sequential(make(5, 2))
    with pytest.raises(ArgumentError, match=r'"0\.weight" is a table'):
        add_l1_decay(optim.SGD(model.parameters()), model, {"0.weight": 0.1})
