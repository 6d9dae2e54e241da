"""Read a file of protobuf text, as people write and save it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from outsize.errors import DataError
from outsize.feed.records.text import Text
from outsize.serve.codes import ServingError, invalid, one_line
from outsize.serve.schema import POOL, message_class

_STRING_OR_COMMENT = r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' | \#.* """
# Python's parser refuses a comma that ends a list, and a space pasted from a web page.
_STRAY = re.compile(rf"({_STRING_OR_COMMENT}) | ,(?=(?:\s|\#.*\n)*\]) | [^\S\n]", re.VERBOSE)


@contextlib.contextmanager
def reading(path: Path, kind: str, *, skip_unknown: bool = False) -> Iterator[Any]:
    """Yields the file as a `tensorflow.serving` message. An error in the block is the file's."""
    message = message_class(f"tensorflow.serving.{kind}")()
    try:
        with path.open("rb") as file:
            text = "".join(iter(Text(path, file).block, ""))
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}.") from None
    except DataError:
        raise invalid(f"{path} is not a text file.") from None
    text = _STRAY.sub(lambda found: found[1] or " ", text)
    try:
        text_format.Parse(text, message, descriptor_pool=POOL, allow_unknown_field=skip_unknown)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        # Without the line itself, which may hold a private key.
        cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error), flags=re.DOTALL)
        raise invalid(f"{path}{place}: {one_line(cause[:200])}") from None
    try:
        yield message
    except ServingError as error:
        raise ServingError(error.code, f"{path}: {error}") from None
