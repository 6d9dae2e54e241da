import argparse
import os
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch import nn

from outsize import bundles
from outsize.errors import ArgumentError
from outsize.train.jobs.weights import load_weights


def network():
    return nn.Sequential(nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.Conv3d(4, 2, 1))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()
        self.register_buffer("window", torch.tensor([-100.0, 400.0]))


class AttributeDict(dict):
    class Nested:
        pass


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def assert_holds(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


LAYOUTS = {
    "plain": lambda state: state,
    "nnU-Net": lambda state: {
        "network_weights": state,
        "optimizer_state": {"state": {0: {"momentum_buffer": torch.ones(4)}}},
        "logging": {"mean_fg_dice": [np.float32(0.5)], "dice_per_class": [np.ones(2)]},
        "_best_ema": np.float64(0.9),
        "init_args": {"plans": {"spacing": [1.0, 1.0]}, "device": torch.device("cuda")},
    },
    "Lightning": lambda state: {
        "pytorch-lightning_version": "2.6.0",
        "state_dict": under("net._orig_mod.", state) | {"loss.class_weight": torch.ones(2)},
        "callbacks": {"Averaging": {"average_model_state": network().state_dict()}},
        "hyper_parameters": AttributeDict(
            args=argparse.Namespace(lr=0.1), loss=nn.MSELoss(), odd={AttributeDict.Nested(), 1}
        ),
    },
    "a GAN": lambda state: {
        "state_dict": under("generator.", state) | under("critic.", nn.Linear(2, 2).state_dict())
    },
    "MONAI": lambda state: {
        "net": {name: MetaTensor(value) for name, value in state.items()},
        "trainer": defaultdict(list, epoch=np.int64(3)),
    },
    "one network twice": lambda state: {"model": state, "best": under("module.", state)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_usual_checkpoints_load_into_the_network_or_a_wrapper_of_it(layout, tmp_path):
    state, path = network().state_dict(), tmp_path / "saved.ckpt"
    torch.save(LAYOUTS[layout](state), path)
    bare, wrapper = network(), Wrapper()
    assert load_weights(bare, path, strict=True) == []
    assert_holds(bare, state)
    assert load_weights(wrapper, path, strict=True) == []
    assert_holds(wrapper.inner, state)
    assert wrapper.window.tolist() == [-100, 400]


def test_a_bundle_loads_into_a_wrapper(tmp_path):
    bundles.save(model := network(), (torch.ones(2, 1, 4, 4, 4),), tmp_path)
    load_weights(wrapper := nn.Sequential(network(), nn.Softmax(1)), tmp_path, strict=True)
    assert_holds(wrapper[0], model.state_dict())


def test_two_networks_that_fit_are_named(tmp_path):
    first, second, path = network().state_dict(), network().state_dict(), tmp_path / "two.pt"
    torch.save({"model": first, "ema": under("module.", second)}, path)
    with pytest.raises(ArgumentError, match=r'\["model"\] and \["ema"\] under "module\."'):
        load_weights(network(), path, strict=True)
    torch.save(under("net.", first) | under("ema_net.", second), path)
    with pytest.raises(ArgumentError, match=r'2 networks that fit.*"net\." and "ema_net\."'):
        load_weights(network(), path, strict=False)
    load_weights(named := nn.ModuleDict({"ema_net": network()}), path, strict=True)
    assert_holds(named["ema_net"], second)


def test_a_part_of_the_saved_network_does_not_pass_for_all_of_it(tmp_path):
    path = tmp_path / "saved.pt"
    torch.save(nn.ModuleDict({"body": network(), "head": nn.Conv3d(2, 2, 1)}).state_dict(), path)
    with pytest.raises(ArgumentError, match=r"the model has no head\.weight"):
        load_weights(network(), path, strict=True)
    torch.save(network().state_dict(), path)
    with pytest.raises(ArgumentError, match='"weight" is missing'):
        load_weights(nn.Conv3d(1, 4, 3), path, strict=True)
    torch.save({"state_dict": under("model.", nn.Conv3d(1, 4, 3).state_dict())}, path)
    with pytest.raises(ArgumentError, match=r'"weight" has shape \(4, 1, 3, 3, 3\), not \(5,'):
        load_weights(nn.Conv3d(1, 5, 3), path, strict=True)


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def test_no_code_of_the_file_runs(tmp_path):
    mark, path, state = tmp_path / "ran", tmp_path / "saved.pt", network().state_dict()
    calls = [
        Call(os.mkdir, str(mark)),
        Call(exec, f"open({str(mark)!r}, 'w').close()"),
        Call(torch._tensor._rebuild_from_type_v2, os.mkdir, torch.Tensor, (str(mark),), {}),
    ]
    torch.save({"model": state, "extra": calls}, path)
    load_weights(model := network(), path, strict=True)
    assert_holds(model, state)

    torch.save({"model": {**state, "0.bias": calls[0]}}, path)
    with pytest.raises(ArgumentError, match=r'"0\.bias" is missing'):
        load_weights(model, path, strict=True)
    torch.save({"model": state, "extra": calls}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ArgumentError, match=r"before torch 1\.6"):
        load_weights(model, path, strict=True)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(network()).save(path)
        with pytest.raises(ArgumentError, match="neither safetensors nor a state_dict"):
            load_weights(model, path, strict=True)
    assert not mark.exists()
