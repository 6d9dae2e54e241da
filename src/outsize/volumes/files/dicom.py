"""DICOM: a series of slices in a folder, or one file with any number of frames."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outsize.errors import DataError, UnsupportedError
from outsize.volumes.files.layout import Request, as_tensor, layout_of
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import PackedFile, VolumeFile, decoding, library
from outsize.volumes.geometry import XYZ, Geometry, Length, Matrix

SUFFIXES = (".dcm", ".dicom", ".ima")
_EVEN = 0.1  # of the step: how far a slice may lie from its place, as positions are rounded
_CODECS = {  # by the end of a transfer syntax: those that pydicom and Pillow cannot all decode
    "51": "jpeg8", "57": "jpeg", "70": "jpeg", "80": "jpegls", "81": "jpegls",
    "90": "jpeg2k", "91": "jpeg2k", "201": "jpeg2k", "202": "jpeg2k", "203": "jpeg2k",
}  # fmt: skip
_COMPRESSED = "1.2.840.10008.1.2.4."


class _Frame(NamedTuple):
    """One slice. Only this is kept of a header, since a series may have thousands."""

    path: Path
    series: str
    description: str
    number: int | None
    shape: tuple[int, int, int]  # rows, columns, colours
    dtype: str
    position: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    spacing: tuple[float, ...] | None  # between rows, and between columns
    thickness: float | None
    slope: float
    intercept: float
    is_film: bool
    is_mosaic: bool


def is_dicom(path: Path) -> bool:
    """Scanners give their files any suffix or none."""
    if path.name.startswith(".") or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    if path.suffix.lower() in SUFFIXES:
        return True
    with decoding(path), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def files_in(folder: Path) -> Iterator[Path]:
    return filter(is_dicom, sorted(folder.iterdir()))


def holds_a_series(folder: Path, axes: int) -> bool:
    """Whether two files are slices of one volume, rather than each a scan of its own."""
    seen = set()
    for path in files_in(folder):
        with contextlib.suppress(DataError):  # Opening the scan reports it.
            for frame in _frames(path)[:1]:
                if frame.series in seen and (axes == 3 or frame.position):
                    return True
                seen.add(frame.series)
    return False


def is_image(path: Path) -> bool:
    """Not a report, a plan or contours. A damaged file counts, so that it is reported."""
    try:
        return bool(_frames(path))
    except DataError:
        return True


def open_file(path: Path, request: Request) -> VolumeFile:
    frames = _series(path, request)
    first = frames[0]
    _check_alike(frames)
    if first.position and first.orientation:
        places, affine = _stacked(path, frames)
        geometry, label = Geometry.oriented(affine), "z"
    else:
        places, geometry = _numbered(path, frames), _unplaced(first)
        label = "t" if first.is_film else "z" if len(frames) > 1 else "-"
    if request.axes == 3 and len(frames) == 1:
        raise DataError(f"{path} is a single image, but the model takes 3 spatial axes.")
    is_scaled = any((frame.slope, frame.intercept) != (1, 0) for frame in frames)
    dtype = np.result_type(*{frame.dtype for frame in frames}, *["f4"] * is_scaled)
    sizes = len(frames), *first.shape
    layout = layout_of(path, sizes, label + "yxc", dtype, request, geometry.order)

    def unpack(array: RawArray) -> None:
        for name, found in itertools.groupby(zip(frames, places, strict=True), lambda f: f[0].path):
            with _reading(name):
                for (frame, place), values in zip(found, _pixels(name), strict=True):
                    values = values * frame.slope + frame.intercept if is_scaled else values
                    whole = as_tensor(values.reshape(first.shape))
                    array.part(place, first.shape).write([slice(None)] * 3, whole)

    volume = PackedFile(path, layout, request.scratch, unpack)
    volume.paths = [*dict.fromkeys(frame.path for frame in frames)]
    # A frame is held packed, unpacked, and twice in float64.
    volume.working_bytes += 24 * math.prod(first.shape) + 2048 * len(frames)
    return volume.locate(geometry)


def _series(path: Path, request: Request) -> list[_Frame]:
    """For a 3-D network, one slice stands for its whole series."""
    if path.is_file():
        frames = _frames(path)
        if len(frames) == 1 and request.axes == 3:
            beside = (frame for name in files_in(path.parent) for frame in _frames(name))
            frames = [frame for frame in beside if frame.series == frames[0].series] or frames
    else:
        frames = [frame for name in files_in(path) for frame in _frames(name)]
    series: dict[str, list[_Frame]] = {}
    for frame in frames:
        series.setdefault(frame.series, []).append(frame)
    if not series:
        raise DataError(f"{path} holds DICOM, but no image.")
    if len(series) > 1:
        found = sorted(series.values(), key=len, reverse=True)[:8]
        listed = "; ".join(
            f'{s[0].path.name} ("{s[0].description}", {len(s)} slices)' for s in found
        )
        advice = "Name a file of one" if request.axes == 3 else "Move one to a folder of its own"
        raise DataError(f"{path} holds {len(series)} DICOM series. {advice}: {listed}.")
    return frames


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """pydicom warns of each field that breaks the standard, of which real files are full."""
    with decoding(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def _frames(path: Path) -> list[_Frame]:
    """None in a file that is not an image."""
    pydicom = library("pydicom", path)
    with _reading(path):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if "BitsAllocated" not in header or "Rows" not in header:
            kind = header.get("SOPClassUID")
            if kind and "Storage" in kind.name and "Image" not in kind.name:
                return []
            if "DirectoryRecordSequence" in header or (
                kind and "Rows" not in header and kind.is_private
            ):
                return []
            raise DataError(f"{path} is truncated or is not DICOM: it describes no image.")
        return [_frame(path, header, at) for at in range(int(header.get("NumberOfFrames") or 1))]


def _frame(path: Path, header: Any, at: int) -> _Frame:
    groups = [*header.get("PerFrameFunctionalGroupsSequence", ())[at : at + 1]]
    groups += header.get("SharedFunctionalGroupsSequence", ())

    def numbers(name: str, sequence: str = "") -> tuple[float, ...] | None:
        """An enhanced file has a field for each frame, or for all, inside a sequence."""
        items = (item for group in groups if sequence for item in group.get(sequence) or ())
        found = (one.get(name) for one in (*items, header))
        value = next((one for one in found if one is not None and one != ""), None)
        return None if value is None else tuple(np.array(value, float).ravel().tolist())

    position = numbers("ImagePositionPatient", "PlanePositionSequence")
    orientation = numbers("ImageOrientationPatient", "PlaneOrientationSequence")
    if position and orientation and (offsets := numbers("GridFrameOffsetVector")):  # a dose
        normal = np.cross(orientation[:3], orientation[3:])
        position = tuple(position + normal * (offsets[at] - offsets[0]))
    elif int(header.get("NumberOfFrames") or 1) > 1 and not groups:
        position = None  # It is that of the first frame only.
    measures, values = "PixelMeasuresSequence", "PixelValueTransformationSequence"
    thickness = numbers("SpacingBetweenSlices", measures) or numbers("SliceThickness", measures)
    (slope,) = numbers("RescaleSlope", values) or numbers("DoseGridScaling") or (1.0,)
    (intercept,) = numbers("RescaleIntercept", values) or (0.0,)
    kind = "f" if "PixelRepresentation" not in header else "ui"[header.PixelRepresentation]
    dtype, colours = f"{kind}{max(header.BitsAllocated // 8, 1)}", header.get("SamplesPerPixel", 1)
    if is_palette := header.get("PhotometricInterpretation") == "PALETTE COLOR":
        dtype, colours = "u1", 3
    if header.get("ModalityLUTSequence") and not is_palette:
        dtype, slope, intercept = "u2", 1.0, 0.0
    number = numbers("InstanceNumber")
    return _Frame(
        path,
        str(header.get("SeriesInstanceUID", "")),
        str(header.get("SeriesDescription") or header.get("Modality", "")),
        int(number[0]) if number else None,
        (header.Rows, header.Columns, colours),
        dtype,
        position,
        orientation,
        numbers("PixelSpacing", measures) or numbers("ImagerPixelSpacing"),
        abs(thickness[0]) if thickness else None,
        slope,
        intercept,
        "FrameTime" in header or "FrameTimeVector" in header,
        "MOSAIC" in (header.get("ImageType") or ()),
    )


def _check_alike(frames: Sequence[_Frame]) -> None:
    first = frames[0]
    if first.is_mosaic:
        raise DataError(f"{first.path} is a mosaic of slices. Convert it to NIfTI with dcm2niix.")
    for frame in frames:
        for name in ("shape", "orientation", "spacing"):
            ours, theirs = getattr(frame, name), getattr(first, name)
            if ours != theirs and not (ours and theirs and np.allclose(ours, theirs, 0, 1e-3)):
                raise DataError(
                    f"{frame.path} has the {name} {ours}, but {first.path.name} of the same series "
                    f"has {theirs}. Move what is not a slice of the volume, such as a localizer."
                )
        if (frame.position is None) != (first.position is None):
            raise DataError(f"only one of {frame.path} and {first.path.name} has a position.")


def _stacked(path: Path, frames: Sequence[_Frame]) -> tuple[list[int], Matrix]:
    """Each frame's place in the volume, which goes by position and never by name or number."""
    across, down = np.reshape(frames[0].orientation or (), (2, 3))
    normal, positions = np.cross(across, down), np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    positions, names = positions[order], [frames[at].path.name for at in order]
    step = normal * (frames[0].thickness or 1)
    if len(frames) > 1:
        gaps = np.diff(positions @ normal)
        if gaps.min() < 1e-4:
            at = int(gaps.argmin())
            pair = " and ".join(dict.fromkeys(names[at : at + 2]))
            raise DataError(
                f"{path}: two slices lie at one position, in {pair}. They are copies, or the "
                "series has several times or echoes. Keep one volume, or convert it with dcm2niix."
            )
        step = (positions[-1] - positions[0]) / len(gaps)  # not the normal, if the gantry is tilted
        strays = positions - positions[0] - np.arange(len(frames))[:, None] * step
        if np.linalg.norm(strays, axis=1).max() > _EVEN * gaps.mean():
            moves = np.diff(positions, axis=0)
            at = int(np.linalg.norm(moves - np.median(moves, axis=0), axis=1).argmax())
            at = int(gaps.argmax()) if gaps.max() > 1.5 * gaps.min() else at
            raise DataError(
                f"{path}: slices are missing or unevenly spaced. {names[at]} and {names[at + 1]} "
                f"lie {np.linalg.norm(moves[at]):.4g} mm apart, and the closest two "
                f"{gaps.min():.4g} mm."
            )
    rows, columns = frames[0].spacing or (1, 1)
    affine = np.eye(4)
    affine[:3] = np.transpose([across * columns, down * rows, step, positions[0]])
    return np.argsort(order).tolist(), affine


