"""Big tensors in anonymous memory: on huge pages, free until touched, and able to grow."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from outsize.errors import OutOfMemoryError
from outsize.units import format_size

_HUGE_PAGE = 2 << 20
_WORTH_CHECKING = 16 << 20
_WORTH_RELEASING = 16 << 20
_MAPPED: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("float32", "int64", "int32")}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAP_FLAGS = mmap.MAP_PRIVATE
_CGROUP_FILES = {  # by controller: the folder, the limit, the usage, and reclaimable statistics
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_bytes(root: Path = Path("/")) -> int | None:
    """What this process can still take, within its container's limit. None if unknown."""
    try:
        system = _read_numbers(root / "proc/meminfo")
        free = 1024 * (system["MemAvailable:"] + system["SwapFree:"])
    except (OSError, KeyError):
        return None
    return min([free, *_cgroup_room(root)])


def _read_numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _cgroup_room(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, reclaimable = _CGROUP_FILES[controller]
        own = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # No limit reads as "max".
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                statistics = _read_numbers(folder / "memory.stat")
                yield room + sum(statistics[kind] for kind in reclaimable)


def require(nbytes: int, purpose: str) -> None:
    """Refuse now what Linux would grant, and later kill the process for touching."""
    if nbytes >= _WORTH_CHECKING and (free := available_bytes()) is not None and nbytes > free:
        raise OutOfMemoryError(
            f"{purpose} needs {format_size(nbytes)} of memory, but {format_size(max(free, 0))} is "
            "available. Use fewer or narrower rows, a 16-bit dtype, or a leaner optimizer."
        )


def zeros(
    shape: tuple[int, ...], dtype: torch.dtype, purpose: str, *, inherited: bool = False
) -> torch.Tensor:
    """Set `inherited` for what a user may put in a dataset: `release_inherited` then spares it."""
    memory = GrowingTensor(shape, dtype, purpose, grows=False)
    if inherited:
        _MAPPED.discard(memory._pages)
    return memory.tensor


def release_inherited() -> None:
    """In a forked child that needs none of them, let go of the parent's big tensors.

    While a child holds on to a page, the parent's first write to it makes a second copy. Touching
    one of these tensors afterwards is a segmentation fault, never a wrong value.
    """
    libc = ctypes.CDLL(None)
    for pages in _MAPPED:
        if len(pages) >= _WORTH_RELEASING:
            address = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
            if not libc.mprotect(address, ctypes.c_size_t(len(pages)), 0):  # PROT_NONE
                pages.madvise(mmap.MADV_DONTNEED)


class GrowingTensor:
    """A tensor of zeros whose first dimension can change, without a copy where possible.

    `resize` moves the pages by remapping them. Python refuses that while any view of them is
    alive, so no tensor ever dangles: the rows are then copied, and the old view keeps the old ones.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, purpose: str, *, grows: bool = True
    ) -> None:
        """With `grows=False` no huge page is wasted on the last rows, but growth is a copy."""
        self._row_shape, self._dtype, self._purpose = shape[1:], dtype, purpose
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        nbytes = shape[0] * self._row_bytes
        require(nbytes, purpose)
        self._pages = self._map(nbytes)
        _prefer_huge_pages(self._pages, len(self._pages) if grows else nbytes)
        self._checked = len(self._pages)
        self.tensor = self._view(shape[0])

    @property
    def address(self) -> int:
        """Of the first row, even if there is none yet. It holds until the memory next grows."""
        return ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    def reserve(self, rows: int) -> None:
        """Make room for so many, after which a `resize` up to that cannot fail."""
        kept, needed = self.tensor.shape[0], rows * self._row_bytes
        if needed > self._checked:
            checked = needed + min(needed // 8, 4 * _WORTH_CHECKING)
            require(checked - kept * self._row_bytes, f"growing {self._purpose}")
            self._checked = checked
        if needed > len(self._pages):
            del self.tensor
            try:
                self._enlarge(max(needed, len(self._pages) * 3 // 2), kept * self._row_bytes)
            finally:
                self.tensor = self._view(kept)

    def resize(self, rows: int) -> None:
        """Keep the rows that remain; new rows are zero, unless they were written by `address`."""
        if rows < self.tensor.shape[0]:
            self.tensor[rows:] = 0
        self.reserve(rows)
        self.tensor = self._view(rows)

    def _enlarge(self, nbytes: int, used: int) -> None:
        try:
            self._pages.resize(_whole_pages(nbytes))
            _prefer_huge_pages(self._pages, len(self._pages))
        except (BufferError, OSError):  # A view is alive, or mremap was refused.
            require(used, f"growing {self._purpose}")
            pages = self._map(nbytes)
            _prefer_huge_pages(pages, len(pages))
            pages[:used] = memoryview(self._pages)[:used]
            self._pages = pages

    def _map(self, nbytes: int) -> mmap.mmap:
        try:
            pages = mmap.mmap(-1, _whole_pages(nbytes), flags=_MAP_FLAGS)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(
                f"{self._purpose} needs {format_size(nbytes)}, which the system refused: {error}."
            ) from error
        _MAPPED.add(pages)
        return pages

    def _view(self, rows: int) -> torch.Tensor:
        if not rows:
            return torch.empty((0, *self._row_shape), dtype=self._dtype, device="cpu")
        # Unlike torch.frombuffer, NumPy holds the export that stops the pages from moving.
        if (
            kind := _NUMPY_DTYPES.get(self._dtype)
        ) is not None and not torch.is_inference_mode_enabled():
            raw = np.frombuffer(self._pages, kind, rows * self._row_bytes // kind.itemsize)
            return torch.from_numpy(raw.reshape(rows, *self._row_shape))
        raw = np.frombuffer(self._pages, np.uint8, rows * self._row_bytes)
        with torch.inference_mode(False):  # Rows outlive the mode that they were made in.
            storage = torch.from_numpy(raw).untyped_storage()
            flat = torch.empty(0, dtype=self._dtype, device="cpu").set_(storage)
            return flat.resize_(rows, *self._row_shape)


def _whole_pages(nbytes: int) -> int:
    """Round up; Linux aligns a mapping for huge pages only if its size is a multiple of theirs."""
    page = _HUGE_PAGE if nbytes >= _HUGE_PAGE else mmap.PAGESIZE
    return max(-(-nbytes // page), 1) * page


def _prefer_huge_pages(pages: mmap.mmap, nbytes: int) -> None:
    """Random rows of a big table miss the TLB on every access with ordinary pages."""
    if nbytes >= _HUGE_PAGE:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, 0, nbytes - nbytes % _HUGE_PAGE)


def keep_freed_memory(*, all_of_it: bool = False) -> None:
    """Have `malloc` hold on to it, so that each batch need not fault it in anew.

    This is for a process of our own. Unless it keeps `all_of_it`, big blocks are still returned.
    """
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(*((_M_MMAP_MAX, 0) if all_of_it else (_M_MMAP_THRESHOLD, 32 << 20)))
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30 if all_of_it else 128 << 20)
