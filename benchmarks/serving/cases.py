"""Each case yields rows of the table: a measure, our figure, and what it is held against."""

import contextlib
import functools
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.answers import twins
from benchmarks.serving import load, models, servers
from benchmarks.serving.dlrm import dlrm
from benchmarks.serving.text import text
from examples.concurrent_models import MODELS
from outsize import bundles

Row = tuple[str, str, str]

ROUNDS, LOADS = 7, 3
PREDICT = functools.partial(load.over_rest, route=load.PREDICT)
# The measure, the connections, the seconds in a turn, the generator, and each peer's target.
REST = [
    ("REST, 64 connections", 64, 2, load.over_rest, {"Triton": 1.4, "MLServer": 5}),
    ("REST, 1 connection", 1, 1, load.over_rest, {"Triton": 1}),
    ("TensorFlow Serving's REST, 64 connections", 64, 1, PREDICT, {}),
]
GRPC = [
    ("gRPC, 64 connections", 64, 2, load.over_grpc, {"Triton": 1.4, "MLServer": 1.5}),
    ("gRPC, 1 connection", 1, 1, load.over_grpc, {"Triton": 1}),
]
# It loads when told, as a model's process does, so that it is as busy and for as long.
UNRELATED = """
import sys, torch, torch._dynamo, pathlib
from outsize.bundles.archives import load_archive
torch.set_num_threads(1)
print(flush=True)
for line in sys.stdin:
    program, _ = load_archive(pathlib.Path(sys.argv[1]))
    program.run(program.example())
    del program
    print(flush=True)
"""


def speed(measures: list, folder: Path) -> Iterator[Row]:
    """All the servers are up, and take turns. A ratio is the median over the rounds."""
    answers, results = models.save_both(folder), defaultdict(list)
    starters = {"Outsize": servers.outsize, "Triton": servers.triton, "MLServer": servers.mlserver}
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(start(folder)) for name, start in starters.items()}
        for server in running.values():
            load.check_answers(server, answers)
            load.over_rest(server, 64, 1)
        for turn in range(ROUNDS):
            for measure, connections, seconds, generate, targets in measures:
                for name in ("Outsize", *targets)[:: -1 if turn % 2 else 1]:
                    found = generate(running[name], connections, seconds)
                    results[measure, name].append(found[connections == 1])
    for measure, connections, *_, targets in measures:
        form = "median {:.2f} ms" if connections == 1 else "{:,.0f} a second"
        ours, cells = results[measure, "Outsize"], []
        for peer, target in targets.items():
            theirs = results[measure, peer]
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
            missed = ratio > target if connections == 1 else ratio < target
            figure = form.format(statistics.median(theirs)) + f"; the target is {target}×" * missed
            cells.append(f"{ratio:.2f}× {peer} ({figure}; rounds {spread})")
        yield measure, form.format(statistics.median(ours)), ", ".join(cells)


def loading(folder: Path) -> Iterator[Row]:
    """One model's p99 while the server loads a 1 GiB model, and while another process does."""
    models.save_both(folder)
    large = folder / "unseen"
    models.save(
        torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(256))), large, 1024
    )
    (folder / "large").mkdir()
    command = [sys.executable, "-c", UNRELATED, large / "model.pt2"]
    inside, beside = [], []
    with (
        servers.outsize(folder, (*MODELS, "large")) as server,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as other,
    ):

        def load_inside(version: int) -> None:
            (folder / "large" / str(version)).symlink_to(large)
            _wait_for(server, "large", version, b"LOADING")
            with _timing(server, inside):
                _wait_for(server, "large", version, b"AVAILABLE")

        other.stdout.readline()
        for version in range(1, LOADS + 1):
            load_inside(version)
            with _timing(server, beside):
                other.stdin.write(b"\n")
                other.stdout.readline()
    ours, theirs = (statistics.quantiles(times, n=100)[-1] * 1e3 for times in (inside, beside))
    against = f"{ours / theirs:.2f}× that beside the same load elsewhere ({theirs:.2f} ms)"
    yield "Another model, while 1 GiB loads", f"p99 {ours:.2f} ms", against


