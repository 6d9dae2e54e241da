"""Time checked transfers against bare Gloo on 2 local workers, and print a Markdown table."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from outsize import cluster
from outsize.cluster import collectives

Call = Callable[[], object]


def send(nbytes: int) -> tuple[Call, Call]:
    """Both receivers get a new tensor. Gloo's is told the size, and has huge pages too."""
    count = nbytes // 4
    if cluster.rank() == 0:
        tensor = torch.ones(count)
        return partial(cluster.send, tensor, 1), partial(dist.send, tensor, 1)
    return partial(cluster.recv, 0), lambda: dist.recv(torch.empty(count), 0)


def all_reduce(nbytes: int) -> tuple[Call, Call]:
    tensor = torch.zeros(nbytes // 4)
    return partial(collectives.all_reduce, [tensor], what="sum"), partial(dist.all_reduce, tensor)


CASES = {
    "send-4KiB": (send, 4 << 10, 200),
    "send-1MiB": (send, 1 << 20, 100),
    "send-16MiB": (send, 16 << 20, 30),
    "send-256MiB": (send, 256 << 20, 7),
    "send-1GiB": (send, 1 << 30, 3),
    "all_reduce-4KiB": (all_reduce, 4 << 10, 200),
    "all_reduce-2MiB": (all_reduce, 2 << 20, 100),
}


def measure(case: str) -> list[float]:
    """The contenders take turns. Returns each one's median seconds."""
    prepare, nbytes, rounds = CASES[case]
    seconds: dict[Call, list[float]] = {call: [] for call in prepare(nbytes)}
    for _ in range(1 + rounds):
        for call, found in seconds.items():
            dist.barrier()
            start = time.perf_counter()
            call()
            found.append(time.perf_counter() - start)
    return [statistics.median(found[1:]) for found in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    print("| Case | Outsize | Bare Gloo | Speed against Gloo |\n|---|---|---|---|")
    for case in cases:
        ours, bare = map(max, zip(*cluster.run(measure, case), strict=True))
        print(f"| {case} | {ours * 1e3:.3f} ms | {bare * 1e3:.3f} ms | {bare / ours:.2f}× |")


if __name__ == "__main__":
    main()
