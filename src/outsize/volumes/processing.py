"""The steps around a network: turning and normalising a scan, and making labels of scores."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor, nn

from outsize.cluster import collectives
from outsize.errors import ArgumentError, BundleError, DataError
from outsize.torch_private import pytree
from outsize.volumes.files import VolumeFile
from outsize.volumes.geometry import Turn
from outsize.volumes.operators.statistics import Moments
from outsize.volumes.regions import Region, blocks, lengths, whole
from outsize.volumes.tracing import on_tiles

NAN_SCORES = "the model's scores are NaN in places. Does the scan hold NaN?"
_BLOCK_VALUES = 1 << 19
_MAIN_NAMES = ("out", "logits", "pred")  # as torchvision, Hugging Face and MONAI call it


class Training(BaseModel, frozen=True, extra="forbid"):
    """What a network saw when it learnt. A bundle's metadata holds this under "volumes"."""

    patch: tuple[PositiveInt, ...] | PositiveInt | Literal["whole"] | None = None
    normalize: bool = False
    orientation: str | None = None
    """As in `Geometry.orientation`."""
    images: bool = False
    """Whether a 2-D network saw single images, each normalised alone, and no volume's slices."""

    @classmethod
    def recorded(cls, metadata: Mapping[str, Any], bundle: Path) -> Self:
        if not isinstance(record := metadata.get("volumes"), Mapping):
            return cls()
        try:
            return cls.model_validate(record)
        except ValidationError:
            raise BundleError(
                f'the metadata of {bundle} has "volumes": {record}, which should be like '
                '{"patch": [96, 96, 96], "normalize": true}.'
            ) from None


class Turned(nn.Module):
    """Shows a model its input turned, and turns the results back."""

    def __init__(self, model: nn.Module, turn: Turn) -> None:
        super().__init__()
        self.model, self._turn = model, turn

    def forward(self, x: Tensor) -> Any:
        axes, flips = self._turn
        back = [axes.index(axis) for axis in range(len(axes))]

        def turned_back(y: Tensor) -> Tensor:
            return (y.flip(flips) if flips else y).permute(back) if y.ndim == x.ndim else y

        x = x.permute(axes)
        return pytree.tree_map_only(Tensor, turned_back, self.model(x.flip(flips) if flips else x))


class Scaling(NamedTuple):
    """For each sample and channel. Samples that are the slices of one scan share a single row."""

    mean: Tensor
    deviation: Tensor

    def applied(self, x: Tensor, sample: int | None = None) -> Tensor:
        rows = slice(None) if sample is None or len(self.mean) == 1 else [sample]
        x = x if x.is_floating_point() else x.to(torch.float32)
        mean, deviation = (one[rows][(..., *[None] * (x.ndim - 2))].to(x) for one in self)
        return (x - mean) / deviation


def spatial_order(volume: Any) -> list[int]:
    """The spatial axes, from the slowest in a file to the fastest."""
    return [axis - 2 for axis in getattr(volume, "order", range(len(volume.shape))) if axis > 1]


def blocks_in_order(region: Region, voxels: int, order: Sequence[int]) -> Iterator[Region]:
    turned = tuple(region[axis] for axis in order)
    for block in blocks(turned, voxels) if min(lengths(region)) else ():
        yield tuple(block[order.index(axis)] for axis in range(len(order)))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in region)


def read_blocks(
    volume: Tensor | VolumeFile, dtype: torch.dtype, values: int
) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """All of a volume in the order of its file: places, and copies of about `values` each."""
    samples, channels, *spatial = volume.shape
    voxels = values // (samples * channels)
    for region in blocks_in_order(whole(spatial), voxels, spatial_order(volume)):
        where = (slice(0, samples), slice(0, channels), *slices(region))
        block = torch.empty(samples, channels, *lengths(region), dtype=dtype, device="cpu")
        if isinstance(volume, Tensor):
            block.copy_(volume[where])
        else:
            volume.read(where, block)
        yield where, block


def with_moments(total: Tensor | None, values: Tensor) -> Tensor:
    """The `Moments` so far, with those along the last axis of `values`, which are overwritten."""
    mean = values.mean(-1)
    squares = values.sub_(mean[..., None]).square_().sum(-1)
    own = torch.stack([torch.full_like(mean, values.shape[-1]), mean, squares])
    return own if total is None else Moments().merge(total, own)


