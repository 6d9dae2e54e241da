"""Time tables on a GPU and beside one, and print a Markdown table. Needs 40 GiB on the GPU."""

import argparse
import sys

import torch

from benchmarks.gpu import cases
from outsize.devices.choice import checked, runtime, use
from outsize.errors import OutsizeError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="the number of the GPU")
    try:
        device = checked(parser.parse_args().gpu)
    except OutsizeError as error:
        sys.exit(f"These benchmarks need a GPU, and nothing was measured. {error}")
    use(device)
    torch.manual_seed(0)
    name, threads = runtime().get_device_name(device), torch.get_num_threads()
    print(f"{name}, {threads} threads on the host, torch {torch.__version__}\n")
    for line in cases.report(device, cases.WORKLOADS):
        print(line, flush=True)


if __name__ == "__main__":
    main()
