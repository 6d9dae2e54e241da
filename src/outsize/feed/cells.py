"""Read raw values as categories or as numbers, and locate a bad one.

A category becomes a table key: XXH64 of its canonical text. Saved models depend on both the text
and the hash, so neither may change. A missing number becomes NaN, which is left to the model.
"""

import abc
import datetime
import decimal
import itertools
import math
import re
import reprlib
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from outsize.errors import DataError
from outsize.kernels.text import hash_joined, hash_texts

Column: TypeAlias = "Sequence[object] | pa.Array | pa.ChunkedArray"
T = TypeVar("T")

BLANKS = " \t\r\n"

HASH = "xxh64"

_WHOLE_NUMBER = re.compile(r"(?:\+|(-))?0*([1-9][0-9]*|0)(?:\.0+)?")
_WITH_ZEROS = re.compile(r"(?:\+|(-))?([0-9]+)(?:\.0+)?")
_TRUTH_TEXTS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
# Spreadsheets write a whole number of 12 digits or more in this way, with most of them lost.
_ROUNDED = re.compile(r"-?[1-9](?:[.,][0-9]+)?[eE]\+(?:1[1-9]|[2-9][0-9])")
_BULK = 64  # shorter columns are hashed value by value
_PLAIN: dict[type, Callable[[Any], str]] = {bytes: bytes.decode, int: str, type(None): lambda _: ""}
_NUMBER_TYPES = {float, int, type(None), np.float32, np.float64}

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "#null!", "none", "nil"}
    | {"missing", "\\n", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
)

