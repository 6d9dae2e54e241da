"""Read a list of GPUs as users write it. The server's front process does so without torch."""

import os
from collections.abc import Sequence

from outsize.errors import ArgumentError

GpuList = str | int | Sequence[int]


def parse_gpus(given: GpuList) -> tuple[int, ...] | None:
    """The numbers in `"0,1,3"`, `2` or `[0, 1]`. `"all"` gives None."""
    if isinstance(given, str) and given.strip().lower() == "all":
        return None
    items: Sequence[object] = [given]
    if isinstance(given, Sequence):
        items = given.split(",") if isinstance(given, str) else given
    texts = [str(item).strip() for item in items]
    if not texts or not all(text.isascii() and text.isdigit() for text in texts):
        raise ArgumentError(f'GPUs are given by number, as in 0,1,3, or as "all", not {given!r}.')
    numbers = tuple(map(int, texts))
    if repeated := [number for number in numbers if numbers.count(number) > 1]:
        raise ArgumentError(f"GPU {repeated[0]} is listed twice in {given!r}.")
    return numbers


def show_only(number: int | None) -> None:
    """Hide the other GPUs from this process, which must not have started CUDA. It becomes GPU 0."""
    name = "" if number is None else str(number)
    if number is not None and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        name = visible.split(",")[number].strip()
    os.environ["CUDA_VISIBLE_DEVICES"] = name
