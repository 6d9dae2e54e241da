"""A folder of scans and their labels as a dataset.

A sample is a whole scan, a random patch, or a patch of a grid.
"""

import bisect
import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import xxhash
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes import places, processing
from outsize.volumes.files import VolumeFile
from outsize.volumes.files.raw import RawArray

Transform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_Reader = Callable[[Sequence[slice], Tensor], None]

_FOLDERS = (("images", "labels"), ("imagesTr", "labelsTr"))  # The second pair is nnU-Net's.
_BLOCK_VALUES = 1 << 20
_CENTRES = 1000  # kept of each class in each scan


class Pair(NamedTuple):
    channels: list[Path]
    labels: Path


def list_pairs(folder: Path, axes: int) -> list[Pair]:
    """In the order of their names. Labels without a scan are left out."""
    for names in _FOLDERS:
        images, labels = (folder / name for name in names)
        if images.is_dir() and labels.is_dir():
            break
    else:
        raise DataError(
            f"{folder} must hold the folders images and labels, or imagesTr and labelsTr."
        )
    files, known = (places.scans_by_name(one, axes) for one in (images, labels))
    # The numbers count the scans, and not their channels, if the labels have them too.
    is_counted = not files.keys().isdisjoint(known)
    scans = {n: [p] for n, p in files.items()} if is_counted else places.list_scans(images, axes)
    for name, paths in scans.items():
        if name not in known:
            raise DataError(f"{paths[0]} has no labels: there is no {name} in {labels}.")
    return [Pair(scans[name], known[name]) for name in sorted(scans)]


