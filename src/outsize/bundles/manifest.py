"""`bundle.json`, which lists all else in a version folder, and the checks and reports from it."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from outsize.bundles.signature import TensorSpec
from outsize.errors import BundleError
from outsize.segments import chain
from outsize.segments.files import FOLDER, Segment
from outsize.segments.reader import Reader
from outsize.storage.checksums import (
    Checksum,
    DamagedError,
    check_file,
    read_document,
    write_document,
)
from outsize.storage.commits import numbered_folders
from outsize.storage.reports import Report
from outsize.tables.interface import Initial, Placement, Saved, SavedRows, Shape
from outsize.units import format_size

MANIFEST = "bundle.json"
GRAPH = "graph.pt2"
WEIGHTS = "weights.safetensors"
_FORMAT = "outsize.bundle"
_FORMAT_VERSION = 1
# How many bytes of tables a load reads in order to verify them in full.
_LOAD_CHECK_BYTES = 256 << 20
_SAMPLE_PAGES = 16


class Patch(BaseModel, frozen=True):
    """Two files: rows that replace or add to a table's, and the hash index of their ids."""

    rows: str
    index: str


class Stored(BaseModel, frozen=True):
    """Where one tensor is kept. Its key in the file is the first of `names`."""

    names: tuple[str, ...]
    """What the graph calls it. Tied weights have several names."""
    file: str
    dtype: str
    shape: tuple[int, ...]
    patch: Patch | None = None

    @property
    def is_table(self) -> bool:
        return self.file != WEIGHTS


class DiskTable(BaseModel, frozen=True):
    """An on-disk table's weights. The second segment, if there is one, patches the first."""

    names: tuple[str, ...]
    shape: Shape
    initial: Initial
    rows: int
    """The distinct ids in the segments."""
    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, names: tuple[str, ...], saved: SavedRows) -> "DiskTable":
        """The entry for a whole table's saved rows."""
        assert saved.initial is not None
        return cls(
            names=names,
            shape=saved.shape,
            initial=saved.initial,
            rows=saved.rows,
            segments=saved.segments,
        )

    def saved(self, version: Path) -> Saved:
        """The reverse of `of`, for the entry of this `version` folder."""
        rows = SavedRows(
            length=self.shape.length,
            on_disk=True,
            placement=Placement(),
            initial=self.initial,
            layout=self.shape.layout,
            rows=self.rows,
            segments=self.segments,
        )
        return Saved(version / FOLDER, rows)


class Manifest(BaseModel, frozen=True):
    """What `bundle.json` holds. See docs/formats.md."""

    created: str
    outsize_version: str
    torch_version: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    independent_rows: bool
    encoding: dict[str, Any] | None
    metadata: dict[str, Any]
    tensors: tuple[Stored, ...]
    disk_tables: tuple[DiskTable, ...]
    files: dict[str, Checksum]
    example_runs: bool = True
    """Whether the graph takes the zeros that stand for its example."""

    @property
    def segments(self) -> list[Segment]:
        return [segment for table in self.disk_tables for segment in table.segments]


