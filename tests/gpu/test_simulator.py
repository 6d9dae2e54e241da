"""The other tests mean something only if the simulator finds the faults that it is there for."""

import copy
import io
import os
import threading

import pytest
import torch
from torch import nn

from outsize.devices.transfers import link

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is in use")


def test_a_network_trains_as_on_the_cpu(gpu):
    layers = [nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.GroupNorm(2, 4), nn.MaxPool3d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.ReLU(), nn.Linear(32, 3))
    moved = copy.deepcopy(copy.deepcopy(model).to(gpu))
    for each, device in ((model, "cpu"), (moved, gpu)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            scores = each(torch.arange(432.0, device=device).sin().view(2, 1, 6, 6, 6))
            nn.functional.cross_entropy(scores, torch.tensor([0, 2], device=device)).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
    torch.save(moved.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    torch.testing.assert_close(saved, model.state_dict())


def test_a_parameter_stays_itself_when_moved(gpu):
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to(gpu).weight is weight
    with torch.autocast(gpu.type, torch.bfloat16):
        assert layer(torch.ones(2, device=gpu)).dtype == torch.bfloat16


def test_backward_has_its_own_thread(gpu):
    threads = []
    doubled = torch.ones(2, device=gpu, requires_grad=True) * 2
    doubled.register_hook(lambda _: threads.append(threading.get_ident()))
    doubled.sum().backward()
    assert len({threading.get_ident(), *threads}) == 2


def test_each_device_has_its_own_generator(gpu):
    before = torch.get_rng_state()
    first = torch.rand(3, device=gpu)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(3, device=gpu), first)


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
def test_devices_do_not_mix(gpu, other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=gpu) + torch.ones(2, device=other)


def test_memory_is_counted_and_ends(gpu):
    before = torch.sim.memory_allocated(gpu)
    block = torch.empty(1 << 20, device=gpu)[5:]
    assert torch.sim.memory_allocated(gpu) == before + (4 << 20)
    del block
    assert torch.sim.memory_allocated(gpu) == before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(9 << 28, device=gpu)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_use_it(gpu):
    torch.ones(1, device=gpu)
    if not (child := os.fork()):
        try:
            torch.ones(1, device=gpu)
        except RuntimeError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_missing_wait_is_found(gpu):
    with pytest.raises(AssertionError, match="did not wait"):
        link(gpu).up(torch.ones(2)).tensor.sum()
    assert link(gpu).down(torch.ones(2, device=gpu)).tensor.isnan().all()


def test_a_missing_record_stream_is_found(gpu):
    arrival = link(gpu).up(torch.ones(2))
    arrival.event.wait()
    arrival.tensor.sum()
    del arrival
    with pytest.raises(AssertionError, match="without record_stream"):
        torch.ones(1, device=gpu)


def test_an_early_reuse_of_a_pinned_buffer_is_found(gpu):
    buffer = link(gpu).buffer((2,), torch.float32).fill_(1)
    link(gpu).up(buffer, staged=True)
    buffer.fill_(2)
    with pytest.raises(AssertionError, match="pinned buffer"):
        torch.sim.synchronize(gpu)
