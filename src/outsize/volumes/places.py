"""Where a model's inputs come from and its results go: tensors, arrays, files and folders."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from outsize.devices.choice import checked
from outsize.errors import ArgumentError, DataError
from outsize.modes import evaluating
from outsize.storage import scratch
from outsize.storage.paths import at_home
from outsize.torch_private import FakeTensorMode
from outsize.volumes.files import VolumeFile, VolumeWriter, create_volume, formats, open_volume
from outsize.volumes.files.arrays import ArrayFile, is_array
from outsize.volumes.files.views import Stacked, best_known, on_one_grid
from outsize.volumes.programs import Exported, Onnx
from outsize.volumes.state import undoing


class Array(Protocol):
    """Whatever can be sliced, as the arrays of NumPy, h5py, zarr and dask can."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, where: Any, /) -> Any: ...


Place = Tensor | Array | str | os.PathLike[str]
Source = Place | Sequence[Place]
"""One input of a model. A list of scans is the channels of that input."""
Volume = Tensor | VolumeFile

_MODALITY = re.compile(r"(.+)_([0-9]{4})")
_MOST_MODALITIES = 8  # in a folder of one case, which could as well be numbered scans


def spatial_axes(model: nn.Module) -> int:
    """A file does not say which of its axes are spatial, so go by what the model takes."""
    for module in model.modules():
        if isinstance(module, Exported):
            return 2 if module.examples[0].ndim == 4 else 3
        if isinstance(module, Onnx):
            return 2 if len(module.inputs[0].shape) == 4 else 3
    ranks = {parameter.ndim for parameter in model.parameters()}
    if not ranks and isinstance(model, torch.jit.ScriptModule):  # Freezing makes them constants.
        constants = model.code_with_constants[1].const_mapping.values()
        ranks = {one.ndim for one in constants if isinstance(one, Tensor)}
    flat = any(type(module).__name__.endswith("2d") for module in model.modules())
    return 2 if 5 not in ranks and (4 in ranks or flat) else 3


def scratch_folder(given: str | os.PathLike[str] | None, outs: Sequence[Any]) -> Path:
    paths = [at_home(one) for one in outs if isinstance(one, str | os.PathLike)]
    return scratch.scratch_folder(*paths, given=given)


@contextlib.contextmanager
def open_sources(
    source: Any, *, axes: int, scratch: Path, model: nn.Module | None = None
) -> Iterator[list[Volume]]:
    """One volume of N, C and `axes` spatial axes for each input. Only headers are read.

    `source` is one input or a list of inputs. A list inside that list is the channels of one input.
    Scans are turned onto one grid, and tensors are passed on as they are. A 2-D `model` decides
    whether the third axis of a plain array is channels or slices.
    """
    with contextlib.ExitStack() as stack:
        volumes = _opened(stack, source, axes, scratch, sliced=False)
        if axes == 2 and model and volumes and isinstance(first := volumes[0], VolumeFile):
            weight = next((one for one in model.parameters() if one.ndim == 4), None)
            if weight is not None and weight.shape[1] != first.shape[1]:
                sliced = _opened(stack, source, axes, scratch, sliced=True)
                shapes = [None if one is None else one.shape for one in volumes]
                if sliced[0].shape[1] == weight.shape[1] and not takes(model, shapes):
                    volumes = sliced
        yield volumes


def _opened(
    stack: contextlib.ExitStack, source: Any, axes: int, scratch: Path, sliced: bool
) -> list[Any]:
    inputs = [_listed(one) for one in _listed(source)]
    for parts in inputs:
        has_others = any(isinstance(_checked(part, "source"), Tensor | None) for part in parts)
        if not parts or (has_others and len(parts) > 1):
            raise ArgumentError("the channels of an input must be files or arrays.")
    given = [part for parts in inputs for part in parts if not isinstance(part, Tensor | None)]
    opened = (open_volume(one, scratch=scratch, axes=axes, sliced=sliced) for one in given)
    scans = iter(on_one_grid([*map(stack.enter_context, opened)]))
    found: list[list[Any]] = [
        [part if isinstance(part, Tensor | None) else next(scans) for part in parts]
        for parts in inputs
    ]
    return [Stacked(parts) if len(parts) > 1 else parts[0] for parts in found]


def takes(model: nn.Module, shapes: Sequence[Sequence[int] | None]) -> bool:
    """A model may pick or mix channels before its first layer, so try it without data."""
    like = next((one for one in model.parameters() if one.is_floating_point()), torch.empty(0))
    with torch.no_grad(), evaluating(model), undoing(model), _without_data():
        try:
            model(*(shape and like.new_empty(shape) for shape in shapes))
        except Exception:
            return False
    return True


