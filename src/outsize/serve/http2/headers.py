"""Header blocks. The HPACK library does the coding; a block that repeats is decoded once."""

import re
from collections.abc import Iterable, Mapping
from typing import cast

import hpack

from outsize.serve.http2.frames import HEADER_BYTES, Fault, PeerError

Headers = Mapping[bytes, bytes]

_CACHED_BLOCKS, _CACHED_BYTES = 8, 2048
_REQUIRED = {b":method", b":scheme", b":path"}
_PSEUDO = {*_REQUIRED, b":authority"}
_NAME = re.compile(rb"[!-9;-@\[-~]+")
_OF_HTTP_1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
# The standard allows two. They add nothing to a block's decoded size, so nothing else limits them.
_THREE_RESIZES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*+[\0-\x7f]){3}")

NO_TABLE = b"\x20"
"""Begins a reply. It says that we index nothing, which suits any table size that a client sets."""


class HeaderReader:
    """For one connection. It must see every block, in order."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(HEADER_BYTES)
        self._known: dict[bytes, Headers] = {}

    def read(self, block: bytes) -> Headers | None:
        """None if they are not the headers of a well-formed request."""
        if known := self._known.get(block):
            return known
        table = self._decoder.header_table
        before = table.maxsize, tuple(table.dynamic_entries)
        headers = _to_request(self._decode(block))
        # A block means the same for as long as the table does.
        if before != (table.maxsize, tuple(table.dynamic_entries)):
            self._known.clear()
        elif headers and len(block) <= _CACHED_BYTES and len(headers) <= 32:
            if len(self._known) == _CACHED_BLOCKS:
                self._known.clear()
            self._known[block] = headers
        return headers

    def _decode(self, block: bytes) -> Iterable[tuple[bytes, bytes]]:
        try:
            if _THREE_RESIZES.match(block):
                raise hpack.HPACKError
            return cast(Iterable[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        except hpack.OversizedHeaderListError:
            reason = f"the headers are over {HEADER_BYTES} bytes"
            raise PeerError(reason, Fault.ENHANCE_YOUR_CALM) from None
        except (hpack.HPACKError, ValueError):
            raise PeerError("a header block is not HPACK", Fault.COMPRESSION_ERROR) from None


def encode(headers: Mapping[str, str]) -> bytes:
    """A block that leaves the client's table alone, so it can be sent at any time, and again."""
    fields = [hpack.NeverIndexedHeaderTuple(k.encode(), v.encode()) for k, v in headers.items()]
    return hpack.Encoder().encode(fields, huffman=False)


def _to_request(fields: Iterable[tuple[bytes, bytes]]) -> Headers | None:
    headers: dict[bytes, bytes] = {}
    is_past_pseudo = False
    for name, value in fields:
        if name in _PSEUDO:
            if is_past_pseudo or name in headers:
                return None
        elif name in _OF_HTTP_1 or not _NAME.fullmatch(name):
            return None
        else:
            is_past_pseudo = True
        headers[name] = value
    return headers if headers.keys() >= _REQUIRED else None
