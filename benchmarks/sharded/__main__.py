"""Time steps on two workers against TorchRec's best plan and DDP. Needs 5 GiB of memory."""

import argparse
import os
import time
from collections.abc import Callable

from benchmarks.sharded import dense
from benchmarks.sharded.dlrm import BAGS, PLANS, compare
from benchmarks.tables.cases import WORKLOADS
from outsize import cluster
from outsize.cluster.neighbours import SWITCH

WORKERS = 2
CASES = (*BAGS, "dense")
STEPS = {"Tables alone": (" tables", 1.5), "Whole DLRM": ("", 1.2)}  # with the targets


def show(case: str, peer: str, theirs: float, ours: float, target: float) -> None:
    times = f"{theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms"
    speed = f"{theirs / ours:.2f}×" + " (**short**)" * (theirs < target * ours)
    print(f"| {case} | {peer} | {times} | {speed} | {target:g}× |", flush=True)


def main() -> None:
    load = WORKLOADS["B"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=PLANS, help="TorchRec's")
    parser.add_argument("--rows", type=int, default=load.rows // 4, help="in each table")
    parser.add_argument("--batch", type=int, default=load.bags, help="of all workers together")
    parser.add_argument("--ids", choices=["Zipf", "uniform"], default="Zipf")
    parser.add_argument("--stock", action="store_true", help="leave torch's huge pages off")
    parser.add_argument("--sockets", action="store_true", help="share no memory, as between hosts")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    os.environ |= {"THP_MEM_ALLOC_ENABLE": str(int(not options.stock)), "PYTHONWARNINGS": "ignore"}
    os.environ[SWITCH] = str(int(not options.sockets))
    load = load._replace(rows=options.rows, bags=options.batch)
    clock = time.process_time if options.cpu_time else time.perf_counter

    def run(function: Callable[..., dict[str, float]], *arguments: object) -> dict[str, float]:
        each = cluster.run(function, *arguments, clock, workers=WORKERS)
        return {name: max(own[name] for own in each) for name in each[0]}

    print("| Case | Peer | Its step | Ours | Speed | Target |\n|---|---|---|---|---|---|")
    for case in options.cases or CASES:
        if case == "dense":
            seconds = run(dense.compare)
            show("A dense network", "DDP", seconds["DDP"], seconds["outsize"], 1)
            continue
        runs = {plan: run(compare, load, options.ids, plan, BAGS[case]) for plan in options.plans}
        for step, (suffix, target) in STEPS.items():
            pairs = {
                p: (own[f"torchrec{suffix}"], own[f"outsize{suffix}"]) for p, own in runs.items()
            }
            # The machine's speed drifts between runs, so the best plan is that of the best ratio.
            _, best = min((theirs / ours, plan) for plan, (theirs, ours) in pairs.items())
            peer = f"TorchRec, {best.replace('_', '-')}"
            show(f"{step}, {case.replace('-', ' ')}", peer, *pairs[best], target)


if __name__ == "__main__":
    main()
