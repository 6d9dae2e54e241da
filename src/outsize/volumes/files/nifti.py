"""The formats that nibabel reads: NIfTI-1 and 2, Analyze, and FreeSurfer's MGH and MGZ."""

import gzip
import io
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.errors import DataError
from outsize.volumes.files.layout import Layout, Request, layout_of, numpy_dtype, storable
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import VolumeFile, codec_of, library, open_values
from outsize.volumes.files.views import Scaled
from outsize.volumes.files.writing import Pair, Recipe, Result, after, deflate
from outsize.volumes.geometry import MILLIMETERS, RAS, XYZ, Geometry, Length

_PLACEMENT = (
    "qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z",
    "sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units",
)  # fmt: skip
_UNITS = {1: "meter", 2: "millimeter", 3: "micrometer"}
_OLD_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.float32)  # of Analyze and MGH
_STORED = "ctzyx"


def open_file(path: Path, request: Request) -> VolumeFile:
    nibabel = library("nibabel", path)
    if ".nii" in path.name.lower()[-7:]:
        header, files = _single_header(nibabel, path), [path]
        offset = max(int(header.get_data_offset()), header.single_vox_offset)
        (slope, intercept), affine = header.get_slope_inter(), header.get_best_affine()
        codec = codec_of(path)
    else:
        image = _load(nibabel, path)
        header, affine, values = image.header, image.affine, image.dataobj
        offset, slope, intercept = values.offset, values.slope, values.inter
        files = [Path(image.file_map[part].filename) for part in image.file_map]
        files.sort(key=lambda file: file != Path(image.file_map["image"].filename))
        codec = "gzip" if files[0].suffix.lower() in (".gz", ".mgz") else None
    layout = _layout(path, header, request)
    volume = open_values(files[0], layout, request.scratch, codec, skip=offset)
    volume.paths = files
    volume.locate(replace(_geometry(nibabel, header, affine), indexed=True), header)
    if slope is not None and (slope, intercept) != (1, 0):
        return Scaled(volume, float(slope), float(intercept))
    return volume


def _single_header(nibabel: Any, path: Path) -> Any:
    with gzip.open(path) if codec_of(path) else path.open("rb") as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    kinds = (nibabel.Nifti1Header, nibabel.Nifti2Header)
    kind = next((kind for kind in kinds if kind.may_contain_header(start)), None)
    if kind is None:
        raise DataError(f"{path} is truncated or is not NIfTI: it does not begin with a header.")
    return kind(start[: kind.sizeof_hdr])


def _load(nibabel: Any, path: Path) -> Any:
    if ".img" in path.name.lower()[-7:] and not (header := _pair(path)[0]).exists():
        raise DataError(f"{path} cannot be read without its header, {header.name}.")
    if path.suffix.lower() in (".hdr", ".img") and path.with_suffix(".mat").exists():
        library("scipy", path)  # for SPM's affine
    return nibabel.load(path)


def _pair(path: Path) -> tuple[Path, Path]:
    names = library("nibabel", path).Nifti1Pair.filespec_to_file_map(path)
    return Path(names["header"].filename), Path(names["image"].filename)


def _layout(path: Path, header: Any, request: Request) -> Layout:
    sizes, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    # A fourth axis alone is channels. With a fifth, or with colours, it is the batch.
    labels = ("xyzc" if len(sizes) == 4 and not dtype.names else "xyztc--")[: len(sizes)]
    if dtype.names:
        sizes, labels, dtype = (len(dtype.names), *sizes), "c" + labels, dtype[0]
    return layout_of(path, sizes[::-1], labels[::-1], dtype, request, XYZ)


def _geometry(nibabel: Any, header: Any, affine: Any) -> Geometry:
    if not isinstance(header, nibabel.Nifti1Header):
        return Geometry.oriented(RAS @ affine)
    unit = _UNITS.get(int(header["xyzt_units"]) % 8, "millimeter")
    if header["sform_code"] or header["qform_code"]:
        return Geometry.oriented(RAS @ affine, unit)
    steps = (Length(abs(float(step)), unit) for step in header["pixdim"][1:4])
    return Geometry.upright(dict(zip(XYZ, steps, strict=True)), {}, XYZ)


