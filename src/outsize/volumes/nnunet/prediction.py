"""One scan through an nnU-Net: prepared in a scratch file, run by patches, and brought back."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.devices.choice import HOST, Device
from outsize.errors import ArgumentError, DataError
from outsize.modes import evaluating, on_threads
from outsize.volumes import places
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.files.layout import Layout
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.writing import FileWriter
from outsize.volumes.jobs import check_disk, threads_within
from outsize.volumes.nnunet.frames import Frame
from outsize.volumes.nnunet.plans import Plans
from outsize.volumes.nnunet.preparation import WORKING_BYTES, Preparation, nonzero_box
from outsize.volumes.patches import Patching, PatchJob
from outsize.volumes.plans import Plan
from outsize.volumes.precision import Precision
from outsize.volumes.predictors import MainScores, OnSlice
from outsize.volumes.preview import draw
from outsize.volumes.processing import label_dtype
from outsize.volumes.regions import Region, whole
from outsize.volumes.running.forward import Progress
from outsize.volumes.state import undoing


class _Patching(Patching):
    """nnU-Net spreads its patches evenly, and has weights of its own."""

    def starts(self, axis: int, length: int) -> list[int]:
        side = self.size[axis]
        if length <= side:
            return super().starts(axis, length)
        steps = math.ceil((length - side) / max(side * (1 - self.overlap), 1))
        return [round((length - side) / steps * at) for at in range(steps + 1)]

    def weights(self, shape: Sequence[int]) -> Tensor:
        offsets = ((torch.arange(n, device=HOST) - n // 2) / (n / 8) for n in self.size)
        bells = (torch.exp(offset**2 / -2) for offset in offsets)
        # It keeps them as half floats, which flattens the corners.
        weights = (10 * functools.reduce(lambda a, b: a[..., None] * b, bells)).half().float()
        return weights.clamp_(min=weights[weights > 0].min())[None]


class _Prepared(VolumeFile):
    array: RawArray

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        super().__init__(path, Layout(shape, "tczyx", tuple(range(5)), torch.float32, False))
        self.scratch_bytes = self.layout.nbytes

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        self.array.read(region, out)


class _Scores(VolumeWriter):
    array: RawArray

    def __init__(self, folder: Path, shape: tuple[int, ...]) -> None:
        super().__init__(folder, shape, torch.float32, (0, 2, 3, 1, 4))
        self.scratch_bytes = math.prod(shape) * self.dtype.itemsize

    def write(self, region: Sequence[slice], tensor: Tensor) -> None:
        self.array.write(region, tensor)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The fields are as for `volumes.apply`. Without `argmax`, the result is probabilities."""

    model: nn.Module
    plans: Plans
    overlap: float
    mirror: bool
    """Whether to average over the flips that the checkpoint allows."""
    argmax: bool
    precision: Precision
    memory: int
    device: Device | None
    device_memory: int | None
    scratch: Path | None

    def plan(self, source: Any, out: str | Path) -> Plan:
        """As if the scan had no zeros to crop, since no voxels are read."""
        with self._opened(source, out) as (frame, result, folder):
            job, preparation, *_ = self._job(frame, whole(frame.shape), result, folder)
            return replace(job.plan(), disk=_disk(job, preparation, frame, result))

    def run(self, source: Any, out: str | Path, preview: Path | None, progress: Progress) -> None:
        with self._opened(source, out) as (frame, result, folder):
            check_disk(folder, frame.scan.scratch_bytes, [result])
            job, preparation, prepared, scores = self._job(
                frame, nonzero_box(frame), result, folder
            )
            unpacked = frame.scan.scratch_bytes  # It is on the disk by now.
            check_disk(folder, _disk(job, preparation, frame, result) - unpacked, [result])
            job.check_room({0: scores})
            with result, _scratch(folder, scores) as scores.array:
                with _scratch(folder, prepared) as prepared.array:
                    preparation.fill(prepared.array, folder)
                    job.run({0: scores}, progress)
                del job
                preparation.restore(scores.array, result, argmax=self.argmax)
            if preview:
                assert isinstance(result, FileWriter)
                draw(frame.scan, result, preview, folder)

    @contextlib.contextmanager
    def _opened(self, source: Any, out: str | Path) -> Iterator[tuple[Frame, VolumeWriter, Path]]:
        folder, plans = places.scratch_folder(self.scratch, [out]), self.plans
        with contextlib.ExitStack() as stack:
            try:
                (scan,) = stack.enter_context(places.open_sources(source, axes=3, scratch=folder))
            except DataError:
                if len(plans.patch_size) == 3:
                    raise
                (scan,) = stack.enter_context(places.open_sources(source, axes=2, scratch=folder))
            assert isinstance(scan, VolumeFile)
            frame, labels = Frame(scan, plans), max(plans.regions or [plans.scores - 1]) + 1
            shape = (1, 1 if self.argmax else plans.scores, *scan.shape[2:])
            dtype = label_dtype(labels) if self.argmax else torch.float32
            result = places.create_result(out, shape, dtype, [scan], scratch=folder)
            places.check_apart([result], [scan])
            threads = on_threads(threads_within(self.memory))
            with torch.no_grad(), evaluating(self.model), undoing(self.model), threads:
                yield frame, result, folder

    def _job(
        self, frame: Frame, box: Region, result: VolumeWriter, folder: Path
    ) -> tuple[PatchJob, Preparation, _Prepared, _Scores]:
        plans, preparation = self.plans, Preparation(frame, self.plans, box)
        prepared = _Prepared(frame.scan.path, (1, frame.channels, *preparation.shape))
        prepared.working_bytes += WORKING_BYTES + frame.scan.working_bytes + result.working_bytes
        scores = _Scores(folder, (1, plans.scores, *preparation.shape))
        axes = len(plans.patch_size)
        model: nn.Module = MainScores(self.model, axes + 2)
        patching: Patching = _Patching(plans.patch_size, self.overlap, plans.mirror * self.mirror)
        if axes == 2:
            model, patching = OnSlice(model), patching.over_slices()
        job = PatchJob(
            *(model, [prepared], patching, self.device),
            scalings={},
            argmax=False,
            precision=self.precision,
            sharded=False,
            workers=1,
        )
        job.study(self.memory, self.device_memory, folder, runs=False)
        if (found := job.blends[0].shape) != scores.shape:
            raise ArgumentError(
                f"by the nnU-Net plans, the scores of {frame.scan.path} have the shape "
                f"{[*scores.shape]}, but the model gives {[*found]}. Return the network's logits."
            )
        job.prepare({0: scores})
        return job, preparation, prepared, scores


def _disk(job: PatchJob, preparation: Preparation, frame: Frame, result: VolumeWriter) -> int:
    return job.disk + preparation.scratch_bytes + frame.scan.scratch_bytes + result.scratch_bytes


def _scratch(folder: Path, volume: _Prepared | _Scores) -> RawArray:
    return RawArray.scratch(folder, volume.shape, volume.dtype, order=volume.order)
