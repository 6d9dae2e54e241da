"""Time checked transfers against bare Gloo on 2 local workers, and print a Markdown table."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from outsize import cluster
from outsize.cluster import collectives, envelopes, rendezvous

Call = Callable[[], object]
STARTS = 5


def send(nbytes: int, group: dist.ProcessGroup) -> tuple[Call, Call]:
    """Both receivers get a new tensor from the same allocator. Gloo's is told the size."""
    count = nbytes // 4
    if cluster.rank() == 0:
        tensor = torch.ones(count)
        return partial(cluster.send, tensor, 1), partial(dist.send, tensor, 1, group)
    blank = partial(envelopes.allocate, (torch.float32, (count,), False))
    return partial(cluster.recv, 0), lambda: dist.recv(blank(), 0, group)


def all_reduce(nbytes: int, group: dist.ProcessGroup) -> tuple[Call, Call]:
    tensor = torch.zeros(nbytes // 4)
    ours = partial(collectives.all_reduce, [tensor], what="sum")
    return ours, partial(dist.all_reduce, tensor, group=group)


CASES = {
    "send-4KiB": (send, 4 << 10, 400),
    "send-1MiB": (send, 1 << 20, 200),
    "send-16MiB": (send, 16 << 20, 40),
    "send-64MiB": (send, 64 << 20, 12),
    "send-256MiB": (send, 256 << 20, 4),
    "send-1GiB": (send, 1 << 30, 2),
    "all_reduce-4KiB": (all_reduce, 4 << 10, 200),
    "all_reduce-2MiB": (all_reduce, 2 << 20, 200),
}


def measure(case: str) -> list[float]:
    """The contenders take turns to go first. Returns each one's median seconds."""
    prepare, nbytes, rounds = CASES[case]
    with rendezvous.without_preempting():  # Gloo's threads get the setting that ours have.
        group = dist.new_group()
    seconds: dict[Call, list[float]] = {call: [] for call in prepare(nbytes, group)}
    for turn in range(1 + rounds):
        for call, found in [*seconds.items()][:: 1 if turn % 2 else -1]:
            dist.barrier(group)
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
    print("| Case | Outsize | Bare Gloo | Speed against Gloo |\n|---|---|---|---|")
    for case in cases:
        # Each connection settles at a speed of its own, so the workers are started several times.
        runs = [[*map(max, *cluster.run(measure, case))] for _ in range(STARTS)]
        ours, bare = map(statistics.median, zip(*runs, strict=True))
        print(f"| {case} | {ours * 1e3:.3f} ms | {bare * 1e3:.3f} ms | {bare / ours:.2f}× |")


if __name__ == "__main__":
    main()
