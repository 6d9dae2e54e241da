import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from outsize import volumes
from outsize.errors import OutOfMemoryError
from outsize.volumes import jobs


@pytest.fixture
def tight(monkeypatch):
    """Budgets count tiles and stored volumes alone, so that small volumes are really tiled."""
    monkeypatch.setattr(jobs, "overhead", lambda graph, sharded: 0)


@pytest.fixture
def squeeze(tight):
    def squeeze(model, *args, tiles=8):
        """A `Tiled` in the first of ever smaller budgets that takes `tiles` tiles for each pass."""
        tiled = volumes.Tiled(model)
        plan = tiled.plan(*args)
        while plan.tiles < tiles * plan.passes:
            smaller = volumes.Tiled(model, plan.memory // 3)
            try:
                tiled, plan = smaller, smaller.plan(*args)
            except OutOfMemoryError:
                break
        return tiled

    return squeeze


@pytest.fixture
def check(squeeze):
    def check(model, *args, tiles=8, memory=None, tolerance=None):
        """Compare results, gradients and buffers with torch's in float64 on the whole volume."""
        args = [arg.detach().requires_grad_() for arg in args]
        tolerance = tolerance or (1e-9 if args[0].dtype == torch.float64 else 1e-4)
        twin = copy.deepcopy(model).double()
        twin_args = [arg.detach().double().requires_grad_() for arg in args]
        tiled = volumes.Tiled(model, memory) if memory else squeeze(model, *args, tiles=tiles)
        plan = tiled.plan(*args)
        found, expected = pytree.tree_leaves(tiled(*args)), pytree.tree_leaves(twin(*twin_args))
        pairs = [(a, b) for a, b in zip(found, expected, strict=True) if b.requires_grad]
        assert [one.requires_grad for one in found] == [one.requires_grad for one in expected]
        if pairs:
            seeds = [torch.randn_like(result) for result, _ in pairs]
            torch.autograd.backward([a for a, _ in pairs], seeds)
            torch.autograd.backward([b for _, b in pairs], [seed.double() for seed in seeds])
        _agree(found, expected, tolerance)
        _agree([*model.buffers()], [*twin.buffers()], tolerance)
        _agree([arg.grad for arg in args], [arg.grad for arg in twin_args], tolerance)
        _agree([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], tolerance)
        return plan

    return check


def _agree(found, expected, tolerance):
    """Within `tolerance` of the largest value among them, since some gradients cancel to zero."""
    scale = max((float(one.detach().abs().max()) for one in expected if one is not None), default=0)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.is_floating_point() or ours.dtype == theirs.dtype
            limit = tolerance * max(scale, 1)
            torch.testing.assert_close(ours.double(), theirs.double(), atol=limit, rtol=0)
