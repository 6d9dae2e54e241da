"""Read the operator's files, as people write and save them: plain text, and protobuf text."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from outsize.serve.codes import ServingError, invalid, one_line
from outsize.serve.schema import POOL, message_class

_STRING_OR_COMMENT = r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' | \#.* """
# Python's parser refuses a comma that ends a list, and a space pasted from a web page.
_STRAY = re.compile(rf"({_STRING_OR_COMMENT}) | ,(?=(?:\s|\#.*\n)*\]) | [^\S\n]", re.VERBOSE)
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(.*)"')


@contextlib.contextmanager
def reading(path: Path, kind: str, *, skip_unknown: bool = False) -> Iterator[Any]:
    """Yields the file as a `tensorflow.serving` message. An error in the block is the file's."""
    message = message_class(f"tensorflow.serving.{kind}")()
    text = _STRAY.sub(lambda found: found[1] or " ", read_text(path))
    try:
        text_format.Parse(text, message, descriptor_pool=POOL, allow_unknown_field=skip_unknown)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        raise invalid(f"{path}{place}: {_explain(error, text)}") from None
    try:
        yield message
    except ServingError as error:
        raise ServingError(error.code, f"{path}: {error}") from None


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or what a byte-order mark says. Lines end in a line feed."""
    try:
        data = path.read_bytes()
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors))
    except OSError as error:
        raise invalid(f"{path} cannot be opened: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise invalid(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from None


def _explain(error: text_format.ParseError, text: str) -> str:
    # Without the line itself, which may hold a private key.
    cause = one_line(re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error), flags=re.DOTALL)[:200])
    if unknown := _UNKNOWN_FIELD.match(cause):
        fields = list(POOL.FindMessageTypeByName(unknown[1]).fields_by_name)
        if close := difflib.get_close_matches(unknown[2], fields, 1, 0.8):
            return f'there is no field "{unknown[2]}" here. Did you mean {close[0]}?'
        return f'there is no field "{unknown[2]}" here, only {", ".join(fields)}.'
    line = text.split("\n")[(error.GetLine() or 1) - 1]
    if cause == 'Expected "{".':
        wrapped = message_class("tensorflow.serving.BatchingParameters").DESCRIPTOR.fields
        for name, value in re.findall(r"(\w+) *[:=]? *(\d+|true|false)\b", line):
            if any(field.name == name and field.message_type for field in wrapped):
                return f"write {name} {{ value: {value} }}."
    if cause.startswith("Expected string"):
        return f'{cause.rstrip(".")}. Put it in straight quotes, as in "this".'
    return cause
