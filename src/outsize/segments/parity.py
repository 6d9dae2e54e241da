"""Enough about a segment's files to rebuild a damaged block of either. See docs/formats.md.

A file's blocks are dealt round among lanes. Each lane keeps the XOR of its blocks, and each block a
fingerprint, which tells a damaged one. So one block in every lane can be rebuilt.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from outsize.segments.records import CHUNK_BYTES, Bytes, Ids, fingerprints
from outsize.storage.raw_files import opened, read_into

BLOCK = 4096
_MOST_LANES = 256
_FEWEST_IN_LANE = 32  # blocks, so that the lanes take at most 3% of a file


class Parity:
    """Of one file, gathered while it is written."""

    def __init__(self) -> None:
        self._lanes: Bytes = np.zeros((_MOST_LANES, BLOCK), np.uint8)
        self._prints: list[Ids] = []
        self._blocks, self._rest = 0, b""

    def add(self, data: bytes | memoryview) -> None:
        new = np.frombuffer(memoryview(data).cast("B"), np.uint8)
        if self._rest:
            lacking = BLOCK - len(self._rest)
            self._rest, new = self._rest + new[:lacking].tobytes(), new[lacking:]
            if len(self._rest) < BLOCK:
                return
            self._add_blocks(np.frombuffer(self._rest, np.uint8))
        whole = len(new) - len(new) % BLOCK
        self._add_blocks(new[:whole])
        self._rest = new[whole:].tobytes()

    def _add_blocks(self, data: Bytes) -> None:
        blocks = data.reshape(-1, BLOCK)
        self._prints.append(fingerprints([blocks]))
        while len(blocks):
            lanes = self._lanes[self._blocks % _MOST_LANES :][: len(blocks)]
            lanes ^= blocks[: len(lanes)]
            self._blocks, blocks = self._blocks + len(lanes), blocks[len(lanes) :]

    def finish(self) -> tuple[Ids, Bytes]:
        """The blocks' fingerprints, and the lanes."""
        if self._rest:
            self.add(bytes(BLOCK - len(self._rest)))
        count = _lane_count(self._blocks)
        folded = self._lanes[: -(-self._blocks // count) * count].reshape(-1, count, BLOCK)
        prints = np.concatenate([np.empty(0, np.int64), *self._prints])
        return prints, np.bitwise_xor.reduce(folded)

    @classmethod
    def of_file(cls, path: Path, size: int) -> "Parity":
        parity = cls()
        with opened(path) as descriptor:
            for start in range(0, size, CHUNK_BYTES):
                chunk = np.empty(min(CHUNK_BYTES, size - start), np.uint8)
                read_into(descriptor, chunk.data, start)
                parity.add(chunk.data)
        return parity


def _lane_count(blocks: int) -> int:
    """A power of two, so that more lanes can be folded into these."""
    return min(1 << max((blocks // _FEWEST_IN_LANE).bit_length() - 1, 0), _MOST_LANES)


def repair(path: Path, sizes: Mapping[Path, int]) -> list[Path]:
    """Mend the files that the parity in `path` covers, and return those that were written to.

    That is done in place, for every folder that shares them, and only with blocks that match their
    fingerprints. So damaged parity, a second repairer or a kill makes nothing worse.
    """
    mended, start = [], 0
    for target, size in sizes.items():
        blocks = -(-size // BLOCK)
        count = _lane_count(blocks)
        with contextlib.suppress(OSError, ValueError):
            prints = np.fromfile(path, np.int64, blocks, offset=start).reshape(blocks)
            lanes = np.fromfile(path, np.uint8, count * BLOCK, offset=start + 8 * blocks)
            if _mend(target, size, prints, lanes.reshape(count, BLOCK)):
                mended.append(target)
        start += 8 * blocks + count * BLOCK
    return mended


def _mend(path: Path, size: int, prints: Ids, lanes: Bytes) -> bool:
    with path.open("r+b", buffering=0) as file:
        found = Parity()
        for chunk in _readable(file.fileno(), size):
            found.add(chunk)
        found_prints, found_lanes = found.finish()
        is_mended = False
        for block in map(int, np.flatnonzero(found_prints != prints)):
            start, lane = block * BLOCK, block % len(lanes)
            length = min(BLOCK, size - start)
            old = np.frombuffer(_block(file.fileno(), start, length).ljust(BLOCK, b"\0"), np.uint8)
            new = old ^ lanes[lane] ^ found_lanes[lane]
            if fingerprints([new[None]])[0] == prints[block]:
                os.pwrite(file.fileno(), new[:length].tobytes(), start)
                is_mended = True
        os.fsync(file.fileno())
    return is_mended


def _readable(descriptor: int, size: int) -> Iterator[bytes]:
    """The file's bytes, with zeros for blocks that cannot be read or are cut off."""
    for start in range(0, size, CHUNK_BYTES):
        stop = min(start + CHUNK_BYTES, size)
        try:
            read_into(descriptor, memoryview(chunk := bytearray(stop - start)), start)
        except OSError:
            for at in range(start, stop, BLOCK):
                yield _block(descriptor, at, min(BLOCK, stop - at))
        else:
            yield bytes(chunk)


def _block(descriptor: int, start: int, length: int) -> bytes:
    try:
        return os.pread(descriptor, length, start).ljust(length, b"\0")
    except OSError:
        return bytes(length)
