"""Where a scan's voxels lie and what its axes are, in one form for all formats.

Every format that names its axes has x along a row, y down an image and z across the slices.
Space is that of DICOM and ITK: its coordinates rise towards a
patient's left, back and head (LPS), or along x, y and z where there is no patient.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Matrix = NDArray[np.float64]
XYZ = "xyz"
RAS = np.diag([-1.0, -1, 1, 1])
"""Turns our space into that of NIfTI and FreeSurfer, and back."""

MILLIMETERS = {
    "picometer": 1e-9,
    "angstrom": 1e-7,
    "nanometer": 1e-6,
    "micrometer": 1e-3,
    "millimeter": 1.0,
    "centimeter": 10.0,
    "inch": 25.4,
    "meter": 1e3,
}
SYMBOLS = dict(zip(MILLIMETERS, ("pm", "Å", "nm", "µm", "mm", "cm", "in", "m"), strict=True))
_SPELLINGS = {symbol.casefold(): unit for unit, symbol in SYMBOLS.items()}
_SPELLINGS |= dict.fromkeys(("um", "micron", r"\u00b5m", r"\u03bcm"), "micrometer")
_SPELLINGS |= {r"\u00c5": "angstrom", r"\u212b": "angstrom", "inche": "inch"}
_DIRECTIONS = ("RL", "AP", "IS")  # where each coordinate of space falls and rises
_SAME_PLACE = 0.05  # of a voxel. Headers hold float32, or a few decimals.


def unit_named(name: object) -> str | None:
    """None for what is not a length, such as "pixel"."""
    text = str(name).strip().casefold().removesuffix("s").replace("metre", "meter")
    return text if text in MILLIMETERS else _SPELLINGS.get(text)


def factor(unit: str | None, to: str | None) -> float:
    """Numbers without a unit are taken as they are."""
    return MILLIMETERS[unit] / MILLIMETERS[to] if unit and to else 1.0


class Length(NamedTuple):
    value: float
    unit: str | None = None


@dataclass(frozen=True, eq=False)
class Geometry:
    axes: str = "tczyx"
    """A letter for each axis of the tensor. Under a 2-D network, the batch may be z."""
    order: str = "zyx"
    """The spatial axes as the scan's own library gives them, which a plain array keeps."""
    named: bool = True
    """False for a plain array, whose letters go by position only."""
    indexed: bool = False
    """True for NIfTI, whose axes are only the first, second and third in another format."""
    affine: Matrix = field(default_factory=lambda: np.eye(4))
    """From a voxel's index along x, y and z to its centre."""
    unit: str | None = None
    measured: str = ""
    """The axes whose spacing is known."""
    placed: bool = False
    """Whether the origin is known, if only from the scan that this was made of."""
    anatomical: bool = False
    """Whether directions are those of a patient."""

    @classmethod
    def plain(cls, rank: int) -> Self:
        return cls("tc" + "zyx"[5 - rank :], named=False)

    @classmethod
    def oriented(cls, affine: ArrayLike, unit: str | None = "millimeter") -> Self:
        """Of a medical scan. An image may lack its third direction."""
        matrix = np.array(affine, np.float64)
        if np.isfinite(matrix).all():
            normal = np.cross(matrix[:3, 0], matrix[:3, 1])
            if normal.any() and not matrix[:3, 2].any():
                matrix[:3, 2] = normal / np.linalg.norm(normal)
            if np.linalg.det(matrix):
                return cls(
                    order=XYZ, affine=matrix, unit=unit, measured=XYZ, placed=True, anatomical=True
                )
        return cls(order=XYZ)

    @classmethod
    def upright(
        cls, spacing: Mapping[str, Length], origin: Mapping[str, Length], order: str = "zyx"
    ) -> Self:
        """Of a scan whose axes are those of space. Either mapping may lack any of x, y and z."""
        steps = {a: spacing[a] for a in XYZ if a in spacing and 0 < abs(spacing[a].value) < np.inf}
        starts = {a: origin[a] for a in XYZ if a in origin and np.isfinite(origin[a].value)}
        unit = next((step.unit for step in steps.values() if step.unit), None)
        # A spacing that is not known is taken to be like the first that is.
        usual = next((abs(step.value) * factor(step.unit, unit) for step in steps.values()), 1.0)
        affine = np.diag([usual, usual, usual, 1.0])
        for at, axis in enumerate(XYZ):
            for lengths, column in ((steps, at), (starts, 3)):
                if axis in lengths:
                    affine[at, column] = lengths[axis].value * factor(lengths[axis].unit, unit)
        return cls(
            order=order, affine=affine, unit=unit, measured="".join(steps), placed=bool(starts)
        )

    @property
    def spacing(self) -> dict[str, float]:
        return dict(zip(XYZ, np.linalg.norm(self.affine[:3, :3], axis=0).tolist(), strict=True))

    @property
    def known_spacing(self) -> dict[str, float]:
        """Of the measured axes. If there are none, of those that a network has resized."""
        known = self.measured or [axis for axis, step in self.spacing.items() if step != 1]
        return {axis: self.spacing[axis] for axis in known}

    @property
    def heading(self) -> dict[str, int]:
        """The coordinate of space that each axis runs along most nearly."""
        weights = np.abs(self.affine[:3, :3]) / [*self.spacing.values()]
        best = max(itertools.permutations(range(3)), key=lambda p: weights[p, range(3)].sum())
        return dict(zip(XYZ, best, strict=True))

    @property
    def orientation(self) -> str:
        """Where in the patient each spatial axis leads, as in RAS. Or its letter, as in Z,Y,X."""
        if not self.anatomical:
            return ",".join(self.axes[2:].upper())
        headings = ((self.heading[axis], XYZ.index(axis)) for axis in self.axes[2:])
        return "".join(_DIRECTIONS[to][int(self.affine[to, at] > 0)] for to, at in headings)

    @property
    def origin(self) -> dict[str, float]:
        """The first voxel's coordinate along each axis, for formats that hold no directions."""
        return {axis: float(self.affine[at, 3]) for axis, at in self.heading.items()}

    def in_unit(self, unit: str) -> Self:
        if self.unit is None:
            return self
        scale = np.diag([*[factor(self.unit, unit)] * 3, 1])
        return replace(self, affine=scale @ self.affine, unit=unit)

    def sizes(self, shape: Sequence[int]) -> dict[str, int]:
        """Of t, c, z, y and x. An axis that the tensor lacks has size 1."""
        return dict.fromkeys("tczyx", 1) | dict(zip(self.axes, shape, strict=True))

    def letters_in(self, order: str, shape: Sequence[int]) -> dict[str, str]:
        """The new letter of each axis, if an array's order is to be kept and called `order`."""
        kept = [a for a in XYZ if a in self.axes[2:] or self.sizes(shape)[a] > 1]
        ours, theirs = ([axis for axis in one if axis in kept] for one in (self.order, order))
        return dict(zip(XYZ, XYZ, strict=True)) | dict(zip(ours, theirs, strict=True))

    def renamed(self, letters: Mapping[str, str]) -> Self:
        """The same voxels in the same places, with other letters for x, y and z."""
        table = str.maketrans(dict(letters))
        texts = {
            name: getattr(self, name).translate(table) for name in ("axes", "order", "measured")
        }
        columns = [*map(XYZ.translate(table).index, XYZ), 3]
        return replace(self, affine=self.affine[:, columns] if self.named else self.affine, **texts)

    def change(self, voxel_map: ArrayLike) -> Matrix:
        """A map between the spatial indices of two tensors, as one between those along x, y, z."""
        change, at = np.eye(4), [*map(XYZ.index, self.axes[2:]), 3]
        change[np.ix_(at, at)] = voxel_map
        return change

    def following(self, change: Matrix) -> Self:
        """Of a result whose voxel `v` lies at this scan's voxel `change @ v`."""
        if not self.named or np.array_equal(change, np.eye(4)):
            return self
        came_from = (XYZ[at] for at in np.abs(change[:3, :3]).argmax(axis=0))
        measured = "".join(a for a, b in zip(XYZ, came_from, strict=True) if b in self.measured)
        return replace(self, affine=self.affine @ change, measured=measured, placed=True)

    def note(self, shape: Sequence[int]) -> str:
        """All that is known, for formats whose own fields hold only a part."""
        known = {name: getattr(self, name) for name in ("unit", "measured", "placed", "anatomical")}
        sizes = [self.sizes(shape)[axis] for axis in XYZ]
        return json.dumps({"sizes": sizes, "affine_lps": self.affine.tolist(), **known})

    def completed(self, note: Any, shape: Sequence[int]) -> Self:
        """By a `note`, unless the file's size or own fields have been changed since."""
        try:
            found = json.loads(note)
            sizes, affine = found.pop("sizes"), np.array(found.pop("affine_lps"), np.float64)
            noted = replace(self, affine=affine.reshape(4, 4), **found)
        except (AttributeError, KeyError, TypeError, ValueError):
            return self
        scale = factor(noted.unit, self.unit)
        agrees = sizes == [self.sizes(shape)[axis] for axis in XYZ]
        for axis in self.measured:
            step = self.spacing[axis]
            agrees &= abs(noted.spacing[axis] * scale - step) < 1e-4 * step
            if self.placed:
                agrees &= abs(noted.origin[axis] * scale - self.origin[axis]) < _SAME_PLACE * step
        return noted if agrees else self

    def describe(self, shape: Sequence[int]) -> str:
        axes = [axis for axis in XYZ if axis in self.axes]
        text = " × ".join(str(self.sizes(shape)[axis]) for axis in axes) + " voxels of "
        text += " × ".join(f"{self.spacing[axis]:.6g}" for axis in axes)
        text += f" {SYMBOLS[self.unit]}" if self.unit else ""
        if self.placed:
            text += f" from {_point(self.affine[:3, 3])}"
        if self.anatomical:
            columns = (self.affine[:3, XYZ.index(axis)] / self.spacing[axis] for axis in axes)
            text += f" along {', '.join(map(_point, columns))}"
        return text


