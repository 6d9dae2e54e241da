"""An on-disk table in eval mode: each lookup reads its distinct rows from segments, verified.

Nothing is cached here, so that processes share the system's page cache and memory stays flat.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.kernels.jobs import ABSENT, PADDING
from outsize.kernels.loader import load
from outsize.tables.disk.manifest import Shape
from outsize.tables.disk.paging import initial_records
from outsize.tables.request import Request
from outsize.tables.resolving import outside_error
from outsize.tables.rows import Initial, Rows, readable
from outsize.tables.segments.chain import Chain
from outsize.tables.segments.files import Segment
from outsize.tables.segments.reading import READ_PIECES, Reader
from outsize.tables.segments.records import Column, Ids, Layout
from outsize.tables.serving.sources import Plan


def weight_layout(shape: Shape) -> Layout:
    return (Column("weight", shape.dtype, (shape.width,)),)


class FiledRows:
    """It holds its files open, and so outlives their deletion."""

    def __init__(
        self, folder: Path, segments: Sequence[Segment], shape: Shape, initial: Initial
    ) -> None:
        self.chain = Chain([Reader(folder, segment, holds_files=True) for segment in segments])
        self.layout = weight_layout(shape)
        self._length, self._initial = shape.length, initial
        self.shape, self.dtype = (shape.length or 0, shape.width), self.layout[0].torch_dtype
        # A warm-up may need neither kernel, and a later request is not to wait for the compiler.
        load(READ_PIECES)
        if shape.length is not None:
            initial_records(initial, np.zeros(1, np.int64), self.layout)

    def plan(self, request: Request) -> Plan:
        """The same lookup, in a table of the distinct rows."""
        given = readable(request.ids).numpy().astype(np.int64, copy=False).reshape(-1)
        ids, slots = np.unique(given, return_inverse=True)
        if self._length is not None and len(ids) and (ids[0] < 0 or ids[-1] >= self._length):
            raise outside_error(request)
        matrix, absent = self.read(ids)
        settings, marks = request.settings, np.arange(len(ids))
        if self._length is None:
            marks[absent] = ABSENT
        # Only a numbered `Embedding` reads its padding row.
        if settings.padding_idx is not None and (settings.mode or self._length is None):
            marks[ids == settings.padding_idx] = PADDING
        twin = Request(
            settings._replace(padding_idx=None),
            matrix,
            torch.from_numpy(slots.reshape(request.ids.shape)),
            request.offsets,
            request.scales,
        )

        def redirect() -> None:
            marks.take(slots, out=twin.row_tensor().numpy())

        return Plan([twin], Rows(matrix), redirect)

    def read(self, ids: Ids) -> tuple[Tensor, NDArray[np.bool_]]:
        """The rows of ascending ids, and which are not stored. Absent keys get zeros."""
        held, batch = self.chain.read(ids, self.layout)
        records, absent = batch.records, np.ones(len(ids), bool)
        absent[held] = False
        if len(held) < len(ids):
            records = np.zeros((len(ids), records.shape[1]), np.uint8)
            records[held] = batch.records
            if self._length is not None:
                records[absent] = initial_records(self._initial, ids[absent], self.layout)
        return self.layout[0].tensor(records), absent
