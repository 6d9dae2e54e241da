"""Rows on the host, results on the GPU. The same kernels run, so the bits are the CPU's."""

import copy
import io
from collections import Counter

import pytest
import torch
from torch import nn, tensor
from torch.nn.utils import clip_grad_norm_, prune
from torch.testing import assert_close

from outsize import optim
from outsize.devices.transfers import Arrival, Link
from outsize.errors import IdError, UnsupportedError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection

ROWS, WIDTH = 11, 19
IDS, OFFSETS = tensor([3, 1, 3, 10, 0, 1]), tensor([0, 2, 2])


@pytest.fixture(params=["host", "keyed", "sharded", "on disk"])
def make(request, tmp_path):
    folders = (tmp_path / str(number) for number in range(9))

    def make(kind=EmbeddingBag, **options):
        own = {"host": {"host": True}, "sharded": {"sharded": True}, "keyed": {}}.get(request.param)
        own = {"path": next(folders), "memory": "8MiB"} if own is None else own
        return kind(None if request.param == "keyed" else ROWS, WIDTH, seed=1, **own, **options)

    return make


@pytest.fixture
def traffic(monkeypatch):
    """Counts the transfers each way, and the host's waits for one."""
    counts = Counter()

    def counted(owner, name, applies):
        original = getattr(owner, name)

        def method(self, *args, **kwargs):
            counts.update([name] * applies(self))
            return original(self, *args, **kwargs)

        monkeypatch.setattr(owner, name, method)

    counted(Link, "up", lambda link: True)
    counted(Link, "down", lambda link: True)
    counted(Arrival, "get", lambda arrival: arrival.tensor.is_cpu)
    return counts


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.first
def test_training_gives_the_bits_that_it_gives_on_the_cpu(gpu, make, mode):
    slopes, outcomes = torch.randn(3, WIDTH), []
    for device in (gpu, torch.device("cpu")):
        table = make(mode=mode, padding_idx=0)
        optimizer = optim.Adagrad(table.parameters(), lr=0.1)
        table.to(device)
        scales = torch.linspace(1, 2, 6).to(device).requires_grad_() if mode == "sum" else None
        for _ in range(2):
            optimizer.zero_grad()
            for ids, offsets in ((IDS.to(device), OFFSETS.int()), (IDS.int(), OFFSETS.to(device))):
                result = table(ids, offsets, scales)
                result.backward(slopes.to(device))
            clip_grad_norm_(table.parameters(), 1.0)
            optimizer.step()
        assert (result.device, table.weight.device.type) == (device, "cpu")
        outcomes.append([result, table.take(IDS), None if scales is None else scales.grad])
    assert_same(*outcomes)
    assert not torch.equal(outcomes[1][1], make().take(IDS))


def test_rows_are_reached_from_either_device(gpu, make):
    table, ids, rows = make(Embedding, device=gpu), tensor([4, 2]), torch.randn(2, WIDTH)
    table.put(ids.to(gpu), rows)
    table.add(ids, rows.to(gpu))
    assert table.take(ids).device == gpu
    assert_same(table.take(ids.to(gpu)), 2 * rows)
    assert_same(table.take(tensor([7]).to(gpu)), make(Embedding).take(tensor([7])))
    assert all(value.is_cpu for value in table.state_dict().values())
    assert table.cpu()(ids.to(gpu)).is_cpu


def test_a_collection_takes_one_transfer_each_way_and_backward_waits_for_none(gpu, traffic):
    sizes = {"a": (ROWS, WIDTH), "b": (None, 1), "c": (None, WIDTH), "unused": (ROWS, WIDTH)}
    many = EmbeddingBagCollection(sizes, mode="sum", host=True, seed=0)
    twin = copy.deepcopy(many)
    columns = torch.randint(ROWS, (5, 4))

    def backward(model, columns):
        results = model(dict(zip(sizes, columns.unbind(1), strict=True)))
        results["a"].relu_()
        joined = torch.cat([results[name] for name in "abc"], dim=1)
        (joined * joined).sum().backward()

    optimizers = [optim.SGD(model.parameters(), lr=0.1) for model in (many, twin)]
    backward(many.to(gpu), columns)
    assert traffic == {"up": 1, "down": 1}
    backward(many, columns.to(gpu))
    assert traffic == {"up": 2, "down": 3, "get": 1}
    for _ in range(2):
        backward(twin, columns)
    for optimizer in optimizers:
        optimizer.step()
    assert many["unused"].weight.grad is None
    assert_same(many.state_dict(), twin.state_dict())


