import pytest
import torch
from torch import nn

from outsize.modes import evaluating


def modes(model):
    return [module.training for module in model.modules()]


def test_each_layer_gets_its_own_mode_back_after_an_error():
    model = nn.Sequential(nn.BatchNorm1d(2).eval(), nn.Dropout())
    with pytest.raises(KeyError), evaluating(model):
        raise KeyError
    assert modes(model) == [True, False, True]


def test_layers_after_an_exported_part_are_evaluated_too():
    exported = torch.export.export(nn.ReLU(), (torch.ones(99),)).module()
    model = nn.Sequential(exported, nn.Dropout())
    before = modes(model)
    with evaluating(model):
        assert model(torch.ones(99)).all()
    assert modes(model) == before