class Version(NamedTuple):
    """A version folder, and what its manifest says."""

    folder: Path
    manifest: Manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write and sync the manifest of a draft."""
    write_document(folder / MANIFEST, _FORMAT, _FORMAT_VERSION, manifest.model_dump())


def read_manifest(folder: Path) -> Manifest:
    """Raise `BundleError` if it is missing, damaged or too new."""
    path = folder / MANIFEST
    try:
        return Manifest.model_validate(read_document(path, _FORMAT, _FORMAT_VERSION))
    except DamagedError as error:
        raise BundleError(str(error)) from None
    except ValidationError as error:
        raise BundleError(f"{path} does not describe a bundle: {error}") from None


def is_bundle(folder: Path) -> bool:
    """True also for a bundle that has lost some of its files."""
    return any((folder / name).exists() for name in (MANIFEST, GRAPH))


def find_versions(path: Path) -> list[Path]:
    """`path` itself if it is a version folder, else the versions in it, oldest first."""
    if not path.is_dir():
        fault = "is not a folder" if path.exists() else "does not exist"
        raise BundleError(f"{path} {fault}. Name a model's folder, or one version in it.")
    if is_bundle(path):
        return [path]
    if versions := numbered_folders(path):
        return list(versions.values())
    raise BundleError(f"{path} holds neither {MANIFEST} nor a numbered version folder.")


def last_version(base: Path) -> Version | None:
    """The newest version whose manifest this release can read."""
    for folder in reversed(numbered_folders(base).values()):
        with contextlib.suppress(BundleError):
            return Version(folder, read_manifest(folder))
    return None


def find_damage(folder: Path, manifest: Manifest, *, every_byte: bool) -> Iterator[str]:
    """One sentence for each file that is missing or damaged.

    Without `every_byte`, the time does not grow with the tables: segments and the
    `sampled_files` are checked by size and sample, and their rows must be verified on use.
    """
    sampled = set() if every_byte else sampled_files(manifest)
    for name, checksum in manifest.files.items():
        try:
            check_file(folder / name, checksum, whole=name not in sampled)
        except DamagedError as error:
            yield str(error)
    budget = _LOAD_CHECK_BYTES - sum(manifest.files[t.file].size for t in _tables(manifest))
    for segment in sorted(manifest.segments, key=lambda segment: segment.nbytes):
        budget -= segment.nbytes
        find = chain.find_damage if every_byte or budget >= 0 else _find_in_sample
        if damage := find(folder / FOLDER, segment):
            yield damage


def sampled_files(manifest: Manifest) -> set[str]:
    """The files of rows beyond the smallest, if they can be verified block by block."""
    names = [table.file for table in _tables(manifest)]
    names += [table.patch.rows for table in manifest.tensors if table.patch]
    names.sort(key=lambda name: manifest.files[name].size)
    totals = itertools.accumulate(manifest.files[name].size for name in names)
    beyond = (name for name, total in zip(names, totals, strict=True) if total > _LOAD_CHECK_BYTES)
    return {name for name in beyond if manifest.files[name].blocks}


def _tables(manifest: Manifest) -> Iterator[Stored]:
    return (tensor for tensor in manifest.tensors if tensor.is_table)


def _find_in_sample(folder: Path, segment: Segment) -> str | None:
    try:
        Reader(folder, segment).check_sample(_SAMPLE_PAGES)
    except DamagedError as error:
        return str(error)
    return None


def inspect(path: Path) -> Iterator[Report]:
    """A report on `path` if it is a version folder, else on each version in it, oldest first."""
    for folder in find_versions(path):
        try:
            manifest = read_manifest(folder)
        except BundleError as error:
            yield Report.unreadable(folder, error)
            continue
        damage = list(find_damage(folder, manifest, every_byte=True))
        sizes = [file.size for file in manifest.files.values()]
        sizes += [size for segment in manifest.segments for size in segment.sizes().values()]
        yield Report.verified(folder, _facts(manifest), sizes, damage)


def _facts(manifest: Manifest) -> Iterator[tuple[str, str]]:
    writers = f"outsize {manifest.outsize_version}, torch {manifest.torch_version}"
    yield "saved", f"{manifest.created} by {writers}"
    encoding = manifest.encoding or {}
    for kind in ("categorical", "numeric"):
        if encoding.get(kind):
            yield kind, ", ".join(encoding[kind])
    if encoding.get("label"):
        task = f" ({encoding['task']})" if encoding.get("task") else ""
        yield "label", encoding["label"] + task
    yield from (("inputs", f"{spec.name}: {spec}") for spec in manifest.inputs)
    yield from (("outputs", f"{spec.name}: {spec}") for spec in manifest.outputs)
    if manifest.independent_rows:
        yield "rows", "independent"
    for table in (tensor for tensor in manifest.tensors if tensor.is_table):
        where = f"{format_size(manifest.files[table.file].size)} in {table.file}"
        if patch := table.patch:
            where += f", patched by {format_size(manifest.files[patch.rows].size)} in {patch.rows}"
        yield "tables", f"{' = '.join(table.names)}: {table.dtype} {list(table.shape)}, {where}"
    for filed in manifest.disk_tables:
        size = format_size(sum(segment.nbytes for segment in filed.segments))
        where = f"{filed.rows:,} rows stored, {size} in segments/"
        yield "tables", f"{' = '.join(filed.names)}: on disk, {filed.shape}, {where}"
    if dense := sum(math.prod(tensor.shape) for tensor in manifest.tensors if not tensor.is_table):
        yield "weights", f"{dense:,} outside the tables"
    for key, value in manifest.metadata.items():
        yield "metadata", f"{key}: {json.dumps(value, ensure_ascii=False)}"
