"""Run the cases one process at a time, and print a Markdown table."""

import argparse
import os
import subprocess
import sys

import torch

from benchmarks.volumes import commands, layers, networks
from benchmarks.volumes.rows import HEADER

THREADS = 2
CASES = {
    case.__name__: case
    for case in (
        *(layers.kernel, layers.layers),
        *(networks.forward, networks.training, networks.unet, networks.scaling),
        *(commands.segmenting, commands.untiled, commands.tenfold),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--stock", action="store_true", help="leave torch's huge pages off")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.here:
        torch.set_num_threads(THREADS)
        torch.manual_seed(0)
        for row in CASES[options.here]():
            print(row, flush=True)
        return
    environment = os.environ | {
        "THP_MEM_ALLOC_ENABLE": str(int(not options.stock)),
        "OPENBLAS_NUM_THREADS": str(THREADS),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    print(HEADER, flush=True)
    for case in options.cases or CASES:
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.volumes", "--here", case]
        subprocess.run(command, env=environment, check=True, timeout=3600)


if __name__ == "__main__":
    main()
