"""The arguments of each kernel.

A job is a flat record of 8-byte words. The caller fills a pointer field with an address, or 0 for
none, and keeps that memory alive until the launch returns; the kernel sees a typed pointer.
Matrices are dense and row-major, and are passed as plain addresses. A field may be a record itself.
"""

import enum
from typing import Annotated, Any, NamedTuple

Bytes = Annotated[Any, "uint8"]
Int32s = Annotated[Any, "int32"]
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


def word_types(record: Any) -> list[Any]:
    """List the annotation of each word of a kind of record."""
    fields = record.__annotations__.values()
    return [kind for f in fields for kind in (word_types(f) if hasattr(f, "_fields") else [f])]


def words(job: tuple[Any, ...]) -> tuple[Any, ...]:
    """Spread out the records that a job holds."""
    return tuple([word for f in job for word in (f if isinstance(f, tuple) else (f,))])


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


class Admit(NamedTuple):
    """Count each `ABSENT` id among those that wait, and make `PADDING` of it unless it is due.

    In place of flags, it returns how many ids are due.
    """

    ids: Int64s
    size: int
    rows: Int64s
    pairs: Int64s  # as in `Insert`, of the keys that wait
    capacity: int
    keys: Int64s
    used: Int64s
    counts: Int64s  # of each of those
    seen: Int64s  # when each was last counted
    now: int
    sightings: Int64s  # how much each id counts
    each: int  # how much, without `sightings`
    enough: int


class Stamp(NamedTuple):
    """Note when some rows were used."""

    rows: Int64s
    size: int
    steps: Int32s  # one for each row of the table
    now: int


class Move(NamedTuple):
    """Copy rows within a matrix. No target is also a source."""

    data: Bytes
    row_bytes: int
    sources: Int64s
    targets: Int64s
    size: int


KEY_SCRAMBLER = 0xD6E8FEB86659FD93 - 2**64  # decides which worker holds a key


class Route(NamedTuple):
    """List the distinct ids by owner, and for one owner in order of first appearance."""

    ids: Int64s
    size: int
    limit: int  # the whole table's number of rows, or -1 if it is keyed
    workers: int
    slots: Int64s  # each id's place in `distinct`
    distinct: Int64s
    ends: Int64s  # where each worker's ids end in `distinct`
    scratch: Int64s  # `2 * size + capacity` words
    capacity: int  # a power of two above `size`


SUMMED = 8  # what `order` returns if it has asked for sums
UNTOUCHED = 1  # what `spread` returns if a row has no gradient


class Order(NamedTuple):
    """Check a lookup, and write what it asks of each owner: rows or sums, whichever is smaller.

    An order is its ids, and for sums then the bounds of its bags and any weights.
    """

    ids: int  # up to `bags`, as in `Resolve`
    id_bytes: int
    id_stride: int
    size: int
    offsets: int
    offset_bytes: int
    offset_stride: int
    offset_count: int
    bags: int
    length: int  # of every bag, or -1 if there are offsets
    weights: Floats
    limit: int  # as in `Route`
    padded: int
    padding: int
    workers: int
    shift: int  # by which an id becomes its owner's number for it; -1 divides by `workers`
    may_sum: int
    width: int
    item_bytes: int
    slots: Int64s  # the rows of all the answers that each bag is to pool
    bounds: Int64s  # of the bags in `slots`
    shares: Floats  # if given, each sum's weight in its bag's mean
    heads: Int64s  # each order's numbers of ids, of sums and of words
    orders: Int64s
    scratch: Int64s  # `7 * size + 5 * workers + 2` words


class Spread(NamedTuple):
    """Sum a lookup's gradient for each row that answered it, where its owner's message is."""

    rows: Int64s  # up to `factor`, as in `Scatter`
    bounds: Int64s
    length: int
    bags: int
    weights: Floats
    mean: int
    gradients: int
    row_bytes: int
    factor: float
    size: int  # the number of rows
    workers: int
    targets: Int64s  # the address and the number of each worker's rows
    places: Int64s  # written: each row's address, plus 1 if it has no gradient


class Fill(NamedTuple):
    """Set rows to `shift + scale * draw`, where a draw depends on seed, key and column alone."""

    table: int
    first: int
    size: int
    keys: Int64s  # without them, a row's key is `first_key + key_step * row`
    seed: int
    normal: int  # draws are standard normal, or else uniform in [0, 1)
    shift: float
    scale: float
    first_key: int = 0
    key_step: int = 1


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


