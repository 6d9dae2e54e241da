"""Clients ask without a pause, while versions are swapped, processes killed and the list reloaded.

An answer is one row. A request has 1 to 16 rows, and each of them is checked exactly.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http

from outsize import bundles
from outsize.tables import EmbeddingBag

MODELS, CLIENTS, INSTANCES, GAINS, WAIT = ("bags", "words"), 8, 2, 3, 120
HANDLER = """
class Handler:
    inputs, outputs = {"text": ("string", [None])}, {"y": ("int64", [None])}

    def __init__(self, folder, device):
        pass

    def predict(self, inputs):
        return {"y": [%d * sum(map(int, text.split())) for text in inputs["text"]]}
"""


def gain(version):
    return version % GAINS + 1


def tree(pid):
    """A process and its descendants, each with its children."""
    with contextlib.suppress(OSError):
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        yield pid, (children := list(map(int, " ".join(lists).split())))
        for child in children:
            yield from tree(child)


def private_bytes(pid):
    """Unlike the proportional size, this does not depend on what other programs have mapped."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon"))


def until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Soak:
    def __init__(self, folder):
        self.folder, self.done = folder, threading.Event()
        self.counts, self.seen = [0] * CLIENTS, dict.fromkeys(MODELS, 1)
        self.published = dict.fromkeys(MODELS, 0)
        for each in range(1, GAINS + 1):
            table = EmbeddingBag.from_pretrained(torch.arange(1000.0)[:, None] * each, mode="sum")
            bundles.save(table, (torch.tensor([1, 2]), torch.tensor([0])), folder / "saved/bags")
            (version := folder / "saved/words" / str(each)).mkdir(parents=True)
            (version / "handler.py").write_text(HANDLER % each)
        for name in MODELS:
            self.publish(name)
        self.configure(spare=False)
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab"]
            self.rest, self.grpc = (probe.getsockname()[1] for probe in probes)

    def publish(self, name):
        version = self.published[name] = self.published[name] + 1
        shutil.copytree(self.folder / "saved" / name / str(gain(version)), self.folder / name / "x")
        (self.folder / name / "x").rename(self.folder / name / str(version))

    def configure(self, spare):
        """The batch size changes too, so that the busy models load again."""
        own = f"batching_parameters {{ max_batch_size {{ value: {64 + spare} }} }}"
        own += f" instances: {INSTANCES}"
        entries = [f'config {{ name: "{name}" base_path: "{name}" {own} }}' for name in MODELS]
        entries += ['config { name: "spare" base_path: "saved/words" }'] * spare
        (self.folder / "next").write_text(f"model_config_list {{ {' '.join(entries)} }}")
        (self.folder / "next").rename(self.folder / "models.config")

    def keep_asking(self, index):
        name, draw = MODELS[index % 2], random.Random(index)
        protocol, port = [(tritonclient.grpc, self.grpc), (tritonclient.http, self.rest)][
            index // 2 % 2
        ]
        with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
            while not self.done.is_set():
                rows = [
                    draw.sample(range(1000), draw.randint(0, 5)) for _ in range(draw.randint(1, 16))
                ]
                if name == "bags":
                    starts = np.cumsum([0, *map(len, rows[:-1])])
                    arrays = {"input": np.fromiter(itertools.chain(*rows), int), "offsets": starts}
                else:
                    arrays = {"text": np.array([" ".join(map(str, row)) for row in rows], object)}
                kind, oldest = "INT64" if name == "bags" else "BYTES", self.seen[name]
                inputs = [
                    protocol.InferInput(k, [len(a)], kind).set_data_from_numpy(a)
                    for k, a in arrays.items()
                ]
                result = client.infer(name, inputs)
                reply = result.get_response()
                version = int(
                    reply["model_version"] if type(reply) is dict else reply.model_version
                )
                found = result.as_numpy("output_0" if name == "bags" else "y").ravel().tolist()
                assert found == [gain(version) * sum(row) for row in rows]
                assert oldest <= version <= self.published[name]
                self.seen[name] = max(self.seen[name], version)
                self.counts[index] += len(rows)

    def workers(self):
        """The models' processes, which are the only ones that a process with torch has forked."""
        found = set()
        for pid, children in tree(self.server.pid):
            with contextlib.suppress(OSError):
                found.update(children * ("libtorch" in Path(f"/proc/{pid}/maps").read_text()))
        return found

    def settle(self, ended, spare):
        """Wait until `ended` have been replaced."""
        count = len(MODELS) * INSTANCES + spare
        until(lambda: len(now := self.workers()) == count and not now & ended)

    def disturb(self, turn):
        name, spare = MODELS[turn % 2], turn % 2 == 0
        self.publish(name)
        until(lambda: self.seen[name] == self.published[name])
        self.settle(set(), not spare)
        os.kill(victim := random.Random(turn).choice(sorted(self.workers())), signal.SIGKILL)
        self.settle({victim}, not spare)
        before = self.workers()
        self.configure(spare)
        self.settle(before, spare)

    def is_ready(self):
        with (
            contextlib.suppress(OSError),
            tritonclient.http.InferenceServerClient(f"127.0.0.1:{self.rest}") as client,
        ):
            return client.is_server_ready()

    def run(self, answers, turns):
        """Returns the bytes of the front process and of all, after every second turn."""
        command = [sys.executable, "-m", "outsize", "serve", f"--port={self.grpc}"]
        command += [
            f"--rest_api_port={self.rest}",
            f"--model_config_file={self.folder}/models.config",
        ]
        command += [
            f"--{kind}_poll_wait_seconds=0.1" for kind in ("file_system", "model_config_file")
        ]
        sizes = []
        with subprocess.Popen(command) as self.server, ThreadPoolExecutor(CLIENTS) as pool:
            try:
                until(self.is_ready)
                clients = [pool.submit(self.keep_asking, index) for index in range(CLIENTS)]
                for turn in range(turns):
                    self.disturb(turn)
                    goal = max(answers * (turn + 1) / turns, sum(self.counts) + 2000)
                    until(
                        lambda goal=goal: sum(self.counts) >= goal or any(c.done() for c in clients)
                    )
                    for client in (each for each in clients if each.done()):
                        client.result()
                    if turn % 2:
                        sizes.append([private_bytes(pid) for pid, _ in tree(self.server.pid)])
                self.done.set()
                for client in clients:
                    client.result(WAIT)
            finally:
                self.done.set()
                self.server.terminate()
        return [each[0] for each in sizes], list(map(sum, sizes))


@pytest.mark.big
@pytest.mark.parametrize(
    ("answers", "turns"), [(40_000, 8), (1_000_000, 60)], ids=["short", "long"]
)
def test_no_answer_is_wrong_or_lost_and_memory_stays_flat(tmp_path, answers, turns):
    soak = Soak(tmp_path)
    for sizes in soak.run(answers, turns):
        quarter = len(sizes) // 4  # The first is for warming up.
        early, late = map(statistics.median, (sizes[quarter : 2 * quarter], sizes[-quarter:]))
        print(f"{sum(soak.counts):,} answers: {early / 1e6:.1f} MB, then {late / 1e6:.1f} MB")
        assert late < 1.05 * early, sizes
    assert sum(soak.counts) >= answers
