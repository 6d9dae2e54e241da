"""Run a network on overlapping patches, and blend its results with Gaussian weights.

The patches and their weights are those of MONAI's `sliding_window_inference`. They are visited
layer by layer along a file's slowest axis, so only the sums of one layer are held at a time.
"""

import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from outsize.cluster import collectives, rank
from outsize.devices.choice import HOST, Device
from outsize.errors import ArgumentError, DataError, UnsupportedError
from outsize.volumes import placement, processing, sharing
from outsize.volumes.buffers import allocate
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.files.raw import WORKING_BYTES, RawArray
from outsize.volumes.jobs import check_budget, check_disk, input_dtype, volumes_among
from outsize.volumes.plans import Plan
from outsize.volumes.precision import Precision
from outsize.volumes.predictors import choose_predictor
from outsize.volumes.processing import Scaling, blocks_in_order, slices, spatial_order
from outsize.volumes.regions import (
    Region,
    crop,
    cut,
    even_seams,
    lengths,
    overlap,
    slabs,
    unwrap,
    whole,
)
from outsize.volumes.running.forward import Progress

Size = int | Sequence[int]

_SIGMA = 0.125  # of a patch's side
_LEAST_WEIGHT = 1e-3
_LINES = 32  # values along the last axis, which fill whole lines of the cache
_BLOCK_VALUES = 1 << 20
_BLOCK_BYTES = 24 * _BLOCK_VALUES  # A block of sums, its copies, and its labels as 64-bit indices.


