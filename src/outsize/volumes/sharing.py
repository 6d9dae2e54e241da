"""What workers settle before they run slabs of one volume."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import torch
import xxhash
from torch import Tensor

from outsize.cluster import collectives, join, size
from outsize.errors import ArgumentError
from outsize.volumes.files import VolumeFile
from outsize.volumes.regions import even_seams, slabs

T = TypeVar("T")


def among_workers() -> bool:
    join()
    return size() > 1


def seed() -> int:
    return int(torch.randint(2**62, ()))


def shared_seed() -> int:
    return collectives.gather_objects(seed(), what="drawing a dropout mask")[0]


def join_slabs(
    sources: Sequence[Tensor | VolumeFile],
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The seams between the workers' slabs, and the shape of each whole volume."""
    mine = [(tuple(source.shape), isinstance(source, Tensor)) for source in sources]
    everyone = collectives.gather_objects(mine, what="measuring slabs")
    shapes, found = [], []
    for passed in zip(*everyone, strict=True):
        (first, is_slab), depths = passed[0], [shape[2] for shape, _ in passed]
        if len({(shape[:2], kind or shape[2], shape[3:]) for shape, kind in passed}) > 1:
            raise ArgumentError(
                "with sharded=True, workers pass one file, or slabs that differ only in the first "
                f"spatial axis, but they passed {[list(shape) for shape, _ in passed]}."
            )
        shapes.append((*first[:2], sum(depths), *first[3:]) if is_slab else first)
        found += [tuple(itertools.accumulate(depths, initial=0))] * is_slab
    seams = found[0] if found else even_seams(shapes[0][2], size())
    for other in found[1:]:
        if [*itertools.pairwise(other)] != slabs(seams, other[-1]):
            raise ArgumentError(f"inputs must be cut alike, but are cut at {seams} and {other}.")
    return seams, shapes


def join_parts(tensors: Sequence[Tensor], what: str) -> None:
    """Complete tensors that are zero wherever another worker has filled its own, bit for bit."""
    collectives.all_reduce([tensor.view(-1).view(torch.uint8) for tensor in tensors], what=what)


def least(nbytes: int) -> int:
    return min(collectives.gather_objects(nbytes, what="comparing the free memory of GPUs"))


def agree(
    schedule: T, state: Sequence[Tensor], traced: str, memory: int, gpu_memory: int | None
) -> T:
    """Worker 0's schedule, since threads and processors may make the others' differ."""
    weights = xxhash.xxh3_64()
    for tensor in state:
        weights.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    mine = {
        "the same model, in the same mode": xxhash.xxh3_64_hexdigest(traced.encode()),
        "the same weights: seed them alike, or load one state": weights.hexdigest(),
        "the same memory": memory,
        "a GPU each with the same device_memory, or none": gpu_memory,
    }
    everyone = collectives.gather_objects((mine, schedule), what="agreeing on a plan")
    for worker, (theirs, _) in enumerate(everyone):
        for subject, value in theirs.items():
            if value != everyone[0][0][subject]:
                raise ArgumentError(f"with sharded=True, workers 0 and {worker} need {subject}.")
    return everyone[0][1]
