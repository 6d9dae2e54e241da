"""The one description of saved rows, and how any worker reads its own out of any such.

Bundles, snapshots and on-disk tables all store `SavedRows` as it is. See docs/formats.md.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from outsize.segments.chain import Chain
from outsize.segments.files import Segment
from outsize.segments.records import Batch, Bytes, Column, Ids, Layout, as_bytes, convert, fields
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Initial, Rows

WEIGHT, KEY = "weight", "key"
"""The columns that hold a row, and its key if records go by their place."""


class Shape(NamedTuple):
    """A whole table's size and dtype."""

    length: int | None  # None if the table is keyed
    width: int
    dtype: str

    @property
    def layout(self) -> Layout:
        """That of the rows alone."""
        return (Column(WEIGHT, self.dtype, (self.width,)),)

    def __str__(self) -> str:
        return f"{'keyed' if self.length is None else self.length} × {self.width} of {self.dtype}"


class Matrix(BaseModel, frozen=True):
    """Rows as the one tensor of a safetensors file: how a bundle holds a table from memory."""

    file: str
    index: str | None
    """The file that leads from an id to its place. A place past the last row removes the id."""


class SavedRows(BaseModel, frozen=True):
    """One worker's rows of a table, with any optimizer state, in segments or else in matrices."""

    length: int | None
    """Of the whole table; None if it is keyed."""
    dtype: str
    """Of the table. The `layout` may store its rows in a smaller one."""
    on_disk: bool = False
    """If so, records go by id even if it is keyed, and rows that never changed may be absent."""
    placement: Placement
    initial: Initial | None
    """How rows start. A plain parameter does not say."""
    layout: Layout
    """The row's column first."""
    rows: int
    """The distinct ids that have a record."""
    segments: tuple[Segment, ...] = ()
    matrices: tuple[Matrix, ...] = ()
    """The whole table, and then patches of it. As among segments, the last with an id counts."""
    steps: dict[str, int] = {}
    """Of an on-disk table: how many each kind of optimizer has taken, by its first column."""
    partners: tuple[str, ...] = ()
    """Of an on-disk table: digests of parameters that were trained with the rows."""

    @property
    def shape(self) -> Shape:
        """That of the whole table."""
        return Shape(self.length, self.layout[0].shape[0], self.dtype)

    @property
    def step(self) -> int:
        """How many steps optimizers have taken in all."""
        return sum(self.steps.values())


class Saved(NamedTuple):
    """Saved rows, and the folder in which their segments lie."""

    folder: Path
    rows: SavedRows


def initial_records(initial: Initial, ids: Ids, layout: Layout) -> Bytes:
    """The records that these ids have until they are first changed."""
    weight = layout[0]
    values = torch.empty(len(ids), *weight.shape, dtype=weight.torch_dtype, device="cpu")
    initial.fill(Rows(values, None, torch.from_numpy(np.ascontiguousarray(ids))))
    return convert(as_bytes(values), layout[:1], layout)


def own_records(
    folder: Path, segments: Sequence[Segment], layout: Layout, placement: Placement, *, keyed: bool
) -> Iterator[Batch]:
    """One worker's records, out of those that any number of workers have saved by id."""
    for batch in Chain.open(folder, segments).scan(layout):
        ids = torch.from_numpy(batch.ids)
        own = (owners(ids, placement.workers, keyed=keyed) == placement.rank).numpy()
        yield Batch(batch.ids[own], batch.records[own], batch.fingerprints[own])


def own_rows(
    shares: Sequence[SavedRows], folder: Path, wanted: Layout, placement: Placement
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """One worker's ids and the `wanted` columns by name, share by share, in the saved order."""
    for share in shares:
        layout = (*wanted, *(column for column in share.layout if column.name == KEY))
        for batch in Chain.open(folder, share.segments).scan(layout):
            columns = zip(layout, fields(batch.records, layout), strict=True)
            values = {column.name: column.tensor(field) for column, field in columns}
            ids = values.pop(KEY, torch.from_numpy(batch.ids))
            if share.placement != placement:
                own = owners(ids, placement.workers, keyed=share.length is None) == placement.rank
                ids, values = ids[own], {name: value[own] for name, value in values.items()}
            if len(ids):
                yield ids, values
