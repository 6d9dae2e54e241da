"""Models that run by patches or tiles, within a memory budget."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc
from torch import nn
from torch.testing import assert_close

from outsize import bundles, volumes
from outsize.serve.config import read_models
from outsize.serve.servable import ModelSpec
from outsize.serve.settings import Batching, Loading

FREE = [dict.fromkeys((0, 2, 3, 4), torch.export.Dim.AUTO)]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = nn.Conv3d(1, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.ReLU(), nn.Conv3d(32, 2, 1)
    return nn.Sequential(*layers).eval()


@pytest.fixture(scope="module")
def server(model, new_server, tmp_path_factory):
    """Batching and padding are on, and must not reach these models."""
    folder, example = tmp_path_factory.mktemp("volumes"), (torch.ones(2, 1, 8, 8, 8),)
    record = {"volumes": {"patch": [8, 8, 8], "normalize": True}}
    bundles.save(model, (example[0][:1],), folder / "patches", dynamic_shapes={}, metadata=record)
    (folder / "whole/1").mkdir(parents=True)
    program = torch.export.export(model, example, dynamic_shapes=FREE)
    torch.export.save(program, folder / "whole/1/model.pt2")
    bundles.save(nn.Identity(), (torch.ones(2, 3),), folder / "rows")
    (folder / "config").write_text("""model_config_list {
        config { name: "patches" base_path: "patches" }
        config { name: "whole" base_path: "whole" volume_memory: "192MiB" }
        config { name: "starved" base_path: "whole" volume_memory: "1MiB" }
        config { name: "rows" base_path: "rows" }
    }""")
    settings = {"loading": Loading(threads=1, volume_bytes=1 << 30)}
    settings["batching"] = Batching(allowed_sizes=(4,), batch_rows=4, request_rows=1, pad=True)
    with new_server(read_models(folder / "config"), **settings) as server:
        yield server


def over_grpc(server, name, x):
    with tritonclient.grpc.InferenceServerClient(server.target) as client:
        given = tritonclient.grpc.InferInput("input", list(x.shape), "FP32")
        reply = client.infer(name, [given.set_data_from_numpy(x.numpy())])
        return torch.from_numpy(np.array(reply.as_numpy("output_0")))


def over_rest(server, name, x):
    status, reply = server.json(f"{name}:predict", {"inputs": x.tolist()})
    assert status == 200, reply
    return torch.tensor(reply["outputs"])


@pytest.mark.parametrize("ask", [over_grpc, over_rest])
def test_a_bundle_is_served_as_it_was_trained_at_any_size(server, model, ask):
    x = 50 * torch.randn(2, 1, 13, 6, 17) + 300
    wanted = volumes.apply(model, x, patch=8, normalize=True)
    assert_close(ask(server, "patches", x), wanted, atol=1e-4, rtol=1e-4)
    assert_close(ask(server, "whole", x), model(x), atol=1e-4, rtol=1e-4)


def test_a_recorded_bundle_needs_no_setting(server, model, start_server):
    folder = server.service.find(ModelSpec("patches"))._candidate.path.parent
    x = torch.randn(1, 1, 9, 9, 9)
    wanted = volumes.apply(model, x, patch=8, normalize=True)
    assert_close(over_rest(start_server({"m": folder}), "m", x), wanted, atol=1e-4, rtol=1e-4)


def test_the_models_process_keeps_to_its_budget(server, model):
    """Untiled, two activations of 256 MiB each would be held at once."""
    version = server.service.find(ModelSpec("whole"))
    [child] = version._children
    process = Path("/proc", str(server.begin(child.call(60, os.getpid)).result(60)))

    def peak():
        return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    x, before = torch.randn(1, 1, 128, 128, 128), peak()
    found = over_grpc(server, "whole", x)
    assert peak() - before < (192 << 20) + 2 * (x.nbytes + found.nbytes)
    assert_close(found, volumes.apply(model, x, memory="256MiB"), atol=1e-4, rtol=1e-4)


def test_too_small_a_budget_is_the_versions_status(server):
    code, message = server.failure("starved")
    assert code == "RESOURCE_EXHAUSTED"
    assert "was granted 1.0 MiB" in message


def test_other_models_are_served_as_ever(server):
    assert over_rest(server, "rows", torch.ones(1, 3)).tolist() == [[1, 1, 1]]
    status, reply = server.json("rows:predict", {"inputs": torch.ones(2, 3).tolist()})
    assert (status, "max_batch_size is 1" in reply["error"]) == (400, True)
