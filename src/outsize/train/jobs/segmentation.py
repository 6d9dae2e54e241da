"""A job on a folder of scans and their labels, and its checks of them against the model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from outsize import cluster
from outsize.errors import ArgumentError, DataError
from outsize.feed.order import permutation
from outsize.modes import evaluating
from outsize.storage.scratch import scratch_folder
from outsize.torch_private import FakeTensorMode
from outsize.train.jobs.examples import of_any_size
from outsize.train.jobs.keys import Job
from outsize.train.jobs.references import resolve
from outsize.train.jobs.scans import Library, Pair, Samples, Scan, list_pairs
from outsize.train.jobs.sources import Datasets
from outsize.train.jobs.training import Training
from outsize.train.objective import Forward
from outsize.volumes import Tiled, places, processing
from outsize.volumes.programs import Exported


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
