"""Write a bundle."""

import json
import logging
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outsize import __version__
from outsize.bundles.archives import graph_bytes
from outsize.bundles.bundle import load
from outsize.bundles.capture import Example, export, free_sizes, traceable_example, tracing
from outsize.bundles.graph import replace_named_tuples
from outsize.bundles.manifest import (
    GRAPH,
    MANIFEST,
    Manifest,
    is_bundle,
    last_version,
    packing,
    write_manifest,
)
from outsize.bundles.original import by_position, on_host, unwrapped
from outsize.bundles.ragged import find_ragged
from outsize.bundles.rehearsal import rehearse, takes_its_example
from outsize.bundles.signature import input_specs, output_specs
from outsize.bundles.tensors import move_out
from outsize.errors import ArgumentError, UnsupportedError
from outsize.feed.encoding import Encoding
from outsize.modes import evaluating
from outsize.storage.checksums import write_file
from outsize.storage.commits import commit, draft_folder
from outsize.storage.paths import at_home
from outsize.tables.interface import (
    TableDtype,
    TableFiles,
    TableTensors,
    as_packed,
    check_table_dtype,
    exportable,
    made_whole,
    on_first_worker,
)
from outsize.torch_private import pytree, set_example


def save(
    model: nn.Module,
    example_args: tuple[Any, ...] | Mapping[str, Any],
    base_path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    encoding: Encoding | None = None,
    independent_rows: bool = False,
    metadata: dict[str, Any] | None = None,
    table_dtype: TableDtype | None = None,
) -> Path:
    """Write `model`, in eval mode, as the next version under `base_path`. Return its folder.

    The version appears only after it has been reloaded and has agreed with `model`, on the example
    and at other batch sizes. `model` is left as it was, but must not be used during the call.
    It may be on a GPU; the bundle is the same as from the CPU, and loads on either.
    Among workers, all call this, and worker 0 writes its model and everyone's sharded rows.

    Args:
        example_args: A tuple of arguments for `model`, or a mapping of keyword arguments. One row
            is enough. The bundle keeps their shapes, but not their tensors' values.
        dynamic_shapes: As for `torch.export.export`. By default the first axis of every tensor
            is free.
        encoding: How raw columns become the arguments, for `predict` and the server.
        independent_rows: A promise that row i of each output depends only on row i of each input,
            so that requests may be joined.
        metadata: Anything that JSON can hold.
        table_dtype: Store the tables that only lookups and `search` read as "int8", with a scale
            for each row, or as "bfloat16". What that loses is measured and logged.
    """
    base = at_home(base_path)
    options = dynamic_shapes, encoding, independent_rows, metadata, table_dtype
    return on_first_worker(lambda: write_version(model, example_args, base, *options), base)


def write_version(
    model: nn.Module,
    example_args: tuple[Any, ...] | Mapping[str, Any],
    base: Path,
    dynamic_shapes: Any = None,
    encoding: Encoding | None = None,
    independent_rows: bool = False,
    metadata: dict[str, Any] | None = None,
    table_dtype: TableDtype | None = None,
    is_published: bool = False,
) -> Path:
    """What worker 0 does for `save`."""
    _check_arguments(model, example_args, base)
    check_table_dtype(table_dtype)
    described = {
        "independent_rows": independent_rows,
        "encoding": encoding.to_json() if encoding else None,
        "metadata": as_json(metadata or {}),
        "is_published": is_published,
    }
    with by_position(inner := unwrapped(model), example_args) as args:
        _check_encoding(encoding, args)
        return _write(inner, args, base, dynamic_shapes, table_dtype, described)


def now() -> str:
    """As a manifest says when it was written."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _write(
    model: nn.Module,
    args: tuple[Any, ...],
    base: Path,
    dynamic_shapes: Any,
    table_dtype: TableDtype | None,
    described: dict[str, Any],
) -> Path:
    with (
        tracing(),
        evaluating(model),
        torch.autocast("cpu", enabled=False),
        draft_folder(base) as draft,
        made_whole(model, files := TableFiles(draft, last_version(base), table_dtype)) as on_disk,
        on_host(model, _torch_tables(model), files),
    ):
        args = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        example = Example.of(model, args)
        shapes, axes = free_sizes(model, args, dynamic_shapes)
        grown = traceable_example(model, example, axes)
        with exportable(model) as tables:
            exported = export(model, grown, shapes)
            ragged = find_ragged(exported)
            every_table = [*map(TableTensors, _torch_tables(model)), *tables]
            stored = move_out(exported, every_table, on_disk, files, draft)
        replace_named_tuples(exported)
        zeros = pytree.tree_map_only(torch.Tensor, torch.zeros_like, exported.example_inputs)
        set_example(exported, zeros)
        stored["files"][GRAPH] = write_file(draft / GRAPH, [graph_bytes(exported)])
        manifest = Manifest(
            created=now(),
            outsize_version=__version__,
            torch_version=str(torch.__version__),
            inputs=tuple(input_specs(exported).values()),
            outputs=tuple(output_specs(exported).values()),
            ragged=ragged,
            **stored,
            **described,
        )
        write_manifest(draft, manifest)
        program = load(draft).program
        with as_packed(model, files):
            example = Example.of(model, args) if files.packed else example
            rehearse(program, model, example, axes, declared=dynamic_shapes is not None)
        if not takes_its_example(program):
            (draft / MANIFEST).unlink()
            write_manifest(draft, manifest.model_copy(update={"example_runs": False}))
        version = commit(draft)
    if table_dtype:
        _report_packing(version, manifest, table_dtype)
    return version


def _report_packing(version: Path, manifest: Manifest, dtype: str) -> None:
    log = logging.getLogger("outsize.bundles")
    if packed := [table for table in manifest.tables if table.error is not None]:
        worst = max(packed, key=lambda table: table.error or 0)
        others = f" That is the largest of {len(packed)} tables'." * (len(packed) > 1)
        log.warning('%s holds "%s"%s.%s', version, worst.names[0], packing(worst), others)
    else:
        log.warning("%s has no table of outsize.tables that %s would make smaller.", version, dtype)


def _check_arguments(model: object, args: object, base: Path) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(args, tuple | Mapping):
        raise ArgumentError(
            "example_args must be a tuple of the model's arguments, or a mapping of keyword "
            f"arguments, not a {type(args).__name__}. For one argument, write (example,)."
        )
    if is_bundle(base):
        raise ArgumentError(f"{base} is one version of a model. Save to the folder that holds it.")
    if base.exists() and not base.is_dir():
        raise ArgumentError(f"{base} is a file. A model's versions need a folder.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise UnsupportedError(f'"{name}" is on meta, so it has no values to save.')


def _check_encoding(encoding: Encoding | None, args: tuple[Any, ...]) -> None:
    if encoding is not None:
        encoded = encoding.encode({name: [None] for name in encoding.inputs}).values()
        wanted = [(tensor.dtype, list(tensor.shape[1:])) for tensor in encoded]
        given = [(a.dtype, list(a.shape[1:])) if torch.is_tensor(a) else type(a) for a in args]
        if given != wanted:
            raise ArgumentError(
                f"the encoding makes rows of {wanted}, but example_args has {given}. "
                "Pass tuple(encoding.encode(columns).values())."
            )


def as_json(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(metadata)))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"metadata must be a dictionary that JSON can hold: {error}.") from None


def _torch_tables(model: nn.Module) -> list[torch.Tensor]:
    tables = (
        table for table in model.modules() if isinstance(table, nn.Embedding | nn.EmbeddingBag)
    )
    return [weight for table in tables for weight in table.parameters()]