_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[0-9]{1,3}(?:[,.'\s][0-9]{2,3})*[,.'\s][0-9]{3}(?:[.,][0-9]+)?")
_SIGN, _MONEY = "[-+\N{MINUS SIGN}]?", "[$€£¥]"
_DIGITS = r"(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?"
_NUMERAL = re.compile(
    rf"\s*{_SIGN}(?:{_MONEY}\s?)?{_SIGN}(?:{_DIGITS}|{_GROUPED.pattern})(?:\s?(?:%|{_MONEY}))?\s*"
)
_TRUTH_NUMBERS = {"true": 1.0, "false": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


class CellError(DataError):
    """A bad value. It keeps its place so that a file's reader can turn the row into a line."""

    def __init__(self, column: str, row: int, cause: str) -> None:
        super().__init__(column, row, cause)
        self.column, self.row, self.cause = column, row, cause

    def __str__(self) -> str:
        return f'column "{self.column}", position {self.row}: {self.cause}'


class Table(Mapping[str, Column]):
    """Columns of one length, which can be read many at a time, as [rows, names].

    The results are those of this module's functions. None leaves the columns to those.
    """

    @abc.abstractmethod
    def read_keys(
        self, names: Sequence[str], zeros: Sequence[bool]
    ) -> npt.NDArray[np.int64] | None:
        """`zeros` says of each column whether its leading zeros count."""

    @abc.abstractmethod
    def read_numbers(self, names: Sequence[str]) -> npt.NDArray[np.float32] | None: ...


def shown(value: object) -> str:
    """A value as an error message quotes it: short, and on one line."""
    if isinstance(value, str):
        return '"' + repr(value[:60])[1:-1] + ('..."' if len(value) > 60 else '"')
    return reprlib.repr(value)


def read_each(read: Callable[[object], T], name: str, values: Iterable[object]) -> list[T]:
    """Apply `read`, which raises `ValueError(cause)` for a bad value, to a whole column."""
    results: list[T] = []
    try:
        for value in values:
            results.append(read(value))
    except ValueError as error:
        raise CellError(name, len(results), str(error)) from None
    return results


def python_values(name: str, array: pa.Array) -> list[object]:
    """The values of `array`. Arrow also holds times too fine or too distant for Python."""

    def read(scalar: Any) -> object:
        try:
            return scalar.as_py()
        except (OverflowError, ValueError):
            raise ValueError(
                f"this {array.type} value cannot be read. Store the column as text or integers."
            ) from None

    try:
        return list(array.to_pylist())
    except (OverflowError, ValueError):
        return read_each(read, name, array)


def is_arrow(column: Column) -> bool:
    return isinstance(column, pa.Array | pa.ChunkedArray)


def plain_array(column: Column) -> pa.Array:
    """One contiguous Arrow array, not dictionary-encoded, with any text as `large_string`."""
    array: pa.Array = column
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_string(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    return array


def canonical_text(value: object, zeros: bool = False) -> str:
    """The spelling that a value keeps through CSV, Parquet, JSON, pandas and spreadsheets.

    Those turn "007" into 7 or 7.0 at will, so a whole number is its bare digits, unless it is to
    keep its leading `zeros`. A missing value is the empty text, which is a category like any other.
    """
    if isinstance(value, str):
        if not value.isascii():
            value = unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ")
        text = value.strip(BLANKS)
        if number := (_WITH_ZEROS if zeros else _WHOLE_NUMBER).fullmatch(text):
            return (number[1] or "") + number[2]
        if "+" in text and _ROUNDED.fullmatch(text):
            raise ValueError(
                f"{shown(text)} is an id that was rounded, as spreadsheets and floats do. Write it "
                "with all of its digits, from a column of text or integers."
            )
        return _TRUTH_TEXTS.get(text, text)
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return str(value)
    if isinstance(value, float | np.floating):
        return _float_text(value)
    if isinstance(value, bytes):
        try:
            return canonical_text(value.decode(), zeros)
        except UnicodeDecodeError:
            raise ValueError(f"{shown(value)} is not UTF-8 text.") from None
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time | uuid.UUID):
        return canonical_text(str(value))
    raise ValueError(f"{shown(value)} is not a category. Give one text or number.")


def _float_text(value: float | np.floating) -> str:
    if math.isnan(value):
        return ""
    if abs(float(value)) >= 2 ** (np.finfo(type(value)).nmant + 1):
        raise ValueError(
            f"{value} is a floating-point number too large to tell neighbouring ids apart. "
            "Give ids as integers or text."
        )
    return str(int(value)) if value.is_integer() else str(value)


def _unsigned_key(value: object, zeros: bool) -> int:
    try:
        return xxhash.xxh64_intdigest(canonical_text(value, zeros).encode())
    except UnicodeEncodeError:
        raise ValueError(f"{shown(value)} is not valid Unicode.") from None


def read_keys(name: str, column: Column, *, zeros: bool = False) -> npt.NDArray[np.int64]:
    if is_arrow(column):
        array = plain_array(column)
        if len(array) >= _BULK and (keys := _keys_in_bulk(array, zeros)) is not None:
            return keys
        # NumPy's floats keep their width, which decides how large an id they can hold.
        floats = pa.types.is_floating(array.type)
        column = array.to_numpy(zero_copy_only=False) if floats else python_values(name, array)
    unsigned = read_each(lambda value: _unsigned_key(value, zeros), name, column)
    return np.array(unsigned, np.uint64).view(np.int64)


def _keys_in_bulk(array: pa.Array, zeros: bool) -> npt.NDArray[np.int64] | None:
    """Of a whole column of integers or text. None leaves it to `read_each`."""
    if not (pa.types.is_integer(array.type) or pa.types.is_large_string(array.type)):
        return None
    texts = array.cast(pa.large_string()).fill_null("")
    _, offsets, data = texts.buffers()
    keys, odd = hash_texts(
        np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8),
        np.frombuffer(data or b"", np.uint8),
    )
    if len(odd):
        distinct = texts.take(odd).dictionary_encode()
        try:
            own = [_unsigned_key(value, zeros) for value in distinct.dictionary.to_pylist()]
        except ValueError:
            return None
        keys[odd] = np.array(own, np.uint64).view(np.int64)[distinct.indices.to_numpy()]
    return keys


def read_plain_keys(
    columns: Sequence[Column], zeros: Sequence[bool]
) -> npt.NDArray[np.int64] | None:
    """[columns, rows] at one stroke, if all are lists of good texts, bytes, integers or None."""
    if set(map(type, columns)) != {list}:
        return None
    cells: list[Any] = [*itertools.chain.from_iterable(columns)]
    try:
        joined = _joined(cells)
        keys, odd = hash_joined(joined)
        if len(keys) != len(cells):
            return None
        for at in odd.tolist():
            keys.view(np.uint64)[at] = _unsigned_key(cells[at], zeros[at // len(columns[0])])
    except (KeyError, ValueError):
        return None
    return keys.reshape(len(columns), -1)


def _joined(cells: list[Any]) -> bytes:
    # `bytes.join` would also take the memory of one of NumPy's numbers.
    if cells and type(cells[0]) is bytes and set(map(type, cells)) == {bytes}:
        return b"\0%s\0" % b"\0".join(cells)
    try:
        text = "\0".join(cells)
    except TypeError:
        text = "\0".join(
            [cell if type(cell) is str else _PLAIN[type(cell)](cell) for cell in cells]
        )
    return f"\0{text}\0".encode()


def read_plain_numbers(columns: Sequence[Column]) -> npt.NDArray[np.float32] | None:
    """[columns, rows] at one stroke, if all are lists of good numbers or None."""
    if set(map(type, columns)) != {list}:
        return None
    cells = [*itertools.chain.from_iterable(columns)]
    if not cells or not _NUMBER_TYPES.issuperset(map(type, cells)):
        return None
    try:
        wide = np.array(cells, np.float64).reshape(len(columns), -1)
    except OverflowError:
        return None
    return None if (np.abs(wide) > _LARGEST).any() else wide.astype(np.float32)


def is_numeral(text: str) -> bool:
    """Whether it is meant as a number, also in a spelling that `read_number` refuses."""
    return bool(_NUMERAL.fullmatch(text))


def read_number(value: object) -> float:
    number: float | decimal.Decimal | np.number | np.bool_
    if value is None:
        return math.nan
    if isinstance(value, str):
        text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
        if text in MISSING:
            return math.nan
        if text in _TRUTH_NUMBERS:
            return _TRUTH_NUMBERS[text]
        if not _NUMBER.fullmatch(text):
            hint = " Write it without thousands separators." if _GROUPED.fullmatch(text) else ""
            if not hint and is_numeral(text) and re.search(f"%|{_MONEY}", text):
                hint = " Write it without a currency or percent sign, or thousands separators."
            raise ValueError(f"{shown(value)} is not a number.{hint}")
        number = float(text)
    elif isinstance(value, int):
        number = value if abs(value) <= _LARGEST else math.inf
    elif isinstance(value, float | decimal.Decimal | np.integer | np.floating | np.bool_):
        number = value
    else:
        raise ValueError(f"{shown(value)} is not a number.")
    if abs(float(number)) > _LARGEST:
        raise ValueError(f"{shown(value)} is too large for a 32-bit float.")
    return float(number)


def read_numbers(name: str, column: Column) -> npt.NDArray[np.float32]:
    if is_arrow(column):
        array = plain_array(column)
        if (numbers := cast_numbers(array)) is not None:
            return numbers
        column = python_values(name, array)
    return np.array(read_each(read_number, name, column), np.float32)


def cast_numbers(array: pa.Array) -> npt.NDArray[np.float32] | None:
    """Arrow's answer if every value is plainly good, else None, for `read_number` to judge."""
    if pa.types.is_large_string(array.type):
        array = pc.utf8_trim(array, BLANKS)
        missing = pc.is_in(pc.ascii_lower(array), pa.array(sorted(MISSING), array.type))
        array = pc.if_else(missing, None, array)
    elif not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return None
    try:
        wide = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    if np.count_nonzero(np.abs(wide) <= _LARGEST) != len(array) - array.null_count:
        return None
    return np.asarray(wide, np.float32)
