"""Undo gzip or deflate, up to a limit."""

import zlib

from outsize.serve.codes import TooLargeError, invalid

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def decompress(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise invalid(f"the request body is not whole gzip data: {error}.") from None
    if len(plain) > limit:
        raise TooLargeError("the request body, decompressed,", limit)
    if not inflater.eof or inflater.unused_data:
        raise invalid("the request body is not whole gzip data, in one piece.")
    return plain
