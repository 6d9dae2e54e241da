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
from typing import Any

from outsize.errors import DataError

MAX_LINE = 1 << 20
BLOCK = 1 << 22

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_WINDOWS_FALLBACK = "outsize.windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


# The first byte that is not UTF-8 may lie gigabytes in, so the choice is made byte by byte.
codecs.register_error(_WINDOWS_FALLBACK, _as_windows_1252)


def _codec(start: bytes) -> tuple[str, str]:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16", "strict"
    match [byte == 0 for byte in start[:4]]:
        case [False, True, False, True]:
            return "utf-16-le", "strict"
        case [True, False, True, False]:
            return "utf-16-be", "strict"
    return "utf-8-sig", _WINDOWS_FALLBACK


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except IsADirectoryError:
        raise DataError(f"{path} is a folder, not a file.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be opened: {error.strerror}.") from None


def read_text(path: Path) -> str:
    """All of a small file, such as one of settings."""
    with open_file(path) as file:
        try:
            return "".join(iter(Text(path, file).block, ""))
        except DataError:
            raise DataError(f"{path} is not a text file.") from None


class Text:
    """Reads a file once, front to back, so a pipe will do. Every line ends in one line feed."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path = path
        self.next_line = 1
        with self._explaining_damage():
            start = file.peek(16)
            for magic, decompress in _DECOMPRESSORS.items():
                if start.startswith(magic):
                    file = decompress(file)
            self._stream = io.TextIOWrapper(file, *_codec(file.peek(4)))

    def block(self) -> str:
        """A few megabytes of lines, or nothing at the end of the file."""
        return self._read(BLOCK)

    def line(self) -> str:
        return self._read(0)

    def _read(self, size: int) -> str:
        with self._explaining_damage():
            text = self._stream.read(size) + self._stream.readline(MAX_LINE + 1)
        if text and not text.endswith("\n"):
            text += "\n"
        # Files that were joined end to end each bring their BOM.
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        if (at := text.find("\0")) >= 0:
            raise self._error(
                text,
                at,
                "there is a NUL byte, as in binary data. Outsize reads delimited text, JSON Lines "
                "and Parquet; unpack an archive, and save a spreadsheet as CSV.",
            )
        at = 0
        while at < len(text):
            if (end := text.rfind("\n", at, at + MAX_LINE + 1)) < 0:
                raise self._error(text, at, f"the line is over {MAX_LINE:,} characters long.")
            at = end + 1
        self.next_line += text.count("\n")
        return text

    def _error(self, text: str, at: int, cause: str) -> DataError:
        line = self.next_line + text.count("\n", 0, at)
        return DataError(f"{self.path}, line {line}: {cause}")

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"{self.path} is damaged or cut short: {error}") from None
