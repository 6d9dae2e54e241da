"""A picture of a result: three slices through its labels, drawn over the scan."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.storage.commits import draft_folder
from outsize.volumes.files import VolumeFile, open_volume
from outsize.volumes.files.raw import writing
from outsize.volumes.files.reading import library
from outsize.volumes.files.writing import FileWriter
from outsize.volumes.geometry import XYZ, Geometry

Array = NDArray[Any]

_SIDE = 512  # pixels along the scan's longest side
_SEARCHED = 64  # voxels along each axis, to find the labels
_READ_VALUES = 1 << 20
_OPACITY = 0.4
_GAP = 8
# For each slice, the coordinates of space that run to the right and downwards.
_VIEWS = ((0, 1), (0, 2), (1, 2))
_ENDS = ("RL", "AP", "SI")


def check(picture: Path, *others: Path) -> None:
    """Refuse before the work what `draw` would refuse after it."""
    if picture.suffix.lower() != ".png" or picture.is_dir():
        raise ArgumentError(f"a preview is a PNG file, so its name cannot be {picture}.")
    for other in others:
        if picture.resolve().is_relative_to(other.resolve()):
            raise ArgumentError(f"the preview {picture} would replace or join {other}.")
    library("PIL.ImageDraw", picture)


def draw(scan: VolumeFile, written: FileWriter, picture: Path, scratch: Path) -> None:
    with open_volume(written.named, scratch=scratch, axes=len(scan.shape) - 2) as result:
        grid = replace(scan.geometry, affine=scan.geometry.affine @ written.change)
        image = _image(scan, _Written(result, written), grid, picture)
    with writing(picture), draft_folder(picture.parent, for_a_file=True) as draft:
        image.save(draft / "preview.png")
        (draft / "preview.png").replace(picture)


class _Written(VolumeFile):
    """A result with the axes that the model gave it, whatever its format calls them."""

    def __init__(self, file: VolumeFile, written: FileWriter) -> None:
        super().__init__(file.path, file.layout._replace(shape=written.shape, roles=written.order))
        self._file = file
        # Both know the order of the axes on the disk, but for those of size 1.
        ours, theirs = (sorted(v.order, key=lambda at: v.shape[at] == 1) for v in (self, file))
        self._axes = [ours[theirs.index(axis)] for axis in range(len(ours))]

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        self._file.read([region[axis] for axis in self._axes], out.permute(self._axes))


def _image(scan: VolumeFile, result: VolumeFile, grid: Geometry, picture: Path) -> Any:
    sizes, scan_sizes = grid.sizes(result.shape), scan.geometry.sizes(scan.shape)
    to_scan = np.linalg.inv(scan.geometry.affine) @ grid.affine
    letters = {coordinate: axis for axis, coordinate in grid.heading.items()}
    extents = {axis: sizes[axis] * grid.spacing[axis] for axis in XYZ}
    pixel = max(extents[axis] for axis in XYZ if sizes[axis] > 1) / _SIDE

    def across(coordinate: int) -> Array:
        axis = letters[coordinate]
        picks = _spread(sizes[axis], max(round(extents[axis] / pixel), 1))
        rises = grid.affine[coordinate, XYZ.index(axis)] > 0
        return picks if rises != (grid.anatomical and coordinate == 2) else picks[::-1]

    def beneath(picks: Mapping[str, Array]) -> Array:
        """The scan's voxels at these of the result. Networks only permute and stretch axes."""
        theirs = [XYZ[at] for at in np.abs(to_scan[:3, :3]).argmax(axis=0)]
        found = {}
        for at, (axis, other) in enumerate(zip(XYZ, theirs, strict=True)):
            scale, shift = to_scan[XYZ.index(other), [at, 3]]
            found[other] = np.rint(picks[axis] * scale + shift).clip(0, scan_sizes[other] - 1)
        values = _sample(scan, scan.geometry.axes, {a: v.astype(int) for a, v in found.items()})
        return np.transpose(values[0], [XYZ.index(other) for other in theirs])

    centre, panels = _centre(result, grid), []
    views = [view for view in _VIEWS if all(sizes[letters[at]] > 1 for at in view)] or _VIEWS[:1]
    for right, down in views:
        picks = centre | {letters[at]: across(at) for at in (right, down)}
        turn = [XYZ.index(letters[at]) for at in (down, right, 3 - right - down)]
        values = _sample(result, grid.axes, picks).transpose(0, *np.add(turn, 1))[..., 0]
        panels.append((beneath(picks).transpose(turn)[..., 0], values))
    return _compose(panels, views if grid.anatomical else [], _holds_labels(result), picture)


