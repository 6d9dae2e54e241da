"""Find weights that are not finite, which a finite loss can leave behind, in any kind of table."""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from outsize.segments.chain import Chain
from outsize.segments.files import Segment
from outsize.segments.records import fields
from outsize.tables.parameter import Handle, rows_of
from outsize.tables.stores.disk.store import DiskStore, disk_store


class WeightCheck:
    """Each worker checks the rows that it holds. A row on disk is read once until it changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._checked: dict[DiskStore, set[str]] = {}

    def fault(self) -> str | None:
        for name, weight in self._model.named_parameters():
            for values in self._values(weight):
                if not values.is_floating_point() or not values.numel():
                    continue
                ends = [float(end) for end in values.aminmax()]
                if any(map(math.isnan, ends)):
                    return f'"{name}" holds NaN'
                if weight.requires_grad and any(map(math.isinf, ends)):  # Else it may be a mask.
                    return f'"{name}" holds infinity'
        return None

    def _values(self, weight: Tensor) -> Iterator[Tensor]:
        if store := disk_store(weight):
            layout = store.layout[:1]
            for batch in Chain.open(store.segments_folder, self._new_segments(store)).scan(layout):
                yield layout[0].tensor(fields(batch.records, layout)[0])
        elif isinstance(weight, Handle):
            yield rows_of(weight).matrix
        elif type(weight) is nn.Parameter:
            yield weight.detach()

    def _new_segments(self, store: DiskStore) -> list[Segment]:
        segments, checked = store.seal(compact=False).segments, self._checked.get(store, set())
        self._checked[store] = {segment.name for segment in segments}
        return [segment for segment in segments if segment.name not in checked]