@dataclass(frozen=True)
class Scan:
    """`shape` is N, C and the spatial axes. Under a 2-D network, N counts the slices."""

    pair: Pair
    shape: tuple[int, ...]
    scaling: processing.Scaling | None
    centres: dict[int, npt.NDArray[np.int64]]
    """For each label but 0 that it has, a random few of its places along N and the spatial axes."""
    readers: Callable[[], contextlib.AbstractContextManager[Sequence[_Reader]]]
    """Of the image and the labels."""

    def read(
        self, sample: int, starts: Sequence[int], size: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """What lies outside the scan is 0 in both, as `volumes.apply` pads it."""
        spans = zip(starts, size, self.shape[2:], strict=True)
        inside = [slice(max(start, 0), min(start + n, limit)) for start, n, limit in spans]
        within = [slice(s.start - at, s.stop - at) for s, at in zip(inside, starts, strict=True)]
        part = (slice(None), slice(None), *within)
        image = torch.zeros(1, self.shape[1], *size)
        labels = torch.zeros(1, 1, *size, dtype=torch.int64)
        with self.readers() as readers:
            for read, out in zip(readers, (image, labels), strict=True):
                read((slice(sample, sample + 1), slice(0, out.shape[1]), *inside), out[part])
        if self.scaling:
            image[part] = self.scaling.applied(image[part], sample)
        return image[0], labels[0, 0]


class Library(contextlib.ExitStack):
    """Checks scans as it takes them in, and keeps the compressed ones unpacked in one file."""

    def __init__(self, axes: int, scratch: Path, *, normalize: bool) -> None:
        super().__init__()
        self._axes, self._scratch, self._normalize = axes, scratch, normalize
        self._last = self.enter_context(RawArray.scratch(scratch, (0,), torch.uint8))
        self._first: VolumeFile | None = None
        self._oriented: VolumeFile | None = None

    @property
    def orientation(self) -> str | None:
        """That of all the scans, unless none of them names its axes."""
        return self._oriented.geometry.orientation if self._oriented else None

    def check(self, pair: Pair) -> None:
        """All that the headers tell."""
        with self._opened(pair) as (image, labels):
            if labels.shape != (image.shape[0], 1, *image.shape[2:]):
                raise DataError(
                    f"{labels.path} has shape {labels.shape} and {image.path} has {image.shape}. "
                    "Labels must be one channel on the grid of their scan."
                )
        first = self._first = self._first or image
        if image.shape[1] != first.shape[1]:
            raise DataError(
                f"{image.path} has {image.shape[1]} channels, and {first.path} {first.shape[1]}."
            )
        if image.geometry.named:
            other = self._oriented = self._oriented or image
            if image.geometry.orientation != other.geometry.orientation:
                raise DataError(
                    f"{image.path} is stored as {image.geometry.orientation}, and {other.path} as "
                    f"{other.geometry.orientation}. The network gets the voxels as they are "
                    "stored, so turn all scans one way first, as nibabel.as_closest_canonical does."
                )

    def add(self, pair: Pair) -> Scan:
        with self._opened(pair) as (image, labels):
            scaling = processing.measure_scaling(image)  # It also finds values that are not finite.
            centres, is_packed = _survey(labels), image.scratch_bytes or labels.scratch_bytes
            copies = [self._copied(image), self._copied(labels)] if is_packed else []

        @contextlib.contextmanager
        def readers() -> Iterator[Sequence[_Reader]]:
            # Opened each time, since a process may have only so many files open.
            with contextlib.nullcontext(copies) if copies else self._opened(pair) as volumes:
                yield [volume.read for volume in volumes]

        return Scan(pair, image.shape, scaling if self._normalize else None, centres, readers)

    def _opened(self, pair: Pair) -> contextlib.AbstractContextManager[list[Any]]:
        return places.open_sources([*pair], axes=self._axes, scratch=self._scratch)

    def _copied(self, volume: VolumeFile) -> RawArray:
        last = self._last
        dtype = torch.float32 if volume.dtype == torch.float64 else volume.dtype
        self._last = copy = RawArray(
            *(last.file, volume.shape, dtype),
            order=volume.order,
            offset=last.offset + last.nbytes,
            label=last.label,
        )
        copy.reserve()
        for where, block in processing.read_blocks(volume, dtype, _BLOCK_VALUES):
            copy.write(where, block)
        return copy


def _survey(labels: VolumeFile) -> dict[int, npt.NDArray[np.int64]]:
    """Each class keeps an even sample of its voxels in the blocks so far."""
    random, seen = np.random.default_rng(0), Counter[int]()
    centres: dict[int, npt.NDArray[np.int64]] = {}
    for where, block in processing.read_blocks(labels, torch.float64, _BLOCK_VALUES):
        marked = np.flatnonzero(values := block.numpy().ravel())
        for value in np.unique(found := values[marked]).tolist():
            if not value.is_integer():
                raise DataError(f"{labels.path} holds {value:g}, but labels are whole numbers.")
            label, own = int(value), marked[found == value]
            before, seen[label] = seen[label], seen[label] + len(own)
            drawn = random.choice(seen[label], min(seen[label], _CENTRES), replace=False)
            new = np.unravel_index(own[drawn[drawn >= before] - before], block[:, 0].shape)
            voxels = np.stack(new, 1) + np.array([0, *(span.start for span in where[2:])])
            kept = random.permutation(centres.get(label, voxels[:0]))[: len(drawn) - len(voxels)]
            centres[label] = np.concatenate([kept, voxels])
    return centres


class Samples:
    """Each is an image of C and the spatial axes, and its labels of the spatial axes.

    A scan gives as many patches as it takes to cover it. They lie on a grid, or with `foreground`
    at random, where that share of them is centred on a voxel of a random class but 0. They are
    drawn from torch's generator, which a feed seeds for each sample.
    """

    def __init__(
        self,
        scans: Sequence[Scan],
        patch: Sequence[int] | None,
        foreground: float | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.scans, self._patch = scans, patch
        self._foreground, self._transform = foreground, transform
        self._ends = [0, *itertools.accumulate(math.prod(self._grid(scan)) for scan in scans)]
        digest = xxhash.xxh3_64()
        for scan in scans:
            digest.update(repr((scan.pair.labels.name, scan.shape, [*scan.centres])).encode())
            for places_of_class in scan.centres.values():
                digest.update(places_of_class.tobytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        number = bisect.bisect(self._ends, index) - 1
        scan = self.scans[number]
        size, grid = self._patch or scan.shape[2:], self._grid(scan)
        rooms = [limit - n for limit, n in zip(scan.shape[2:], size, strict=True)]
        sample, *cell = map(int, np.unravel_index(index - self._ends[number], grid))
        if self._foreground is None or self._patch is None:
            spread = zip(rooms, cell, grid[1:], strict=True)
            starts = [room * at // max(count - 1, 1) for room, at, count in spread]
        elif scan.centres and float(torch.rand(())) < self._foreground:
            voxels = [*scan.centres.values()][_below(len(scan.centres))]
            sample, *centre = voxels[_below(len(voxels))].tolist()
            starts = [at - n // 2 for at, n in zip(centre, size, strict=True)]
        else:
            starts = [_below(max(room, 0) + 1) for room in rooms]
        starts = [
            min(max(start, 0), room) if room > 0 else -(-room // 2)
            for start, room in zip(starts, rooms, strict=True)
        ]
        image, labels = scan.read(sample, starts, size)
        return self._transform(image, labels) if self._transform else (image, labels)

    def _grid(self, scan: Scan) -> tuple[int, ...]:
        sizes = zip(scan.shape[2:], self._patch or scan.shape[2:], strict=True)
        return (scan.shape[0], *(-(-limit // n) for limit, n in sizes))


def _below(limit: int) -> int:
    return int(torch.randint(limit, ()))
