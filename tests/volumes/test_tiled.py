import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from outsize import volumes
from outsize.errors import OutOfMemoryError, UnsupportedError
from outsize.volumes import jobs
from outsize.volumes.operators.local import Local


def network():
    layers = (
        nn.Conv3d(1, 4, 3),
        nn.BatchNorm3d(4),
        nn.Tanh(),
        nn.Conv3d(4, 4, 3),
        nn.GroupNorm(1, 4),
    )
    return nn.Sequential(*layers, nn.Conv3d(4, 1, 3)).double()


def volume(channels=1):
    return torch.randn(2, channels, 12, 13, 14, dtype=torch.float64)


def test_training_follows_torch_step_by_step_and_mode_by_mode(squeeze):
    model, x = network(), volume()
    twin, tiled = copy.deepcopy(model), squeeze(model, x, tiles=3)
    assert [*map(id, tiled.parameters())] == [*map(id, model.parameters())]
    for module in (tiled, twin):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for training in (True, False, True):
            optimizer.zero_grad()
            module.train(training)(x).square().mean().backward()
            optimizer.step()
    assert model[1].num_batches_tracked == 2
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_refused_call_changes_nothing():
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(OutOfMemoryError):
        volumes.Tiled(model, "1KiB")(volume())
    torch.testing.assert_close(model.state_dict(), before)


def test_a_shape_is_planned_once(monkeypatch):
    tiled, x = volumes.Tiled(network()), volume()
    tiled(x)
    monkeypatch.setattr(jobs, "make_schedule", pytest.fail)
    tiled(x + 1).sum().backward()
    pickle.loads(pickle.dumps(tiled))(x)


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout3d])
def test_dropout_masks_do_not_depend_on_tiles_and_are_the_same_backwards(kind, squeeze):
    model, x = nn.Sequential(nn.Tanh(), kind(0.25, inplace=True)), volume(64).requires_grad_()
    results = []
    for tiled in (volumes.Tiled(model), squeeze(model, x)):
        torch.manual_seed(1)
        results.append(tiled(x))
    torch.testing.assert_close(*results)
    kept = results[1] != 0
    torch.testing.assert_close(results[1], x.tanh() * kept / 0.75)
    results[1].sum().backward()
    torch.testing.assert_close(x.grad, (1 - x.tanh() ** 2) * kept / 0.75)
    assert kept.double().mean() == pytest.approx(0.75, abs=0.005 if kind is nn.Dropout else 0.12)
    assert (kept == kept[..., :1, :1, :1]).all() == (kind is nn.Dropout3d)
    assert not torch.equal(tiled(x) != 0, kept)
    torch.testing.assert_close(tiled.eval()(x), x.tanh())


def test_dropped_voxels_are_independent():
    signs = volumes.Tiled(nn.Dropout(0.5))(torch.ones(1, 4, 64, 64, 64)) - 1
    for dims in ([1], [2], [3], [4], [2, 3], [1, 4], [2, 3, 4]):
        product = signs
        for dim in dims:  # The corners of a box, which a sum of keys alone would tie together.
            product = product * product.roll(1, dim)
        assert abs(product.mean()) < 0.006


def test_autograd_rules_hold(squeeze):
    model, x = network(), volume()
    loss = squeeze(model, x, tiles=3)(x).sum()
    first = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    assert torch.equal(first[0], torch.autograd.grad(loss, model[0].weight)[0])
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = volumes.Tiled(model)(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.no_grad():
        assert not volumes.Tiled(model)(x).requires_grad


def test_a_tensor_that_a_hook_kept_says_that_it_has_no_data():
    model, kept = network(), []
    model[0].register_forward_hook(lambda _, __, result: kept.append(result))
    volumes.Tiled(model)(volume())
    with pytest.raises(UnsupportedError, match="Have the model return it"):
        kept[0].sum()


def test_a_tile_goes_with_its_last_use_and_not_with_the_next_collection(monkeypatch):
    run, tiles = Local.run, []

    def watched(op, tile):
        tiles.append(weakref.ref(result := run(op, tile)))
        return result

    monkeypatch.setattr(Local, "run", watched)
    gc.disable()
    try:
        volumes.apply(nn.Sequential(nn.Softplus(), nn.Mish()), volume())
        assert [tile() for tile in tiles] == [None, None]
    finally:
        gc.enable()


def test_frozen_layers_and_tiled_parts(check):
    model = network()
    model[:2].requires_grad_(False)
    outer = nn.Sequential(volumes.Tiled(model), nn.Tanh())
    x = volume()
    torch.testing.assert_close(volumes.apply(outer, x), copy.deepcopy(model).eval()(x).tanh())
    check(model, x, tiles=3)