SEARCH_TILE = 48  # rows


class Search(NamedTuple):
    """Keep each query's `k` best rows, in one heap for each part, whose root is the worst."""

    table: int
    size: int
    keys: Int64s
    first_key: int  # as in `Fill`
    key_step: int
    skipped: Bytes  # if given, true for each row that is not to be found
    padded: int  # whether the key `padding` is skipped too
    padding: int
    queries: int  # float32, as groups × columns × two registers' lanes
    asked: int  # the number of queries
    groups: int
    k: int
    floors: Floats  # parts × groups × lanes: the score of each root, or infinity for no query
    scores: Floats  # parts × asked × k
    ids: Int64s
    scratch: int  # float32, as parts × `SEARCH_TILE` × (columns + lanes)


class Step(enum.IntEnum):
    """What a step of a tape does, with the words that follow its first five.

    Those are its kind, its number of results, the addresses of their slots and of its terms, both
    int32, and the number of terms for each result. A negative slot `s` is constant `-1 - s`.
    """

    LOAD = 0  # The terms are columns of an array. Its number, and its row's length.
    SAVE = 1  # The terms make the rows of an array. Its number.
    ADD = 2
    SUB = 3
    MUL = 4
    DIV = 5
    CHOOSE = 6  # The third term if the first is less than the second, and else the fourth.
    CALL = 7  # The address of a C function of a float.
    DOT = 8  # The sum of the products of pairs of terms.
    # All results share the terms. A matrix, its strides by result and by term, and whether the
    # terms may go across the lanes, for which the last slots are spare, one for each.
    DENSE = 9
    # The terms are columns of an array of ids. Its number, that of its offsets or -1, the table's
    # parts and their number, whether it is a mean, whether there is a padding id, and that id.
    POOL = 10


STEP_WORDS = 12
# A matrix of a table, newest first: its index and that's capacity, or zeros; its number of rows,
# address and bytes in a row; and for it and then its index, the address of the flags of the blocks
# that are yet to be verified, or 0, and where in the file it starts; and the bytes in a number.
PART_WORDS = 10


class Tape(NamedTuple):
    """Run the steps for each row. The flag 1 means that the results are not to be used."""

    steps: Int64s
    length: int
    constants: Floats
    slots: int
    space: int  # float32, as parts × slots × lanes
    arrays: Int64s  # for each input and output: its address, and the length of its last axis
    rows: int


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
    first_key: int = 0  # as in `Fill`
    key_step: int = 1


class Hash(NamedTuple):
    """XXH64, with seed 0, of each text. The flag 1 means that some text is `odd`."""

    data: Bytes
    offsets: Int64s
    size: int
    hashes: Int64s
    gap: int  # bytes at the end of each text that are no part of it
    odd: Bytes  # set for every text that may have another canonical spelling, and for few others


class Split(NamedTuple):
    """Find the cells of `rows` lines. The flag 1 means that some line has not `width` of them."""

    data: Bytes  # followed by 128 zeros
    size: int
    delimiter: int
    rows: int
    width: int
    bounds: Int32s  # where each cell starts, and where it stops


class ReadCells(NamedTuple):
    """Read some columns of what `Split` has found. The flag 1 means that some cell is `odd`.

    `cell_keys` and `cell_numbers` write [rows, size]. `cell_widths` has 64 words for each column.
    For a whole number of `w` digits, or `d` without leading zeros, it sets bit `w` of word `d`.
    For a cell that it cannot judge, it sets a bit of word 0.
    """

    data: Bytes
    bounds: Int32s
    rows: int
    width: int
    columns: Int64s
    size: int  # of `columns`
    out: int
    odd: Bytes  # [rows, size], zero at first; set for the cells whose result is not to be used


class Distinct(NamedTuple):
    """Find the distinct keys of each column, in order of arrival. A part is a column."""

    keys: Int64s  # [rows, columns]
    rows: int
    columns: int
    bits: int  # `2**bits` exceeds `rows`
    slots: Int32s  # scratch: [columns, 2**bits]
    places: Int32s  # [columns, rows]: of each key, among its column's `found`
    found: Int64s  # [columns, rows], filled as far as `sizes` says
    times: Floats  # how often each of `found` occurs
    sizes: Int64s


