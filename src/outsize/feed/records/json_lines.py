"""JSON Lines: one object on each line. A key that a line lacks is a missing value."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outsize.errors import DataError
from outsize.feed.names import fold
from outsize.feed.records.rows import Rows
from outsize.feed.records.text import Text

_ONE_OBJECT = "JSON Lines has one whole object on each line, and this is not one"
_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*["'}]""")
_NOT_A_RECORD = re.compile(r"\s*(?:$|#|//|```)")  # blank, a comment or a Markdown fence


def is_json(lines: Sequence[str]) -> bool:
    """Whether a file that starts with `lines` is meant as JSON, whatever stands at its top."""
    return bool(_OPENING.match("".join(lines))) or any(map(_is_object, lines))


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


class JsonRecords:
    """Its columns are the keys that occur in the first block."""

    def __init__(self, text: Text, first_block: str) -> None:
        self.skipped = 0
        self.guessed = False
        self._text = text
        self._first = self._parse(first_block, 1)
        self.columns = tuple({key: None for record in self._first.values() for key in record})

    def read(self, positions: Mapping[str, int]) -> Iterator[Rows]:
        keys = {name: self.columns[at] for name, at in positions.items()}
        records, self._first = self._first, {}
        while True:
            if records:
                columns = {
                    name: [_value(record, key) for record in records.values()]
                    for name, key in keys.items()
                }
                yield Rows(columns, self._text.path, list(records))
            line = self._text.next_line
            if not (block := self._text.block()):
                return
            records = self._parse(block, line)

    def _parse(self, block: str, first_line: int) -> dict[int, dict[str, Any]]:
        records = {}
        for line, text in enumerate(block.split("\n")[:-1], first_line):
            if _NOT_A_RECORD.match(text):
                self.skipped += 1
                continue
            try:
                # Unlike the faster parsers, this one takes NaN and keeps any integer whole.
                records[line] = json.loads(text)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise self._error(line, f"{_ONE_OBJECT} ({cause}).") from None
            if not isinstance(records[line], dict):
                raise self._error(line, f"{_ONE_OBJECT}.")
        return records

    def _error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self._text.path}, line {line}: {cause}")


def _value(record: Mapping[str, object], key: str) -> object:
    if key in record:
        return record[key]
    return next((value for other, value in record.items() if fold(other) == fold(key)), None)
