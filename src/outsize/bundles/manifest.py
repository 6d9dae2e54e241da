"""`bundle.json`, which lists all else in a version folder, and the checks and reports from it."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from outsize.bundles.signature import Ragged, TensorSpec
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
from outsize.tables.interface import Earlier, SavedRows
from outsize.units import format_size

MANIFEST = "bundle.json"
GRAPH = "graph.pt2"
WEIGHTS = "weights.safetensors"
_FORMAT = "outsize.bundle"
# How many bytes of tables a load reads in order to verify them in full.
_LOAD_CHECK_BYTES = 256 << 20
_SAMPLE_PAGES = 16


class Stored(BaseModel, frozen=True):
    """Where a tensor outside the tables is kept. Its key in the file is the first of `names`."""

    names: tuple[str, ...]
    """What the graph calls it. Tied weights have several names."""
    file: str
    dtype: str
    shape: tuple[int, ...]


class StoredTable(SavedRows, frozen=True):
    """A table's rows, and what the graph calls them."""

    names: tuple[str, ...]
    index: tuple[str, ...] = ()
    """The names of the first matrix's index."""
    is_only_looked_up: bool = False
    """Whether the graph reads it only by Outsize's operators, so that it may have patches."""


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
    tables: tuple[StoredTable, ...]
    files: dict[str, Checksum]
    is_published: bool = False
    """Whether a `Publisher` wrote it, and so may remove it."""
    example_runs: bool = True
    """Whether the graph takes the zeros that stand for its example."""
    ragged: tuple[Ragged, ...] | None = None
    """The inputs that are lists. None if only the graph can tell."""

    @property
    def stored_names(self) -> set[str]:
        """Of the graph's tensors that lie in other files."""
        names = [entry.names for entry in self.tensors] + [table.names for table in self.tables]
        return {name for some in names for name in some}

    @property
    def segments(self) -> list[Segment]:
        return [segment for table in self.tables for segment in table.segments]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write and sync the manifest of a draft."""
    write_document(folder / MANIFEST, _FORMAT, manifest.model_dump())


def read_manifest(folder: Path) -> Manifest:
    """Raise `BundleError` if it is missing, damaged or too new."""
    path = folder / MANIFEST
    try:
        return Manifest.model_validate(read_document(path, _FORMAT))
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


def last_version(base: Path) -> Earlier | None:
    """The newest version whose manifest this release can read."""
    for folder in reversed(numbered_folders(base).values()):
        with contextlib.suppress(BundleError):
            return as_earlier(folder, read_manifest(folder))
    return None


def as_earlier(folder: Path, manifest: Manifest) -> Earlier:
    """A version, for the next to share its files."""
    tables = {name: table for table in manifest.tables for name in table.names}
    return Earlier(folder, tables, manifest.files)


def find_damage(
    folder: Path, manifest: Manifest, *, every_byte: bool, budget: int | None = None
) -> Iterator[str]:
    """One sentence for each file that is missing or damaged.

    Without `every_byte`, the time does not grow with the tables: segments and the
    `sampled_files` are checked by size and sample, and their rows must be verified on use.
    """
    budget = _LOAD_CHECK_BYTES if budget is None else budget
    sampled = set() if every_byte else sampled_files(manifest, budget)
    for name, checksum in manifest.files.items():
        try:
            check_file(folder / name, checksum, whole=name not in sampled)
        except DamagedError as error:
            yield str(error)
    budget -= sum(manifest.files[name].size for name in _large_files(manifest))
    for segment in sorted(manifest.segments, key=lambda segment: segment.nbytes):
        budget -= segment.nbytes
        find = chain.find_damage if every_byte or budget >= 0 else _find_in_sample
        if damage := find(folder / FOLDER, segment):
            yield damage


def sampled_files(manifest: Manifest, budget: int | None = None) -> set[str]:
    """The files of rows beyond the smallest, if they can be verified block by block."""
    names = sorted(_large_files(manifest), key=lambda name: manifest.files[name].size)
    totals = itertools.accumulate(manifest.files[name].size for name in names)
    most = _LOAD_CHECK_BYTES if budget is None else budget
    beyond = (name for name, total in zip(names, totals, strict=True) if total > most)
    return {name for name in beyond if manifest.files[name].blocks}


def _large_files(manifest: Manifest) -> Iterator[str]:
    """A patch's index is not among them, since a load reads all of it."""
    yield from (tensor.file for tensor in manifest.tensors if tensor.file != WEIGHTS)
    for table in manifest.tables:
        yield from (matrix.file for matrix in table.matrices)
        yield from (matrix.index for matrix in table.matrices[:1] if matrix.index)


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
    for kind in ("categorical", "numeric", "dates", "lists", "classes"):
        if encoding.get(kind):
            yield kind, ", ".join(encoding[kind])
    if encoding.get("label"):
        task = f" ({encoding['task']})" if encoding.get("task") else ""
        yield "label", encoding["label"] + task
    yield from (("inputs", f"{spec.name}: {spec}") for spec in manifest.inputs)
    yield from (("outputs", f"{spec.name}: {spec}") for spec in manifest.outputs)
    if manifest.independent_rows:
        yield "rows", "independent"
    for table in manifest.tables:
        yield "tables", f"{' = '.join(table.names)}: {_describe(table, manifest)}{packing(table)}"
    if dense := sum(math.prod(tensor.shape) for tensor in manifest.tensors):
        yield "weights", f"{dense:,} outside the tables"
    for key, value in manifest.metadata.items():
        yield "metadata", f"{key}: {json.dumps(value, ensure_ascii=False)}"


def packing(table: SavedRows) -> str:
    """What to add to a sentence about the table, if it is packed."""
    if table.error is None:
        return ""
    return (
        f", packed from {table.dtype} to {table.layout[0].dtype} with an error of {table.error:.2%}"
    )


def _describe(table: SavedRows, manifest: Manifest) -> str:
    if table.on_disk:
        size = format_size(sum(segment.nbytes for segment in table.segments))
        return f"on disk, {table.shape}, {table.rows:,} rows stored, {size} in segments/"
    files = (f"{format_size(manifest.files[m.file].size)} in {m.file}" for m in table.matrices)
    shape = [table.rows, table.shape.width]
    return f"{table.layout[0].dtype} {shape}, {', patched by '.join(files)}"
