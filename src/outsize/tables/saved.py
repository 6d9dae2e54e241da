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

from outsize.errors import UnsupportedError
from outsize.segments.chain import Chain
from outsize.segments.files import Segment
from outsize.segments.records import (
    Batch,
    Bytes,
    Column,
    Ids,
    Layout,
    as_bytes,
    chunk_rows,
    convert,
    fields,
)
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Chunk, Initial, Rows

WEIGHT, KEY = "weight", "key"
"""The columns that hold a row, and its key if records go by their place."""
_MOST_SCANNED = 1 << 38  # numbers, which take many minutes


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


class SavedUsage(BaseModel, frozen=True):
    """What a bounded table keeps beside its rows."""

    clock: int
    """How many steps it has taken."""
    admitted: int
    evicted: int
    waiting: tuple[Segment, ...]
    """The keys that have no row yet, by arrival."""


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
    usage: SavedUsage | None = None
    erasures: int = 0
    """Drawn anew by each `remove`. Files are not shared across one, as they hold its rows."""
    error: float | None = None
    """Of packed rows: the root mean square of what they lost, as a share of their own."""
    steps: dict[str, int] = {}
    """Of an on-disk table: how many each kind of optimizer has taken, by its first column."""
    partners: tuple[str, ...] = ()
    """Of an on-disk table: digests of parameters that were trained with the rows."""

    @property
    def shape(self) -> Shape:
        """That of the whole table."""
        return Shape(self.length, self.layout[0].shape[0], self.dtype)

    @property
    def every_segment(self) -> tuple[Segment, ...]:
        """Those of the rows, and any others."""
        return self.segments + (self.usage.waiting if self.usage else ())

    @property
    def is_packed(self) -> bool:
        """Whether the rows are stored in a smaller dtype than the table's."""
        return self.layout[0].dtype != self.dtype

    @property
    def step(self) -> int:
        """How many steps optimizers have taken in all."""
        return sum(self.steps.values())

    def as_pretrained(self) -> "SavedRows":
        """For a table whose new keys should start as they do now, and not as the saved one's."""
        return self.model_copy(update={"initial": None}) if self.length is None else self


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


def read_rows(chain: Chain, ids: Ids, shape: Shape, initial: Initial) -> tuple[Tensor, Ids]:
    """The rows of ascending ids, and the positions of those that are stored.

    Any other is its initial value, or zeros if the table is keyed.
    """
    held, batch = chain.read(ids, shape.layout)
    records = batch.records
    if len(held) < len(ids):
        records = np.zeros((len(ids), records.shape[1]), np.uint8)
        if shape.length is not None:
            records[:] = initial_records(initial, ids, shape.layout)
        records[held] = batch.records
    return shape.layout[0].tensor(records), held


def scan_rows(chain: Chain, saved: SavedRows) -> Iterator[Chunk]:
    """Every row of one worker's share of an on-disk table, stored or not."""
    shape, step = saved.shape, chunk_rows(saved.layout)
    if shape.length is None:
        for batch in chain.scan(shape.layout, step * shape.layout[0].size):
            yield Chunk(
                Rows(shape.layout[0].tensor(batch.records), None, torch.from_numpy(batch.ids))
            )
        return
    if shape.length * shape.width > _MOST_SCANNED:
        raise UnsupportedError(
            f"a table of {shape} has too many rows to go through them all. With None as its number "
            "of rows, it would have only those that were looked up."
        )
    assert saved.initial
    every = saved.placement.ids(saved.placement.count(shape.length))
    for start in range(0, len(every), step):
        some = every[start : start + step]
        rows, _ = read_rows(
            chain, np.arange(some.start, some.stop, some.step), shape, saved.initial
        )
        yield Chunk(Rows(rows, numbering=(some.start, some.step)))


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
