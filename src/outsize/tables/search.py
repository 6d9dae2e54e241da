"""`Table.search`, and `outsize::search`, the operator that stands for it in an exported graph."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from outsize.cluster.collectives import all_to_all, sharing_faults, to_all
from outsize.devices.choice import HOST
from outsize.errors import ArgumentError
from outsize.kernels.jobs import SEARCH_TILE, Search
from outsize.kernels.launch import launch
from outsize.kernels.target import host
from outsize.tables.index import keys_of
from outsize.tables.parameter import store_of
from outsize.tables.rows import Chunk, Rows, address, checked_rows, readable
from outsize.tables.sharded.lookup import round_name
from outsize.tables.stores.read_only import source_of, verifier_of

Best = tuple[Tensor, Tensor]
"""The scores and the ids of each query's rows, best first."""

_NO_ID = 2**63 - 1
_MOST_QUERIES = 2048  # in one pass over the rows, so that they stay in the cache
_MOST_CANDIDATES = 1 << 22  # held at once
_WORTH_THREADS = 1 << 18  # multiplications
_KEYS = "_outsize_keys"  # the attribute of a bundle's index that keeps its keys


def check(label: str, width: int, queries: object, k: object) -> None:
    if not isinstance(queries, Tensor) or not queries.is_floating_point():
        raise ArgumentError(f"{label}: queries must be a floating-point tensor, not {queries!r}.")
    if not queries.dim() or queries.shape[-1] != width:
        raise ArgumentError(
            f"{label}: a query must have {width} numbers, as its rows do, but queries have shape "
            f"{tuple(queries.shape)}."
        )
    if type(k) is not int or k < 1:
        raise ArgumentError(f"{label}: k must be a whole number of at least 1, not {k!r}.")


def search(label: str, weight: Tensor, queries: Tensor, k: int, padding: int | None) -> Best:
    """Among workers, each gives its own queries to a sharded table."""
    store = store_of(weight)
    if not store.is_spread:
        own = _flat(label, queries)
        return _shaped(label, _best(label, store.scan, own, k, padding), queries)
    what = f"search() for the best {k} in {round_name(label, weight)}"
    with sharing_faults(what):
        own = _flat(label, queries)
    [asked] = all_to_all([to_all(own)], what)
    with sharing_faults(answer := f"the answer to {what}"):
        found = _best(label, store.scan, torch.cat(tuple(asked)), k, padding)
    scores, ids = all_to_all([part.split([len(each) for each in asked]) for part in found], answer)
    best = _merged(torch.cat(tuple(scores), 1), torch.cat(tuple(ids), 1), k)
    return _shaped(label, best, queries)


def search_saved(
    weight: Tensor, pairs: Tensor | None, queries: Tensor, k: int, padding: int | None, label: str
) -> tuple[Tensor, Tensor]:
    """What the operator does. Bundles store that by name, so this signature is a file format."""
    source, own = source_of(weight), _flat(label, queries)
    scan = source.scan if source else lambda: _scan_mapped(weight, pairs)
    return _shaped(label, _best(label, scan, own, k, padding), queries)


search_operator = torch.library.custom_op("outsize::search", search_saved, mutates_args=())


@search_operator.register_fake
def _shapes(weight: Tensor, pairs: Tensor | None, queries: Tensor, k: int, *_: object) -> Best:
    shape = (*queries.shape[:-1], k)
    return queries.new_empty(shape, dtype=torch.float32), queries.new_empty(
        shape, dtype=torch.int64
    )


def _scan_mapped(weight: Tensor, pairs: Tensor | None) -> Iterator[Chunk]:
    for verify in filter(None, map(verifier_of, (weight, pairs))):
        verify(None)
    if pairs is not None and not hasattr(pairs, _KEYS):
        setattr(pairs, _KEYS, keys_of(pairs))
    yield Chunk(Rows(checked_rows(weight).matrix, None, getattr(pairs, _KEYS, None)))


def _flat(label: str, queries: Tensor) -> Tensor:
    flat = readable(queries).detach().to(HOST, torch.float32).reshape(-1, queries.shape[-1])
    if not flat.isfinite().all():
        raise ArgumentError(f"{label}: a query holds NaN or infinity, so no row is nearest to it.")
    return flat


def _shaped(label: str, best: Best, queries: Tensor) -> Best:
    scores, ids = best
    k = scores.shape[1]
    if len(ids) and (lacking := int(((ids[0] == _NO_ID) & scores[0].isneginf()).sum())):
        raise ArgumentError(f"{label}: k is {k}, but it has only {k - lacking} rows to search.")
    shape = (*queries.shape[:-1], k)
    return scores.reshape(shape).to(queries.device), ids.reshape(shape).to(queries.device)


def _best(
    label: str, scan: Callable[[], Iterable[Chunk]], queries: Tensor, k: int, padding: int | None
) -> Best:
    if k > _MOST_CANDIDATES:
        raise ArgumentError(f"{label}: k is {k}, but can be at most {_MOST_CANDIDATES:,}.")
    parts = torch.get_num_threads()
    step = max(min(_MOST_QUERIES, _MOST_CANDIDATES // (parts * k)), 1)
    found = [_one_pass(scan(), some, k, padding, parts) for some in queries.split(step)]
    return torch.cat([scores for scores, _ in found]), torch.cat([ids for _, ids in found])


def _one_pass(
    chunks: Iterable[Chunk], queries: Tensor, k: int, padding: int | None, parts: int
) -> Best:
    """Each part keeps its own best, from one chunk to the next."""
    (count, width), lanes = queries.shape, 2 * host().lanes
    groups = -(-count // lanes)
    across = queries.new_zeros(groups * lanes, width)
    across[:count] = queries
    across = across.view(groups, lanes, width).transpose(1, 2).contiguous()
    floors = queries.new_full((parts, groups * lanes), math.inf)
    floors[:, :count] = -math.inf
    scores = queries.new_full((parts, count, k), -math.inf)
    ids = torch.full_like(scores, _NO_ID, dtype=torch.int64)
    scratch = queries.new_zeros(parts, SEARCH_TILE, width + lanes)
    for rows, skipped in _on_host(chunks) if count else ():
        job = Search(
            rows.address,
            rows.count,
            address(rows.keys),
            *rows.numbering,
            address(skipped),
            padding is not None,
            padding or 0,
            across.data_ptr(),
            count,
            groups,
            k,
            *map(address, (floors, scores, ids, scratch)),
        )
        is_large = rows.count * width * groups * lanes > _WORTH_THREADS
        launch(rows.kernel("search"), [(job, parts if is_large else 1)])
    return _merged(scores.transpose(0, 1).flatten(1), ids.transpose(0, 1).flatten(1), k)


def _on_host(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        if (rows := chunk.rows).on_host:
            yield chunk
            continue
        for start in range(0, rows.count, step := max((1 << 22) // rows.width, 1)):
            some = rows.matrix.detach()[start : start + step].to(HOST)
            yield Chunk(Rows(some, numbering=(start, 1)))


def _merged(scores: Tensor, ids: Tensor, k: int) -> Best:
    """Of equal scores, the smaller id comes first."""
    ids, order = ids.sort(dim=1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], ids.gather(1, order[:, :k])
