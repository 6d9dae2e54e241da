"""Column names as users type them: in lists with ranges, and in any letter case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from outsize.errors import ArgumentError, DataError
from outsize.suggestions import closest

MAX_COLUMNS = 10_000

_RANGE = re.compile(r"(.*?)([0-9]{1,9})\.\.\1([0-9]{1,9})")
# A row index as pandas writes it, or the gap after a last delimiter.
_UNNAMED = re.compile(r"|Unnamed: [0-9]+|__index_level_[0-9]+__")


def parse_names(text: str) -> tuple[str, ...]:
    """Split at commas and spell out ranges: "y,I1..I3" is y, I1, I2, I3."""
    names: list[str] = []
    for part in map(str.strip, text.split(",") if text.strip() else []):
        if not part:
            raise ArgumentError(f'the column list "{text}" has an empty name.')
        if found := _RANGE.fullmatch(part):
            stem, first, last = found.groups()
            numbers = range(int(first), int(last) + 1)
            if not 0 < len(numbers) <= MAX_COLUMNS:
                raise ArgumentError(
                    f'the range "{part}" must count upwards over at most {MAX_COLUMNS:,} columns.'
                )
            names += [f"{stem}{number:0{len(first)}}" for number in numbers]
        else:
            names.append(part)
    return tuple(names)


def fold(name: str) -> str:
    """What is left of a name once letter case and stray spaces are disregarded."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def is_unnamed(column: str) -> bool:
    return bool(_UNNAMED.fullmatch(column))


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"there are {columns:,} columns. The limit is {MAX_COLUMNS:,}.")


def find_columns(names: Iterable[str], columns: Sequence[str]) -> dict[str, int]:
    """Each name's position. An exact spelling wins over one that differs in case or spaces."""
    alike = defaultdict(list)
    for at, column in enumerate(columns):
        alike[fold(column)].append(at)
    positions = {}
    for name in names:
        found = alike[fold(name)]
        found = [at for at in found if columns[at] == name] or found
        if len(found) > 1:
            raise DataError(f'{len(found)} columns are called "{name}". Rename all but one.')
        if not found:
            raise DataError(no_such_column(name, columns))
        positions[name] = found[0]
    return positions


def no_such_column(name: str, columns: Sequence[str]) -> str:
    close = closest(name, columns, fold=fold)
    hint = "" if close is None else f' Did you mean "{close}"?'
    return f'there is no column "{name}" among {listed(columns)}.{hint}'


def listed(names: Sequence[str]) -> str:
    """A long list of names, cut to fit in a message."""
    short = [" ".join(name.split())[:40] for name in names]
    if len(short) > 8:
        short[5:-1] = [f"({len(short) - 6} more)"]
    return ", ".join(short)
