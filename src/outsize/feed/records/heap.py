"""The ids of one list column in a scratch file, so that a stored row has a fixed size."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outsize.feed.scratch import ScratchFile


class Heap:
    """Append all lists, then read them in any order."""

    def __init__(self, file: ScratchFile) -> None:
        self._file, self._count, self._checksum = file, 0, 0
        self._ids: npt.NDArray[np.int64] = np.empty(0, np.int64)  # mapped by the first read

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ids": np.empty(0, np.int64)}

    @property
    def fingerprint(self) -> str:
        return f"{self._checksum:016x}"

    def append(self, ids: Tensor, offsets: Tensor) -> Tensor:
        """Return the place of each list: [rows, 2], with its start and its length."""
        self._file.write(8 * self._count, ids.numpy())
        # A sum, so that it does not depend on the pieces that the ids came in.
        factors = 2 * np.arange(self._count, self._count + len(ids)) + 1
        self._checksum = (self._checksum + int((ids.numpy() * factors).sum())) % 2**64
        lengths = offsets.diff(append=torch.tensor([len(ids)]))
        starts, self._count = offsets + self._count, self._count + len(ids)
        return torch.stack([starts, lengths], dim=1)

    def read(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and offsets of the lists at `places`."""
        if len(self._ids) < self._count:
            self._ids = np.frombuffer(self._file.mapped(), np.int64)
        starts, lengths = places.numpy().T
        offsets = lengths.cumsum() - lengths
        wanted = np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())
        return torch.from_numpy(self._ids[wanted]), torch.from_numpy(offsets)

    def close(self) -> None:
        self._ids = np.empty(0, np.int64)
        self._file.close()
