"""The arguments of each kernel.

A job is a flat record of 8-byte words. The caller fills a pointer field with an address, or 0 for
none, and keeps that memory alive until the launch returns; the kernel sees a typed pointer.
Matrices are dense and row-major, and are passed as plain addresses.
"""

from typing import Annotated, Any, NamedTuple

Bytes = Annotated[Any, "uint8"]
Int64s = Annotated[Any, "int64"]
Floats = Annotated[Any, "float32"]

LINE_WORDS = 8  # in a cache line

# What `resolve` writes in place of a row. Every other kernel skips negative rows.
PADDING = -1
ABSENT = -2

# The flags that `resolve` returns.
BAD_ID = 1
BAD_OFFSETS = 2
SOME_ABSENT = 4


class Resolve(NamedTuple):
    """Check ids and offsets, and copy them out as int64 rows and bag bounds."""

    ids: int
    id_bytes: int  # 4 or 8 bytes
    id_stride: int  # in bytes
    size: int
    limit: int  # the table's number of rows
    padded: int  # whether `padding` applies
    padding: int
    pairs: Int64s  # for a keyed table, its (key, row + 1) pairs
    capacity: int  # pairs in the index, a power of two
    rows: Int64s
    offsets: int = 0
    offset_bytes: int = 0
    offset_stride: int = 0
    offset_count: int = 0  # `bags`, or one more if the last bag's end is given
    bags: int = 0
    bounds: Int64s = 0


class Insert(NamedTuple):
    """Give each `ABSENT` id (every id, without `rows`) the next free row, in order."""

    ids: Int64s
    size: int
    rows: Int64s
    pairs: Int64s
    capacity: int
    keys: Int64s  # each row's key
    used: Int64s  # one word: the number of rows, read and updated


class Fill(NamedTuple):
    """Set rows to `shift + scale * draw`, where a draw depends on seed, key and column alone."""

    table: int
    first: int
    size: int
    keys: Int64s  # without them, a row's key is its number
    seed: int
    normal: int  # draws are standard normal, or else uniform in [0, 1)
    shift: float
    scale: float


class Pool(NamedTuple):
    """Reduce each bag's rows to one. `weight_gradient` reads `pooled` and writes `weights`."""

    table: int
    rows: Int64s
    bounds: Int64s  # without them, every bag has `length` rows
    length: int
    bags: int
    weights: Floats
    mean: int
    pooled: int
    winners: int  # `pool_max` only: int32, each maximum's place in its bag, or -1


class Scatter(NamedTuple):
    """Deal the ids of one lookup into the partitions of a workspace."""

    space: Int64s
    rows: Int64s
    bounds: Int64s
    length: int
    bags: int
    weights: Floats
    mean: int
    gradients: int  # float32, one row per bag
    row_bytes: int
    factor: float
    first_entry: int
    first_chunk: int


class Group(NamedTuple):
    """Chain the entries of each distinct row, in batch order."""

    space: Int64s


class Update(NamedTuple):
    """Sum each distinct row's gradients and apply a rule. A rule ignores what it does not need."""

    space: Int64s
    table: int
    keys: Int64s
    seed: int  # of stochastic rounding
    first_state: int = 0
    second_state: int = 0
    rate: float = 0.0
    decay: float = 0.0  # adds `decay * row` to the gradient
    shrink: float = 0.0  # takes `shrink * row` off the row
    first_beta: float = 0.0  # the momentum, or Adam's 1 - beta1
    second_beta: float = 0.0  # the momentum if Nesterov's, or Adam's 1 - beta2
    epsilon: float = 0.0


class Hash(NamedTuple):
    """XXH64, with seed 0, of each text."""

    data: Bytes
    offsets: Int64s
    size: int
    hashes: Int64s