@contextlib.contextmanager
def _without_data() -> Iterator[None]:
    """Torch would log each operator that fails, with its traceback."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        logger.disabled = was_disabled


def listed_outs(out: Any) -> list[Any]:
    """A place or None for each result. No `out` gives no list."""
    if isinstance(out, str) and re.fullmatch(r"[\d.]+ ?[KMGT]i?B?", out):
        raise ArgumentError(f'the third argument is the output. Write memory="{out}".')
    return [] if out is None else [_checked(one, "out") for one in _listed(out)]


def create_result(
    place: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    sources: Sequence[Volume],
    *,
    voxel_map: ArrayLike | None = None,
    scratch: Path,
    shared: bool = False,
) -> VolumeWriter:
    """A writer for a result of N, C and the spatial axes, which lies where the first scan does.

    `voxel_map` is the affine matrix from the result's voxel indices to that scan's. Without it,
    both cover the same space. Nothing touches the disk before the writer is entered.
    """
    scans = [one for one in sources if isinstance(one, VolumeFile)]
    like = best_known(scans) if scans else None
    first = next((one for one in sources if one is not None), None)
    if like and first is not None and tuple(first.shape[2:]) != like.shape[2:]:
        voxel_map = None  # It leads to a tensor of another size.
    return create_volume(
        place, shape, dtype, like=like, voxel_map=voxel_map, scratch=scratch, shared=shared
    )


def check_apart(results: Sequence[Tensor | VolumeWriter], sources: Sequence[Volume]) -> None:
    """Refuse results that would replace an input or each other."""
    writers = [one for one in results if isinstance(one, VolumeWriter)]
    outs = [path.resolve() for one in writers for path in one.paths]
    inputs = [p.resolve() for one in sources if isinstance(one, VolumeFile) for p in one.paths]
    for at, out in enumerate(outs):
        if any(other.is_relative_to(out) for other in (*inputs, *outs[:at], *outs[at + 1 :])):
            raise ArgumentError(
                f"writing {out} would replace an input or another result. Choose another name."
            )
    filled = [one.result for one in writers if is_array(one.result)]
    read = [array for one in sources for array in _arrays(one)]
    for at, array in enumerate(filled):
        if any(_overlap(array, other) for other in (*read, *filled[:at])):
            raise ArgumentError("out shares memory with an input or another result.")


def _arrays(source: Any) -> Iterator[Any]:
    if isinstance(source, Tensor) and source.is_cpu and source.dtype != torch.bfloat16:
        yield source.detach().numpy()
    elif isinstance(source, ArrayFile):
        yield source.array
    for part in getattr(source, "parts", ()):
        yield from _arrays(part)


def _overlap(array: Any, other: Any) -> bool:
    if isinstance(array, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.may_share_memory(array, other))
    # A Zarr array is known by its place in a store, and an HDF5 dataset by its identifier.
    names = (name for name in ("store_path", "id") if hasattr(array, name) and hasattr(other, name))
    return array is other or any(getattr(array, name) == getattr(other, name) for name in names)


def check_fits(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, sources: Sequence[Volume]
) -> None:
    """Refuse a tensor that cannot be filled with this result."""
    if (out.shape, out.dtype) != (shape, dtype):
        raise ArgumentError(
            f"out must be {dtype} {list(shape)}, not {out.dtype} {list(out.shape)}."
        )
    checked(out.device)
    memory = [
        source.untyped_storage().data_ptr() for source in sources if isinstance(source, Tensor)
    ]
    if out.numel() and out.untyped_storage().data_ptr() in memory:
        raise ArgumentError("out shares memory with the input, which later tiles still read.")


def is_scan(path: str | os.PathLike[str], axes: int = 3) -> bool:
    """Whether a path is one scan (a file, Zarr, DICOM series or slices), not a folder of scans.

    What does not exist counts as one scan, so that opening it says so.
    """
    path = at_home(path)
    return not path.is_dir() or formats.is_one_scan(path, axes)


def scans_by_name(folder: Path, axes: int) -> dict[str, Path]:
    """Without their suffixes, in order. Each modality is a scan of its own."""
    named: dict[str, Path] = {}
    for path in formats.scans_in(folder, axes):
        name = "_".join([*path.relative_to(folder).parts[:-1], formats.split_name(path)[0]])
        if (first := named.setdefault(name, path)) != path:
            raise DataError(f"{first} and {path.name} would give results of one name. Move one.")
    if not named:
        raise DataError(f"{folder} holds no scans. These can be read: {formats.READ}.")
    return dict(sorted(named.items()))


def list_scans(
    folder: str | os.PathLike[str],
    axes: int = 3,
    are_separate: Callable[[list[Path]], bool] = lambda _: False,
) -> dict[str, list[Path]]:
    """The scans of a folder by name, without their suffixes, each as the paths of its channels.

    `case_0000` and `case_0001` are the channels of `case`, as in nnU-Net, unless `are_separate`
    says otherwise of such files. `[paths]` is a `source`. A channel that is missing gets the path
    that it should have, so that only its scan fails to open.
    """
    named = scans_by_name(folder := at_home(folder), axes)
    cases: dict[str, list[str]] = {}
    for name in named:
        found = _MODALITY.fullmatch(name)
        cases.setdefault(found[1] if found and found[1] not in named else name, []).append(name)
    from_zero = [names for case, names in cases.items() if names[0] == f"{case}_0000"]
    most = max(from_zero, key=len, default=[])
    if len(most) > 1:
        is_long = len(cases) == 1 and len(most) > _MOST_MODALITIES
        is_counted = is_long or are_separate([named[name] for name in most])
    else:
        is_counted = len(from_zero) < len(cases)
    if is_counted:  # The numbers count scans, as in scan_0001, scan_0002.
        return {name: [path] for name, path in named.items()}
    return {case: _channels(case, {n: named[n] for n in names}) for case, names in cases.items()}


def _channels(case: str, named: dict[str, Path]) -> list[Path]:
    paths = [*named.values()]
    for number, (name, path) in enumerate(named.items()):
        if name not in (case, f"{case}_{number:04}"):
            stem, suffix = formats.split_name(path)
            return [*paths[:number], path.with_name(f"{stem[:-4]}{number:04}{suffix}"), path]
    return paths


def result_suffix(scan: Path, axes: int = 3, *, labels: bool = False) -> str:
    """The scan's own suffix, or that of a like format if its own cannot hold the result."""
    return formats.result_suffix(scan, labels and axes == 2)


def _listed(given: Any) -> list[Any]:
    return [*given] if isinstance(given, tuple | list) else [given]


def _checked(place: Any, name: str) -> Any:
    if not (isinstance(place, Tensor | str | os.PathLike | None) or is_array(place)):
        raise ArgumentError(
            f"{name} must be a tensor, an array or a path, not {type(place).__name__}."
        )
    return place
