import contextlib
import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from outsize import volumes
from outsize.devices.choice import runtime
from outsize.errors import OutOfMemoryError
from outsize.volumes import jobs
from outsize.volumes.running import staging


@pytest.fixture
def tight(monkeypatch):
    """Budgets count tiles and stored volumes alone, and a small tile crosses in several pieces."""
    monkeypatch.setattr(jobs, "overhead", lambda graph, sharded: 0)
    monkeypatch.setattr(jobs, "gpu_overhead", lambda graph: 0)
    monkeypatch.setattr(staging, "PINNED_BYTES", 16 << 10)


@pytest.fixture
def check(gpu, tight):
    def check(model, x, *, home="cpu", source="cpu", device=gpu, judge="cpu", tiles=2, **options):
        """Compare results, gradients and buffers with torch's, on the whole volume on `judge`."""
        twin = copy.deepcopy(model).to(judge).double()
        twin_x = x.to(judge, torch.float64, copy=True).requires_grad_()
        model, x = model.to(home), x.to(source).clone().requires_grad_()
        tiled = volumes.Tiled(model, device=device, **options)
        plan = tiled.plan(x)
        with contextlib.suppress(OutOfMemoryError):
            while plan.device_memory and plan.tiles < tiles * plan.passes:
                budget = plan.device_memory // 2
                smaller = volumes.Tiled(model, device=device, device_memory=budget, **options)
                tiled, plan = smaller, smaller.plan(x)
        found, expected = pytree.tree_leaves(tiled(x)), pytree.tree_leaves(twin(twin_x))
        assert {result.device for result in found} == {x.device}
        pairs = [(a, b) for a, b in zip(found, expected, strict=True) if b.requires_grad]
        seeds = [torch.randn_like(theirs) for _, theirs in pairs]
        for side in zip(*pairs, strict=True):
            torch.autograd.backward(side, [s.to(one) for s, one in zip(seeds, side, strict=True)])
        # TF32 would be wrong by about 1e-3.
        tolerance = 1e-9 if x.dtype == torch.float64 else 5e-5
        _agree(found, expected, tolerance)
        _agree([x.grad], [twin_x.grad], tolerance)
        _agree([*model.buffers()], [*twin.buffers()], tolerance)
        _agree(*([p.grad for p in one.parameters()] for one in (model, twin)), tolerance)
        return plan

    return check


def _agree(found, expected, tolerance):
    assert [one is None for one in found] == [one is None for one in expected]
    found, expected = (
        [one.detach().cpu().double() for one in side if one is not None]
        for side in (found, expected)
    )
    scale = max([1, *(float(one.abs().max()) for one in expected)])
    torch.testing.assert_close(found, expected, atol=tolerance * scale, rtol=0)


@pytest.fixture
def added(gpu):
    def added(work):
        """The rise of the GPU's peak of allocated memory."""
        runtime().synchronize(gpu)  # It has no statistics until it has started.
        before = runtime().memory_allocated(gpu)
        runtime().reset_peak_memory_stats(gpu)
        work()
        return runtime().max_memory_allocated(gpu) - before

    return added
