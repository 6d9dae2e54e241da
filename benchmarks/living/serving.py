"""Publish a thousand versions to a server with default settings, under load and through kills.

Version `n` sets a fiftieth of the rows and the bias to `n`, so each answer can be checked exactly
against the version that it names.
"""

import contextlib
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn

from outsize import bundles
from outsize.storage.commits import numbered_folders
from outsize.tables import Embedding
from outsize.units import format_size

ROWS, WIDTH, TURNS, CLIENTS, WAIT = 100_000, 16, 50, 4, 120


def disk_bytes(folder: Path) -> int:
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def rows_in(version: int, ids: Tensor) -> Tensor:
    return (version - (version - ids) % TURNS).float()[:, None].expand(-1, WIDTH)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.bias = Embedding(None, WIDTH), nn.Parameter(torch.zeros(()))

    def forward(self, ids: Tensor) -> Tensor:
        return self.table(ids).sum(1) + self.bias / 4096


def train(base: Path) -> None:
    """Publish without end, and print each version's number and when its `publish` began."""
    torch.set_num_threads(1)
    model, every = Model(), torch.arange(ROWS)
    publisher = bundles.Publisher(model, (every[:1],), base, independent_rows=True)
    version, ids = max(numbered_folders(base), default=0), every
    while sys.stdin.readline():
        version += 1
        model.table.put(ids, rows_in(version, ids))
        nn.init.constant_(model.bias, version)
        began = time.monotonic()
        assert publisher.publish().name == str(version)
        print(version, began, flush=True)
        ids = every[(version + 1) % TURNS :: TURNS]


class Run:
    def __init__(self, base: Path) -> None:
        base.mkdir()
        self.base, self.is_done, self.server_lives = base, threading.Event(), threading.Event()
        self.first_answers: dict[int, float] = {}
        self.answers, self.lives = [0] * CLIENTS, 0
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start_trainer(self) -> None:
        command = [sys.executable, "-m", __name__, str(self.base)]
        self.trainer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def begin_publishing(self) -> None:
        self.trainer.stdin.write(b"\n")
        self.trainer.stdin.flush()

    def publish(self) -> tuple[int, float]:
        self.begin_publishing()
        version, began = self.trainer.stdout.readline().split()
        return int(version), float(began)

    def start_server(self) -> None:
        command = [sys.executable, "-m", "outsize", "serve", "--model_name=m", "--port=0"]
        command += [f"--model_base_path={self.base}", f"--rest_api_port={self.port}"]
        self.server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + WAIT
        while not self.server_lives.is_set():
            assert time.monotonic() < deadline
            with contextlib.suppress(OSError), contextlib.closing(self.connect()) as connection:
                self.ask(connection, random.Random(0))
                self.server_lives.set()
            time.sleep(0.1)

    def kill_server(self) -> None:
        self.server_lives.clear()
        self.lives += 1
        self.server.kill()
        self.server.wait()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT)

    def ask(self, connection: http.client.HTTPConnection, draw: random.Random) -> None:
        ids = draw.sample(range(ROWS), 8)
        connection.request("POST", "/v1/models/m:predict", json.dumps({"instances": ids}))
        body = (reply := connection.getresponse()).read()
        assert reply.status == 200, body
        self.first_answers.setdefault(
            version := int(reply.headers["Model-Version"]), time.monotonic()
        )
        wanted = rows_in(version, torch.tensor(ids)).sum(1) + version / 4096
        assert torch.equal(torch.tensor(json.loads(body)["predictions"]), wanted), version

    def keep_asking(self, client: int) -> None:
        draw = random.Random(client)
        while not self.is_done.is_set() and self.server_lives.wait(WAIT):
            life = self.lives
            try:
                with contextlib.closing(self.connect()) as connection:
                    while not self.is_done.is_set():
                        self.ask(connection, draw)
                        self.answers[client] += 1
            except (OSError, http.client.HTTPException):
                if self.server_lives.is_set() and life == self.lives:
                    raise


def publishes(folder: Path, count: int = 1000) -> Iterator[tuple[str, str, str]]:
    """The trainer is killed twice in the middle of a `publish`, and the server twice."""
    run, delays, sizes = Run(folder.absolute() / "model"), [], []
    run.start_trainer()
    with ThreadPoolExecutor(CLIENTS) as pool:
        try:
            run.publish()
            run.start_server()
            clients = [pool.submit(run.keep_asking, client) for client in range(CLIENTS)]
            for turn in range(1, count):
                if turn in (count // 5, 3 * count // 5):
                    run.begin_publishing()
                    time.sleep(0.01)
                    run.trainer.kill()
                    run.trainer.communicate()
                    run.start_trainer()
                elif turn in (2 * count // 5, 4 * count // 5):
                    run.kill_server()
                    run.start_server()
                version, began = run.publish()
                sizes.append(disk_bytes(run.base))
                # Four in five come at once, and may overtake the server. It awaits the fifth.
                while turn % 5 == 4 and version not in run.first_answers:
                    assert time.monotonic() < began + WAIT
                    for client in filter(Future.done, clients):
                        client.result()
                    time.sleep(0.005)
                if turn % 5 == 4 and turn % (count // 5) > 5:
                    delays.append(run.first_answers[version] - began)
        finally:
            run.is_done.set()
            run.lives += 1
            for process in filter(None, map(vars(run).get, ("trainer", "server"))):
                process.kill()
                process.communicate()
    for client in clients:
        client.result()
    delay = f"{statistics.median(delays):.2f} s, and at most {max(delays):.2f} s"
    yield "From calling `publish()` to the served answer", delay, "1 s"
    first, last = (format_size(max(half)) for half in (sizes[: count // 2], sizes[count // 2 :]))
    result = f"{sum(run.answers):,} answers, none failed or wrong; disk {first}, then {last}"
    yield f"{count:,} publishes under load, with four kills", result, "none; bounded"


if __name__ == "__main__":
    train(Path(sys.argv[1]))