def memory(folder: Path, seconds: int = 600, period: int = 10) -> Iterator[Row]:
    """A steady load on both ports, and a swap every `period`. The first tenth is warm-up."""
    answers, sizes, counts = models.save_both(folder), [], []
    with servers.outsize(folder) as server:

        def ask() -> None:
            load.check_answers(server, answers)
            time.sleep(0.02)

        with _in_background(ask, counts):
            end = time.monotonic() + seconds
            for swap in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
                name, version = MODELS[swap % 2], swap // 2 + 2
                shutil.copytree(folder / name / str(version - 1), folder / "next")
                (folder / "next").rename(folder / name / str(version))
                time.sleep(period)
                _wait_for(server, name, version, b"AVAILABLE")
                _wait_for(server, name, version - 1, b"END")
                shutil.rmtree(folder / name / str(version - 1))
                sizes.append(_proportional_megabytes(server.pid))
    tenth = max(len(sizes) // 10, 1)
    early, late = statistics.median(sizes[tenth : 2 * tenth]), statistics.median(sizes[-tenth:])
    yield (
        f"Memory after {seconds} s, {len(sizes)} swaps and {4 * len(counts):,} requests",
        f"{late:.0f} MB",
        f"{late / early:.3f}× that after warm-up ({early:.0f} MB)",
    )


def one_more(folder: Path) -> Iterator[Row]:
    """What each further copy of a small model adds, once it has answered."""
    layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    bundles.save(layers, (torch.ones(2, 8),), folder / "perceptron")
    twins.train_dlrm(folder / "dlrm")
    for name, inputs in {"perceptron": [[1.0] * 8], "dlrm": twins.raw_columns(1)}.items():
        copies = [shutil.copytree(folder / name, folder / f"{name}{n}").name for n in range(4)]
        one, all_of_them = (_megabytes_with(folder, (name, *more), inputs) for more in ([], copies))
        added = (all_of_them - one) / len(copies) * 1e6 / 2**20
        yield f"Memory of one more small {name}", f"{added:.0f} MiB", "A target of under 30 MiB"


def _megabytes_with(folder: Path, names: tuple[str, ...], inputs: object) -> float:
    body = json.dumps({"inputs": inputs}).encode()
    with (
        servers.outsize(folder, names) as server,
        contextlib.closing(load.connect(server)) as client,
    ):
        for name in names:
            client.request("POST", f"/v1/models/{name}:predict", body)
            assert "outputs" in json.load(client.getresponse())
        return _proportional_megabytes(server.pid)


def _wait_for(server: servers.Server, name: str, version: int, state: bytes) -> None:
    deadline = time.monotonic() + 120
    while state not in server.get(f"/v1/models/{name}/versions/{version}")[1]:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def _timing(server: servers.Server, seconds: list[float]) -> Iterator[None]:
    with (
        contextlib.closing(load.connect(server)) as client,
        _in_background(lambda: load.post(client, MODELS[0]), seconds),
    ):
        yield


@contextlib.contextmanager
def _in_background(action: Callable[[], object], seconds: list[float]) -> Iterator[None]:
    """Repeats `action` for as long as the block lasts, and notes how long each took."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            start = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - start)

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()


def _proportional_megabytes(pid: int) -> float:
    """Of a process and its descendants, with each shared page counted once."""
    own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024e-6
    lists = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return own + sum(map(_proportional_megabytes, map(int, itertools.chain(*lists))))


CASES = {
    "rest": functools.partial(speed, REST),
    "grpc": functools.partial(speed, GRPC),
    "dlrm": dlrm,
    "text": text,
    "loading": loading,
    "memory": memory,
    "one_more": one_more,
}
