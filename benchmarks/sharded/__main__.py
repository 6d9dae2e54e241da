"""Time a sharded DLRM's step against each of TorchRec's plans. Needs 9 GiB of memory."""

import argparse
import os

from benchmarks.sharded.dlrm import MULTI_HOT, PLANS, compare
from benchmarks.tables.cases import WORKLOADS
from outsize import cluster

WORKERS, TARGET = 2, 1.5


def main() -> None:
    load = WORKLOADS["B"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", nargs="*", help=f"any of {', '.join(PLANS)}; all by default")
    parser.add_argument("--rows", type=int, default=load.rows // 2, help="in each table")
    parser.add_argument("--batch", type=int, default=load.bags, help="of all workers together")
    parser.add_argument("--ids", choices=["Zipf", "uniform"], default="Zipf")
    parser.add_argument("--multi-hot", action="store_true", help="bags of 1 to 100 ids, not of 1")
    parser.add_argument("--stock", action="store_true", help="leave torch's huge pages off")
    options = parser.parse_args()
    if unknown := set(options.plans) - set(PLANS):
        parser.error(f"unknown plans: {', '.join(sorted(unknown))}")
    os.environ |= {"THP_MEM_ALLOC_ENABLE": str(int(not options.stock)), "PYTHONWARNINGS": "ignore"}
    load = load._replace(rows=options.rows, bags=options.batch)

    sizes = MULTI_HOT if options.multi_hot else (1,) * load.tables

    print("| TorchRec's plan | Step | TorchRec | Outsize | Speed |\n|---|---|---|---|---|")
    for plan in options.plans or PLANS:
        seconds, *_ = cluster.run(compare, load, options.ids, plan, sizes, workers=WORKERS)
        for step, suffix in (("whole model", ""), ("tables alone", " tables")):
            ours, theirs = seconds[f"outsize{suffix}"], seconds[f"torchrec{suffix}"]
            short = f" (below {TARGET}×)" if not suffix and theirs < TARGET * ours else ""
            times = f"{theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms"
            print(f"| {plan} | {step} | {times} | {theirs / ours:.2f}×{short} |", flush=True)


if __name__ == "__main__":
    main()
