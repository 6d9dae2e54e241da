"""Print a Markdown table. Needs `wrk` and `h2load`; the peers are installed on first use."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.serving.cases import CASES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if {"rest", "grpc", "dlrm"} & set(cases) and not (
        shutil.which("wrk") and shutil.which("h2load")
    ):
        parser.error("install wrk and h2load. On Debian: apt install wrk nghttp2-client")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the servers are stopped.
    print("| Measure | Outsize | Against |\n|---|---|---|")
    for case in cases:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            for row in CASES[case](Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
