"""Apply pending gradients to rows, each distinct row once.

The gradient of a lookup's result must last until `step()`, but its memory is not ours: the caller
may reuse it, and autograd may hand it to another parameter's `.grad`, which clipping rewrites. So
its values are kept, as a `Kept`.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.devices.transfers import Arrival
from outsize.kernels import workspace
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Group, Update
from outsize.kernels.launch import Work, launch
from outsize.tables.placement import Order
from outsize.tables.rows import Rows, moved_error, readable
from outsize.torch_private import CAN_CLONE_LAZILY, lazy_clone

_WORTH_SHARING = 1 << 15  # elements
_SCATTER, _GROUP = Kernel("scatter"), Kernel("group")
_SIZE = operator.attrgetter("size")
_WORTH_THREADS = 512  # ids


class Kept(NamedTuple):
    """A float32 matrix. Kernels use `address`, since `data_ptr()` would copy a shared one."""

    matrix: Tensor
    address: int
    row_bytes: int
    arrival: Arrival | None = None  # If set, wait for it before reading: a GPU is still writing.

    @classmethod
    def of_private(cls, matrix: Tensor, arrival: Arrival | None = None) -> "Kept":
        """From a contiguous matrix that nothing else will write to."""
        return cls(matrix, matrix.data_ptr(), 4 * matrix.shape[1], arrival)

    def arrived(self) -> Tensor:
        if self.arrival is not None:
            self.arrival.get()
        return self.matrix


def private_floats(tensor: Tensor) -> Tensor:
    """A contiguous float32 copy that nothing else will write to."""
    return readable(
        tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    )


def keep_values(matrix: Tensor) -> Kept:
    """Share a big matrix copy-on-write where torch can, and copy it otherwise."""
    row_stride, column_stride = matrix.stride()
    if (
        CAN_CLONE_LAZILY
        and type(matrix) is Tensor
        and matrix.dtype is torch.float32
        and column_stride == 1
        and matrix.numel() >= _WORTH_SHARING
        # Memory that NumPy can see is not resizable, and may change without torch's knowledge.
        and matrix.untyped_storage().resizable()
    ):
        try:
            twin: Any = lazy_clone(matrix)
            return Kept(twin, twin.const_data_ptr(), 4 * row_stride)
        except RuntimeError:  # torch did not allocate the memory, or shares it with a process.
            pass
    return Kept.of_private(private_floats(matrix))


class Piece(NamedTuple):
    """The gradient of one lookup: its ids and the gradient of its result. Never modified."""

    memory: Tensor  # holds what `rows` and `bounds` point to
    rows: int
    size: int  # the number of ids
    limit: int  # no row reaches it
    bags: int
    values: Kept  # one row per bag
    bounds: int = 0
    length: int = 1
    scales: Tensor | None = None
    mean: bool = False
    factor: float = 1.0
    # If set, `rows` are places among the answers to these, and yet to reach their owners.
    orders: Sequence[Order] | None = None

    @classmethod
    def of_rows(cls, rows: Tensor, values: Tensor, limit: int) -> "Piece":
        """From contiguous int64 rows, and float32 values with one row for each."""
        return cls(rows, rows.data_ptr(), len(rows), limit, len(rows), Kept.of_private(values))

    def row_tensor(self) -> Tensor:
        start = (self.rows - self.memory.data_ptr()) // 8 if self.size else 0
        return self.memory[start : start + self.size]


class Numbers(NamedTuple):
    """The fields of `jobs.Update` that a rule computes with."""

    rate: float
    decay: float = 0.0
    shrink: float = 0.0
    first_beta: float = 0.0
    second_beta: float = 0.0
    epsilon: float = 0.0


class Change(NamedTuple):
    """One table's update."""

    rule: str
    rows: Rows
    pieces: Sequence[Piece]
    seed: int  # of stochastic rounding
    state: Sequence[Tensor]  # the rule's, contiguous and on the device of the rows
    numbers: Numbers


def update(changes: Sequence[Change]) -> None:
    """Carry out the changes, with one launch for all tables that share a kernel."""
    on_host: list[Change] = []
    on_gpus: list[Change] = []
    for change in changes:
        rows = change.rows
        for piece in change.pieces:
            rows.check_holds(piece.limit, piece.values.matrix.shape[1])
        (on_host if rows.on_host else on_gpus).append(change)
    if on_gpus:
        from outsize.tables.step import on_gpu

        on_gpu.update(on_gpus)
    if on_host:
        _update_on_host(on_host)


def _update_on_host(changes: Sequence[Change]) -> None:
    _memory, spaces, parallel = _group([(change.pieces, change.rows.width) for change in changes])
    launches: defaultdict[Kernel, list[Work]] = defaultdict(list)
    for (rule, rows, _, seed, state, numbers), (space, parts) in zip(changes, spaces, strict=True):
        keys = 0 if rows.keys is None else rows.keys.data_ptr()
        first, second = (*map(Tensor.data_ptr, state), 0)[:2] if state else (0, 0)
        job = space, rows.address, keys, seed, first, second, *numbers, *rows.numbering
        launches[rows.kernel(rule)].append((job, parts))  # a `jobs.Update`
    for kernel, work in launches.items():
        launch(kernel, work, parallel=parallel)


def coalesce(pieces: Sequence[Piece], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the distinct rows and their summed gradients, in an order set by the ids alone."""
    if device != HOST:
        from outsize.tables.step import on_gpu

        return on_gpu.coalesce(pieces, width, device)
    memory, [(space, partitions)], parallel = _group([(pieces, width)])
    rows = torch.empty(workspace.count_groups(memory), dtype=torch.int64, device=HOST)
    values = torch.empty(len(rows), width, dtype=torch.float32, device=HOST)
    job = Update(space, values.data_ptr(), rows.data_ptr(), 0)
    launch(Kernel("coalesce", "float32", width), [(job, partitions)], parallel=parallel)
    return rows, values


def _group(
    tables: Sequence[tuple[Sequence[Piece], int]],
) -> tuple[Any, list[tuple[int, int]], bool]:
    """Return the workspaces' memory, each one's address and partitions, and whether it is big."""
    plan = workspace.plan_for(tuple([(width, *map(_SIZE, pieces)) for pieces, width in tables]))
    memory = plan.allocate()
    base, shares = memory.ctypes.data, iter(plan.lookups)
    work: list[Work] = []
    for pieces, _ in tables:
        for ids, rows, _, _, bags, values, bounds, length, scales, mean, factor, _ in pieces:
            if not ids.is_cpu:
                raise moved_error()
            if values.arrival is not None:
                values.arrival.get()
            start, entry, chunk, chunks = next(shares)
            weights = 0 if scales is None else scales.data_ptr()
            job = (  # a `jobs.Scatter`
                base + start, rows, bounds, length, bags, weights, mean, values.address,
                values.row_bytes, factor, entry, chunk,
            )  # fmt: skip
            work.append((job, chunks))
    parallel = plan.entries >= _WORTH_THREADS
    launch(_SCATTER, work, parallel=parallel)
    if work := [(Group(base + start), partitions) for start, partitions in plan.ungrouped]:
        launch(_GROUP, work, parallel=parallel)
    return memory, [(base + start, partitions) for start, partitions in plan.tables], parallel