def measure_scaling(volume: Tensor | VolumeFile, *, sharded: bool = False) -> Scaling:
    """Read the volume once. With `sharded`, a tensor is this worker's slab."""
    total = None
    for _, block in read_blocks(volume, torch.float64, _BLOCK_VALUES):
        total = with_moments(total, block.flatten(2))
    parts = [total]
    if sharded and isinstance(volume, Tensor):
        parts = collectives.gather_objects(total, what="normalising")
    total = functools.reduce(Moments().merge, (part for part in parts if part is not None))
    if _is_sliced(volume):
        total = functools.reduce(Moments().merge, total.split(1, 1))
    count, mean, squares = total
    if not squares.isfinite().all():
        name = volume.path if isinstance(volume, VolumeFile) else "the input"
        raise DataError(f"{name} holds values that are not finite, so it cannot be normalised.")
    deviation = (squares / count).sqrt()
    return Scaling(mean, deviation.where(deviation > 0, 1))


def any_scaling(volume: Tensor | VolumeFile) -> Scaling:
    """Enough for a plan, which reads no voxels."""
    return Scaling(*torch.ones(2, 1 if _is_sliced(volume) else volume.shape[0], volume.shape[1]))


def _is_sliced(volume: Tensor | VolumeFile) -> bool:
    return isinstance(volume, VolumeFile) and volume.layout.axes[0] == "z"


def main_scores(result: Any, rank: int) -> Tensor:
    """Of a network's results, the one that is named as the main one, or else the first largest.

    The others are deep supervision's heads, auxiliary outputs or features.
    """
    if isinstance(result, Mapping):
        result = next((result[name] for name in _MAIN_NAMES if name in result), dict(result))
    found = [one for one in pytree.tree_leaves(result) if isinstance(one, Tensor)]
    scores = [one for one in found if one.ndim == rank and one.is_floating_point()]
    if not scores:
        given = ", ".join(f"{one.dtype} {list(one.shape)}" for one in found) or "no tensor"
        raise ArgumentError(
            f"argmax needs a volume of scores, with a channel for each class, but got {given}."
        )
    return max(scores, key=lambda one: math.prod(one.shape[2:]))


def label_dtype(channels: int) -> torch.dtype:
    return torch.uint8 if channels <= 256 else torch.int32


def threshold(scores: Tensor) -> Tensor:
    """One channel holds probabilities if all of it lies from 0 to 1, and logits otherwise."""
    every = tuple(range(scores.ndim))
    inside = (scores.amin(every, keepdim=True) >= 0) & (scores.amax(every, keepdim=True) <= 1)
    return inside * 0.5


@contextlib.contextmanager
def hooked(
    model: nn.Module, scalings: Mapping[int, Scaling], argmax: bool
) -> Iterator[Callable[[], None]]:
    """Make the steps a part of the model, by hooks: a wrapper would rename its layers in errors.

    What this yields is to be called after the run. It refuses scores that were NaN, which tiles
    only note, so that the host need not wait for a GPU.
    """
    seen: dict[torch.device, Tensor] = {}

    def noted(best: Tensor) -> Tensor:
        is_nan = best.isnan()
        if not best.is_meta:
            seen[best.device] = is_nan.any() | seen.get(best.device, False)
        return is_nan

    def check() -> None:
        if any(seen.values()):
            raise DataError(NAN_SCORES)

    def scaled(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            scalings[at].applied(x) if at in scalings else x for at, x in enumerate(inputs)
        )

    def labelled(_model: nn.Module, inputs: tuple[Any, ...], result: Any) -> Tensor:
        scores = main_scores(result, max(getattr(x, "ndim", 0) for x in inputs))
        channels = scores.shape[1]
        labels = scores > threshold(scores) if channels == 1 else scores.argmax(1, keepdim=True)
        is_nan = on_tiles("isnan", noted, scores.amax(1, keepdim=True))
        return labels.to(label_dtype(channels)).masked_fill(is_nan, 0)  # So the graph needs it.

    with contextlib.ExitStack() as stack:
        if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks, and is not tiled.
            if scalings:
                stack.enter_context(model.register_forward_pre_hook(scaled))
            if argmax:
                stack.enter_context(model.register_forward_hook(labelled))
        yield check
