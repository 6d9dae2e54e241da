"""Read a plain `.pt2`, as `torch.export.save` writes it."""

import contextlib
import contextvars
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from outsize.bundles.capture import explain, tracing
from outsize.bundles.program import Program
from outsize.devices.choice import HOST, Device, checked
from outsize.errors import BundleError
from outsize.torch_private import loading_graphs_onto, pytree, set_example

_IS_READING = contextvars.ContextVar("is_reading", default=False)

# Examples and tensor subclasses are pickled. A storage is on the host until this step moves it.
torch.serialization.register_package(
    7,  # before those of torch
    lambda storage: None,
    lambda storage, place: storage if _IS_READING.get() and place != "meta" else None,
)


def load_archive(path: Path, device: Device | None = None) -> tuple[Program, bool]:
    """The program, and whether its example is real. If the file has none, zeros stand in.

    An archive is code: load only what you would run.
    """
    place = checked(device)
    _verify(path)
    with tracing():
        try:
            with _onto_the_host():
                exported = torch.export.load(path)
            has_example = exported.example_inputs is not None
            _make_positional(exported, exported.example_inputs or _stand_in_example(exported))
            return Program(exported, place), has_example
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise BundleError(
                f"torch {torch.__version__} cannot run {path}, which must come from "
                f"torch.export.save. {explain(error)}"
            ) from error


@contextlib.contextmanager
def _onto_the_host() -> Iterator[None]:
    """Torch would fill the GPU that a file was exported on, which may be absent or another's."""
    token = _IS_READING.set(True)
    try:
        with loading_graphs_onto(HOST):
            yield
    finally:
        _IS_READING.reset(token)


def _verify(path: Path) -> None:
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
        raise BundleError(f"{path} is not a whole .pt2 archive: {error}.") from None
    if damaged:
        raise BundleError(f"{path} is damaged: the checksum of {damaged} is wrong.")


def _make_positional(exported: ExportedProgram, example: Any) -> None:
    """`Program` knows only positional arguments. Keywords flatten to the same leaves, in order."""
    args, keywords = example
    signature = exported.module_call_graph[0].signature
    assert signature is not None
    _, order = signature.in_spec.unflatten(range(signature.in_spec.num_leaves))
    positional: Any = (*args, *(keywords[name] for name in order)), {}
    signature.in_spec = pytree.tree_structure(positional)
    set_example(exported, positional)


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
            shape = [size if isinstance(size, int) else 2 for size in value.shape]
            leaves.append(torch.zeros((), dtype=value.dtype).expand(shape))
    return exported.call_spec.in_spec.unflatten(leaves)
