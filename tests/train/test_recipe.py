from types import SimpleNamespace

import torch
from torch import nn

from outsize.train.models.recipe import decay_to_start


def test_a_continued_perceptron_decays_towards_its_start_and_not_zero():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters())
    nn.init.constant_(layer.weight, 3)
    decay_to_start(SimpleNamespace(interaction=layer), optimizer, steps=2)
    optimizer.step()
    assert layer.weight.item() == 3
    nn.init.constant_(layer.weight, 2)
    optimizer.step()
    torch.testing.assert_close(layer.weight.item(), 2.2)
