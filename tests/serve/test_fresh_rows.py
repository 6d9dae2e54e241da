"""The running processes take published versions over."""

import json
import os
import shutil
import signal
import time

import torch
from torch import nn

from outsize import bundles
from outsize.serve.settings import ModelSettings, Policy
from outsize.tables import Embedding


class Live:
    """In version `n`, key 7's row and the bias are both `n`."""

    def __init__(self, base):
        self.model, self.number = nn.Sequential(Embedding(None, 1), nn.Linear(1, 1)), 0
        nn.init.constant_(self.model[1].weight, 100)
        self._publisher = bundles.Publisher(self.model, (torch.tensor([7]),), base, keep=2)
        self.publish()

    def publish(self):
        self.number += 1
        self.model[0].put(torch.tensor([7]), torch.tensor([[self.number]]))
        nn.init.constant_(self.model[1].bias, self.number)
        return self._publisher.publish()


def version_answering(server, path="m"):
    with server.connect() as connection:
        connection.request("POST", f"/v1/models/{path}:predict", '{"instances": [7]}')
        reply = connection.getresponse()
        answer, version = json.loads(reply.read()), int(reply.getheader("Model-Version"))
    assert answer == {"predictions": [[101 * version]]}
    return version


def pids(server):
    return server.service.models["m"].pids()


def test_versions_come_and_go_in_the_same_processes(tmp_path, start_server):
    live = Live(tmp_path)
    server = start_server({"m": tmp_path}, instances=2)
    first = pids(server)
    for number in (2, 3, 4):
        newest = live.publish()
        server.refresh()
        assert (version_answering(server), pids(server)) == (number, first)

    shutil.rmtree(newest)
    server.refresh()
    assert (version_answering(server), pids(server)) == (3, first)

    damaged = shutil.copytree(tmp_path / "3", tmp_path / "9")
    (damaged / "weights.safetensors").write_bytes(b"damage")
    server.refresh()
    assert server.failure("m", 9)[0] == "DATA_LOSS"
    assert (version_answering(server), pids(server)) == (3, first)


def test_a_pinned_version_is_not_pruned_and_outlives_a_process_that_it_shared(
    tmp_path, start_server
):
    live = Live(tmp_path)
    live.publish()
    policy = Policy(None, frozenset({1, 2}))
    server = start_server([ModelSettings("m", tmp_path, policy=policy)])
    [shared] = pids(server)
    live.publish(), live.publish(), live.publish()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "4", "5"]
    os.kill(shared, signal.SIGKILL)
    assert [version_answering(server, f"m/versions/{n}") for n in (1, 2)] == [1, 2]


def test_a_published_folder_is_looked_at_sooner(tmp_path, start_server):
    live = Live(tmp_path)
    server = start_server({"m": tmp_path}, poll_seconds=1)
    assert server.service.models["m"].source.is_lively
    live.publish()
    deadline = time.monotonic() + 60
    while version_answering(server) != 2:
        assert time.monotonic() < deadline
