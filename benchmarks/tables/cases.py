"""What is measured. Each case runs in a process of its own and yields rows of results."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from benchmarks.tables import dlrm, saved
from benchmarks.tables.contenders import Contender, Fbgemm, Outsize, Torch, Workload
from benchmarks.tables.timing import draw_ids, interleave
from outsize.kernels.ahead import peak_bytes
from outsize.tables import EmbeddingBag

WORKLOADS = {"A": Workload(1, 10_000_000, 152, 4096, 20), "B": Workload(26, 1_000_000, 64, 2048, 1)}
KINDS = ("Zipf", "uniform")
BATCHES = 41  # Their rows far exceed the caches.


class Result(NamedTuple):
    measure: str
    workload: str
    ours: str
    ratios: dict[str, float]  # each peer's time over ours


def _result(measure: str, workload: str, seconds: dict[str, float]) -> Result:
    ours = seconds.pop("outsize")
    ratios = {peer: value / ours for peer, value in seconds.items()}
    return Result(measure, workload, f"{ours * 1e3:,.2f} ms", ratios)


def _time(
    load: Workload, kind: str, contenders: dict[str, Contender], method: str
) -> dict[str, float]:
    ids = draw_ids(kind, load.rows, (BATCHES, load.tables, load.bags, load.length))

    def caller(contender: Contender) -> Callable[[int], object]:
        batches, call = [contender.prepare(batch) for batch in ids], getattr(contender, method)
        return lambda number: call(batches[number % BATCHES])

    with torch.set_grad_enabled(method == "step"):
        return interleave({name: caller(contender) for name, contender in contenders.items()})


def steps(name: str, rule: str, peers: tuple[str, ...], shrink: int = 1) -> Iterator[Result]:
    load = WORKLOADS[name]._replace(rows=WORKLOADS[name].rows // shrink)
    makers = {"outsize": Outsize, "fbgemm": Fbgemm, "torch": Torch}
    contenders = {who: makers[who](load, rule) for who in ("outsize", *peers)}
    for kind in KINDS:
        yield _result(f"{rule} step", f"{name}, {kind}", _time(load, kind, contenders, "step"))
        if rule == "SGD":
            yield _result("Forward", f"{name}, {kind}", _time(load, kind, contenders, "forward"))


def keyed(name: str) -> Iterator[Result]:
    load = WORKLOADS[name]
    contenders = {"outsize": Outsize(load, "SGD", keyed=True), "plain": Outsize(load, "SGD")}
    for kind in KINDS:
        yield _result("Keyed SGD step", f"{name}, {kind}", _time(load, kind, contenders, "step"))


def creation() -> Iterator[Result]:
    load = WORKLOADS["A"]
    seconds: dict[str, list[float]] = {"outsize": [], "torch": []}
    for _ in range(3):
        for who, kind in (("outsize", EmbeddingBag), ("torch", torch.nn.EmbeddingBag)):
            start = time.perf_counter()
            table = kind(load.rows, load.width)
            seconds[who].append(time.perf_counter() - start)
            del table
    yield _result("Creation", "A", {who: statistics.median(s) for who, s in seconds.items()})


def memory(name: str) -> Iterator[Result]:
    """The whole process's peak, less the rows and Adagrad's state, with kernels compiled in it."""
    load = WORKLOADS[name]
    ours = Outsize(load, "Adagrad")
    for _ in range(BATCHES):
        ours.step(ours.prepare(torch.randint(load.rows, (load.tables, load.bags, load.length))))
    held = 2 * 4 * load.tables * load.rows * load.width
    yield Result("Memory beyond rows and state", name, f"{(peak_bytes() - held) / 1e6:.0f} MB", {})


def whole_model() -> Iterator[Result]:
    load = WORKLOADS["B"]
    seconds = dlrm.compare(load, "Zipf")
    rate = f"{load.bags / seconds['outsize']:,.0f} samples/s"
    yield _result("DLRM training", "B, Zipf", seconds)._replace(ours=rate)


def search() -> Iterator[Result]:
    counts = (1, 32, 1000)
    for count, seconds in zip(counts, saved.search(1_000_000, 64, counts), strict=True):
        yield _result("Search", f"1,000,000 × 64, {count:,} at once", seconds)


def int8(name: str) -> Iterator[Result]:
    for kind, seconds in zip(KINDS, saved.int8_lookups(WORKLOADS[name], KINDS), strict=True):
        yield _result("int8 lookup", f"{name}, {kind}", seconds)


CASES: dict[str, Callable[[], Iterator[Result]]] = {"creation": creation, "dlrm": whole_model}
CASES["search"] = search
for _name in WORKLOADS:
    CASES |= {
        f"int8-{_name}": functools.partial(int8, _name),
        f"sgd-{_name}": functools.partial(steps, _name, "SGD", ("fbgemm", "torch")),
        f"rowwise-{_name}": functools.partial(steps, _name, "RowwiseAdagrad", ("fbgemm",)),
        f"adagrad-{_name}": functools.partial(steps, _name, "Adagrad", ("fbgemm", "torch"), 2),
        f"adam-{_name}": functools.partial(steps, _name, "Adam", ("torch",), 2),
        f"keyed-{_name}": functools.partial(keyed, _name),
        f"memory-{_name}": functools.partial(memory, _name),
    }
