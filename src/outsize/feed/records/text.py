"""Turn bytes, however they are compressed and encoded, into numbered blocks of whole lines."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, AnyStr

import numpy as np

from outsize.errors import ArgumentError, DataError

MAX_LINE = 1 << 20
BLOCK = 1 << 22
_CHUNK = 1 << 15  # bytes, in which the end of a line is looked for

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# A decoder's error does not know its line. So it leaves this, which no valid text decodes to.
_UNDECODABLE = "\udfff"
codecs.register_error("outsize.mark", lambda error: (_UNDECODABLE, error.end))


def codec_of(start: bytes, encoding: str | None = None) -> str:
    """What a byte-order mark at the start says, or else `encoding`, or else UTF-8."""
    marked = (codec for mark, codec in _MARKS.items() if start.startswith(mark))
    return next(marked, encoding or "utf-8")


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(
            f"there is no text encoding {encoding!r}. Give a name such as cp1252, cp1251, "
            "shift_jis or utf-16-le."
        ) from None


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except IsADirectoryError:
        raise DataError(f"{path} is a folder, not a file.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be opened: {error.strerror}.") from None


class Text:
    """Reads a file once, front to back, so a pipe will do. Every line ends in one line feed."""

    def __init__(self, path: Path, file: io.BufferedReader, encoding: str | None) -> None:
        self.path = path
        self.next_line = 1
        with self._explaining_damage():
            start = file.peek(16)
            for magic, decompress in DECOMPRESSORS.items():
                if start.startswith(magic):
                    file = decompress(file)
            self._file, self._codec = file, codec_of(file.peek(4), encoding)
        decoder = codecs.getincrementaldecoder(self._codec)("outsize.mark")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._is_utf8 = codecs.lookup(self._codec).name.startswith("utf-8")
        self._ahead = b""  # UTF-8 that has been read, and not yet given

    def block(self) -> str:
        """A few megabytes of lines, or nothing at the end of the file."""
        return self._read(BLOCK).decode()

    def utf8_block(self) -> bytes:
        return self._read(BLOCK)

    def line(self) -> str:
        return self._read(0).decode()

    def _read(self, size: int) -> bytes:
        with self._explaining_damage():
            data = self._lines(size)
        if data and not data.endswith(b"\n"):
            data += b"\n"
        if not _is_plain(data) or _long_line(data, b"\n") is not None:
            data = self._checked(data.decode(errors="surrogatepass")).encode()
        self.next_line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        return data

    def _lines(self, size: int) -> bytes:
        """So many bytes and the rest of that line, or enough of it to show that it is too long."""
        parts, last, before = [], self._ahead, 0
        while not (end := last.find(b"\n", max(size - before, 0)) + 1):
            parts.append(last)
            if (before := before + len(last)) > size + 4 * (MAX_LINE + 1):
                last = b""
                break
            if not (raw := self._file.read(max(size - before, _CHUNK))):
                end = len(last := self._as_utf8(raw))
                break
            last = self._as_utf8(raw)
        self._ahead = last[end:]
        return b"".join([*parts, last[:end]])

    def _as_utf8(self, raw: bytes) -> bytes:
        is_ready = self._is_utf8 and self._decoder.getstate() == (b"", 0)
        if is_ready and _is_plain(raw) and b"\r" not in raw:
            return raw
        return self._decoder.decode(raw, final=not raw).encode(errors="surrogatepass")

    def _checked(self, text: str) -> str:
        # Files that were joined end to end each bring their BOM.
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        if (at := text.find("\0")) >= 0:
            raise self._error(
                text,
                at,
                "there is a NUL byte, as in binary data. Outsize reads delimited text, JSON Lines "
                "and Parquet; unpack an archive, and save a spreadsheet as CSV. For UTF-16 without "
                "a byte-order mark, give --encoding utf-16-le.",
            )
        if (at := text.find(_UNDECODABLE)) >= 0:
            codec = self._codec.removesuffix("-sig").upper()
            raise self._error(
                text,
                at,
                f"the text is not {codec}. Name the file's encoding with --encoding, such as "
                "cp1252 for Western European Windows or cp1251 for Cyrillic.",
            )
        if (start := _long_line(text, "\n")) is not None:
            raise self._error(text, start, f"the line is over {MAX_LINE:,} characters long.")
        return text

    def _error(self, text: str, at: int, cause: str) -> DataError:
        line = self.next_line + text.count("\n", 0, at)
        return DataError(f"{self.path}, line {line}: {cause}")

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:  # as from "utf-16", which needs a byte-order mark
            raise DataError(
                f"{self.path}, line {self.next_line}: {error}. Check --encoding."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"{self.path} is damaged or cut short: {error}") from None


def _is_plain(data: bytes) -> bool:
    """ASCII without NUL. NumPy takes one pass, and lets other threads run."""
    return bool(np.frombuffer(data, np.int8).min(initial=1) > 0)


def _long_line(text: AnyStr, newline: AnyStr) -> int | None:
    """Where the first line starts that is too long."""
    at = 0
    while at < len(text):
        if (end := text.rfind(newline, at, at + MAX_LINE + 1)) < 0:
            return at
        at = end + 1
    return None