def _spread(size: int, count: int) -> Array:
    return ((np.arange(count) + 0.5) * size / count).astype(int)


def _holds_labels(result: VolumeFile) -> bool:
    return result.shape[1] > 1 or not result.dtype.is_floating_point


def _labels(values: Array) -> Array:
    labels: Array = values.argmax(0) if len(values) > 1 else values[0].astype(int)
    return labels


def _centre(result: VolumeFile, grid: Geometry) -> dict[str, Array]:
    """Along each axis, the slice that has most labels."""
    sizes = grid.sizes(result.shape)
    picks = {axis: _spread(sizes[axis], min(sizes[axis], _SEARCHED)) for axis in XYZ}
    found = np.zeros([len(picks[axis]) for axis in XYZ], bool)
    if _holds_labels(result):
        found = _labels(_sample(result, grid.axes, picks)) != 0
    centre = {}
    for at, axis in enumerate(XYZ):
        counts = np.moveaxis(found, at, 0).sum((1, 2))
        best = np.flatnonzero(counts == counts.max())
        centre[axis] = picks[axis][best[[len(best) // 2]]]
    return centre


def _sample(volume: VolumeFile, letters: str, picks: Mapping[str, Array]) -> Array:
    """The values at all combinations of some indices, as channels, x, y, z."""
    chosen = {"t": np.zeros(1, int), "c": np.arange(volume.shape[1]), **picks}
    values = _read(volume, [chosen[letter] for letter in letters])
    for letter in "tcxyz":
        if letter not in letters:
            values, letters = values[..., None], letters + letter
    found: Array = values.transpose([*map(letters.index, "tcxyz")])[0]
    return found


def _read(volume: VolumeFile, indices: list[Array]) -> Array:
    box = [slice(int(some.min()), int(some.max()) + 1) for some in indices]
    shape = [part.stop - part.start for part in box]
    if math.prod(shape) <= _READ_VALUES:
        volume.read(box, block := torch.empty(shape, dtype=torch.float32, device="cpu"))
        return block.numpy()[np.ix_(*(some - some.min() for some in indices))]
    axis = next(axis for axis in volume.order if shape[axis] > 1)
    halves = np.array_split(indices[axis], 2)
    parts = [_read(volume, [*indices[:axis], half, *indices[axis + 1 :]]) for half in halves]
    return np.concatenate(parts, axis)


def _greys(planes: list[Array]) -> list[Array]:
    finite = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0, 1)
    scaled = (np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1) for plane in planes)
    return [plane[..., None].repeat(3, 2) for plane in scaled]


def _overlaid(grey: Array, labels: Array) -> Array:
    found, places = np.unique(labels, return_inverse=True)
    # Steps of the golden ratio keep the hues of any few labels apart.
    palette = np.array([colorsys.hsv_to_rgb((label - 1) * 0.618034 % 1, 0.9, 1) for label in found])
    mixed = grey + _OPACITY * (palette[places.reshape(labels.shape)] - grey)
    return np.where(labels[..., None] != 0, mixed, grey)


def _compose(panels: list[tuple[Array, Array]], views: Any, are_labels: bool, picture: Path) -> Any:
    """A result that is not labels goes in a row of its own. `views` are named at their edges."""
    pillow, drawing = (library(f"PIL.{name}", picture) for name in ("Image", "ImageDraw"))
    greys, results = _greys([scan for scan, _ in panels]), [values for _, values in panels]
    if are_labels:
        rows = [[*map(_overlaid, greys, map(_labels, results))]]
    else:
        rows = [greys, _greys([values[0] for values in results])]
    height = max(len(grey) for grey in greys) + _GAP
    width = sum(grey.shape[1] + _GAP for grey in greys)
    image = pillow.new("RGB", (width - _GAP, height * len(rows) - _GAP))
    pen = drawing.Draw(image)
    for number, row in enumerate(rows):
        left = 0
        for at, panel in enumerate(row):
            top = number * height + (height - _GAP - len(panel)) // 2
            image.paste(pillow.fromarray((panel * 255).round().astype(np.uint8)), (left, top))
            if views:
                right, down = views[at]
                pen.text((left + 4, top + len(panel) // 2), _ENDS[right][0], "white")
                pen.text((left + panel.shape[1] // 2, top + 2), _ENDS[down][0], "white")
            left += panel.shape[1] + _GAP
    return image
