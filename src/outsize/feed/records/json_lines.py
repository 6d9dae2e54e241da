"""JSON Lines: one object on each line. A key that a line lacks is a missing value."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from outsize.errors import DataError
from outsize.feed.names import fold, no_such_column
from outsize.feed.records.layout import Expected
from outsize.feed.records.rows import Rows, Skipped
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
    """Its columns are the keys that occur in the first block, and those that the caller needs."""

    def __init__(self, text: Text, first_block: str, expected: Expected) -> None:
        self.allowed: set[str] | None = None  # folded keys; None for any
        self.skipped = Skipped()
        self.guessed = False
        self._text = text
        if first_block.lstrip().startswith("[") and _OPENING.match(first_block):
            raise DataError(
                f"{text.path} is one JSON array, not JSON Lines. Put one object on each line, "
                "as jq -c '.[]' does."
            )
        self._first = self._parse(first_block, 1)
        self.columns = _columns(self._first.values())
        known = set(map(fold, self.columns))
        late = {fold(name): name for name in expected.needed if fold(name) not in known}
        self._next = text.next_line, text.block() if late else ""
        self._awaited = late if self._next[1] else {}  # Else the file is known to lack them.
        self.columns += tuple(self._awaited.values())

    def read(self, positions: Mapping[str, int]) -> Iterator[Rows]:
        keys = {name: self.columns[at] for name, at in positions.items()}
        records, self._first = self._first, {}
        while True:
            if records:
                self._check_keys(records)
                _respell(records.values(), self.columns)
                columns = {
                    name: [record.get(key) for record in records.values()]
                    for name, key in keys.items()
                }
                yield Rows(columns, self._text.path, list(records))
            (line, block), self._next = self._next, (0, "")
            if not block:
                line, block = self._text.next_line, self._text.block()
            if not block:
                break
            records = self._parse(block, line)
        for name in self._awaited.values():
            found = [column for column in self.columns if fold(column) not in self._awaited]
            raise DataError(f"{self._text.path}: {no_such_column(name, found)}")

    def _check_keys(self, records: Mapping[int, Mapping[str, object]]) -> None:
        if self.allowed is None and not self._awaited:
            return
        for key in dict.fromkeys(key for record in records.values() for key in record):
            self._awaited.pop(fold(key), None)
            if self.allowed is not None and fold(key) not in self.allowed:
                line = next(line for line, record in records.items() if key in record)
                raise self._error(
                    line,
                    f'the key "{key}" first occurs here, after the columns were settled. Name the '
                    "inputs with --categorical, with or without it.",
                )

    def _parse(self, block: str, first_line: int) -> dict[int, dict[str, Any]]:
        records = {}
        for line, text in enumerate(block.split("\n")[:-1], first_line):
            if _NOT_A_RECORD.match(text):
                self.skipped.add(line)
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


def _columns(records: Iterable[Mapping[str, object]]) -> tuple[str, ...]:
    """In the order of the fullest record. Records that spell a key differently share a column."""
    columns: list[str] = []
    known: set[str] = set()
    for keys in sorted(dict.fromkeys(map(tuple, records)), key=len, reverse=True):
        new = [key for key in keys if fold(key) not in known]
        columns += new
        known.update(map(fold, new))
    return tuple(columns)


def _respell(records: Collection[dict[str, Any]], columns: Sequence[str]) -> None:
    """Put a value also under its column's name, where its key differs in case or spaces."""
    spelled = {fold(column): column for column in columns}
    strays = {key for record in records for key in record}.difference(columns)
    if meant := {key: spelled[fold(key)] for key in strays if fold(key) in spelled}:
        for record in records:
            for key in [key for key in record if key in meant]:
                record.setdefault(meant[key], record[key])
