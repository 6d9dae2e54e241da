"""Run the cases and print a Markdown table. Needs 8 GiB of memory and 25 GiB of disk."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.disk import cases
from benchmarks.disk.room import require_disk
from benchmarks.disk.serving import serving
from benchmarks.tables.timing import THREADS

CASES = cases.CASES | {"serving": serving}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--rows", type=int, default=10_000_000, help="of 128 floats")
    parser.add_argument("--folder", default=".", help="a place on the disk to be measured")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    require_disk(parser, options.folder, 5 * options.rows * cases.WIDTH * 4)
    torch.set_num_threads(THREADS)
    print("| Measure | Outsize | Peer | Result |\n|---|---|---|---|")
    for case in options.cases or CASES:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=options.folder) as folder:
            for cells in CASES[case](options.rows, Path(folder)):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
