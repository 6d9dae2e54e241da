"""Tensors in bounded pieces, and the safetensors files that are written from them."""

import itertools
import json
import math
import mmap
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from outsize.storage.checksums import Checksum, DamagedError, write_file
from outsize.storage.raw_files import map_files, opened, read_into

# Cut a tensor into pieces of bounded size, by its shape and dtype alone.


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` bytes, in row-major order: contiguous ones, if `tensor` is."""
    if tensor.nbytes <= limit:
        if tensor.numel():
            yield tensor
    elif rows := limit // (tensor.nbytes // len(tensor)):
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for index in range(len(tensor)):
            yield from pieces(tensor[index], limit)


# Safetensors files, written in bounded chunks and mapped rather than read.
#
# The library's own writer gives no checksum and needs every tensor whole and contiguous, and its
# reader's mapping is refused when the file is larger than memory.

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

_CHUNK_BYTES = 8 << 20
# Data starts on a page boundary, so that mapped rows are aligned as they were in memory.
_ALIGNMENT = 4096
_LENGTH = struct.Struct("<Q")
# A smaller file is read, since Linux allows a process about 65,000 mappings.
_WORTH_MAPPING = 64 << 10


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> Checksum:
    """Create and sync `path`. No more than a chunk is ever copied."""
    return write_file(path, file_chunks(tensors))


def write_pieces(
    path: Path, name: str, like: torch.Tensor, runs: Iterable[torch.Tensor]
) -> Checksum:
    """Write one tensor, with the shape and dtype of `like`, from runs of its rows."""
    header = next(file_chunks({name: like}))
    body = itertools.chain.from_iterable(map(tensor_bytes, runs))
    return write_file(path, itertools.chain([header], body))


def map_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Tensors whose pages are read on first use, and shared with other processes.

    Writing to one changes a private copy of the page, never the file. They outlive the file's
    deletion, but not its truncation.
    """
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    tensors = {}
    try:
        data = _map(path)
        start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        for name, entry in json.loads(data[_LENGTH.size : start]).items():
            if name == "__metadata__":
                continue
            dtype, shape = dtypes[entry["dtype"]], entry["shape"]
            if count := math.prod(shape):
                offset = start + entry["data_offsets"][0]
                flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
                tensors[name] = flat.view(shape)
            else:
                tensors[name] = torch.empty(shape, dtype=dtype)
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise DamagedError(f"{path} is not a whole safetensors file: {error!r}.") from None
    return tensors


def map_tensor(path: Path) -> torch.Tensor:
    """That of a file which holds only one."""
    [tensor] = map_tensors(path).values()
    return tensor


def tensor_offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts in a file that has passed its checksum."""
    with path.open("rb") as file:
        header = file.read(_LENGTH.unpack(file.read(_LENGTH.size))[0])
        return {name: file.tell() + e["data_offsets"][0] for name, e in json.loads(header).items()}


def read_tensor(path: Path, offset: int, dtype: torch.dtype, out: torch.Tensor) -> None:
    """Fill `out`, of any dtype, strides and device, in chunks. No page of the file stays mapped."""
    with opened(path) as descriptor:
        for target in _pieces(out):
            raw = torch.empty(target.numel() * dtype.itemsize, dtype=torch.uint8, device="cpu")
            read_into(descriptor, raw.numpy().data, offset)
            target.copy_(raw.view(dtype).view(target.shape))
            offset += len(raw)


def tensor_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The elements in row-major order, a chunk at a time."""
    for piece in _pieces(tensor):
        chunk = piece.cpu().resolve_conj().resolve_neg().contiguous()
        yield chunk.as_strided([chunk.numel()], [1]).view(torch.uint8).numpy().data


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    rows = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
    return pieces(rows, _CHUNK_BYTES)


def _map(path: Path) -> mmap.mmap | bytearray:
    size = path.stat().st_size
    return map_files(size, {path: 0}) if size > _WORTH_MAPPING else bytearray(path.read_bytes())


def file_chunks(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The bytes of a file that holds these tensors."""
    # The format allows no gaps, so only this order leaves every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries, end = {}, 0
    for name, tensor in ordered:
        entries[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(_LENGTH.size + len(header)) % _ALIGNMENT)
    yield _LENGTH.pack(len(header)) + header
    for _, tensor in ordered:
        yield from tensor_bytes(tensor)
