"""Find weights that are not finite, which a finite loss can leave behind, in any kind of table."""

import math
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn

from outsize.tables.interface import is_handle, store_of


class WeightCheck:
    """Each worker checks the rows that it holds. A row on disk is read once until it changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: defaultdict[str, set[str]] = defaultdict(set)

    def fault(self) -> str | None:
        for name, weight in self._model.named_parameters():
            for values in self._values(name, weight):
                if not values.is_floating_point() or not values.numel():
                    continue
                ends = [float(end) for end in values.aminmax()]
                if any(map(math.isnan, ends)):
                    return f'"{name}" holds NaN'
                if weight.requires_grad and any(map(math.isinf, ends)):  # Else it may be a mask.
                    return f'"{name}" holds infinity'
        return None

    def _values(self, name: str, weight: Tensor) -> Iterator[Tensor]:
        if is_handle(weight):
            yield from store_of(weight).values(self._seen[name])
        elif type(weight) is nn.Parameter:
            yield weight.detach()
