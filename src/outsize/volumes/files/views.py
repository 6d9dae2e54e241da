"""Volumes that are made of other volumes as they are read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes.files.layout import BATCH, CHANNELS
from outsize.volumes.files.reading import VolumeFile


class Stacked(VolumeFile):
    """Several scans on one grid as the channels of one."""

    def __init__(self, parts: Sequence[VolumeFile]) -> None:
        first, dtype = parts[0], parts[0].dtype
        for part in parts:
            dtype = dtype if part.dtype == dtype else torch.float64
            if (part.shape[BATCH], part.shape[2:]) != (first.shape[BATCH], first.shape[2:]):
                raise DataError(
                    f"{part.path} has shape {part.shape} and {first.path} has {first.shape}, so "
                    "they cannot be channels of one input. Resample them to one grid."
                )
        shape = (first.shape[BATCH], sum(part.shape[CHANNELS] for part in parts), *first.shape[2:])
        super().__init__(first.path, first.layout._replace(shape=shape, dtype=dtype))
        self.geometry, self._parts = first.geometry, parts
        self.paths = [path for part in parts for path in part.paths]
        self.scratch_bytes = sum(part.scratch_bytes for part in parts)
        self.working_bytes = max(part.working_bytes for part in parts)

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        wanted, start = range(self.shape[CHANNELS])[region[CHANNELS]], 0
        for part in self._parts:
            low, high = max(wanted.start, start), min(wanted.stop, start + part.shape[CHANNELS])
            if low < high:
                where = (region[BATCH], slice(low - start, high - start), *region[2:])
                part.read(where, out[:, low - wanted.start : high - wanted.start])
            start += part.shape[CHANNELS]
