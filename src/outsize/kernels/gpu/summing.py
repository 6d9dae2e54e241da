"""Sum each row's gradients, in an order that the ids alone decide.

A table's sorted entries are cut into chunks, one for each program. A row belongs to the chunk that
holds its first entry. Where it runs on into later chunks, `sum_carries` has summed its entries in
each of those, all at once, so a row that fills a batch costs its owner one step for `CHUNK**2` ids.
Jobs start with a `Span` and the number of their first chunk.
"""

import triton.language as tl

from outsize.kernels.gpu.launching import fields, find_job, jit

CHUNK = 32
SPAN_WORDS = 5
_FIRST_ENTRY, _ENTRIES, _FIRST_KEY, _LIMIT, _FIRST_CHUNK = fields(SPAN_WORDS)
_CHUNK = tl.constexpr(CHUNK)


@jit
def _rows_at(job: tl.tensor, keys: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The rows of a table's sorted entries: -1 for a skipped id, and beyond either end."""
    exists = (places >= 0) & (places < tl.load(job + _ENTRIES))
    key = tl.load(keys + tl.load(job + _FIRST_ENTRY) + places, exists, other=0)
    rows = key.to(tl.int64) - tl.load(job + _FIRST_KEY)
    return tl.where(exists & (rows < tl.load(job + _LIMIT)), rows, -1)


@jit
def _gradients(
    sources: tl.tensor, columns: tl.tensor, mask: tl.tensor, aligned: tl.constexpr
) -> tl.tensor:
    starts = tl.multiple_of(sources.to(tl.pointer_type(tl.float32)), aligned)
    return tl.load(starts[:, None] + columns, mask, other=0.0)


@jit
def sum_carries(
    block: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_scales: tl.tensor,
    carries: tl.tensor,
    width: tl.constexpr,
    aligned: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """Put a chunk's sources and scales in order, and sum those of a row from an earlier chunk."""
    job, chunk = find_job(block)
    places = chunk * _CHUNK + tl.arange(0, _CHUNK)
    exists = places < tl.load(job + _ENTRIES)
    entries = tl.load(job + _FIRST_ENTRY) + places
    origins = tl.load(order + entries, exists, other=0)
    source = tl.load(sources + origins)
    scale = tl.load(scales + origins)
    tl.store(sorted_sources + entries, source, exists)
    tl.store(sorted_scales + entries, scale, exists)

    row = _rows_at(job, keys, chunk * _CHUNK - 1)
    if (row >= 0) & (row == _rows_at(job, keys, chunk * _CHUNK)):
        carried = (_rows_at(job, keys, places) == row)[:, None]
        carry = carries + (tl.load(job + _FIRST_CHUNK) + chunk) * width
        for first in range(0, width, wide):
            columns = first + tl.arange(0, wide)
            mask = carried & (columns[None, :] < width)
            terms = scale[:, None] * _gradients(source, columns[None, :], mask, aligned)
            tl.store(carry + columns, tl.sum(tl.where(carried, terms, 0.0), 0), columns < width)


@jit
def owned_rows(job: tl.tensor, chunk: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each entry's row, and its entries in the chunk: 0 but at the row's very first."""
    places = chunk * _CHUNK + tl.arange(0, _CHUNK)
    rows = _rows_at(job, keys, places)
    is_first = (rows >= 0) & (rows != _rows_at(job, keys, places - 1))
    return rows, tl.where(is_first, tl.sum((rows[:, None] == rows[None, :]).to(tl.int32), 1), 0)


@jit
def summed(
    job: tl.tensor,
    chunk: tl.tensor,
    scratch: tl.tuple,
    rows: tl.tensor,
    counts: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    aligned: tl.constexpr,
) -> tl.tensor:
    """Return some columns of the gradients of the `owned_rows`."""
    keys, sources, scales, carries = scratch
    lanes = tl.arange(0, _CHUNK)
    entries = tl.load(job + _FIRST_ENTRY) + chunk * _CHUNK + lanes
    inside = columns < width
    # Adding to -0.0 changes no value, not even a zero's sign.
    total = tl.full((_CHUNK, columns.shape[1]), 0x80000000, tl.uint32).to(tl.float32, bitcast=True)
    for done in range(tl.max(counts)):
        live = counts > done
        source = tl.load(sources + entries + done, live, other=0)
        scale = tl.load(scales + entries + done, live, other=0.0)
        gradient = _gradients(source, columns, live[:, None] & inside, aligned)
        total = tl.where(live[:, None], tl.fma(scale[:, None], gradient, total), total)

    last = _rows_at(job, keys, chunk * _CHUNK + _CHUNK - 1)
    if (last >= 0) & (last == _rows_at(job, keys, (chunk + 1) * _CHUNK)):
        end = chunk + 1 + _CHUNK
        while last == _rows_at(job, keys, end * _CHUNK):
            end += _CHUNK
        carried = tl.full(total.shape, 0, tl.float32)
        for later in range(chunk + 1, end, _CHUNK):
            chunks = later + lanes[:, None].to(tl.int64)
            mask = (_rows_at(job, keys, chunks * _CHUNK) == last) & inside
            places = (tl.load(job + _FIRST_CHUNK) + chunks) * width + columns
            carried += tl.load(carries + places, mask, other=0.0)
        total = tl.where(rows[:, None] == last, total + tl.sum(carried, 0)[None, :], total)
    return total
