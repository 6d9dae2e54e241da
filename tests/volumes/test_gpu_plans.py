"""What the planner promises for a GPU. It needs none, and no data, so sizes are real."""

import math

import pytest
import torch
from torch import nn

from outsize.volumes.graph import Graph
from outsize.volumes.operators.windows import Sliding
from outsize.volumes.planning.chains import Chain
from outsize.volumes.planning.costs import TOO_LARGE
from outsize.volumes.planning.schedules import Limits, make_schedule
from outsize.volumes.regions import lengths, whole
from outsize.volumes.running.sweeps import Sweep
from outsize.volumes.tracing import trace


def planned(model, shape, gpu_room, room=1 << 30):
    graph = Graph(len(shape) - 2, lambda: 0, torch.device("cpu"), torch.device("cuda", 0))
    x = graph.add(None, shape, torch.float32)
    x.volume = True
    trace(graph, model, (x,), {})
    return graph, make_schedule(graph, Limits(room, (0, shape[2]), 2, (), gpu_room))


def operands(graph, schedule):
    """The elements of every tensor that a run would make, by the regions that it would use."""
    stored = {graph.values[index] for index in schedule.stored}
    for _, index in schedule.on_gpu:
        yield math.prod(graph.values[index].shape)
    for one in schedule.passes:
        chain = Chain.ending_at(graph.values[one.root], stored)
        sweep = Sweep(chain, {}, {}, None, None)
        for visit in sweep.visits(whole(chain.root.spatial), one.choice.tile):
            yield from (math.prod(value.shape_of(held)) for value, held in visit.held.items())
            for step in chain.steps:
                if isinstance(op := step.op, Sliding):
                    coarse = visit.needs[step][0] if op.transposed else visit.held[step]
                    fine = step if op.transposed else step.inputs[0]
                    yield math.prod(fine.leading) * math.prod(lengths(op.covered(coarse)))


CASES = {
    "wide in the middle": (
        lambda: [nn.Conv3d(1, 64, 3), nn.InstanceNorm3d(64), nn.Conv3d(64, 1, 3)],
        (1, 1, 400, 400, 400),
    ),
    "the limit itself": (lambda: [nn.Conv3d(2, 2, 1)], (1, 2, 1024, 1024, 1024)),
    "only with padding": (lambda: [nn.Conv3d(1, 1, 5, padding=2)], (1, 1, 1290, 1290, 1290)),
    "spread, then cropped": (lambda: [nn.ConvTranspose3d(1, 1, 8, 2, 4)], (1, 1, 645, 645, 645)),
    "a batch of images": (lambda: [nn.Conv2d(3, 8, 3), nn.MaxPool2d(2)], (64, 3, 4000, 4000)),
}


@pytest.mark.parametrize("name", CASES)
def test_no_call_gets_two_billion_elements_however_much_memory_there_is(name, monkeypatch):
    # With calls this dear, the planner would take the largest tile that it may.
    monkeypatch.setattr("outsize.volumes.planning.costs._TIME_PER_TILE", 1e12)
    layers, shape = CASES[name]
    graph, schedule = planned(nn.Sequential(*layers()), shape, 1 << 50)
    assert schedule.gpu_memory <= 1 << 50
    assert any(one.backward for one in schedule.passes)
    assert 2**29 < max(operands(graph, schedule)) < 2**31


def test_a_window_that_is_too_large_has_no_plan():
    _, schedule = planned(nn.AvgPool3d(1300), (1, 1, 2600, 1300, 1300), 1 << 50)
    assert schedule.gpu_memory >= TOO_LARGE


def test_stored_volumes_go_to_the_gpu_then_the_host_then_the_disk():
    # What a layer wraps around must be stored.
    layers = [nn.Conv3d(32, 32, 3, padding=1, padding_mode="circular") for _ in range(3)]
    model, shape = nn.Sequential(*layers), (1, 32, 256, 256, 256)
    _, ample = planned(model, shape, 60 << 30)
    assert (ample.memory, ample.disk) == (0, 0)
    assert ample.on_gpu
    _, on_host = planned(model, shape, 1 << 30, room=60 << 30)
    assert on_host.gpu_memory <= 1 << 30 < on_host.memory
    assert not on_host.disk
    _, spilled = planned(model, shape, 1 << 30)
    assert max(spilled.gpu_memory, spilled.memory) <= 1 << 30 < spilled.disk
