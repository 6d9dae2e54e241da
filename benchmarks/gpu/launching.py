"""Time the Python that launches a table step's GPU kernels, with the launches left out.

It needs Triton but no GPU: the tensors are on the host, and no kernel, sort or copy runs.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.tables.contenders import Outsize, Workload
from outsize.devices.choice import HOST
from outsize.devices.transfers import Link
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows
from outsize.tables.step.update import Change, Kept, Numbers, Piece

TARGET = 100e-6
TABLES, BAGS, WIDTH = (1, 8, 26), 64, 64
CASES = ("the same", "a new rate", "new sizes")
ROUNDS, STEPS = 15, 50


def nothing(*_: object, **__: object) -> None:
    """Stands in for what is left out. A mock would take longer than what is timed."""


def fastest(step: Callable[[], object]) -> float:
    """The seconds of this thread's time that a step takes in the best round."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(STEPS):
            step()
        seconds.append((time.thread_time() - start) / STEPS)
    return min(seconds)


def launching(count: int, case: str) -> float:
    """From checked requests and changes to the kernels' launches."""
    from outsize.kernels.gpu.launching import _uploaded
    from outsize.tables.step import on_gpu

    tables = [Rows(torch.zeros(100, WIDTH)) for _ in range(count)]
    ids, values = torch.zeros(BAGS, 2, dtype=torch.int64), torch.zeros(BAGS, WIDTH)
    inputs = (ids.flatten(), 2 * torch.arange(BAGS)) if case == "new sizes" else (ids,)
    requests = [Request(Settings("", "sum"), rows.matrix, *inputs) for rows in tables]
    results = [torch.empty(BAGS, WIDTH) for _ in tables]
    on_gpu.resolve(requests, tables, HOST)
    kept = Kept.of_private(values)
    pieces = [
        [Piece(r.memory, r.rows, r.count, 100, BAGS, kept, r.bounds, r.length)] for r in requests
    ]
    rates = [Numbers(1 / rate) for rate in range(1, 2 if case == "the same" else 200)]
    batches = [  # As an optimizer's, the changes of a step share their numbers.
        [Change("sgd", *pair, 0, [], numbers) for pair in zip(tables, pieces, strict=True)]
        for numbers in rates
    ]
    changes = itertools.cycle(batches)

    def step() -> None:
        if case == "new sizes":
            on_gpu._plans.clear()
            _uploaded.cache_clear()
        on_gpu.resolve(requests, tables, HOST)
        on_gpu.pool(requests, tables, results)
        on_gpu.update(next(changes))

    # A GPU's allocator gives a loop the same addresses again and again. The host's need not.
    memory, empty = requests[0].memory, torch.empty

    def allocate(*shape: int, **options: object) -> torch.Tensor:
        fresh = empty(*shape, **options)
        return memory if fresh.shape == memory.shape else fresh

    with mock.patch.object(on_gpu, "torch", SimpleNamespace(**vars(torch) | {"empty": allocate})):
        return fastest(step)


def around(count: int) -> float:
    """A whole step on the host, with no kernel run: modules, autograd and the optimizer."""
    tables = Outsize(Workload(count, 100, WIDTH, BAGS, 2), "SGD")
    batch = tables.prepare(torch.zeros(count, BAGS, 2, dtype=torch.int64))
    with mock.patch("outsize.kernels.launch.load", defaultdict(lambda: nothing).__getitem__):
        return fastest(lambda: tables.step(batch))


def report() -> Iterator[str]:
    import triton

    compiled = defaultdict(lambda: nothing)

    def compile_nothing(*_: object) -> Callable[..., object]:
        return lambda *_, **__: compiled

    active = SimpleNamespace(get_current_stream=lambda _: 0)
    driver = SimpleNamespace(runtime=SimpleNamespace(driver=SimpleNamespace(active=active)))
    yield "| Tables | A step like the last | With a new rate | With new sizes | Whole step |"
    yield "|---|---|---|---|---|"
    torch.set_num_threads(1)
    for count in TABLES:
        with (
            mock.patch.object(triton.KernelInterface, "__getitem__", compile_nothing),
            mock.patch("outsize.kernels.gpu.launching.triton", driver),
            mock.patch.object(torch, "sort", lambda keys, stable: (keys, keys)),
            mock.patch.object(Link, "down_in_turn", nothing),
        ):
            seconds = [launching(count, case) for case in CASES]
        cells = [f"{each * 1e6:,.0f} µs" + " (**short**)" * (each > TARGET) for each in seconds]
        yield f"| {count} | {' | '.join(cells)} | {around(count) * 1e6:,.0f} µs |"


if __name__ == "__main__":
    print(*report(), sep="\n")