class Fields(NamedTuple):
    """Give each cell its row of `values`, or sum those of each row's cells.

    For the gradient, `pooled` is read and `values` is written, and a part is a column.
    """

    values: int
    places: Int32s  # from `Distinct`
    starts: Int64s  # of each column in `values`, and the end of the last
    rows: int
    columns: int
    pooled: int
    summed: int


class Pairs(NamedTuple):
    """The dot product of every two of each row's vectors. For the gradient, `products` is read."""

    vectors: int
    rows: int
    size: int  # vectors in a row
    products: Floats
    gradient: int = 0


CURVE_BLOCK = 64  # rows


class Curves(NamedTuple):
    """For each row, the sum over all bins of how far its number fills the bin, times a weight.

    For the gradient, `sums` is read and `weights` is written, and a part is a column.
    """

    numbers: int  # [columns, blocks, CURVE_BLOCK]
    columns: int
    blocks: int
    bins: int
    starts: Floats  # These four are [columns, bins].
    slopes: Floats
    means: Floats
    weights: Floats
    sums: int


CHANNEL_BYTES = 48


class View(NamedTuple):
    """A float32 array of five axes, as a table with an entry for each sample and channel.

    An entry is the channel's address and its three strides in bytes, as int64, and then four
    float32 that *activate* it as it is read: `x * scale + shift` is raised to `floor`, and
    multiplied by `slope` if it is negative.
    """

    table: int = 0  # 0 for no array
    sample: int = 0  # bytes from one sample's entries to the next's
    depth: int = 0
    height: int = 0
    width: int = 0


class Bricks(NamedTuple):
    """The positions of a convolution's results, cut into bricks."""

    total: int  # over all samples and groups
    groups: int
    depth: int  # the size of the whole
    height: int
    width: int
    planes: int  # the size of a brick
    rows: int
    columns: int
    deep: int  # the number of bricks along each axis
    down: int
    across: int


class Window(NamedTuple):
    """What a plane of a brick reads, and how that is laid out in a ring of staged planes.

    Position `p` reads from `start + step * p` on. A staged plane has one layer per channel for each
    remainder, or phase, of the rows and columns by their steps.
    """

    channels: int  # in a group
    start_z: int
    start_y: int
    start_x: int
    step_z: int
    step_y: int
    step_x: int
    planes: int
    phases_y: int
    phases_x: int
    halo: int  # the rows that a layer has beyond the brick's
    columns: int  # that a staged row needs
    pitch: int  # floats from one to the next
    layer_bytes: int
    plane_bytes: int


class Convolve(NamedTuple):
    """`out[spread * p + remainder] = bias + add + sum(weight * source[tap of p])`, by phase."""

    source: View
    out: View
    add: View
    weights: int  # by group, phase, block of channels, tap, row of its reach, and channel
    bias: Floats
    scratch: int  # one area per part; each starts with the ring
    cursor: Int64s  # one word, at first 0
    bricks: Bricks
    window: Window
    channels: int  # of results, in a group
    taps: Int64s  # (plane of the window, offset in bytes within it) pairs
    tap_count: int
    phases: int  # int64: each one's first tap, in the order of their remainders, and `tap_count`
    spread_z: int
    spread_y: int
    spread_x: int
    block: int  # its number in `blocks_for`, and then its shape
    block_channels: int
    block_vectors: int
    block_reach: int
    run: int  # taps that are summed in one go
    sheet_bytes: int  # one channel's staged results
    table_at: int  # offsets within an area
    results_at: int
    scratch_bytes: int


class Correlate(NamedTuple):
    """Add `sum(grad[p] * source[tap of p])` to the totals of each share of the bricks."""

    source: View
    grad: View
    totals: int  # float64, by share, group, left and tap
    scratch: int
    cursor: Int64s
    bricks: Bricks
    window: Window
    shares: int
    channels: int  # of `grad`, in a group
    taps: Int64s
    tap_count: int
    lefts: Int64s  # (offset of a staged channel of `grad`, bytes by which it lags) pairs
    left_count: int
    margin: int  # rows of zeros above and below a staged channel, as many as the longest lag
    grid: int  # its number in `grids_for`, and then its shape, which divides both counts
    grid_lefts: int
    grid_rights: int
    sheet_bytes: int
    table_at: int
    results_at: int
    sums_at: int
    sheets_at: int
    scratch_bytes: int


