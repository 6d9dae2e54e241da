"""Run the cases one process at a time, and print a Markdown table. Needs 22 GiB of memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import torch

from benchmarks.tables.cases import CASES, WORKLOADS, Result
from benchmarks.tables.timing import THREADS

TARGETS = {
    "SGD step": {"fbgemm": 2, "torch": 3},
    "RowwiseAdagrad step": {"fbgemm": 2.5},
    "Adagrad step": {"fbgemm": 3, "torch": 6},
    "Adam step": {"torch": 6},
    "Forward": {"fbgemm": 1.4, "torch": 0.9},
    "Creation": {"torch": 4},
    "Keyed SGD step": {"plain": 0.7},
    "Search": {"faiss": 1},
    "int8 lookup": {"fbgemm": 1},
    "DLRM training": {"torchrec": 1.7},
}
HIGHER_TARGETS = {("SGD step", "B", "fbgemm"): 4}


def run_apart(case: str, huge_pages: bool, shrink: int) -> list[Result]:
    environment = {**os.environ, "THP_MEM_ALLOC_ENABLE": str(int(huge_pages))}
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.tables", "--here", case]
    command += ["--shrink", str(shrink)]
    with tempfile.TemporaryDirectory() as empty:
        if case.startswith("memory"):
            environment |= {"OUTSIZE_CACHE": empty, "THP_MEM_ALLOC_ENABLE": "0"}
        child = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=1200
        )
    return [Result(*fields) for fields in json.loads(child.stdout.splitlines()[-1])]


def describe(result: Result) -> str:
    cells = []
    for peer, ratio in result.ratios.items():
        case = result.measure, result.workload.partition(",")[0], peer
        target = HIGHER_TARGETS.get(case, TARGETS[result.measure][peer])
        cells.append(f"{ratio:.2f}× {peer}" + (f" (below {target}×)" if ratio < target else ""))
    return f"| {result.measure} | {result.workload} | {result.ours} | {', '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--stock", action="store_true", help="leave torch's huge pages off")
    parser.add_argument("--shrink", type=int, default=1, help="divide the workloads' rows by this")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.here:
        torch.set_num_threads(THREADS)
        torch.manual_seed(0)
        for name, load in WORKLOADS.items():
            WORKLOADS[name] = load._replace(rows=load.rows // options.shrink)
        print(json.dumps(list(CASES[options.here]())))
        return
    print("| Measure | Workload | Outsize | Speed against peers |\n|---|---|---|---|")
    for case in options.cases or sorted(CASES):
        for result in run_apart(case, not options.stock, options.shrink):
            print(describe(result), flush=True)


if __name__ == "__main__":
    main()
