"""A copy of a model's weights on disk, because a second copy in RAM may not fit."""

from collections.abc import Iterator
from typing import Any

import numpy.typing as npt
import torch
from torch import nn

from outsize.errors import UnsupportedError
from outsize.feed.scratch import ScratchFile


class KeptWeights:
    """Restores in place, so the model's tables must not have gained keys since `keep`."""

    def __init__(self, model: nn.Module, file: ScratchFile) -> None:
        self._model = model
        self._file = file
        self._shapes: dict[str, torch.Size] = {}

    def keep(self) -> None:
        self._shapes = self._current_shapes()
        for offset, array in self._arrays():
            self._file.write(offset, array)

    def restore(self) -> None:
        for name, shape in self._current_shapes().items():
            if shape != self._shapes.get(name):
                raise UnsupportedError(f'"{name}" has changed its shape since it was kept.')
        for offset, array in self._arrays():
            self._file.read(offset, array)

    def _current_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self._model.state_dict().items()}

    def _arrays(self) -> Iterator[tuple[int, npt.NDArray[Any]]]:
        offset = 0
        for tensor in self._model.state_dict().values():
            yield offset, tensor.view(-1).view(torch.uint8).numpy()
            offset += tensor.nbytes