class Pack(NamedTuple):
    """Copy weights into the order: group, run of taps, point, block, tap, channel of the block."""

    weights: int
    packed: int
    rows: Int64s  # the offset of each output channel, by group, block and channel of the block
    groups: int
    blocks: int
    block_channels: int
    taps: Int64s  # the offset of each tap from there
    bounds: Int64s  # each run's first tap, and then their number
    runs: int
    points: int = 1
    terms: int = 0  # If not 0, each point is a weighted sum of this many weights,
    places: Int64s = 0  # which lie at these offsets from the tap,
    factors: Floats = 0  # with these factors, by point and term.
    scratch: int = 0  # one area per part
    scratch_bytes: int = 0


class Winograd(NamedTuple):
    """As `Convolve`, for dense filters of 3 rows and 3 columns. It flags a result not finite.

    A tile is 4 rows of results in 1, 2 or 4 planes. The tiles, each 2 columns wider than the
    results, are laid end to end in a line, and that is cut into strips that overlap by 2.

    `winograd_gradient` reads the gradient of the results from `out`, and adds to `weights`: float32
    by turn, output, input and tap. Its `bias` is the matrix from taps to points, and its sums are
    the transformed gradient.
    """

    source: View
    out: View
    add: View
    weights: int  # packed with a group for each share, and a run for each chunk
    bias: Floats
    scratch: int
    cursor: Int64s
    inputs: int
    outputs: int
    chunk: int  # input channels that are transformed at a time
    share: int  # output channels that are summed at a time
    form: int  # its number in `FORMS`, and then the planes of a tile's results and of its input
    planes: int
    reach: int
    start_z: int  # of the input that the first result reads
    start_y: int
    start_x: int
    deep: int  # the number of tiles along each axis
    down: int
    line: int  # columns, over all samples
    strip: int  # columns
    strips: int
    turn: int  # strips that a thread claims at a time
    spare_bytes: int  # from one point to the next: halfway through a transform,
    source_bytes: int  # in the transformed input,
    sum_bytes: int  # and in the sums
    source_at: int  # offsets within an area
    sums_at: int
    pieces_at: int
    scratch_bytes: int
    products_at: int = 0  # `winograd_gradient` only


class Moments(NamedTuple):
    """Sum each plane's deviations from its channel's first value, and their squares."""

    source: View
    channels: int  # over all samples
    sums: int  # float64, by channel, plane and power


class Deactivate(NamedTuple):
    """Pull a gradient through a `View`'s activation. Sum those of its scale, shift and slope."""

    source: View
    grad: View
    out: View  # may be `grad`
    samples: int
    channels: int
    sums: int  # float64, by sample, channel, plane and factor


class Transfer(NamedTuple):
    """Read or write equal runs of a file. It flags that one was not moved whole."""

    function: int  # the C library's `pread` or `pwrite`
    descriptor: int
    starts: Int64s  # in bytes
    runs: int
    length: int
    data: int


class Fingerprint(NamedTuple):
    """Add to each row's sum the scrambled 8-byte words of one of its columns."""

    data: int
    stride: int  # in bytes
    size: int  # of one row's column, in bytes
    rows: int
    picks: Int64s  # without them, the first `rows` rows
    first_word: int  # how many words the earlier columns had
    sums: Int64s


class ReadPieces(NamedTuple):
    """Read equal pieces of a file in two passes. Either flags that some are still unread.

    The first takes what the page cache has, and announces the rest. The second waits for those.
    """

    waits: int  # whether this is the second pass
    pread: int  # These three are the C library's. The other two may be 0.
    preadv2: int
    posix_fadvise: int
    descriptor: int
    places: Int64s  # the ascending numbers of the pieces
    pieces: int
    size: int  # of a piece, in bytes
    ahead: int  # the fewest bytes to announce at a time
    out: int
    unread: Int64s  # an `iovec` for each piece, zero at first


class Place(NamedTuple):
    """Enter ids into an index, each with the row that it is given."""

    ids: Int64s
    size: int
    rows: Int64s
    pairs: Int64s
    capacity: int
