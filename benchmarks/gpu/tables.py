"""Steps on tables, against torch and FBGEMM."""

import gc
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from benchmarks.gpu.contenders import Merged, WithModel
from benchmarks.tables.contenders import Contender, Fbgemm, Outsize, Torch, Workload
from benchmarks.tables.timing import draw_ids
from outsize.devices.choice import HOST
from outsize.devices.state import release, synchronize

WORKLOADS = [
    Workload(1, 4_000_000, 128, 16384, 20),
    Workload(26, 250_000, 64, 8192, 1),
    Workload(8, 500_000, 128, 16384, 20),
]
RULES = ("SGD", "RowwiseAdagrad", "Adagrad", "Adam")
KINDS = ("Zipf", "uniform")
AIMS = {"torch": 2, "torch merged": 2, "fbgemm": 1}
BATCHES = 8  # Their rows far exceed the caches.
ROUNDS = 5
MOST_IDS_ON_HOST = 500_000  # in a batch; torch would take seconds for a step of more


def report(device: torch.device, workloads: list[Workload]) -> Iterator[str]:
    """Yield the lines of a Markdown table, each as soon as it is measured."""
    missing = _why_no_fbgemm(device)
    if missing:
        yield f"FBGEMM is left out: {missing}\n"
    yield "| Step | Tables × rows × width | Bags × ids | Ids | Outsize | Speed against peers |"
    yield "|---|---|---|---|---|---|"
    for load in [load._replace(device=device) for load in workloads]:
        shape = (BATCHES, load.tables, load.bags, load.length)
        ids = {kind: draw_ids(kind, load.rows, shape) for kind in KINDS}
        for rule in RULES:
            contenders: dict[str, Contender] = {"outsize": Outsize(load, rule)}
            if rule != "RowwiseAdagrad":  # torch has none.
                contenders |= _torches(load, rule)
            if not missing:
                contenders["fbgemm"] = Fbgemm(load, rule)
            for kind in KINDS:
                yield _line(rule, load, kind, _time(contenders, ids[kind].to(device), device), AIMS)
            if rule == "SGD":
                contenders = {name: WithModel(one, load) for name, one in contenders.items()}
                seconds = _time(contenders, ids["Zipf"].to(device), device)
                yield _line("SGD, with a model", load, "Zipf", seconds, {})
            del contenders
            gc.collect()
            release(device)
        if load.tables * load.bags * load.length <= MOST_IDS_ON_HOST:
            seconds = _time(_beside(load), ids["Zipf"], device)
            yield _line("SGD on the host, with a model", load, "Zipf", seconds, {})


def _torches(load: Workload, rule: str) -> dict[str, Contender]:
    merged = {"torch merged": Merged(load, rule)} if load.tables > 1 else {}
    return {"torch": Torch(load, rule), **merged}


def _beside(load: Workload) -> dict[str, Contender]:
    peers = _torches(load._replace(device=HOST), "SGD")
    tables = {"outsize": Outsize(load, "SGD", host=True), **peers}
    return {name: WithModel(contender, load) for name, contender in tables.items()}


def _why_no_fbgemm(device: torch.device) -> str:
    try:
        trial = Fbgemm(Workload(1, 4, 4, 1, 1, device), "SGD")
        trial.step(torch.zeros(1, dtype=torch.int64, device=device))
    except Exception as error:  # A build for the CPU, or for another torch, fails in many ways.
        return repr(error)
    return ""


def _time(
    contenders: Mapping[str, Contender], ids: Tensor, device: torch.device
) -> dict[str, float]:
    """Return each contender's median seconds for a step. The first round compiles.

    Contenders take turns. A turn is one pass over the batches and waits for the GPU only at its
    end, so the host runs ahead as far as it would in training.
    """
    batches = {name: list(map(one.prepare, ids)) for name, one in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, contender) in itertools.product(range(1 + ROUNDS), contenders.items()):
        synchronize(device)
        start = time.perf_counter()
        for batch in batches[name]:
            contender.step(batch)
        synchronize(device)
        seconds[name].append((time.perf_counter() - start) / len(ids))
    return {name: statistics.median(found[1:]) for name, found in seconds.items()}


def _line(
    step: str, load: Workload, kind: str, seconds: dict[str, float], aims: Mapping[str, float]
) -> str:
    ours = seconds.pop("outsize")
    peers = []
    for peer, theirs in seconds.items():
        aim = aims.get(peer, 0)
        peers.append(f"{theirs / ours:.2f}× {peer}" + f" (below {aim}×)" * (theirs < aim * ours))
    sizes = f"{load.tables} × {load.rows:,} × {load.width} | {load.bags:,} × {load.length}"
    return f"| {step} | {sizes} | {kind} | {ours * 1e3:,.3f} ms | {', '.join(peers)} |"