def recipe(result: Result) -> Recipe:
    nibabel, name = library("nibabel", result.path), result.path.name.lower()
    result = result.in_order(XYZ, always=True)
    if name.endswith((".mgz", ".mgh")):
        return _freesurfer(nibabel, result)
    is_pair = ".nii" not in name[-7:]
    header = _header(nibabel, result, is_pair)
    dtype = getattr(torch, header.get_data_dtype().name)
    header.write_to(start := io.BytesIO())
    order, packed = result.order(_STORED), name.endswith(".gz")
    if is_pair:
        named, values = _pair(result.path)
        contents = gzip.compress(start.getvalue(), mtime=0) if packed else start.getvalue()
        return replace(after(b"", dtype, order, packed=packed), pair=Pair(named, contents, values))
    prefix = start.getvalue().ljust(header.get_data_offset(), b"\0")
    return after(prefix, dtype, order, packed=packed)


def _header(nibabel: Any, result: Result, is_pair: bool) -> Any:
    source, sizes, dtype = result.header, result.sizes, storable(result.dtype)
    is_second = max(result.shape) >= 2**15 or isinstance(source, nibabel.Nifti2Header)
    module = nibabel.nifti2 if is_second else nibabel.nifti1
    kind = getattr(module, f"Nifti{1 + is_second}{'Pair' * is_pair}Header")
    # Viewers disagree about where an Analyze scan lies, so only its like lies on it in all of them.
    is_analyze = is_pair and _is_placed_as(nibabel, source, result)
    header = (type(source) if is_analyze else kind)(endianness=sys.byteorder)
    header.set_data_dtype(numpy_dtype(storable(dtype, _OLD_DTYPES) if is_analyze else dtype))
    others = "tc" if sizes["t"] > 1 else "c" if sizes["c"] > 1 else ""
    space = XYZ if others or "z" in result.geometry.axes else "xy"
    header.set_data_shape([sizes[letter] for letter in space + others])
    if is_analyze:
        for field in ("pixdim", "origin", "orient", "vox_units"):
            header[field] = source[field]
    elif isinstance(source, nibabel.Nifti1Header):
        _follow(header, result)
    elif result.geometry.named:
        _place(header, result.geometry)
    return header


def _is_placed_as(nibabel: Any, source: Any, result: Result) -> bool:
    """Whether an Analyze header says all there is to say. SPM may have a `.mat` beside it."""
    return (
        type(source) is nibabel.Spm2AnalyzeHeader
        and source.get_data_shape()[:3] == tuple(result.sizes[axis] for axis in XYZ)
        and np.allclose(RAS @ source.get_best_affine(), result.geometry.affine)
    )


def _follow(header: Any, result: Result) -> None:
    """Keep both of the scan's affines, which may differ, and what they mean."""
    source = result.header
    for field in _PLACEMENT:
        header[field] = source[field]
    if result.is_on_its_scan:
        return
    header["pixdim"][1:4] = [*result.geometry.spacing.values()]
    if source["qform_code"]:
        header.set_qform(source.get_qform() @ result.change, int(source["qform_code"]))
    if source["sform_code"]:
        header.set_sform(source.get_sform() @ result.change, int(source["sform_code"]))
    if not (source["qform_code"] or source["sform_code"]):
        _place(header, result.geometry)


def _place(header: Any, geometry: Geometry) -> None:
    if geometry.unit:
        is_small = MILLIMETERS[geometry.unit] < 1
        geometry = geometry.in_unit("micrometer" if is_small else "millimeter")
        header.set_xyzt_units("micron" if is_small else "mm")
    # Only the sform can hold the shear of a tilted gantry, and ITK takes only the qform then.
    header.set_qform(RAS @ geometry.affine, "scanner")
    header.set_sform(RAS @ geometry.affine, "scanner")


def _freesurfer(nibabel: Any, result: Result) -> Recipe:
    result.check_single()
    dtype = storable(result.dtype, _OLD_DTYPES)
    shape = [result.sizes[letter] for letter in ("xyzc" if result.sizes["c"] > 1 else XYZ)]
    affine = RAS @ result.geometry.in_unit("millimeter").affine
    nothing = np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape)
    header = nibabel.MGHImage(nothing, affine).header
    header.writehdr_to(start := io.BytesIO())

    def contents(array: RawArray) -> Iterator[bytes]:
        yield start.getvalue().ljust(header.get_data_offset(), b"\0")
        for chunk in array.chunks():
            yield np.frombuffer(chunk, numpy_dtype(dtype)).astype(header.get_data_dtype()).tobytes()
        yield bytes(20)  # the scanner's five settings, as unknown

    def pack(array: RawArray, draft: Path) -> None:
        with draft.open("xb") as file:
            if result.path.suffix.lower() == ".mgz":
                deflate(file, contents(array))
            else:
                file.writelines(contents(array))

    return Recipe(dtype, result.order(_STORED), pack=pack)
