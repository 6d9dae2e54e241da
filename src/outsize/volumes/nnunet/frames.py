"""A scan with its axes and spacing as nnU-Net's readers and its `transpose_forward` give them."""

import json
from pathlib import Path

import torch
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.files.formats import split_name
from outsize.volumes.geometry import turn_between
from outsize.volumes.nnunet.plans import Plans
from outsize.volumes.processing import slices, spatial_order
from outsize.volumes.regions import Region, lengths

_DEPTH = 999  # of an image, in pixels


class Frame:
    """Tensors here have channels and three spatial axes. An image is one slice."""

    def __init__(self, scan: VolumeFile, plans: Plans) -> None:
        self.scan, self.channels = scan, scan.shape[1]
        if scan.shape[0] > 1:
            raise DataError(
                f"{scan.path} is a batch of {scan.shape[0]}, but nnU-Net takes one scan."
            )
        if self.channels != (wanted := len(plans.normalization_schemes)):
            raise DataError(
                f"the nnU-Net plans take {wanted} channels, but {scan.path} has {self.channels}. "
                "Give a folder in which they are named like case_0000 and case_0001."
            )
        self._is_image = len(scan.shape) == 4
        letters = "z" * self._is_image + scan.geometry.axes[2:]
        axes, flips = [letters.index(letter) for letter in "zyx"], set()
        if plans.image_reader_writer.endswith("WithReorient"):
            if not (turn := turn_between(scan.geometry.orientation, "SAR")):
                raise DataError(
                    f"the nnU-Net plans turn each scan to RAS, but {scan.path} does not say how "
                    "it lies in the patient."
                )
            axes = [axis - 2 for axis in turn.axes[2:]]
            flips = {turn.axes[at] - 2 for at in turn.flips}
        self._axes = [axes[at] for at in plans.transpose_forward]  # the scan's, for each of ours
        self._flips = [at + 1 for at, axis in enumerate(self._axes) if axis in flips]
        sizes, steps = (1,) * self._is_image + scan.shape[2:], _spacing(scan, plans)
        self.shape = tuple(sizes[axis] for axis in self._axes)
        self.spacing = tuple(steps[letters[axis]] for axis in self._axes)
        stored = [0] * self._is_image + [axis + self._is_image for axis in spatial_order(scan)]
        self.order = [self._axes.index(axis) for axis in stored]
        """From the slowest axis in the scan's file to the fastest."""

    def read(self, region: Region) -> Tensor:
        values = torch.empty(self.channels, *lengths(region), dtype=torch.float32, device="cpu")
        self.scan.read(self._where(region, self.channels), self._as_stored(values))
        return values.flip(self._flips) if self._flips else values

    def write(self, result: VolumeWriter, region: Region, values: Tensor) -> None:
        """`result` has the scan's axes."""
        values = values.flip(self._flips) if self._flips else values
        result.write(self._where(region, len(values)), self._as_stored(values))

    def _as_stored(self, values: Tensor) -> Tensor:
        values = values.movedim((1, 2, 3), tuple(axis + 1 for axis in self._axes))[None]
        return values[:, :, 0] if self._is_image else values

    def _where(self, region: Region, channels: int) -> tuple[slice, ...]:
        spans = [
            (size - stop, size - start) if at in self._flips else (start, stop)
            for at, (size, (start, stop)) in enumerate(zip(self.shape, region, strict=True), 1)
        ]
        stored = tuple(spans[self._axes.index(axis)] for axis in range(self._is_image, 3))
        return slice(0, 1), slice(0, channels), *slices(stored)


def _spacing(scan: VolumeFile, plans: Plans) -> dict[str, float]:
    reader, geometry = plans.image_reader_writer, scan.geometry
    if reader == "NaturalImage2DIO":
        return {"z": _DEPTH, "y": 1, "x": 1}
    if reader == "Tiff3DIO":  # It ignores what the file itself says.
        name = split_name(scan.path)[0].removesuffix("_0000")
        if (beside := scan.path.with_name(f"{name}.json")).exists():
            return _noted_spacing(beside)
        if {*plans.spacing} == {1}:
            return dict.fromkeys("zyx", 1)
        raise DataError(
            f'{scan.path} needs {beside.name} beside it, like {{"spacing": [5, 1, 1]}}.'
        )
    if not {*geometry.axes[2:]} <= {*geometry.measured}:
        raise DataError(
            f"the nnU-Net plans resample each scan to a spacing of {[*plans.spacing]}, but "
            f"{scan.path} does not give its own. Save it as NIfTI or NRRD, with its spacing."
        )
    if reader.startswith("SimpleITK") and geometry.indexed:  # ITK converts only NIfTI's units.
        geometry = geometry.in_unit("millimeter")
    steps = geometry.spacing
    return steps | {"z": _DEPTH * max(steps["x"], steps["y"])} if len(scan.shape) == 4 else steps


def _noted_spacing(path: Path) -> dict[str, float]:
    try:
        steps = dict(zip("zyx", map(float, json.loads(path.read_bytes())["spacing"]), strict=True))
        if all(0 < step < torch.inf for step in steps.values()):
            return steps
    except (ValueError, TypeError, KeyError):
        pass
    raise DataError(f'{path} must be like {{"spacing": [5, 1, 1]}}, along Z, Y and X.')
