"""Run the cases one process at a time, and print a Markdown table."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.living.cases import CASES
from benchmarks.tables.timing import THREADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.here:
        torch.set_num_threads(THREADS)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder:
            for row in CASES[options.here](Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)
        return
    print("| Measure | Result | Target |\n|---|---|---|", flush=True)
    for case in options.cases or CASES:
        command = [sys.executable, "-m", "benchmarks.living", "--here", case]
        subprocess.run(command, check=True, timeout=3600)


if __name__ == "__main__":
    main()
