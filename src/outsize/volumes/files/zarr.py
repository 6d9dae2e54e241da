"""Zarr arrays of format 2 and 3, and OME-Zarr images."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outsize.errors import DataError
from outsize.volumes.files import arrays
from outsize.volumes.files.layout import Request, by_position, numpy_dtype
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import VolumeFile, decoding, library
from outsize.volumes.files.writing import NOTE, Recipe, Result
from outsize.volumes.geometry import XYZ, Geometry, Length, unit_named

_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


class _Ome(NamedTuple):
    """What a result takes over from an OME-Zarr image, so that the same viewers open both."""

    zarr_format: int
    time: dict[str, Any]  # that axis, with its unit
    interval: float


def is_store(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_result(folder: Path) -> bool:
    """A group may hold any number of other arrays, so it must be ours and have gained none."""
    zarr = library("zarr", folder)
    with decoding(folder):
        if not is_store(folder):
            return False
        node = zarr.open(folder, mode="r")
        folders = [entry.name for entry in folder.iterdir() if entry.is_dir()]
        return isinstance(node, zarr.Array) or (NOTE in node.attrs and folders == ["0"])


def open_file(path: Path, request: Request) -> VolumeFile:
    zarr = library("zarr", path)
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        group = zarr.open(path.parent, mode="r") if is_store(path.parent) else node
        levels = [one for one in _scales(group).get("datasets", ()) if one["path"] == path.name]
        if levels:
            return _open_level(path, group, levels[0], request)
        return arrays.open_array(node, request, path)
    names = sorted(node.keys())
    if "bioformats2raw.layout" in node.attrs.get("ome", node.attrs) and "1" not in names:
        node = node["0"]
    if scales := _scales(node):
        return _open_level(path, node, scales["datasets"][0], request)
    found = ", ".join(str(path / name) for name in names[:5])
    raise DataError(f"{path} is a Zarr group. Name an array in it: {found or 'it has none'}.")


def _scales(node: Any) -> Any:
    return (node.attrs.get("ome", node.attrs).get("multiscales") or [{}])[0]


def _open_level(path: Path, group: Any, level: Any, request: Request) -> VolumeFile:
    scales, array = _scales(group), group[level["path"]]
    axes = scales.get("axes") or (scales.get("coordinateSystems") or [{}])[0].get("axes")
    axes = [
        {"name": one} if isinstance(one, str) else one for one in axes or "tczyx"[-array.ndim :]
    ]
    by_type = {"time": "t", "channel": "c"}
    labels = "".join(by_type.get(a.get("type", "")) or arrays.letters_of([a["name"]]) for a in axes)
    if len(labels) != array.ndim:
        raise DataError(f"{path} names {len(labels)} axes, but has the shape {array.shape}.")
    volume = arrays.ArrayFile(path, array, labels, request)
    labels = by_position(labels, request)
    scale, shift, is_placed = np.ones(array.ndim), np.zeros(array.ndim), False
    steps = [step for one in (level, scales) for step in one.get("coordinateTransformations", ())]
    for step in (inner for one in steps for inner in one.get("transformations", [one])):
        if step["type"] == "scale":
            scale, shift = scale * step["scale"], shift * step["scale"]
        elif step["type"] == "translation":
            shift, is_placed = shift + step["translation"], True
    units = [unit_named(axis.get("unit")) for axis in axes]
    spacing = dict(zip(labels, map(Length, scale.tolist(), units), strict=True))
    origin = dict(zip(labels, map(Length, shift.tolist(), units), strict=True))
    # The specification demands a scale, so ones without a unit say nothing.
    if all(spacing[axis] == (1, None) for axis in XYZ if axis in spacing) and not shift.any():
        spacing, is_placed = {"t": spacing["t"]} if "t" in spacing else {}, False
    geometry = Geometry.upright(spacing, origin if is_placed else {}, arrays.spatial_order(labels))
    time = dict(zip(labels, axes, strict=True)).get("t", {})
    header = _Ome(group.metadata.zarr_format, time, spacing.get("t", Length(1.0)).value)
    return volume.locate(geometry, header, group.attrs.get(NOTE))


def recipe(result: Result) -> Recipe:
    zarr = library("zarr", result.path)
    source = result.header if isinstance(result.header, _Ome) else None
    is_ome = source is not None or result.path.name.lower().endswith(".ome.zarr")
    geometry = result.geometry
    if is_ome and (geometry.indexed or not geometry.anatomical):
        result = _named_by_heading(result)
    is_turned = is_ome and geometry.anatomical and not (source or geometry.indexed)
    letters = result.letters("zyx" if is_turned else None)
    zarr_format = source.zarr_format if source else 3
    options: dict[str, Any] = {
        "shape": [result.sizes[letter] for letter in letters],
        "chunks": arrays.chunks_for(result, letters),
        "dtype": numpy_dtype(result.dtype),
    }
    if zarr_format == 2:
        options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    elif is_ome or result.geometry.named:
        options["dimension_names"] = [*letters]

    def pack(values: RawArray, draft: Path) -> None:
        note = {NOTE: result.note}
        if is_ome:
            scales = _multiscale(result, letters, source)
            attributes: dict[str, Any] = {"ome": {"version": "0.5", "multiscales": [scales]}}
            if zarr_format == 2:
                attributes = {"multiscales": [{"version": "0.4", **scales}]}
            group = zarr.create_group(draft, zarr_format=zarr_format, attributes=attributes | note)
            array = group.create_array("0", **options)
        else:
            array = zarr.create_array(
                draft, attributes=note if result.geometry.named else None, **options
            )
        arrays.fill(array, values, result, letters)

    return Recipe(result.dtype, result.order(letters), pack=pack, is_folder=True)


def _named_by_heading(result: Result) -> Result:
    """OME-Zarr has no directions, so it is the names that say which axes have been swapped."""
    geometry = result.geometry
    letters = {axis: XYZ[at] for axis, at in geometry.heading.items()}
    if "z" not in geometry.axes and letters["z"] != "z":
        return result
    return replace(result, geometry=geometry.renamed(letters))


def _multiscale(result: Result, letters: str, source: _Ome | None) -> dict[str, Any]:
    geometry = result.geometry
    unit = {"unit": geometry.unit} if geometry.unit else {}
    axes = [{"name": n, "type": _TYPES[n], **(unit if n in XYZ else {})} for n in letters]
    scale = {"t": source.interval if source else 1.0, "c": 1.0, **geometry.spacing}
    if not geometry.anatomical:  # A negative scale is a flip.
        scale |= {a: float(geometry.affine[at, XYZ.index(a)]) for a, at in geometry.heading.items()}
    if source and "unit" in source.time and letters[0] == "t":
        axes[0]["unit"] = source.time["unit"]
    steps = [{"type": "scale", "scale": [scale[letter] for letter in letters]}]
    if geometry.placed:
        shift = [geometry.origin.get(letter, 0.0) for letter in letters]
        steps.append({"type": "translation", "translation": shift})
    level = {"path": "0", "coordinateTransformations": steps}
    return {"name": result.path.name.partition(".")[0], "axes": axes, "datasets": [level]}
