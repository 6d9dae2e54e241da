"""Whatever handles `.grad` must find a table's pending gradient there."""

import copy
import ctypes
import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import optim
from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables import Embedding
from outsize.tables.step.gradient import is_compact

ROWS, WIDTH = 40, 19


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(WIDTH, 1)

    def forward(self, ids):
        return self.head(self.table(ids) * self.table(ids.flip(0))).square().mean()


def pair(rows=ROWS, **arguments):
    ours = Model(Embedding(rows, WIDTH, seed=1, **arguments))
    theirs = Model(nn.Embedding.from_pretrained(ours.table.take(torch.arange(ROWS)), False))
    theirs.head = copy.deepcopy(ours.head)
    return ours, theirs


def agree(ours, theirs):
    assert_close(ours.table.take(torch.arange(ROWS)), theirs.table.weight)
    assert_close(ours.head.state_dict(), theirs.head.state_dict())


def batches():
    return torch.randint(ROWS, (3, 16), generator=torch.Generator().manual_seed(0))


def accumulate(model, optimizer, ids):
    for part in ids.split(4):
        model(part).backward()


def accumulate_for_long(model, optimizer, ids):
    for _ in range(70):
        (model(ids) / 70).backward()


def discard(**how):
    def loop(model, optimizer, ids):
        model(ids + 0).backward()
        (optimizer if how.get("set_to_none", True) else model).zero_grad(**how)
        model(ids[:4]).backward()

    return loop


def then(action):
    def loop(model, optimizer, ids):
        model(ids).backward()
        return action(list(model.parameters()))

    return loop


def by_hand(parameters):
    total = sum(p.grad.pow(2).sum() + p.grad.data.abs().sum() for p in parameters)
    for parameter in parameters:
        parameter.grad.data.div_(total)
        parameter.grad = parameter.grad * 3 - parameter.grad.clone()
    return total


def assign_data(parameters):
    for parameter in parameters:
        parameter.grad.data = parameter.grad.data.clamp(-0.01, 0.01)


def halve_together(parameters):
    torch._foreach_mul_([parameter.grad for parameter in parameters], 0.5)


LOOPS = {
    "accumulation": accumulate,
    "long accumulation": accumulate_for_long,
    "zero_grad": discard(),
    "zero_grad in place": discard(set_to_none=False),
    "clip 2-norm": then(lambda p: nn.utils.clip_grad_norm_(p, 0.1, error_if_nonfinite=True)),
    "clip max-norm": then(lambda p: nn.utils.clip_grad_norm_(p, 0.01, float("inf"))),
    "clip value": then(lambda p: nn.utils.clip_grad_value_(p, 0.01)),
    "foreach": then(halve_together),
    "assign data": then(assign_data),
    "by hand": then(by_hand),
}


@pytest.mark.parametrize("rows", [ROWS, None])
@pytest.mark.parametrize("name", LOOPS)
def test_a_training_loop_gives_torchs_result_and_stays_compact(name, rows):
    ours, theirs = pair(rows)
    results = []
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.parameters(), lr=0.1)
        for ids in batches():
            model.zero_grad()
            results.append(LOOPS[name](model, optimizer, ids))
            optimizer.step()
    agree(ours, theirs)
    assert_close(results[:3], results[3:])
    assert is_compact(ours.table.weight.grad)


def test_rows_change_in_step_not_in_backward():
    table = Embedding(ROWS, WIDTH)
    before, optimizer = table.weight.detach().clone(), optim.SGD(table.parameters(), lr=1)
    table(torch.tensor([3, 3])).sum().backward()
    assert torch.equal(table.weight, before)
    assert table.weight.grad.to_dense().sum(1).tolist() == [
        2 * WIDTH * (r == 3) for r in range(ROWS)
    ]
    optimizer.step()
    assert torch.equal(table.weight[3], before[3] - 2)


@pytest.mark.parametrize("rows", [ROWS, None])
def test_a_grad_scaler_unscales_and_skips_overflows(rows):
    ours, theirs = pair(rows)
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer, scaler = kind(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 1024.0)
        for number, ids in enumerate(batches()):
            optimizer.zero_grad()
            overflow = model.table(ids).sum() * (3e38 if number == 1 else 0)  # in the table alone
            scaler.scale(model(ids) + overflow).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    agree(ours, theirs)


