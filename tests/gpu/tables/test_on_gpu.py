"""Rows on the GPU, against torch's modules and the CPU's kernels."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import optim
from outsize.devices.state import total_bytes
from outsize.devices.transfers import Arrival
from outsize.errors import ArgumentError, IdError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows
from outsize.tables.step.gradient import is_compact
from outsize.tables.step.update import Change, Kept, Numbers, Piece

ROWS, WIDTH = 11, 19
IDS, OFFSETS = tensor([3, 1, 3, 10, 0, 1]), tensor([0, 2, 2])


@pytest.mark.parametrize("ids_on_host", [False, True])
@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"padding_idx": 3}, [IDS.view(2, 3).T]),
        ({"sparse": True}, [tensor(4)]),
        ({"mode": "sum"}, [IDS, OFFSETS, torch.linspace(-1, 2, 6)]),
        ({"mode": "mean", "padding_idx": 1, "max_norm": 2.0}, [IDS.int().view(2, 3)]),
        ({"mode": "max", "include_last_offset": True}, [IDS, tensor([0, 2, 2, 6])]),
        ({"mode": "max"}, [IDS.view(3, 2)]),
        ({"mode": "sum"}, [IDS[:0], tensor([0, 0])]),
    ],
)
@pytest.mark.first
def test_results_and_gradients_are_torchs(gpu, options, inputs, ids_on_host):
    kinds = (EmbeddingBag, nn.EmbeddingBag) if "mode" in options else (Embedding, nn.Embedding)
    rows, outcomes = torch.randn(ROWS, WIDTH), []
    for kind, device in zip(kinds, (gpu, "cpu"), strict=True):
        table = kind.from_pretrained(rows.to(device, copy=True), freeze=False, **options)
        given = [each.to("cpu" if ids_on_host else device, copy=True) for each in inputs]
        scales = [each.requires_grad_() for each in given[2:]]
        result = table(*given)
        result.sin().sum().backward()
        assert result.device == table.weight.grad.device == table.weight.device
        gradients = [each.grad.to_dense() for each in (table.weight, *scales)]
        outcomes.append([result, table.weight, *gradients])
    assert_close(*outcomes, check_device=False)


def test_a_table_made_on_the_gpu_starts_as_on_the_cpu(gpu):
    table = Embedding(ROWS, WIDTH, padding_idx=2, seed=5, device=gpu)
    assert table.weight.device == gpu
    assert torch.equal(table.weight.cpu(), Embedding(ROWS, WIDTH, padding_idx=2, seed=5).weight)


def test_rows_are_reached_from_either_device(gpu):
    table, rows = Embedding(ROWS, WIDTH), torch.randn(6, WIDTH)
    twin = copy.deepcopy(table).to(gpu)
    for each, device in ((table, "cpu"), (twin, gpu)):
        each.put(IDS.to(device), rows)
        each.add(IDS, rows.to(device))
    assert twin.take(IDS).device == gpu
    assert_close(twin.take(torch.arange(ROWS, device=gpu)).cpu(), table.weight.detach())


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize(
    "inputs",
    [
        [tensor([[0, ROWS]])],
        [tensor([1, -1]), tensor([0])],
        [tensor([2**32]), tensor([0])],
        [tensor([1, 2]), tensor([1])],
        [tensor([1, 2]), tensor([0, 2, 1])],
        [tensor([1, 2]), tensor([0, 3])],
    ],
)
def test_bad_input_gets_the_cpus_error_before_anything_is_written(gpu, inputs, max_norm):
    table = EmbeddingBag(ROWS, WIDTH, max_norm=max_norm)
    before = table.weight.detach().clone()
    with pytest.raises((IdError, ArgumentError)) as expected:
        table(*inputs)
    table.to(gpu)
    for given in (inputs, [each.to(gpu) for each in inputs]):
        with pytest.raises(expected.type) as found:
            table(*given)
        assert str(found.value) == str(expected.value)
    assert torch.equal(table.weight.cpu(), before)


def test_a_collection_may_have_tables_on_both_sides(gpu):
    many = EmbeddingBagCollection({"user": (None, WIDTH), "item": (ROWS, WIDTH)}, seed=0)
    twin = copy.deepcopy(many).to(gpu)
    assert [twin[name].weight.device.type for name in twin] == ["cpu", gpu.type]
    with pytest.raises(IdError, match='table "item": id 11'):
        twin({"user": IDS.to(gpu), "item": IDS.to(gpu) + 1})
    assert twin["user"].row_count == 0
    for model, ids in ((many, IDS), (twin, IDS.to(gpu))):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        results = model({"user": ids, "item": ids})
        (results["user"] * results["item"]).sum().backward()
        optimizer.step()
    assert_close(twin.state_dict(), many.state_dict(), check_device=False)


@pytest.mark.parametrize(("ids_on_host", "expected"), [(True, 0), (False, 1)])
def test_a_step_waits_for_the_gpu_only_to_check_its_ids(gpu, monkeypatch, ids_on_host, expected):
    many = EmbeddingBagCollection(dict.fromkeys("abc", (ROWS, WIDTH))).to(gpu)
    optimizer, ids = optim.Adam(many.parameters()), IDS if ids_on_host else IDS.to(gpu)
    waits, get = [], Arrival.get
    monkeypatch.setattr(Arrival, "get", lambda self: waits.append(self.tensor.is_cpu) or get(self))
    sum(many(dict.fromkeys(many, ids)).values()).sum().backward()
    optimizer.step()
    assert sum(waits) == expected


def test_a_gradient_moves_with_its_table_and_stays_compact(gpu):
    table = Embedding(ROWS, WIDTH)
    weight, before = table.weight, table.weight.detach().clone()
    optimizer = optim.SGD(table.parameters(), lr=1)
    for device in (gpu, torch.device("cpu")):
        table(IDS).sum().backward()
        table.to(device)
        assert table.weight is weight
        assert is_compact(weight.grad)
        assert weight.grad.device == device
    optimizer.step()
    assert_close(weight.detach(), before - 2 * IDS.bincount()[:, None])


@pytest.mark.parametrize("starts_on_gpu", [False, True])
def test_a_weight_moved_from_under_its_gradient_is_refused(gpu, starts_on_gpu):
    start, end = (gpu, "cpu") if starts_on_gpu else ("cpu", gpu)
    table = Embedding(ROWS, WIDTH).to(start)
    optimizer = optim.SGD(table.parameters(), lr=1)
    table(IDS).sum().backward()
    table.weight.data = table.weight.data.to(end)
    with pytest.raises(ArgumentError, match="moved to another device"):
        optimizer.step()


@pytest.mark.parametrize("starts_on_gpu", [False, True])
def test_a_table_moved_before_its_backward_pass_is_refused(gpu, starts_on_gpu):
    start, end = (gpu, "cpu") if starts_on_gpu else ("cpu", gpu)
    table = Embedding(ROWS, WIDTH).to(start)
    loss = table(IDS).sum()
    table.to(end)
    with pytest.raises(ArgumentError, match="Move the model before the forward pass"):
        loss.backward()


def test_gradients_on_two_devices_can_be_copied_but_not_added(gpu):
    here, there = Embedding(ROWS, WIDTH), Embedding(ROWS, WIDTH).to(gpu)
    optimizer, before = optim.SGD([here.weight, there.weight], lr=1), here.weight.detach().clone()
    here(IDS).sum().backward()
    (2 * there(IDS)).sum().backward()
    with pytest.raises(RuntimeError, match="on the same device"):
        here.weight.grad + there.weight.grad
    here.weight.grad.copy_(there.weight.grad)
    optimizer.step()
    assert_close(here.weight.detach(), before - 2 * IDS.bincount()[:, None])


def test_a_table_too_big_for_the_gpu_points_to_the_host(gpu):
    with pytest.raises(torch.OutOfMemoryError, match="host=True"):
        Embedding(total_bytes(gpu) // (4 * WIDTH) + 1, WIDTH, device=gpu)


def test_a_table_works_on_a_gpu_that_is_not_the_current_one(gpu, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")
    table = Embedding(ROWS, WIDTH).to(other := torch.device(gpu.type, 1))
    optimizer, before = optim.SGD(table.parameters(), lr=1), table.weight.detach().cpu()
    result = table(IDS.to(gpu))
    result.sum().backward()
    optimizer.step()
    assert result.device == other
    assert_close(table.weight.detach().cpu(), before - IDS.bincount()[:, None])


@pytest.mark.first
def test_launches_are_queued_again_only_for_the_same_work(gpu, monkeypatch):
    """Every tensor here keeps its address, as in a loop on a GPU, while all else changes."""
    from outsize.tables.step import on_gpu

    words, plans = torch.empty(64, dtype=torch.int64, device=gpu), {}
    allocator = SimpleNamespace(**vars(torch) | {"empty": lambda count, **_: words[:count]})
    monkeypatch.setattr(on_gpu, "torch", allocator)
    monkeypatch.setattr(on_gpu, "_plans", plans)
    weight, wanted = torch.zeros(ROWS, WIDTH, device=gpu), torch.zeros(ROWS, WIDTH)
    ids, pooled, values = IDS.to(gpu), weight[:3].clone(), torch.ones(3, WIDTH, device=gpu)
    steps = [("sum", None, 3, 1, 3), ("sum", None, 3, 2, 3), ("sum", None, 3, 2, 3)]
    steps += [("mean", None, 3, 4, 5), ("sum", 3, 3, 1, 6), ("sum", None, 2, 1, 9)]
    for number, (mode, padding, bags, rate, known) in enumerate(steps):
        given = ids.copy_(IDS.roll(number)).view(bags, -1)
        request, rows = (
            Request(Settings("", mode, padding_idx=padding), weight, given),
            Rows(weight),
        )
        assert on_gpu.resolve([request], [rows], gpu).get().tolist() == [0]
        on_gpu.pool([request], [rows], [pooled[:bags]])
        kept, places = Kept.of_private(values[:bags]), (request.memory, request.rows, 6, ROWS)
        piece = Piece(*places, bags, kept, 0, request.length, None, mode == "mean")
        on_gpu.update([Change("sgd", rows, [piece], 0, [], Numbers(rate))])
        wanted.requires_grad_()
        result = nn.functional.embedding_bag(given.cpu(), wanted, mode=mode, padding_idx=padding)
        wanted = wanted.detach() - rate * torch.autograd.grad(result.sum(), wanted)[0]
        assert_close([pooled[:bags].cpu(), weight.cpu()], [result.detach(), wanted])
        assert len(plans) == known


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("batch", [0, 2, pytest.param(20_000, marks=pytest.mark.gpu)])
@pytest.mark.first
def test_steps_in_quick_succession_follow_the_cpu(gpu, host, batch):
    """Sums of small integers are exact in any order, so a stale or early buffer would show."""
    many = EmbeddingBagCollection(dict.fromkeys("ab", (5000, WIDTH)), mode="sum", host=host)
    for weight in many.parameters():
        nn.init.zeros_(weight)
    batches = torch.randint(5000, (20 if batch > 2 else 2, 2, batch, 3))
    outcomes = []
    for model, device in ((copy.deepcopy(many).to(gpu), gpu), (many, "cpu")):
        optimizer = optim.SGD(model.parameters(), lr=1)
        for number, ids in enumerate(batches):
            optimizer.zero_grad()
            results = model({"a": ids[0], "b": ids[1].to(device) if number % 2 else ids[1]})
            joined = torch.cat(list(results.values()), dim=1)
            joined.backward(joined.detach().flip(1).clamp(-1, 1) * 2 + 1)
            optimizer.step()
        with torch.inference_mode():
            outcomes.append([model.state_dict(), model({"a": batches[0, 0]})])
    assert_close(*outcomes, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("count", [ROWS, pytest.param(2**31 // WIDTH + 2, marks=pytest.mark.gpu)])
def test_the_last_row_is_trained_and_reached(gpu, count):
    table = Embedding(count, WIDTH, seed=0, device=gpu)
    optimizer, ids = optim.RowwiseAdagrad(table.parameters(), lr=1), tensor([0, count - 1])
    initial = Embedding(None, WIDTH, seed=0).take(ids)
    table(ids.to(gpu)).sum().backward()
    optimizer.step()
    assert_close(table.weight[-1].detach().cpu(), initial[1] - 1)
    table.put(ids[1:], initial[:1])
    assert_close(table.take(ids).cpu(), torch.stack([initial[0] - 1, initial[0]]))
