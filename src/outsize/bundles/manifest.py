"""`bundle.json`, which lists everything else in a version folder, and the checks against it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from outsize.bundles.signature import TensorSpec
from outsize.errors import BundleError
from outsize.storage.checksums import Checksum, DamagedError, check_file
from outsize.storage.commits import numbered_folders
from outsize.storage.documents import read_document, write_document

MANIFEST = "bundle.json"
GRAPH = "graph.pt2"
WEIGHTS = "weights.safetensors"

_FORMAT = "outsize.bundle"
_FORMAT_VERSION = 1
# How many bytes of tables a load reads in order to verify them in full.
_LOAD_CHECK_BYTES = 256 << 20


class Stored(BaseModel, frozen=True):
    """Where one tensor is kept. Its key in the file is the first of `names`."""

    names: tuple[str, ...]
    """What the graph calls it. Tied weights have several names."""
    file: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_table(self) -> bool:
        return self.file != WEIGHTS


class Manifest(BaseModel, frozen=True):
    created: str
    outsize_version: str
    torch_version: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    independent_rows: bool
    encoding: dict[str, Any] | None
    metadata: dict[str, Any]
    tensors: tuple[Stored, ...]
    files: dict[str, Checksum]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_document(folder / MANIFEST, _FORMAT, _FORMAT_VERSION, manifest.model_dump())


def read_manifest(folder: Path) -> Manifest:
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


def find_damage(folder: Path, manifest: Manifest, *, every_byte: bool) -> Iterator[str]:
    """One sentence for each file that is missing or damaged.

    Without `every_byte`, the time does not grow with the tables: the smallest are read whole
    while a budget lasts, and the others are checked by size and sample.
    """
    budget = _LOAD_CHECK_BYTES
    for name, checksum in sorted(manifest.files.items(), key=lambda item: item[1].size):
        is_table = name not in (GRAPH, WEIGHTS)
        budget -= checksum.size if is_table else 0
        try:
            check_file(folder / name, checksum, whole=every_byte or not is_table or budget >= 0)
        except DamagedError as error:
            yield str(error)