def stretch(before: Sequence[int], after: Sequence[int]) -> Matrix:
    """The voxel map of a result that covers the same space as its scan."""
    steps = np.divide(before, after)
    voxel_map = np.diag([*steps, 1])
    voxel_map[:-1, -1] = (steps - 1) / 2
    return voxel_map


class Turn(NamedTuple):
    """Makes one tensor of another: `tensor.permute(axes).flip(flips)`."""

    axes: tuple[int, ...]
    flips: tuple[int, ...]


def turn_between(stored: str, wanted: str) -> Turn | None:
    """From one `orientation` to another, or None if they do not run along the same lines."""
    ours, theirs = (text.replace(",", "") for text in (stored, wanted))
    line = {end: ends for ends in _DIRECTIONS for end in ends}
    found, needed = ([line.get(letter, letter) for letter in text] for text in (ours, theirs))
    if sorted(found) != sorted(needed):
        return None
    flips = (at for at, letter in enumerate(theirs, 2) if letter not in ours)
    return Turn((0, 1, *(found.index(one) + 2 for one in needed)), tuple(flips))


def turn_onto(
    grid: Geometry, grid_shape: Sequence[int], scan: Geometry, scan_shape: Sequence[int]
) -> Turn | None:
    """How a scan comes to lie on a grid voxel for voxel, or None if that would take resampling."""
    scan = scan.in_unit(grid.unit) if grid.unit else scan
    wanted, found = grid.sizes(grid_shape), scan.sizes(scan_shape)
    last = np.array([wanted[axis] - 1 for axis in XYZ])
    corners = np.array([[*corner, 1] for corner in itertools.product(*((0, n) for n in last))]).T
    to_grid = np.linalg.inv(grid.affine) @ scan.affine

    def turn(sources: Sequence[str], flipped: Sequence[bool]) -> Turn:
        """Under a 2-D network, z is the batch even where that has another name."""
        axes = [*range(len(grid.axes))]
        for axis, source in zip(XYZ, sources, strict=True):
            axes[max(grid.axes.find(axis), 0)] = max(scan.axes.find(source), 0)
        flips = (grid.axes.index(axis) for axis in itertools.compress(XYZ, flipped))
        return Turn(tuple(axes), tuple(flips))

    def fits(sources: Sequence[str]) -> bool:
        can_move = sources[2] == "z" or ("z" in grid.axes and "z" in scan.axes)
        return can_move and all(wanted[a] == found[b] for a, b in zip(XYZ, sources, strict=True))

    if grid.placed or scan.placed:
        for sources in filter(fits, itertools.permutations(XYZ)):
            for flipped in itertools.product((False, True), repeat=3):
                theirs = np.ones_like(corners)
                for at, source in enumerate(sources):
                    row = last[at] - corners[at] if flipped[at] else corners[at]
                    theirs[XYZ.index(source)] = row
                if np.abs(to_grid @ theirs - corners).max() < _SAME_PLACE:
                    return turn(sources, flipped)
    if grid.placed and scan.placed:
        return None
    # One of them does not say where it lies, so equal voxels are all that can be asked.
    by_index = tuple(grid.letters_in(scan.order, grid_shape).values())
    for sources in filter(fits, [by_index] * (grid.indexed or scan.indexed) + [tuple(XYZ)]):
        drifts = (
            abs(scan.spacing[b] / grid.spacing[a] - 1) * (wanted[a] - 1)
            for a, b in zip(XYZ, sources, strict=True)
            if a in grid.measured and b in scan.measured
        )
        if max(drifts, default=0) < _SAME_PLACE:
            return turn(sources, (False,) * 3)
    return None


def _point(values: Matrix) -> str:
    return "(" + ", ".join(f"{round(value, 9) + 0:.6g}" for value in values.tolist()) + ")"
