"""Read a column whose cells are lists: real ones, text in brackets, or separated values."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from outsize.feed.cells import (
    CellError,
    Column,
    is_arrow,
    plain_array,
    python_values,
    read_each,
    read_keys,
    shown,
)

SEPARATORS = "|;,"
# A round bracket may also start a value, such as "(no genres listed)".
BRACKETED = r"""^\s*(?:\[[^\]]*\]|\[.*["']\s*\]|\{[^}]*\}|\((?:["'0-9].*)?\))\s*$"""

_BRACKETED = re.compile(BRACKETED, re.DOTALL | re.ASCII)
_QUOTED = r"""(?:np\.\w+\()?("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\)?"""
_BETWEEN_COMMAS = re.compile(rf"\s*(?:{_QUOTED}|np\.\w+\(([^,)]*)\)|([^,\s][^,]*))", re.DOTALL)
_NUMBERS = re.compile(r"[-+0-9.\s]*")
_NOTHING = {"None", "null", "NULL", "nan"}


class Split(NamedTuple):
    """All rows' items end to end, and how many each row has."""

    items: Column
    lengths: npt.NDArray[np.int64]


def is_list_type(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def items_of(cell: object, separators: str) -> Sequence[object]:
    """Text is split at any of `separators`. A single value is a list of one."""
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise ValueError(f"{shown(cell)} is not UTF-8 text.") from None
    if isinstance(cell, str):
        if _BRACKETED.match(cell):
            return _between_brackets(cell.strip()[1:-1])
        return re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    return list(cell) if isinstance(cell, list | tuple | set | np.ndarray) else [cell]


def _between_brackets(text: str) -> list[str]:
    """As JSON, Python, NumPy, Spark and PostgreSQL print a list."""
    if "..." in text.replace(",", " ").split() and "'...'" not in text:
        raise ValueError('this list was cut short with "..." when it was printed. Save all of it.')
    if _NUMBERS.fullmatch(text):
        return [number.removesuffix(".") for number in text.split()]
    return [
        _unquoted(quoted) if quoted else wrapped or bare
        for quoted, wrapped, bare in _BETWEEN_COMMAS.findall(text)
        if bare.strip() not in _NOTHING
    ]


def _unquoted(text: str) -> str:
    if "\\" in text and text.startswith('"'):
        try:
            return str(json.loads(text))
        except ValueError:
            pass
    return re.sub(r"""\\(["'\\])""", r"\1", text[1:-1])


def split_lists(name: str, column: Column, separators: str) -> Split:
    if is_arrow(column):
        array = plain_array(column)
        is_text = pa.types.is_large_string(array.type)
        if is_text and separators and not pc.match_substring_regex(array, r"^\s*[\[({]").true_count:
            array = pc.replace_substring_regex(array, f"[{separators}]", separators[0])
            array = pc.split_pattern(array, separators[0])
        if is_list_type(array.type):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
            return Split(array.flatten(), lengths)
        column = python_values(name, array)
    lists = read_each(lambda cell: items_of(cell, separators), name, column)
    return Split([item for each in lists for item in each], np.array([*map(len, lists)], np.int64))


def read_lists(
    name: str, column: Column, separators: str, *, zeros: bool
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """The keys of all items that are not empty, and where each row's start."""
    items, lengths = split_lists(name, column, separators)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    try:
        keys = read_keys(name, items, zeros=zeros)
    except CellError as error:
        raise CellError(name, int(rows[error.row]), error.cause) from None
    kept = keys != read_keys(name, [None])[0]
    return keys[kept], np.searchsorted(rows[kept], np.arange(len(lengths)))
