"""Run the cases one process at a time, and print a Markdown table."""

import argparse
import os
import subprocess
import sys

import torch

from benchmarks.volumes import commands, layers, networks, peers, unets
from benchmarks.volumes.rows import HEADER

BY_NETWORK = (unets.fastest, unets.learning, unets.bfloat16, commands.segmenting)
CASES = {
    case.__name__: case
    for case in (
        *BY_NETWORK,
        *(unets.first_call, layers.kernel, layers.layers),
        *(networks.forward, networks.training, networks.unet, networks.scaling),
        *(commands.untiled, commands.tenfold),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--network", action="append", choices=unets.NETWORKS, help="only this one; may be repeated"
    )
    parser.add_argument("--avx2", action="store_true", help="keep all sides from using AVX-512")
    parser.add_argument("--threads", type=int, default=2, help="with 1, networks get CPU time")
    parser.add_argument("--stock", action="store_true", help="leave torch's huge pages off")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.here:
        torch.set_num_threads(options.threads)
        torch.manual_seed(0)
        if peers.is_restricted():
            peers.restrict_kernels()
        for row in CASES[options.here](*options.network or ()):
            print(row, flush=True)
        return
    environment = os.environ | {
        "THP_MEM_ALLOC_ENABLE": str(int(not options.stock)),
        "OPENBLAS_NUM_THREADS": str(options.threads),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    environment |= peers.AVX2 if options.avx2 else {}
    print(HEADER, flush=True)
    for case in options.cases or CASES:
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.volumes", f"--here={case}"]
        names = [[f"--network={name}"] for name in options.network or unets.NETWORKS]
        for chosen in names if CASES[case] in BY_NETWORK else [[]]:
            arguments = [*command, f"--threads={options.threads}", *chosen]
            subprocess.run(arguments, env=environment, check=True, timeout=3600)


if __name__ == "__main__":
    main()
