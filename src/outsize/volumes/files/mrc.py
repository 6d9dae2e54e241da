"""MRC and CCP4 maps, tomograms and stacks, plain or gzipped. mrcfile reads the header."""

import gzip
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.errors import DataError
from outsize.volumes.files.layout import Request, layout_of, numpy_dtype, storable
from outsize.volumes.files.reading import VolumeFile, codec_of, library, open_values
from outsize.volumes.files.writing import Recipe, Result, after
from outsize.volumes.geometry import XYZ, Geometry

_DTYPES = (torch.int8, torch.int16, torch.uint16, torch.float32)
_PLACEMENT = (
    "nxstart", "nystart", "nzstart", "mx", "my", "cella", "cellb", "mapc", "mapr", "maps", "origin",
)  # fmt: skip
_IMOD_STAMP = 1146047817
_VOLUME, _VOLUMES = 1, 401  # the space groups of one volume and of a stack of them


def open_file(path: Path, request: Request) -> VolumeFile:
    mrcfile, codec = library("mrcfile", path), codec_of(path)
    with gzip.open(path) if codec else path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Old files lack the format's stamps, and do no harm.
        header = mrcfile.mrcinterpreter.MrcInterpreter(file, True, header_only=True).header
    try:
        dtype = mrcfile.utils.data_dtype_from_header(header)
    except ValueError:
        raise DataError(
            f"{path} is not MRC, or has a mode that cannot be read: {header.mode}."
        ) from None
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, 152)
    if header.mode == 0 and stamp == _IMOD_STAMP and not flags & 1:
        dtype = np.dtype("u1")
    sizes = mrcfile.utils.data_shape_from_header(header)
    layout = layout_of(path, sizes, "czyx"[-len(sizes) :], dtype, request)
    skip = header.nbytes + int(header.nsymbt)
    volume = open_values(path, layout, request.scratch, codec, skip=skip)
    return volume.locate(_geometry(header), header)


def _geometry(header: Any) -> Geometry:
    counts = np.array([header.mx, header.my, header.mz])
    steps = np.array(header.cella.tolist()) / np.maximum(counts, 1)
    along = [int(header[name]) - 1 for name in ("mapc", "mapr", "maps")]
    along = along if sorted(along) == [0, 1, 2] else [0, 1, 2]
    measured = "".join(a for a, at in zip(XYZ, along, strict=True) if 0 < steps[at] < np.inf)
    if not measured:
        return Geometry()
    affine = np.eye(4)
    affine[:3, :3] = np.diag(np.where(steps > 0, steps, 1))[:, along]
    # The origin in ångströms counts if it is set, and else the index of the first voxel.
    starts = [header.nxstart, header.nystart, header.nzstart]
    origin = np.nan_to_num(header.origin.tolist())
    affine[:3, 3] = origin if origin.any() else affine[:3, :3] @ starts
    return Geometry(affine=affine, unit="angstrom", measured=measured, placed=True)


def recipe(result: Result) -> Recipe:
    result = result.in_order("zyx")
    mrcfile, sizes, source = library("mrcfile", result.path), result.sizes, result.header
    result.check_single()
    dtype = storable(result.dtype, _DTYPES)
    header = np.zeros((), mrcfile.dtypes.HEADER_DTYPE).view(np.recarray)
    header.map, header.nversion = mrcfile.constants.MAP_ID, 20141
    header.machst = mrcfile.utils.machine_stamp_from_byte_order("=")
    header.cellb, header.mapc, header.mapr, header.maps = (90, 90, 90), 1, 2, 3
    header.dmin, header.dmax, header.dmean, header.rms = 0, -1, -2, -1  # which means unknown
    header.mode = mrcfile.utils.mode_from_dtype(numpy_dtype(dtype))
    header.nx, header.ny, header.nz = sizes["x"], sizes["y"], sizes["z"] * sizes["c"]
    header.mx, header.my, header.mz = counts = [sizes[axis] for axis in XYZ]
    header.ispg = _VOLUMES if sizes["c"] > 1 else _VOLUME if "z" in result.geometry.axes else 0
    geometry = result.geometry.in_unit("angstrom")
    if isinstance(source, np.recarray) and result.is_on_its_scan:
        for field in _PLACEMENT:
            header[field] = source[field]
        header.cella.z = source.cella.z * header.mz / max(source.mz, 1)
        if sizes["c"] == 1 and source.ispg < _VOLUMES:
            header.mz, header.cella, header.ispg = source.mz, source.cella, source.ispg
    elif geometry.known_spacing:
        along = [0, 1, 2] if geometry.anatomical else [*geometry.heading.values()]
        header.mapc, header.mapr, header.maps = (at + 1 for at in along)
        steps = np.array([*geometry.spacing.values()])[np.argsort(along)]
        origin = np.array([*geometry.origin.values()])[np.argsort(along)]
        header.cella, header.origin = tuple(steps * counts), tuple(origin)
    packed = result.path.name.lower().endswith(".gz")
    return after(header.tobytes(), dtype, result.order("tczyx"), packed=packed)