@dataclass(frozen=True)
class Patching:
    size: tuple[int, ...]
    overlap: float
    mirror: tuple[int, ...]

    @classmethod
    def checked(cls, patch: Size, overlap: float, mirror: bool | Sequence[int], axes: int) -> Self:
        size = tuple(patch) if isinstance(patch, Sequence) else (patch,) * axes
        if len(size) != axes or not all(isinstance(n, numbers.Integral) and n > 0 for n in size):
            raise ArgumentError(
                f"patch must be one length in voxels, or one for each of the model's {axes} "
                f"spatial axes, not {patch!r}."
            )
        if not 0 <= overlap < 1:
            raise ArgumentError(f"overlap is a fraction from 0 to below 1, not {overlap}.")
        flipped = sorted({*mirror}) if isinstance(mirror, Sequence) else range(axes * bool(mirror))
        if not {*flipped} <= {*range(axes)}:
            raise ArgumentError(f"mirror names spatial axes from 0 to {axes - 1}, not {mirror}.")
        return cls(tuple(map(int, size)), overlap, tuple(flipped))

    def over_slices(self) -> Self:
        return replace(self, size=(1, *self.size), mirror=tuple(axis + 1 for axis in self.mirror))

    def starts(self, axis: int, length: int) -> list[int]:
        """The last patch ends with the volume. One that is longer has the volume at its middle."""
        side = self.size[axis]
        if length <= side:
            return [-((side - length) // 2)]
        return [*range(0, length - side, max(int(side * (1 - self.overlap)), 1)), length - side]

    def regions(self, spatial: Sequence[int], order: Sequence[int]) -> Iterator[Region]:
        for corner in itertools.product(*(self.starts(axis, spatial[axis]) for axis in order)):
            starts = [corner[order.index(axis)] for axis in range(len(order))]
            yield tuple((at, at + side) for at, side in zip(starts, self.size, strict=True))

    def flips(self) -> list[tuple[int, ...]]:
        """The tensor's axes to flip, for each mirroring. The first is none."""
        axes = [axis + 2 for axis in self.mirror]
        return [some for n in range(len(axes) + 1) for some in itertools.combinations(axes, n)]

    def weights(self, shape: Sequence[int]) -> Tensor:
        """For a result of this spatial shape."""
        bells = []
        for side in self.size:
            offsets = torch.arange(side, dtype=torch.float32, device=HOST) - (side - 1) / 2
            bells.append(torch.exp(offsets**2 / (-2 * (_SIGMA * side) ** 2)))
        weights = functools.reduce(lambda a, b: a[..., None] * b, bells).clamp_(min=_LEAST_WEIGHT)
        return nn.functional.interpolate(weights[None, None], tuple(shape), mode="nearest-exact")[0]


class Blend:
    """One result: the weighted sums of the patches that are under way, and where it goes.

    The sums are a ring of planes, as deep as a patch. Its last channel sums the weights.
    """

    def __init__(self, like: Any, job: "PatchJob") -> None:
        patching, spatial, argmax = job.patching, job.spatial, job.argmax
        if len(like.shape) != len(spatial) + 2 or not like.dtype.is_floating_point:
            raise UnsupportedError(
                f"patches blend volumes of scores, but the model gives {like.dtype} "
                f"{[*like.shape]}. Return only those, and ask for argmax if you want labels."
            )
        self._channels, self._patch = like.shape[1], tuple(like.shape[2:])
        self._scales = [*map(Fraction, self._patch, patching.size)]
        for axis, scale in enumerate(self._scales):
            places = [spatial[axis], *patching.starts(axis, spatial[axis])]
            if 1 not in scale.as_integer_ratio() or any(at * scale % 1 for at in places):
                raise UnsupportedError(
                    f"the model turns a patch of {[*patching.size]} into {[*self._patch]}, and "
                    f"such results do not fit together on a volume of {[*spatial]}. Pad or resize "
                    "inside the model, so that its result is the patch's size or a multiple of it."
                )
        self._spatial = lengths(self.scaled(whole(spatial)))
        self._slabs = [
            (span, *whole(self._spatial[1:])) for span in slabs(job.seams, self._spatial[0])
        ]
        self._own, self._argmax = self._slabs[job.rank], argmax
        self.shape = (job.samples, 1 if argmax else self._channels, *self._spatial)
        self.slab_shape = (*self.shape[:2], *lengths(self._own))
        self.dtype = processing.label_dtype(self._channels) if argmax else like.dtype
        self._sum_dtype = torch.promote_types(like.dtype, torch.float32)
        self._weights = patching.weights(self._patch)
        self.patch_bytes = (self._channels + 1) * math.prod(self._patch) * self._sum_dtype.itemsize
        self.threshold: float | None = None

    def scaled(self, region: Region) -> Region:
        pairs = zip(region, self._scales, strict=True)
        return tuple((int(start * scale), int(stop * scale)) for (start, stop), scale in pairs)

    def parts(self, region: Region) -> list[Region | None]:
        """What each worker holds of a patch's result."""
        return [overlap(self.scaled(region), slab) for slab in self._slabs]

    def ring_bytes(self, sweep: int) -> int:
        """Of the worker that needs most, so that all decide alike."""
        rings = (self._ring_shape(slab, sweep) for slab in self._slabs)
        return max(map(math.prod, rings)) * self._sum_dtype.itemsize

    def _ring_shape(self, slab: Region, sweep: int) -> list[int]:
        sizes = [*lengths(slab)]
        sizes[sweep] = min(sizes[sweep], self._patch[sweep])
        return [self._channels + 1, *sizes]

    @contextlib.contextmanager
    def filling(
        self, place: Tensor | VolumeWriter, order: Sequence[int], scratch: Path | None
    ) -> Iterator[None]:
        """With `scratch`, the sums lie in a file there."""
        self._place, self._order, self._done = place, order, self._own[order[0]][0]
        shape = self._ring_shape(self._own, order[0])
        self._ring: Tensor | RawArray
        with contextlib.ExitStack() as stack:
            if scratch and min(shape):
                axes = (*(axis + 1 for axis in order), 0)  # for long runs
                ring = RawArray.scratch(scratch, shape, self._sum_dtype, order=axes)
                self._ring = stack.enter_context(ring)
            else:
                self._ring = allocate(shape, self._sum_dtype, HOST)
            yield

    @contextlib.contextmanager
    def _sums(self, block: Region, where: Region) -> Iterator[Tensor]:
        index = (slice(0, self._channels + 1), *slices(where))
        if isinstance(ring := self._ring, Tensor):
            yield ring[index]
            return
        shape = [self._channels + 1, *lengths(block)]
        held = ring.laid_out(shape, lambda s, dtype: torch.empty(s, dtype=dtype, device=HOST))
        ring.read(index, held)
        yield held
        ring.write(index, held)

    def _blocks(
        self, region: Region, *, for_place: bool = False
    ) -> Iterator[tuple[Region, Region]]:
        """Blocks that cover a region of the result, each with its place in the ring."""
        sweep, voxels = self._order[0], _BLOCK_VALUES // (self._channels + 1)
        first = self._own[sweep][0]
        span = (region[sweep][0] - first, region[sweep][1] - first)
        for (start, stop), (at, _) in unwrap(span, self._ring.shape[sweep + 1]):
            piece = (*region[:sweep], (first + start, first + stop), *region[sweep + 1 :])
            origin = [own for own, _ in self._own]
            origin[sweep] = first + start - at
            for block in self._cut(piece, voxels, for_place):
                yield block, tuple((a - o, b - o) for (a, b), o in zip(block, origin, strict=True))

    def _cut(self, region: Region, voxels: int, for_place: bool) -> Iterator[Region]:
        """Sums in memory lie as the patches do, which a file may have the other way round."""
        last = len(region) - 1
        if isinstance(self._ring, RawArray) or (for_place and self._order[-1] == last):
            yield from blocks_in_order(region, voxels, self._order)
        elif for_place:
            order = [*(axis for axis in self._order if axis != last), last]
            for span in cut(region[last], _LINES):
                yield from blocks_in_order((*region[:last], span), voxels, order)
        else:
            yield region

    def add(self, region: Region, part: Region, values: Tensor) -> None:
        """`values` are the `part` of the result for the patch at `region`."""
        for block, where in self._blocks(part):
            weights = crop(self._weights, self.scaled(region), block)
            with self._sums(block, where) as sums:
                sums[:-1].addcmul_(crop(values, part, block), weights)
                sums[-1:].add_(weights)

    def finish(self, sample: int, coming: Region | None) -> None:
        """Write the planes that lie before the next patch, or all of a sample's last."""
        sweep = self._order[0]
        first, last = self._own[sweep]
        stop = min(self.scaled(coming)[sweep][0], last) if coming else last
        if stop > self._done:
            planes = (*self._own[:sweep], (self._done, stop), *self._own[sweep + 1 :])
            for block, where in self._blocks(planes, for_place=True):
                with self._sums(block, where) as sums:
                    self._write(sample, block, sums[:-1].div_(sums[-1:]))
                    sums.zero_()
        self._done = max(stop, self._done) if coming else first

    def _write(self, sample: int, block: Region, scores: Tensor) -> None:
        result = self._labels(scores) if self._argmax else scores
        if isinstance(self._place, Tensor):
            crop(self._place[sample], self._own, block).copy_(result)
        else:
            where = (slice(sample, sample + 1), slice(0, len(result)), *slices(block))
            self._place.write(where, result[None].to(self.dtype))

    def _labels(self, scores: Tensor) -> Tensor:
        best, labels = scores.max(0, keepdim=True)
        if best.isnan().any():
            raise DataError(processing.NAN_SCORES)
        if self.threshold is None:
            return labels
        if self.threshold and ((best < 0) | (best > 1.001)).any():
            raise UnsupportedError(
                "the model's one channel looked like probabilities in the first patch, and like "
                "logits later. End the model with a sigmoid."
            )
        return best > self.threshold


class PatchJob:
    """One call of a model by patches. Workers take patches in turn, and each sums a slab."""

    def __init__(
        self,
        model: nn.Module,
        sources: Sequence[Any],
        patching: Patching,
        device: Device | None,
        *,
        scalings: Mapping[int, Scaling],
        argmax: bool,
        precision: Precision,
        sharded: bool,
        workers: int,
    ) -> None:
        self.patching, self.argmax, self._scalings = patching, argmax, scalings
        self._model, self._sharded, self._precision = model, sharded, precision
        self._volumes = volumes_among(sources)
        shapes = [tuple(volume.shape) for volume in self._volumes.values()]
        self.seams, self.rank = even_seams(shapes[0][2], workers), 0
        if sharded:
            self.seams, shapes = sharing.join_slabs([*self._volumes.values()])
            self.rank = rank()
        if len({(shape[0], shape[2:]) for shape in shapes}) > 1 or min(map(min, shapes)) < 1:
            raise ArgumentError(
                f"patches need volumes of one size that are not empty, not {[*map(list, shapes)]}."
            )
        self.samples, self.spatial = shapes[0][0], shapes[0][2:]
        self._device = placement.choose(model, self._volumes.values(), device)[1]
        dtype = input_dtype(model)
        self._inputs = [*sources]
        for at, volume in self._volumes.items():
            is_kept = isinstance(volume, Tensor) and (
                volume.is_floating_point() or at not in scalings
            )
            own = volume.dtype if is_kept else dtype
            self._inputs[at] = allocate((1, volume.shape[1], *patching.size), own, HOST)
        self._order = spatial_order(next(iter(self._volumes.values())))

    def study(self, memory: int, device_memory: int | None, scratch: Path, *, runs: bool) -> None:
        """Find out what the model gives, in `blends`. Some must run on a patch to show it."""
        self._memory, self._scratch = memory, scratch
        if runs and not self._sharded:
            self._fill(0, next(self.patching.regions(self.spatial, self._order)))
        self._predictor = choose_predictor(
            self._model,
            self._inputs,
            self._device,
            memory,
            device_memory,
            scratch,
            self.argmax,
            self._precision,
        )
        self.blends = [Blend(result, self) for result in self._predictor.results]
        if not self.blends:
            raise ArgumentError(
                "the model must return tensors, alone or in tuples, lists or dicts."
            )
        self.assemble = self._predictor.assemble

    def prepare(self, places: Mapping[int, Tensor | VolumeWriter]) -> None:
        """Share out the budget. `places` are those that the caller has for results."""
        self._writers = [place for place in places.values() if isinstance(place, VolumeWriter)]
        if self._writers:
            self._order = spatial_order(self._writers[0])
        files: list[VolumeFile | VolumeWriter] = [*self._writers]
        files += [volume for volume in self._volumes.values() if isinstance(volume, VolumeFile)]
        flips = len(self.patching.flips()) > 1
        fixed = _BLOCK_BYTES + WORKING_BYTES + sum(file.working_bytes for file in files)
        fixed += sum(self._inputs[at].nbytes for at in self._volumes) * (3 + 2 * flips)
        fixed += sum(b.patch_bytes for b in self.blends) * (1 + 2 * flips + 2 * self._sharded)
        rings = sum(blend.ring_bytes(self._order[0]) for blend in self.blends)
        room = self._memory - fixed
        needs = self._predictor.needs(room - rings) if 2 * rings <= room else None
        self._spills = needs is None or needs.memory > room - rings
        if needs is None or self._spills:
            needs = self._predictor.needs(room)
        self.memory = fixed + needs.memory + rings * (not self._spills)
        self.disk = needs.disk + rings * self._spills + sum(file.scratch_bytes for file in files)
        self._device_memory = needs.device_memory
        check_budget("memory", self.memory, self._memory)
        if self._sharded:
            state = [*self._model.parameters(), *self._model.buffers()]
            sharing.agree(
                None, state, repr((self.patching, self.argmax, self._precision)), self._memory, None
            )

    def _count(self) -> int:
        starts = (self.patching.starts(*axis) for axis in enumerate(self.spatial))
        return self.samples * math.prod(map(len, starts))

    def plan(self) -> Plan:
        sizes = ("×".join(map(str, shape)) for shape in (self.blends[0].shape, self.patching.size))
        sums = "on disk" if self._spills else "in memory"
        work = f"the model on patches, {self._predictor.way}; sums {sums}"
        row = ("1", *sizes, str(self._count()), "output", work)
        needs = self.memory, self._device_memory, self.disk
        return Plan(1, self._count(), *needs, self._scratch, False, [row])

    def check_room(self, places: Mapping[int, Tensor | VolumeWriter]) -> None:
        check_disk(self._scratch, self.disk, self._writers)
        fresh = [blend for at, blend in enumerate(self.blends) if at not in places]
        placement.require_host(
            self.memory, sum(math.prod(b.slab_shape) * b.dtype.itemsize for b in fresh)
        )

    def run(
        self, given: Mapping[int, Tensor | VolumeWriter], progress: Progress | None
    ) -> list[Any]:
        """Return the results, in the places `given` or in new tensors beside the input."""
        home = placement.device_of(self._volumes.values())
        places = [
            given[at] if at in given else allocate(blend.slab_shape, blend.dtype, home)
            for at, blend in enumerate(self.blends)
        ]
        regions, workers = [*self.patching.regions(self.spatial, self._order)], len(self.seams) - 1
        patches = itertools.product(range(self.samples), range(len(regions)))
        with contextlib.ExitStack() as stack:
            for blend, place in zip(self.blends, places, strict=True):
                scratch = self._scratch if self._spills else None
                stack.enter_context(blend.filling(place, self._order, scratch))
            stack.enter_context(self._predictor.running())
            for done in range(0, self._count(), workers):
                turn = [*itertools.islice(patches, workers)]
                for worker, (sample, at) in enumerate(turn):
                    self._fill(sample, regions[at], worker)
                results = self._predict() if self.rank < len(turn) else []
                if not done and self.argmax:
                    self._choose_threshold(results)
                for worker, (sample, at) in enumerate(turn):
                    coming = regions[at + 1] if at + 1 < len(regions) else None
                    for number, blend in enumerate(self.blends):
                        result = results[number][0] if worker == self.rank else None
                        self._deliver(blend, regions[at], worker, result)
                        blend.finish(sample, coming)
                if progress:
                    progress((done + len(turn)) / self._count())
        return places

    def _fill(self, sample: int, region: Region, worker: int = 0) -> None:
        """Put a patch into that worker's inputs. What lies beyond the volume is zero."""
        inside = overlap(region, whole(self.spatial))
        assert inside
        for at, volume in self._volumes.items():
            tile = self._inputs[at]
            if worker == self.rank and inside != region:
                tile.zero_()
            part = crop(tile, region, inside)
            if isinstance(volume, Tensor):
                self._fetch(volume[sample : sample + 1], inside, worker, part)
            elif worker == self.rank:
                leading = slice(sample, sample + 1), slice(0, tile.shape[1])
                volume.read((*leading, *slices(inside)), part)
            if worker == self.rank and (scaling := self._scalings.get(at)):
                part.copy_(scaling.applied(part, sample))

    def _fetch(self, slab: Tensor, region: Region, worker: int, into: Tensor) -> None:
        seams = self.seams if self._sharded else (0, self.spatial[0])
        holds = [(span, *whole(self.spatial[1:])) for span in itertools.pairwise(seams)]
        parts = {at: part for at, held in enumerate(holds) if (part := overlap(held, region))}
        mine = parts.get(self.rank)
        outgoing = {worker: [crop(slab, holds[self.rank], mine)]} if mine else {}
        for owner, (piece,) in self._exchange(outgoing, [*parts] * (worker == self.rank)).items():
            crop(into, region, parts[owner]).copy_(piece)

    def _deliver(self, blend: Blend, region: Region, worker: int, result: Tensor | None) -> None:
        """One worker's patch at a time, so the sums have the same order on any number of them."""
        parts, outgoing = blend.parts(region), {}
        if result is not None:
            holds = blend.scaled(region)
            outgoing = {at: [crop(result, holds, part)] for at, part in enumerate(parts) if part}
        mine = parts[self.rank]
        for (piece,) in self._exchange(outgoing, [worker] * bool(mine)).values():
            assert mine
            blend.add(region, mine, piece)

    def _exchange(
        self, outgoing: dict[int, list[Tensor]], sources: list[int]
    ) -> dict[int, list[Tensor]]:
        if not self._sharded:
            return outgoing
        on_host = {worker: [piece.cpu()] for worker, (piece,) in outgoing.items()}
        return collectives.exchange(on_host, sources, what="exchanging patches")

    def _predict(self) -> Sequence[Tensor]:
        """The mean over the mirrorings."""
        flips = self.patching.flips()
        if len(flips) == 1:
            return self._predictor()
        kept = {at: self._inputs[at].clone() for at in self._volumes}
        totals = [result.clone() for result in self._predictor()]
        for axes in flips[1:]:
            for at, tile in kept.items():
                self._inputs[at].copy_(tile.flip(axes))
            for total, result in zip(totals, self._predictor(), strict=True):
                total.add_(result.flip(axes))
        return [total.div_(len(flips)) for total in totals]

    def _choose_threshold(self, results: Sequence[Tensor]) -> None:
        if self._predictor.results[0].shape[1] == 1:
            mine = float(processing.threshold(results[0])) if results else None
            found = collectives.gather_objects(mine, what="labelling") if self._sharded else [mine]
            self.blends[0].threshold = found[0]
