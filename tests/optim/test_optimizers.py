"""Our optimizers as `torch.optim.Optimizer`s."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import optim
from outsize.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from outsize.tables import Embedding

KINDS = [
    ("SGD", {"momentum": 0.9}),
    ("Adagrad", {"initial_accumulator_value": 0.1}),
    ("RowwiseAdagrad", {}),
    ("Adam", {}),
]


def train(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        ids = torch.randint(50, (20,), generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        model(ids).float().square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def through_a_file(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_other_parameters_get_torchs_own_bits(name, options):
    ours = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 3))
    theirs = copy.deepcopy(ours)
    options = {"lr": 0.1, "weight_decay": 0.01, **options}
    stock = getattr(torch.optim, name.removeprefix("Rowwise"))
    train(ours, getattr(optim, name)(ours.named_parameters(), **options), range(4))
    train(theirs, stock(theirs.parameters(), **options), range(4))
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5)])
def test_groups_and_schedulers_reach_tables(lr):
    models = [nn.Sequential(kind(50, 19), nn.Linear(19, 3)) for kind in (Embedding, nn.Embedding)]
    models[1].load_state_dict(models[0].state_dict())
    for model, kind in zip(models, (optim.SGD, torch.optim.SGD), strict=True):
        optimizer = kind(model[1].parameters(), lr=0.01)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": copy.deepcopy(lr)})
        train(model, optimizer, range(5), torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1))
    assert_close(models[0].state_dict(), models[1].state_dict())


def test_a_closure_is_evaluated_with_gradients():
    table = Embedding.from_pretrained(torch.ones(2, 1), False)

    def closure():
        (loss := table(torch.tensor(1)).sum()).backward()
        return loss

    assert optim.SGD(table.parameters(), lr=0.25).step(closure) == 1
    assert table.weight.flatten().tolist() == [1, 0.75]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [50, None])
@pytest.mark.parametrize(("name", "options"), KINDS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(name, options, rows, dtype):
    def build():
        model = nn.Sequential(Embedding(rows, 19, dtype=dtype), nn.Linear(19, 3, dtype=dtype))
        return model, getattr(optim, name)(model.parameters(), lr=0.05, **options)

    first, second = build(), build()
    train(*first, range(2))
    twin = copy.deepcopy(first)
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(through_a_file(old.state_dict()))
    for run in (first, second, twin):
        train(*run, range(2, 6))
        assert_close(run[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("name", "stock"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad")])
def test_training_continues_from_torchs_state(name, stock):
    theirs, ours = nn.Embedding(50, 19, sparse=True), Embedding(50, 19)
    old = getattr(torch.optim, stock)(theirs.parameters(), lr=0.1)
    train(theirs, old, range(3))
    new = getattr(optim, name)(ours.parameters())
    ours.load_state_dict(theirs.state_dict())
    new.load_state_dict(through_a_file(old.state_dict()))
    train(theirs, old, range(3, 6))
    train(ours, new, range(3, 6))
    assert_close(ours.weight, theirs.weight)


def test_an_optimizer_made_after_backward_still_touches_only_rows_looked_up():
    table = Embedding.from_pretrained(torch.ones(2, 1), False)
    table(torch.tensor(1)).sum().backward()
    optim.SGD(table.parameters(), lr=0.25, weight_decay=1).step()
    assert table.weight.flatten().tolist() == [1, 0.5]


def test_state_of_another_shape_is_refused_before_any_row_changes():
    table = Embedding(50, 19)
    rowwise, plain = optim.RowwiseAdagrad(table.parameters()), optim.Adagrad(table.parameters())
    train(table, rowwise, [0])
    before = table.weight.detach().clone()
    plain.load_state_dict(rowwise.state_dict())
    with pytest.raises(
        ArgumentError, match=r'"sum" has shape \(50,\), but its table needs \(50, 19'
    ):
        train(table, plain, [1])
    assert torch.equal(table.weight, before)


def test_state_that_cannot_fit_is_refused_before_anything_changes(monkeypatch):
    model = nn.Sequential(Embedding(2**18, 19), nn.Linear(19, 1))
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr("outsize.storage.memory.available_bytes", lambda: 30 * 2**20)
    with pytest.raises(OutOfMemoryError, match=r"the optimizer's state needs 38\.0 MiB"):
        train(model, optim.Adam(model.parameters()), [0])
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("SGD", {"dampening": 0.1}, UnsupportedError),
        ("Adam", {"amsgrad": True}, UnsupportedError),
        ("Adagrad", {"differentiable": True}, UnsupportedError),
        ("SGD", {"nesterov": True}, ArgumentError),
        ("SGD", {"lr": float("nan")}, ArgumentError),
        ("Adam", {"betas": (0.9, 1.0)}, ArgumentError),
    ],
)
def test_a_bad_option_is_refused_by_name(name, options, error):
    with pytest.raises(error, match=next(iter(options))):
        getattr(optim, name)([{"params": Embedding(2, 1).parameters(), **options}])


def test_adam_names_a_stock_sparse_table():
    table = nn.Embedding(50, 4, sparse=True)
    with pytest.raises(UnsupportedError, match=r"Import its module from outsize\.tables"):
        train(table, optim.Adam(table.parameters()), [0])


def trained(kind, path):
    home = {"path": path} if kind == "disk" else {}
    table = nn.Embedding(50, 4) if kind == "torch" else None
    table = table or Embedding(None if kind == "keyed" else 50, 4, **home)
    optimizer = (torch.optim if kind == "torch" else optim).Adam(table.parameters())
    table(torch.randperm(50))
    train(table, optimizer, range(2))
    return table, optimizer


@pytest.mark.parametrize("source", ["torch", "plain", "keyed", "disk"])
@pytest.mark.parametrize("target", ["plain", "keyed", "disk"])
def test_the_state_of_other_rows_is_refused_before_it_is_used(source, target, tmp_path):
    state = trained(source, tmp_path / "source")[1].state_dict()
    table, optimizer = trained(target, tmp_path / "target")
    train(table, optimizer, [2])
    before = table.take(torch.arange(50))

    def load_and_step():
        optimizer.load_state_dict(state)
        train(table, optimizer, [3])

    if target == "plain" and source in ("torch", "plain"):
        load_and_step()
        return
    with pytest.raises(ArgumentError, match="the optimizer's state for a table"):
        load_and_step()
    assert torch.equal(table.take(torch.arange(50)), before)


@pytest.mark.parametrize("case", ["optimizer first", "table first", "as 0.1.0 saved it"])
def test_a_keyed_tables_state_goes_with_its_keys(case):
    old, before = trained("keyed", None)
    old(torch.tensor([99]))
    new = Embedding(None, 4)
    after = optim.Adam(new.parameters())
    loads = [(new, old.state_dict()), (after, copy.deepcopy(before.state_dict()))]
    if case == "as 0.1.0 saved it":
        del loads[1][1]["row_orders"]
    for part, state in reversed(loads) if case == "optimizer first" else loads:
        part.load_state_dict(state)
    for table, optimizer in ((old, before), (new, after)):
        table(torch.tensor([100]))
        train(table, optimizer, [5])
    assert torch.equal(new.take(old.keys()), old.take(old.keys()))


def test_adamw_steps_as_torchs_where_every_row_is_looked_up():
    torch.manual_seed(0)
    ours = nn.Sequential(Embedding(5, 4), nn.Linear(4, 1))
    theirs = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 1))
    theirs.load_state_dict(ours.state_dict())
    for model, kind in ((ours, optim.AdamW), (theirs, torch.optim.AdamW)):
        optimizer = kind(model.parameters(), lr=0.3, eps=1e-12)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(5)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
