"""A job on a folder of scans and their labels: its samples, and their checks against the model.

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
from torch import Tensor, nn

from outsize import cluster
from outsize.errors import ArgumentError, DataError
from outsize.feed.order import permutation
from outsize.modes import evaluating
from outsize.storage.scratch import scratch_folder
from outsize.torch_private import FakeTensorMode
from outsize.train.jobs.examples import of_any_size
from outsize.train.jobs.keys import Job
from outsize.train.jobs.references import resolve
from outsize.train.jobs.sources import Datasets
from outsize.train.jobs.training import Training
from outsize.train.objective import Forward
from outsize.volumes import Tiled, places, processing
from outsize.volumes.files import VolumeFile
from outsize.volumes.files.raw import RawArray
from outsize.volumes.programs import Exported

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


class Segmentation:
    def __init__(self, training: Training, model: nn.Module, forward: Forward | None) -> None:
        self._training, self._job, self._model, self._own = training, training.job, model, forward
        patch, memory = self._job.data.patch, self._job.model.memory
        self._axes = len(patch) if isinstance(patch, tuple) else places.spatial_axes(model)
        if isinstance(patch, int):
            patch = (patch,) * self._axes
        self._patch = patch if isinstance(patch, tuple) else None
        self._scratch = scratch_folder(self._job.out)
        has_tiles = any(isinstance(module, Tiled) for module in model.modules())
        if has_tiles and memory:
            raise ArgumentError("the model is Tiled, with a budget of its own. Drop model.memory.")
        self._is_tiled = not has_tiles and bool(memory or not self._patch)
        self.runner = Tiled(model, memory or "2GiB") if self._is_tiled else model
        """It is only called. The model itself is trained, so that snapshots have its own names."""
        self.record: dict[str, Any] = {
            "patch": self._patch or "whole",
            "normalize": self._job.data.normalize,
        }
        """What `outsize apply` must know, for the bundle's metadata and the snapshots."""

    def forward(self, _: nn.Module, batch: Any) -> tuple[Any, Any]:
        if self._own:
            return self._own(self.runner, batch)
        image, labels = batch
        result = self.runner(image)
        if torch.is_tensor(result) and result.ndim > image.ndim:
            result = result[:, 0]  # In training, MONAI's DynUNet stacks its heads.
        return processing.main_scores(result, image.ndim), labels

    def open(self, stack: contextlib.ExitStack) -> Datasets:
        """Whatever is wrong with a file is found here, and not in the middle of the training."""
        job, keys = self._job, self._job.data
        transform = resolve(keys.transform, "data.transform") if keys.transform else None
        train, valid = _split(job, self._axes)
        pairs, scans = [*train, *valid], []
        library = stack.enter_context(Library(self._axes, self._scratch, normalize=keys.normalize))
        for pair in pairs:
            library.check(pair)
        self.record["orientation"] = library.orientation
        classes: dict[tuple[int, ...], int] = {}
        for done, pair in enumerate(pairs):
            self._training.progress.advance("reading the scans", done / len(pairs))
            scans.append(scan := library.add(pair))
            shape = (1, scan.shape[1], *(self._patch or scan.shape[2:]))
            classes[shape] = classes.get(shape) or self._classes(scan, shape, is_first=not done)
            self._check_labels(scan, classes[shape])
        if self._axes == 2 and all(scan.shape[0] == 1 for scan in scans):
            self.record["images"] = True
        assert job.batch_size
        self._check_sizes(scans[: len(train)], "batch_size", job.batch_size)
        self._check_sizes(
            scans[len(train) :], "valid.batch_size", job.valid.batch_size or job.batch_size
        )
        if self._is_tiled and job.model.bundle and not (self._patch or self._own):
            self._check_export(scans)
        return Datasets(
            job,
            Samples(scans[: len(train)], self._patch, keys.foreground, transform),
            Samples(scans[len(train) :], self._patch) if valid else None,
        )

    def _classes(self, scan: Scan, shape: tuple[int, ...], *, is_first: bool) -> int:
        """Try the model on a blank sample. Each size of a whole scan is tried without data."""
        blank = torch.zeros((), device=self._training.device).expand(shape)
        with _naming(scan, shape), evaluating(self._model), torch.no_grad():
            if is_first or not self._is_tiled or self._own:
                batch = blank.contiguous(), blank[:, 0].long()
                scores = self.forward(self._model, batch)[0]
            else:
                with FakeTensorMode(allow_non_fake_inputs=True):
                    result = self._model(torch.empty(shape, device=blank.device))
                scores = processing.main_scores(result, len(shape))
        if not (self._own or scores.shape[2:] == shape[2:]):
            raise ArgumentError(
                f"for {scan.pair.channels[0]}, the model turns {list(shape)} into "
                f"{list(scores.shape)}, but the loss needs scores for each voxel."
            )
        return max(int(processing.main_scores(scores, len(shape)).shape[1]), 2)

    def _check_export(self, scans: Sequence[Scan]) -> None:
        """A graph holds one side of each branch on a size, which some scans may not take."""
        shapes = {scan.shape[1:]: scan for scan in reversed(scans)}
        if len(shapes) == 1:
            return
        device = self._training.device
        with evaluating(self._model), torch.no_grad():
            blank = torch.zeros((), device=device).expand(2, *scans[0].shape[1:])
            example = of_any_size(self._model, (blank,))
            culprit = scans[0]
            try:
                with example.exporting():
                    free = example.dynamic_shapes
                    program = torch.export.export(
                        self._model, example.arguments, dynamic_shapes=free
                    )
                saved = Exported(program)
                for shape, culprit in shapes.items():  # noqa: B007
                    with FakeTensorMode(allow_non_fake_inputs=True):
                        saved(torch.empty(1, *shape, device=device))
            except Exception as error:  # Those of torch.export share no base class.
                raise ArgumentError(
                    f"the model, once saved, would not take {culprit.pair.channels[0]}: "
                    f"{str(error).strip().splitlines()[0]}\nOr train on patches, or set "
                    "model.bundle = false and give outsize apply the run's folder as --weights."
                ) from None

    def _check_labels(self, scan: Scan, classes: int) -> None:
        assert self._job.loss
        scan.centres.pop(self._job.loss.arguments.get("ignore_index", -100), None)
        for label in scan.centres:
            if not 0 <= label < classes:
                raise DataError(
                    f"{scan.pair.labels} holds the label {label}, but the model scores the classes "
                    f"0 to {classes - 1}. Give it more outputs, number the labels from 0, or set "
                    "loss.ignore_index."
                )

    def _check_sizes(self, scans: Sequence[Scan], key: str, batch_size: int) -> None:
        other = next((scan for scan in scans if scan.shape[2:] != scans[0].shape[2:]), None)
        if other and not self._patch and batch_size > cluster.size():
            raise ArgumentError(
                f"{scans[0].pair.channels[0]} and {other.pair.channels[0]} differ in size, so each "
                f"worker can take only one at a time. Set {key} = {cluster.size()}. For more scans "
                "in a step, set accumulate."
            )


@contextlib.contextmanager
def _naming(scan: Scan, shape: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        raise ArgumentError(
            f"the model fails on a sample of {list(shape)} from {scan.pair.channels[0]}: {error}"
        ) from error


def _split(job: Job, axes: int) -> tuple[list[Pair], list[Pair]]:
    """Whole scans are held out, since patches of one scan give each other away."""
    pairs = [pair for folder in job.data.path for pair in list_pairs(folder, axes)]
    if not job.valid.fraction:
        return pairs, [pair for folder in job.valid.path for pair in list_pairs(folder, axes)]
    if (count := max(round(job.valid.fraction * len(pairs)), 1)) == len(pairs):
        raise ArgumentError(f"valid.fraction leaves none of the {len(pairs)} scans to train on.")
    held = set(permutation((job.seed,), len(pairs))[:count].tolist())
    train = [pair for at, pair in enumerate(pairs) if at not in held]
    return train, [pairs[at] for at in sorted(held)]
