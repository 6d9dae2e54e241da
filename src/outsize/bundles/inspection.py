"""Describe and verify bundles from their manifests, without running anything in them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from outsize.bundles.manifest import (
    Manifest,
    find_damage,
    find_versions,
    read_manifest,
    segment_bytes,
)
from outsize.errors import BundleError
from outsize.storage.reports import Report
from outsize.units import format_size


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
        size = format_size(sum(map(segment_bytes, filed.segments)))
        where = f"{filed.rows:,} rows stored, {size} in segments/"
        yield "tables", f"{' = '.join(filed.names)}: on disk, {filed.shape}, {where}"
    if dense := sum(math.prod(tensor.shape) for tensor in manifest.tensors if not tensor.is_table):
        yield "weights", f"{dense:,} outside the tables"
    for key, value in manifest.metadata.items():
        yield "metadata", f"{key}: {json.dumps(value, ensure_ascii=False)}"
