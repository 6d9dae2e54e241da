import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outsize.cli.imports import importing
from outsize.errors import ArgumentError


def command(
    model: Annotated[
        str,
        Argument(
            help="A bundle, a .pt2, TorchScript, ONNX, or a factory as package.module:name or "
            "file.py:name."
        ),
    ],
    source: Annotated[
        str,
        Argument(help="A scan (NIfTI, DICOM, NRRD, TIFF, Zarr and others), or a folder of scans."),
    ],
    out: Annotated[
        str, Argument(help="The result, in the format that its name gives, or a folder of results.")
    ],
    patch: Annotated[
        str | None,
        Option(
            metavar="96,96,96|whole",
            help="The size of the patches that the network learnt on, in voxels. "
            "[default: what a bundle records]",
        ),
    ] = None,
    overlap: Annotated[
        float | None,
        Option(
            help="The fraction of each side that patches share. [default: 0.25, or 0.5 for nnU-Net]"
        ),
    ] = None,
    mirror: Annotated[
        str | None,
        Option(
            metavar="0,1|all|none",
            help="Average each patch over its flips along these axes. "
            "[default: what an nnU-Net checkpoint allows, or none]",
        ),
    ] = None,
    normalize: Annotated[
        bool | None,
        Option(
            help="Give each channel of a scan a mean of 0 and a standard deviation of 1. "
            "[default: what a bundle records, or no]",
            show_default=False,
        ),
    ] = None,
    preview: Annotated[
        Path | None,
        Option(metavar="PNG", help="Draw three slices here. For a folder of scans, name a folder."),
    ] = None,
    memory: Annotated[
        str, Option(metavar="SIZE", help="What the run may add to each worker's memory.")
    ] = "2GiB",
    weights: Annotated[
        Path | None, Option(help="For a factory: a checkpoint, safetensors, snapshot or bundle.")
    ] = None,
    arguments: Annotated[
        str | None, Option("--args", metavar="JSON", help="For a factory: its keyword arguments.")
    ] = None,
    argmax: Annotated[
        bool, Option("--argmax", help="Write the number of the largest channel: a label map.")
    ] = False,
    precision: Annotated[
        str,
        Option(
            metavar="float32|bfloat16",
            help="With bfloat16, wide layers multiply in that if the CPU has instructions for it.",
        ),
    ] = "float32",
    workers: Annotated[
        int | None, Option(min=1, help="Processes that share the work. [default: 1]")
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
    """Run a network on a scan of any size, or on a folder of scans."""
    from outsize.units import parse_size

    budget = parse_size(memory, "--memory")
    gpu_budget = None if gpu_memory is None else parse_size(gpu_memory, "--gpu-memory")
    if gpu_budget and gpu is None:
        raise ArgumentError("--gpu-memory goes with --gpu, which names the GPUs, as in --gpu 0.")
    if overlap is not None and not 0 <= overlap < 1:
        raise ArgumentError(f"--overlap is a fraction from 0 to below 1, not {overlap}.")
    sides = _numbers(patch, "--patch", "whole", "96,96,64")
    is_off = mirror is not None and mirror.strip().lower() == "none"
    axes = () if is_off else _numbers(mirror, "--mirror", "all", "0,1")

    with importing():
        from outsize.cli.applying import Task, describe, run
        from outsize.cli.networks import Network
        from outsize.volumes.precision import checked

    task = Task(
        network=Network(model, weights, arguments),
        source=source,
        out=out,
        patch=None if patch is None else sides[0] if len(sides) == 1 else sides or "whole",
        overlap=overlap,
        mirror=None if mirror is None else axes or not is_off,
        normalize=normalize,
        argmax=argmax,
        precision=checked(precision, "--precision"),
        preview=preview,
        memory=budget,
        scratch=scratch,
        workers=workers,
        gpu=gpu,
        gpu_memory=gpu_budget,
    )
    if plan:
        print(describe(task))
    else:
        run(task)


def _numbers(text: str | None, flag: str, word: str, examples: str) -> tuple[int, ...]:
    """Empty if the flag is absent or has its `word`."""
    if text is None or text.strip().lower() == word:
        return ()
    parts = re.split(r"\s*[,x×]\s*|\s+", text.strip("()[] ").lower())
    if not all(re.fullmatch("[0-9]+", part) for part in parts):
        raise ArgumentError(f'{flag} must be like {examples} or {word}, not "{text}".')
    return tuple(map(int, parts))
