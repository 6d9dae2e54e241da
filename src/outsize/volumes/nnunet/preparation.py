"""Crop, normalise and resample a scan for nnU-Net's network, and bring its scores back."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes.files import VolumeWriter
from outsize.volumes.files.raw import RawArray
from outsize.volumes.nnunet.frames import Frame
from outsize.volumes.nnunet.plans import Interpolation, Plans
from outsize.volumes.processing import NAN_SCORES, blocks_in_order, slices, with_moments
from outsize.volumes.regions import Region, crop, lengths, overlap, whole
from outsize.volumes.resampling import Resizing

_BLOCK_VALUES = 1 << 20
WORKING_BYTES = (48 << 20) + 40 * _BLOCK_VALUES  # SciPy and the weights; a block and its copies
_LEAST_SCALE = 1e-8
_INSIDE, _UNDECIDED, _OUTSIDE = range(3)  # A zero is outside if zeros join it to the border.


def nonzero_box(frame: Frame) -> Region:
    """All of a scan that is all zeros."""
    found = [torch.zeros(size, dtype=torch.bool, device="cpu") for size in frame.shape]
    for region in _blocks(frame, frame.shape, frame.channels):
        if not (values := frame.read(region)).isfinite().all():
            raise DataError(f"{frame.scan.path} holds values that are not finite.")
        marks = values.ne(0).any(0)
        for axis, span in enumerate(slices(region)):
            found[axis][span] |= marks.any(_others(axis))
    places = [one.nonzero()[:, 0].tolist() for one in found]
    return tuple((one[0], one[-1] + 1) for one in places) if places[0] else whole(frame.shape)


class Preparation:
    """Of the `box` of one scan. Regions count from the box's corner."""

    def __init__(self, frame: Frame, plans: Plans, box: Region) -> None:
        self._frame, self._plans, self._box, self._size = frame, plans, box, lengths(box)
        self._spacing = (*frame.spacing[: 3 - len(plans.spacing)], *plans.spacing)
        axes = zip(frame.spacing, self._spacing, self._size, strict=True)
        self.shape = tuple(round(own / wanted * size) for own, wanted, size in axes)
        """What the network gets."""
        if min(self.shape) < 1:
            raise DataError(
                f"what is not zero in {frame.scan.path} is less than one voxel thick at the "
                f"spacing of the nnU-Net plans, {[*plans.spacing]}. Its own is {[*frame.spacing]}."
            )
        self._is_masked = any(map(plans.is_masked, range(frame.channels)))
        self.scratch_bytes = math.prod(self._size) * self._is_masked

    def fill(self, prepared: RawArray, scratch: Path) -> None:
        """`prepared` has a batch of one, the channels, and `shape`."""
        how, channels = self._plans.resampling_fn_data_kwargs, self._frame.channels
        coarse = how.coarse_axis(self._frame.spacing, self._spacing)
        resizing = _resizing(self._size, self.shape, how, coarse)
        with self._mask(scratch) as inside:
            normalised = self._normaliser(inside)
            overshoots = how.order > 1 and self._size != self.shape
            limits = self._limits(normalised, coarse) if overshoots else None
            for region in resizing.blocks(_BLOCK_VALUES // channels):
                held = resizing.footprint(region)
                values = resizing.along(_others(coarse), normalised(held), region)
                if limits is not None:
                    values.clamp_(*limits[_slices_of(held, coarse)])
                values = resizing.along([] if coarse is None else [coarse], values, region)
                prepared.write((slice(0, 1), slice(0, channels), *slices(region)), values[None])

    def restore(self, scores: RawArray, result: VolumeWriter, *, argmax: bool) -> None:
        """Write labels or probabilities. Outside the box there is only background."""
        how, classes = self._plans.resampling_fn_probabilities_kwargs, scores.shape[1]
        coarse = how.coarse_axis(self._spacing, self._frame.spacing)
        resizing = _resizing(self.shape, self._size, how, coarse)
        background = torch.zeros(result.shape[1], 1, 1, 1, dtype=result.dtype, device="cpu")
        background[0] = not (argmax or self._plans.regions)
        for region in _blocks(self._frame, self._frame.shape, len(background)):
            if overlap(region, self._box) != region:
                self._frame.write(result, region, background.expand(-1, *lengths(region)))
        for region in resizing.blocks(_BLOCK_VALUES // classes):
            held = resizing.footprint(region)
            values = torch.empty(1, classes, *lengths(held), dtype=scores.dtype, device="cpu")
            scores.read((slice(0, 1), slice(0, classes), *slices(held)), values)
            if not values.isfinite().all():
                raise DataError(NAN_SCORES)
            values = resizing.along(range(3), values[0], region)
            values = _decided(values, self._plans.regions, argmax)
            self._frame.write(result, self._in_scan(region), values.to(result.dtype))

    def _in_scan(self, region: Region) -> Region:
        return tuple((a + at, b + at) for (a, b), (at, _) in zip(region, self._box, strict=True))

    def _blocks(self) -> Iterator[Region]:
        return _blocks(self._frame, self._size, self._frame.channels)

    def _read(self, region: Region) -> Tensor:
        return self._frame.read(self._in_scan(region))

    @contextlib.contextmanager
    def _mask(self, scratch: Path) -> Iterator[Callable[[Region], Tensor]]:
        """Gives the voxels that are not zero in every channel, and the holes among them."""
        shape = self._size if self._is_masked else (0, 0, 0)
        with RawArray.scratch(scratch, shape, torch.uint8, order=self._frame.order) as states:
            if self._is_masked:
                for region in self._blocks():
                    states.write(slices(region), self._read(region).eq(0).all(0))
                blocks = [*self._blocks()]
                while sum(_spread(states, region) for region in blocks):
                    blocks.reverse()
            yield lambda region: _states(states, region) != _OUTSIDE

    def _normaliser(self, inside: Callable[[Region], Tensor]) -> Callable[[Region], Tensor]:
        plans, channels = self._plans, range(self._frame.channels)
        moments: list[Tensor | None] = [None for _ in channels]
        lows, highs = [math.inf for _ in channels], [-math.inf for _ in channels]
        needs_none = {*plans.normalization_schemes} <= {"CTNormalization", "NoNormalization"}
        for region in () if needs_none else self._blocks():
            for at, values in enumerate(self._read(region)):
                counted = values[inside(region)] if plans.is_masked(at) else values.flatten()
                if len(counted):
                    lows[at] = min(lows[at], float(counted.min()))
                    highs[at] = max(highs[at], float(counted.max()))
                    moments[at] = with_moments(moments[at], counted.double())
        steps = [self._step(at, moments[at], lows[at], highs[at]) for at in channels]

        def normalised(region: Region) -> Tensor:
            block = self._read(region)
            for at, (low, high, shift, scale) in enumerate(steps):
                block[at].clamp_(low, high).sub_(shift).div_(max(scale, _LEAST_SCALE))
                if plans.is_masked(at):
                    block[at].mul_(inside(region))
            return block

        return normalised

    def _step(
        self, channel: int, moments: Tensor | None, low: float, high: float
    ) -> tuple[float, float, float, float]:
        """The range to clip a channel to, and then what to subtract and to divide by."""
        shift, scale = 0.0, 1.0
        match self._plans.normalization_schemes[channel]:
            case "CTNormalization":
                known = self._plans.foreground_intensity_properties_per_channel[channel]
                return known.percentile_00_5, known.percentile_99_5, known.mean, known.std
            case "ZScoreNormalization" if moments is not None:
                count, shift, squares = moments.tolist()
                scale = math.sqrt(squares / count)
            case "RescaleTo01Normalization":
                shift, scale = low, high - low
            case "RGBTo01Normalization":
                if low < 0 or high > 255:
                    raise DataError(
                        f"the nnU-Net plans take colours from 0 to 255, but "
                        f"{self._frame.scan.path} has values from {low:g} to {high:g}."
                    )
                scale = 255
        return -math.inf, math.inf, shift, scale

    def _limits(self, normalised: Callable[[Region], Tensor], coarse: int | None) -> Tensor:
        """The least and the greatest value of each channel, or of each of its thick slices."""
        shape = [size if axis == coarse else 1 for axis, size in enumerate(self._size)]
        limits = torch.full((2, self._frame.channels, *shape), math.inf, device="cpu")
        limits[1] = -math.inf
        dims = [axis + 1 for axis in _others(coarse)]
        for region in self._blocks():
            values, (low, high) = normalised(region), limits[_slices_of(region, coarse)]
            low.clamp_(max=values.amin(dims, keepdim=True))
            high.clamp_(min=values.amax(dims, keepdim=True))
        return limits


def _blocks(frame: Frame, size: Sequence[int], channels: int) -> Iterator[Region]:
    return blocks_in_order(whole(size), _BLOCK_VALUES // channels, frame.order)


def _others(axis: int | None) -> list[int]:
    return [other for other in range(3) if other != axis]


def _slices_of(region: Region, coarse: int | None) -> tuple[slice, ...]:
    spans = (span if at == coarse else slice(None) for at, span in enumerate(slices(region)))
    return slice(None), slice(None), *spans


def _resizing(
    before: tuple[int, ...], after: tuple[int, ...], how: Interpolation, coarse: int | None
) -> Resizing:
    return Resizing(before, after, [how.order_z if at == coarse else how.order for at in range(3)])


def _states(states: RawArray, region: Region) -> Tensor:
    """What lies beyond the array is outside."""
    block = torch.full(lengths(region), _OUTSIDE, dtype=torch.uint8, device="cpu")
    within = overlap(region, whole(states.shape))
    assert within
    states.read(slices(within), crop(block, region, within))
    return block


def _spread(states: RawArray, region: Region) -> bool:
    """Mark the zeros in a block that join those outside. Return whether there were any."""
    wide = tuple((start - 1, stop + 1) for start, stop in region)
    block = _states(states, wide).numpy()
    parts, count = ndimage.label(block != _INSIDE)
    is_outside = np.zeros(count + 1, bool)
    is_outside[parts[block == _OUTSIDE]] = True
    block, parts = block[1:-1, 1:-1, 1:-1], parts[1:-1, 1:-1, 1:-1]
    if has_spread := (reached := is_outside[parts] & (block == _UNDECIDED)).any():
        block[reached] = _OUTSIDE
        states.write(slices(region), torch.from_numpy(block))
    return bool(has_spread)


def _decided(scores: Tensor, regions: Sequence[int] | None, argmax: bool) -> Tensor:
    if not argmax:
        return scores.sigmoid() if regions else scores.softmax(0)
    if not regions:
        return scores.max(0, keepdim=True).indices
    labels = torch.zeros_like(scores[:1], dtype=torch.int32)
    for label, own in zip(regions, scores, strict=True):
        labels.masked_fill_(own > 0, label)
    return labels