@pytest.mark.parametrize("rows", [ROWS, None])
def test_a_compiled_model_trains(rows):
    ours, theirs = pair(rows)
    compiled = torch.compile(ours, backend="aot_eager")
    for model, kind in ((compiled, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.parameters(), lr=0.1)
        for ids in batches():
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
    agree(ours, theirs)
    assert is_compact(ours.table.weight.grad)


@pytest.mark.parametrize(
    ("name", "sparse"), [("AdamW", False), ("RMSprop", False), ("SparseAdam", True), ("SGD", True)]
)
def test_under_a_stock_optimizer_a_table_is_torchs(name, sparse):
    ours, theirs = pair(sparse=sparse)
    theirs.table.sparse = sparse
    optim.SGD(ours.parameters())  # An optimizer that is gone has no claim.
    gc.collect()
    for model in (ours, theirs):
        optimizer = getattr(torch.optim, name)(model.table.parameters(), lr=0.01)
        for ids in batches():
            model.zero_grad()
            model(ids).backward()
            optimizer.step()
    agree(ours, theirs)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_stock_optimizer_is_right_while_one_of_ours_is_alive(foreach):
    ours, theirs = pair()
    _idle = optim.SGD(ours.parameters())
    for model in (ours, theirs):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=foreach)
        for ids in batches():
            model.zero_grad()
            model(ids).backward()
            optimizer.step()
    agree(ours, theirs)


@pytest.mark.parametrize("lookup_first", [False, True])
def test_a_weight_may_also_be_used_directly(lookup_first):
    ours, theirs = pair()
    for model, kind in ((ours, optim.SGD), (theirs, torch.optim.SGD)):
        optimizer = kind(model.parameters(), lr=0.1)
        for ids in batches():
            optimizer.zero_grad()
            tied = (model.table(ids) @ model.table.weight.T).logsumexp(1).mean()
            losses = [model(ids), tied, model.table.weight[:5].square().mean()]
            for loss in losses if lookup_first else reversed(losses):
                loss.backward()
            optimizer.step()
    agree(ours, theirs)


def test_any_other_operation_sees_the_dense_gradient():
    ours, theirs = pair()
    optimizers = [
        optim.SGD(ours.parameters(), lr=0.1),
        torch.optim.SGD(theirs.parameters(), lr=0.1),
    ]
    seen = []
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        model(batches()[0]).backward()
        gradient = model.table.weight.grad
        seen.append([gradient.exp(), gradient.norm(dim=1), gradient.max(), gradient.numpy().copy()])
        gradient.numpy()[20] = 3
        gradient[:10] = 0
        gradient.add_(0.5)
        optimizer.step()
    assert_close(*seen)
    agree(ours, theirs)


def test_a_keyed_gradient_refuses_what_needs_it_dense():
    ours, _ = pair(None)
    ours(batches()[0]).backward()
    with pytest.raises(UnsupportedError, match="needs a dense gradient"):
        ours.table.weight.grad.add_(1)


def as_another_process(tensor):
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.share_memory_().data_ptr())
    return np.ctypeslib.as_array(memory)


@pytest.mark.parametrize("count", [4, 4000])  # copied, and shared copy-on-write
@pytest.mark.parametrize("expose", [torch.Tensor.detach, torch.Tensor.numpy, as_another_process])
def test_buffers_may_be_reused_before_the_step(count, expose):
    table = Embedding.from_pretrained(torch.zeros(count + 1, WIDTH), False)
    optimizer = optim.SGD(table.parameters(), lr=1)
    ids, wide = torch.arange(count), torch.ones(count, 2 * WIDTH)
    buffer = expose(wide)
    table(ids).backward(wide[:, WIDTH:])
    ids.fill_(count)
    buffer[:] = 5
    optimizer.step()
    assert table.weight.sum(1).tolist() == [-WIDTH] * count + [0]


def test_a_gradient_that_another_parameter_took_is_not_clipped_twice():
    results = []
    for module, kind in ((Embedding, optim.SGD), (nn.Embedding, torch.optim.SGD)):
        table = module.from_pretrained(torch.ones(4000, WIDTH), False)
        places = nn.Parameter(torch.ones(4000, WIDTH))
        optimizer = kind([table.weight, places], lr=1)
        (table(torch.arange(4000)[None]) + places[None]).square().sum().backward()
        places.grad.mul_(0.5)
        optimizer.step()
        results.append([table.weight, places])
    assert_close(*results)


def test_a_gradient_for_rows_that_are_gone_is_refused():
    table = Embedding(ROWS, WIDTH)
    optimizer = optim.SGD(table.parameters())
    table(torch.tensor([ROWS - 1])).sum().backward()
    table.weight.data = torch.zeros(2, WIDTH)
    with pytest.raises(ArgumentError, match="changed shape between its lookup and its update"):
        optimizer.step()
