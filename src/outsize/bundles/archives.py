"""Write and read a `.pt2`: a bundle's graph, or a plain one from `torch.export.save`."""

import contextlib
import contextvars
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from outsize.bundles.capture import explain, tracing
from outsize.bundles.libraries import Needs
from outsize.bundles.program import Program
from outsize.devices.choice import HOST, Device, checked
from outsize.errors import BundleError
from outsize.torch_private import (
    editing_saved_graphs,
    guards_of,
    loading_graphs_onto,
    pytree,
    set_example,
    set_guards,
)

_NEEDS = "outsize.json"
_IS_READING = contextvars.ContextVar("is_reading", default=False)

# Examples and tensor subclasses are pickled. A storage is on the host until this step moves it.
torch.serialization.register_package(
    7,  # before those of torch
    lambda storage: None,
    lambda storage, place: storage if _IS_READING.get() and place != "meta" else None,
)


def graph_bytes(exported: ExportedProgram) -> memoryview:
    """In memory, because torch's archive writer aborts the process when a write fails."""
    # A stack trace would give away the paths and the lines of the model's source.
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    try:
        needs = Needs.of(exported).model_dump_json()
        torch.export.save(exported, buffer, extra_files={_NEEDS: needs})
    except Exception as error:
        raise BundleError(f"torch.export cannot save the graph: {explain(error)}") from error
    return buffer.getbuffer()


def read_graph(path: Path) -> ExportedProgram:
    """A bundle's graph, whether or not the model's library is imported. Call it in `tracing`."""
    return _read(path)[0]


def load_archive(path: Path, device: Device | None = None) -> tuple[Program, bool]:
    """The program, and whether its example is real. If the file has none, zeros stand in.

    An archive is code: load only what you would run.
    """
    place = checked(device)
    verify_archive(path)
    with tracing():
        try:
            with _onto_the_host():
                exported, has_example = _read(path)
            return Program(exported, place), has_example
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise BundleError(
                f"torch {torch.__version__} cannot run {path}, which must come from "
                f"torch.export.save. {explain(error)}"
            ) from error


def _read(path: Path) -> tuple[ExportedProgram, bool]:
    with zipfile.ZipFile(path) as archive:
        notes = [name for name in archive.namelist() if name.endswith(f"/extra/{_NEEDS}")]
        needs = Needs.model_validate_json(archive.read(notes[0])) if notes else Needs()
    needs.provide_operators()

    def edit(saved: Any) -> bool:
        """Unpickling an example would import its classes."""
        signatures = [call.signature for call in saved.graph_module.module_call_graph]
        arguments = signatures[0].in_spec
        for each in filter(None, signatures):
            each.in_spec, each.out_spec = map(needs.readable, (each.in_spec, each.out_spec))
        return bool(signatures[0].in_spec == arguments)

    with editing_saved_graphs(edit), path.open("rb") as file:
        exported = torch.export.load(file)
    if not (has_example := exported.example_inputs is not None):
        set_example(exported, _stand_in_example(exported))
    _make_positional(exported)
    return exported, has_example


@contextlib.contextmanager
def _onto_the_host() -> Iterator[None]:
    """Torch would fill the GPU that a file was exported on, which may be absent or another's."""
    token = _IS_READING.set(True)
    try:
        with loading_graphs_onto(HOST):
            yield
    finally:
        _IS_READING.reset(token)


def verify_archive(path: Path, kind: str = ".pt2") -> None:
    """Torch does not look at the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if all(member.header_offset for member in archive.infolist()):
                # What was found is the example, which is an archive inside the archive.
                raise zipfile.BadZipFile("its end is missing")
            # Torch can be told to leave them out, and then writes 0.
            is_checksummed = any(member.CRC for member in archive.infolist())
            damaged = archive.testzip() if is_checksummed else None
    except (EOFError, NotImplementedError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise BundleError(f"{path} is not a whole {kind} archive: {error}.") from None
    if damaged:
        raise BundleError(f"{path} is damaged: the checksum of {damaged} is wrong.")


def _make_positional(program: ExportedProgram) -> None:
    """`Program` knows only positional arguments. Keywords flatten to the same leaves, in order."""
    args, keywords = program.example_inputs
    signature = program.module_call_graph[0].signature
    assert signature is not None
    if not keywords:
        return
    _, order = signature.in_spec.unflatten(range(signature.in_spec.num_leaves))
    positional: Any = (*args, *(keywords[name] for name in order)), {}
    signature.in_spec = pytree.tree_structure(positional)
    set_example(program, positional)

    def direct(found: re.Match[str]) -> str:
        """A guard reaches what went to `**kwargs` through that."""
        is_rest = found[1] not in (signature.forward_arg_names or ()) and found[2] in order
        return f"L['{found[2]}']" if is_rest else found[0]

    path = re.compile(r"L\['(\w+)'\]\['(\w+)'\]")
    set_guards(program, [path.sub(direct, guard) for guard in guards_of(program)])


def _stand_in_example(exported: ExportedProgram) -> Any:
    leaves: list[Any] = []
    nodes = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            continue
        if isinstance(spec.arg, ConstantArgument):
            leaves.append(spec.arg.value)
        else:
            value = node.meta["val"]
            shape = [size if isinstance(size, int) else size.node.hint or 2 for size in value.shape]
            leaves.append(torch.zeros((), dtype=value.dtype).expand(shape))
    return exported.call_spec.in_spec.unflatten(leaves)