def test_a_gradient_may_be_overwritten_as_soon_as_backward_returns(gpu):
    table = Embedding(None, WIDTH, device=gpu)
    before, gradient = table.take(tensor([5])), torch.ones(1, WIDTH, device=gpu)
    table(tensor([5])).backward(gradient)
    gradient.zero_()
    optim.SGD(table.parameters(), lr=1).step()
    assert_same(table.take(tensor([5])), before - 1)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_stock_optimizer_gets_torchs_gradient(gpu, sparse):
    table = Embedding(ROWS, WIDTH, sparse=sparse, host=True).to(gpu)
    reference = nn.Embedding.from_pretrained(table.weight.detach(), freeze=False)
    for module in (table, reference):
        module(IDS).square().sum().backward()
    assert table.weight.grad.is_sparse == sparse
    assert_close(table.weight.grad.to_dense(), reference.weight.grad)


@pytest.mark.parametrize("host", [True, False])
def test_autocast_scaling_and_clipping_follow_torchs_modules(gpu, host):
    ours = nn.Sequential(Embedding(ROWS, WIDTH, host=host), nn.Linear(WIDTH, 1))
    theirs = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 1))
    theirs.load_state_dict(ours.state_dict())
    outcomes = []
    for model, kind in ((ours.to(gpu), optim.SGD), (theirs.to(gpu), torch.optim.SGD)):
        optimizer, scaler = kind(model.parameters(), lr=0.1), torch.amp.GradScaler(gpu.type, 1024.0)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad(set_to_none=False)
            with torch.autocast(gpu.type, torch.bfloat16):
                loss = model(IDS.to(gpu)).float().sum() * factor
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        outcomes.append(model.state_dict())
    assert_close(*outcomes, check_device=False)


def test_a_scaler_trains_a_table_whose_results_are_moved_by_hand(gpu):
    table = Embedding(None, WIDTH)
    optimizer, scaler = optim.SGD(table.parameters(), lr=1), torch.amp.GradScaler(gpu.type, 16.0)
    before = table.take(tensor([5]))
    scaler.scale(table(tensor([5])).to(gpu).sum()).backward()
    scaler.step(optimizer)
    assert_same(table.take(tensor([5])), before - 1)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_scaler_and_a_stock_optimizer_take_every_step_while_the_gpu_is_busy(gpu, sparse):
    table = Embedding.from_pretrained(torch.zeros(ROWS, WIDTH), False, sparse=sparse, host=True)
    optimizer = torch.optim.SGD(table.to(gpu).parameters(), lr=1)
    scaler = torch.amp.GradScaler(gpu.type, 16.0, growth_interval=1)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(table(tensor([5])).sum()).backward()
        if gpu.type == "cuda":
            torch.cuda._sleep(10**8)
        scaler.step(optimizer)
        scaler.update()
    assert_same(table.weight[5].detach(), torch.full([WIDTH], -3.0))


def test_conversions_leave_the_rows_on_the_host(gpu):
    rows = torch.randn(ROWS, WIDTH)
    table = Embedding.from_pretrained(rows.to(gpu), host=True)
    for each in (table, copy.deepcopy(table), table.bfloat16(), table.to(gpu, torch.bfloat16)):
        assert (each.weight.device.type, each(IDS).device) == ("cpu", gpu)
    assert_same(table(IDS), rows.bfloat16()[IDS])
    assert Embedding(None, WIDTH).to(gpu, torch.bfloat16)(IDS).dtype == torch.bfloat16

    late = Embedding(ROWS, WIDTH, seed=1, host=True, device="meta").to_empty(device=gpu)
    late.reset_parameters()
    assert (late.weight.device.type, late(IDS).device) == ("cpu", gpu)
    pruned = prune.identity(Embedding(ROWS, WIDTH, seed=1, host=True), "weight").to(gpu)
    assert pruned.weight_orig.is_cpu
    assert_close(pruned(IDS), late(IDS))


def test_a_pickled_table_follows_map_location(gpu):
    torch.save(Embedding(ROWS, WIDTH, host=True, device=gpu), file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, "cpu", weights_only=False)(IDS).is_cpu


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_gpu_as_the_default_device_never_reaches_a_cpu_kernel(gpu, make, mode):
    def train():
        table = make(mode=mode, padding_idx=0, max_norm=3.0)
        optimizer = optim.Adam(table.parameters())
        table.put(tensor([1]), torch.ones(1, WIDTH))
        table(tensor([[1, 0], [3, 1]])).sum().backward()
        clip_grad_norm_(table.parameters(), 1.0)
        optimizer.step()
        table.load_state_dict(copy.copy(table.state_dict()))
        return table.take(torch.arange(5))

    with gpu:
        found = train()
    assert found.device == gpu
    assert_same(found, train())


def test_errors_are_those_of_the_cpu(gpu):
    with pytest.raises(IdError, match=r"id 11 at position \(0, 1\) is outside \[0, 11\)"):
        Embedding(ROWS, WIDTH, sharded=True, device=gpu)(tensor([[0, 11]], device=gpu))
    with pytest.raises(UnsupportedError, match="stays in this process"):
        Embedding(None, WIDTH, device=gpu).share_memory()
