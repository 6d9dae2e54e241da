"""The steps around a network: turning and normalising a scan, and making labels of scores."""

import contextlib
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
from outsize.volumes.regions import Region, blocks, lengths, whole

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


def measure_scaling(volume: Tensor | VolumeFile, *, sharded: bool = False) -> Scaling:
    """Read the volume once. With `sharded`, a tensor is this worker's slab."""
    parts: list[tuple[int, Tensor, Tensor]] = []
    for _, block in read_blocks(volume, torch.float64, _BLOCK_VALUES):
        values = block.flatten(2)
        mean = values.mean(2)
        squares = values.sub_(mean[..., None]).square_().sum(2)
        parts = [_merged([*parts, (values.shape[2], mean, squares)])]
    if sharded and isinstance(volume, Tensor):
        parts = [p for own in collectives.gather_objects(parts, what="normalising") for p in own]
    count, mean, squares = _merged(parts)
    if _is_sliced(volume):
        count, mean, squares = _merged(
            [(count, mean[[at]], squares[[at]]) for at in range(len(mean))]
        )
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


def _merged(parts: Sequence[tuple[int, Tensor, Tensor]]) -> tuple[int, Tensor, Tensor]:
    """Each part is a count, a mean, and the sum of squared differences from that mean."""
    count = sum(size for size, _, _ in parts)
    mean = torch.stack([size / count * own for size, own, _ in parts]).sum(0)
    spreads = [squares + size * (own - mean) ** 2 for size, own, squares in parts]
    return count, mean, torch.stack(spreads).sum(0)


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
) -> Iterator[Callable[[Tensor], None]]:
    """Make the steps a part of the model, by hooks: a wrapper would rename its layers in errors.

    A graph cannot raise, so NaN gets a label that no class has. What this yields refuses that one.
    """
    of_nan: int | None = None

    def check(labels: Tensor) -> None:
        if of_nan is not None and labels.numel() and int(labels.amax()) == of_nan:
            raise DataError(NAN_SCORES)

    def scaled(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            scalings[at].applied(x) if at in scalings else x for at, x in enumerate(inputs)
        )

    def labelled(_model: nn.Module, inputs: tuple[Any, ...], result: Any) -> Tensor:
        nonlocal of_nan
        scores = main_scores(result, max(getattr(x, "ndim", 0) for x in inputs))
        channels = scores.shape[1]
        labels = scores > threshold(scores) if channels == 1 else scores.argmax(1, keepdim=True)
        labels = labels.to(label_dtype(channels))
        if channels > torch.iinfo(labels.dtype).max:
            return labels
        of_nan = max(channels, 2)
        return labels.masked_fill(scores.amax(1, keepdim=True).isnan(), of_nan)

    with contextlib.ExitStack() as stack:
        if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks, and is not tiled.
            if scalings:
                stack.enter_context(model.register_forward_pre_hook(scaled))
            if argmax:
                stack.enter_context(model.register_forward_hook(labelled))
        yield check
