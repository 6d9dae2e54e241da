"""Time tables and volumes on a GPU, and print Markdown tables. Needs 40 GiB on the GPU."""

import argparse
import sys
from collections.abc import Iterable

import torch

from benchmarks.gpu import tables, volumes
from benchmarks.volumes.networks import unet_model
from outsize.devices.choice import checked, runtime, use
from outsize.errors import OutsizeError

SIDES = (256, 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="the number of the GPU")
    parser.add_argument("--only", choices=["tables", "volumes"])
    options = parser.parse_args()
    try:
        device = checked(options.gpu)
    except OutsizeError as error:
        sys.exit(f"These benchmarks need a GPU, and nothing was measured. {error}")
    use(device)
    torch.manual_seed(0)
    name, threads = runtime().get_device_name(device), torch.get_num_threads()
    print(f"{name}, {threads} threads on the host, torch {torch.__version__}")
    if options.only != "volumes":
        _show(tables.report(device, tables.WORKLOADS))
    if options.only != "tables":
        for side in SIDES:
            _show(volumes.report(device, unet_model(), side))


def _show(lines: Iterable[str]) -> None:
    print()
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
