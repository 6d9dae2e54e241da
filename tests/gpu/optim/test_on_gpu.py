"""Optimizers with tables, their state and dense parameters on the GPU, against the CPU."""

import copy

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import optim
from outsize.tables import EmbeddingBag

ROWS, WIDTH = 11, 19
IDS = tensor([[3, 1], [3, 10], [0, 1]])


def make_model():
    return nn.Sequential(EmbeddingBag(ROWS, WIDTH), nn.Linear(WIDTH, 1))


def step(model, optimizer, ids=IDS):
    optimizer.zero_grad()
    model(ids).square().mean().backward()
    optimizer.step()


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": tensor(0.1), "maximize": True}),
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.Adagrad, {"lr": 0.1, "initial_accumulator_value": 0.5, "lr_decay": 0.1}),
        (optim.RowwiseAdagrad, {"lr": 0.1, "initial_accumulator_value": 0.5}),
        (optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        (optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
        (optim.Adam, {"lr": 0.01, "fused": True}),
    ],
)
@pytest.mark.first
def test_steps_and_state_are_the_cpus(gpu, kind, options):
    reference, outcomes = make_model(), []
    for model in (copy.deepcopy(reference).to(gpu), reference):
        optimizer, device = kind(model.parameters(), **options), model[0].weight.device
        for ids in (IDS, IDS.to(device) // 2):
            step(model, optimizer, ids)
        state = optimizer.state[model[0].weight]
        assert all(state[name].device == device for name in state if name != "step")
        outcomes.append([model.state_dict(), optimizer.state_dict()["state"]])
    assert_near(*outcomes)


def test_state_follows_its_table_between_devices(gpu):
    table = EmbeddingBag(ROWS, WIDTH)
    reference = copy.deepcopy(table)
    optimizer, other = (optim.Adam(each.parameters(), 0.1) for each in (table, reference))
    for device in (torch.device("cpu"), gpu, torch.device("cpu"), gpu):
        step(table.to(device), optimizer)
        step(reference, other)
        assert optimizer.state[table.weight]["exp_avg"].device == device
        assert_near(table.weight, reference.weight)


def test_state_saved_on_the_cpu_continues_on_the_gpu(gpu):
    reference = make_model()
    step(reference, saved := optim.Adagrad(reference.parameters(), 0.1))
    model = copy.deepcopy(reference).to(gpu)
    loaded = optim.Adagrad(model.parameters())
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    step(model, loaded)
    step(reference, saved)
    assert_near(model.state_dict(), reference.state_dict())


def test_a_weight_that_is_also_an_output_layer_follows_torch(gpu):
    rows, outcomes = torch.randn(ROWS, WIDTH), []
    for kind, package, device in (
        (EmbeddingBag, optim, gpu),
        (nn.EmbeddingBag, torch.optim, "cpu"),
    ):
        table = kind.from_pretrained(rows.to(device, copy=True), freeze=False)
        optimizer = package.SGD(table.parameters(), lr=0.01)
        (table(IDS) @ table.weight.T).square().mean().backward()
        optimizer.step()
        outcomes.append(table.weight)
    assert_near(*outcomes)


def test_16_bit_rows_are_rounded_as_on_the_cpu(gpu):
    table = EmbeddingBag(ROWS, WIDTH, mode="sum", dtype=torch.bfloat16)
    before, twin = table.weight.detach().clone(), copy.deepcopy(table).to(gpu)
    for each in (table, twin):
        optimizer = optim.SGD(each.parameters(), lr=2**-9)
        each(IDS).sum().backward()
        optimizer.step()
    assert torch.equal(twin.weight.cpu(), table.weight)
    assert not torch.equal(table.weight, before)
