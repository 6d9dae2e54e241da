"""Time a sharded DLRM's step against each of TorchRec's plans. Needs 9 GiB of memory."""

import argparse
import os

from benchmarks.sharded.dlrm import PLANS, compare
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
    parser.add_argument("--stock", action="store_true", help="leave torch's huge pages off")
    options = parser.parse_args()
    if unknown := set(options.plans) - set(PLANS):
        parser.error(f"unknown plans: {', '.join(sorted(unknown))}")
    os.environ |= {"THP_MEM_ALLOC_ENABLE": str(int(not options.stock)), "PYTHONWARNINGS": "ignore"}
    load = load._replace(rows=options.rows, bags=options.batch)

    print("| TorchRec's plan | TorchRec | Outsize | Speed |\n|---|---|---|---|")
    for plan in options.plans or PLANS:
        seconds, *_ = cluster.run(compare, load, options.ids, plan, workers=WORKERS)
        ours, theirs = seconds["outsize"], seconds["torchrec"]
        verdict = f"{theirs / ours:.2f}×" + (
            f" (below {TARGET}×)" if theirs < TARGET * ours else ""
        )
        print(f"| {plan} | {theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
