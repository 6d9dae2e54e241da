from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    model: Annotated[
        str, Argument(help="A .pt2, a bundle, or a factory as package.module:name or file.py:name.")
    ],
    source: Annotated[str, Argument(help=".npy, NIfTI, TIFF, a folder of slices, or Zarr.")],
    out: Annotated[str, Argument(help="The result, in the format that its name gives.")],
    memory: Annotated[
        str, Option(metavar="SIZE", help="What the run may add to each worker's memory.")
    ] = "2GiB",
    weights: Annotated[
        Path | None, Option(help="For a factory: a state_dict, safetensors, snapshot or bundle.")
    ] = None,
    arguments: Annotated[
        str | None, Option("--args", metavar="JSON", help="For a factory: its keyword arguments.")
    ] = None,
    argmax: Annotated[
        bool, Option("--argmax", help="Write the number of the largest channel: a label map.")
    ] = False,
    workers: Annotated[
        int | None, Option(min=1, help="Processes, each of which takes a slab. [default: 1]")
    ] = None,
    gpu: Annotated[
        str | None, Option(metavar="0,1,3|all", help="Run on these GPUs, with a worker for each.")
    ] = None,
    gpu_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="What the run may take of each GPU. [default: most of what is free]",
        ),
    ] = None,
    scratch: Annotated[
        Path | None, Option(help="Where to spill. [default: $TMPDIR, or the result's disk]")
    ] = None,
    plan: Annotated[
        bool, Option("--plan", help="Print tiles, passes, memory and disk, and do not run.")
    ] = False,
) -> None:
    """Run a network on a volume of any size, with the whole-volume result."""
    from outsize.errors import ArgumentError
    from outsize.units import parse_size

    budget = parse_size(memory, "--memory")
    gpu_budget = None if gpu_memory is None else parse_size(gpu_memory, "--gpu-memory")
    if gpu_budget and gpu is None:
        raise ArgumentError("--gpu-memory goes with --gpu, which names the GPUs, as in --gpu 0.")

    from outsize.cli.applying import Task, describe, run
    from outsize.cli.networks import Network

    network = Network(model, weights, arguments, argmax)
    task = Task(network, source, out, budget, scratch, workers, gpu, gpu_budget)
    if plan:
        print(describe(task))
    else:
        run(task)