def _numbered(path: Path, frames: Sequence[_Frame]) -> list[int]:
    if len({frame.path for frame in frames}) == 1:
        return [*range(len(frames))]
    numbers = [frame.number or 0 for frame in frames]
    places = [number - min(numbers) for number in numbers]
    if sorted(places) != [*range(len(frames))]:
        raise DataError(f"{path}: the images have no positions, and their numbers skip or repeat.")
    return places


def _unplaced(frame: _Frame) -> Geometry:
    """A radiograph or a photograph, which reaches the model upright, as a PNG does."""
    steps = dict(zip("yx", frame.spacing or (), strict=False))
    steps |= {"z": frame.thickness} if frame.thickness else {}
    return Geometry.upright({a: Length(steps[a], "millimeter") for a in XYZ if a in steps}, {})


def _pixels(path: Path) -> Iterator[Any]:
    pydicom = library("pydicom", path)
    dataset = pydicom.dcmread(path, defer_size=1 << 16, force=True)
    uid, syntax = pydicom.uid, dataset.file_meta.get("TransferSyntaxUID")
    is_streamed = int(dataset.get("NumberOfFrames") or 1) > 1 and dataset.preamble is not None
    if syntax is None:  # as in files from before the standard had this field
        is_implicit, is_little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else explicit
        )
    else:
        _add_decoder(pydicom, path, syntax)
    is_streamed &= syntax not in (None, uid.DeflatedExplicitVRLittleEndian)
    plugin = "imagecodecs" if syntax and is_available(syntax) else ""
    for values in pydicom.pixels.iter_pixels(
        path if is_streamed else dataset, decoding_plugin=plugin
    ):
        if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
            colours = pydicom.pixels.apply_color_lut(values, dataset)[..., :3]
            yield colours >> 8 * (colours.itemsize - 1)
        elif dataset.get("ModalityLUTSequence"):
            yield pydicom.pixels.apply_modality_lut(values, dataset)
        else:
            yield values


def _add_decoder(pydicom: Any, path: Path, syntax: Any) -> None:
    try:
        decoder = pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise UnsupportedError(
            f"{path} is compressed as {syntax.name}, which cannot be read."
        ) from None
    if is_available(syntax) and "imagecodecs" not in decoder.available_plugins:
        library("imagecodecs", path)
        decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    """With `decode_frame`, this makes the module a decoding plugin for pydicom."""
    return syntax.removeprefix(_COMPRESSED) in _CODECS


def decode_frame(packed: bytes, runner: Any) -> bytearray:
    name = _CODECS[runner.transfer_syntax.removeprefix(_COMPRESSED)]
    options = {}
    if name in ("jpeg", "jpeg8") and runner.samples_per_pixel > 1:
        options = {"colorspace": "rgb", "outcolorspace": "rgb"}  # pydicom converts the colours.
    values = getattr(library("imagecodecs", Path()), f"{name}_decode")(packed, **options)
    runner.set_option("planar_configuration", 0)
    return bytearray(values.astype(f"<u{runner.bits_allocated // 8}").tobytes())
