"""The hash index from a keyed table's keys to its rows. Bundles store it: see docs/formats.md.

It is an int64 matrix with a power of two of slots, each a key and its row plus one, or else zeros.
"""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ABSENT, Insert, Place, Resolve
from outsize.kernels.launch import launch
from outsize.segments.records import Ids
from outsize.storage.memory import zeros
from outsize.storage.splitmix import GAMMA, mix

INSERT, PLACE = Kernel("insert"), Kernel("place")
_ERASE, _RESOLVE = Kernel("erase"), Kernel("resolve")
_KEYS_PER_PART = 8192
_SLOTS_AT_ONCE = 1 << 18
_LONGEST_PROBE = 2048  # slots; the chance of a longer one is below 1e-30


def build_index(keys: Tensor, room: int | None = None) -> Tensor:
    """Index `keys`, with space for `room` keys at no more than half full."""
    slots = 2 << max((len(keys) if room is None else room) - 1, 0).bit_length()
    pairs = zeros((slots, 2), torch.int64, "the index of a keyed table")
    used = ctypes.c_int64()
    if len(keys):
        launch(INSERT, [(insertion(keys, 0, pairs, keys.data_ptr(), used), 1)])
    if used.value != len(keys):
        raise ArgumentError(f"{len(keys) - used.value} of the {len(keys)} keys repeat another.")
    return pairs


def as_keys(ids: Tensor) -> Tensor:
    """Contiguous and int64, in any shape."""
    return ids if ids.dtype is torch.int64 and ids.is_contiguous() else ids.long().contiguous()


def count_absent(places: Tensor) -> int:
    return int(np.count_nonzero(places.numpy() == ABSENT))


def insertion(ids: Tensor, places: int, pairs: Tensor, keys: int, used: ctypes.c_int64) -> Insert:
    """The job that appends the `ids` whose places are `ABSENT` to the first `used` keys.

    `keys` and `places` are addresses. Without `places`, all the ids are taken.
    """
    index = pairs.data_ptr(), pairs.shape[0]
    return Insert(ids.data_ptr(), ids.numel(), places, *index, keys, ctypes.addressof(used))


def move_keys(pairs: Tensor, keys: Ids, rows: Ids) -> None:
    """Lead these keys to these rows. There must be room for any that are new."""
    job = Place(keys.ctypes.data, len(keys), rows.ctypes.data, pairs.data_ptr(), len(pairs))
    launch(PLACE, [(job, min(len(keys), 1))])


def erase_keys(pairs: Tensor, keys: Ids) -> None:
    launch(_ERASE, [(Place(keys.ctypes.data, len(keys), 0, pairs.data_ptr(), len(pairs)), 1)])


def find_keys(pairs: Tensor, keys: Ids, rows: int) -> Ids:
    """The row of each key, or `ABSENT` if it has none below `rows`."""
    keys, places = np.ascontiguousarray(keys), np.empty(len(keys), np.int64)
    index = pairs.data_ptr(), len(pairs)
    job = Resolve(keys.ctypes.data, 8, 8, len(keys), rows, False, 0, *index, places.ctypes.data)
    launch(_RESOLVE, [(job, len(keys) // _KEYS_PER_PART + 1)])
    return places


def entries_of(pairs: Tensor) -> Iterator[tuple[Ids, Ids]]:
    """All its keys and their rows, in chunks."""
    for start in range(0, len(pairs), _SLOTS_AT_ONCE):
        slots = pairs.numpy()[start : start + _SLOTS_AT_ONCE]
        used = slots[slots[:, 1] > 0]
        yield used[:, 0], used[:, 1] - 1


def keys_of(pairs: Tensor) -> Tensor:
    """All its keys, in the order of their rows."""
    keys = np.empty(np.count_nonzero(pairs.numpy()[:, 1]), np.int64)
    for some, rows in entries_of(pairs):
        keys[rows] = some
    return torch.from_numpy(keys)


def keys_at(pairs: Tensor, rows: Ids) -> Ids:
    """The keys of these rows, in no order."""
    return np.concatenate([keys[np.isin(found, rows)] for keys, found in entries_of(pairs)])


def probed_slots(keys: Tensor, slots: int) -> Ids:
    """The first and last slot of an index that the search for each key can reach."""
    homes = mix(keys.numpy().astype(np.uint64).reshape(-1, 1) + np.uint64(GAMMA)).view(np.int64)
    found: Ids = (homes + np.array([0, _LONGEST_PROBE])) & (slots - 1)
    # The header pushes the last slots into a block of their own, which a search may pass through.
    return np.append(found, slots - 1)
