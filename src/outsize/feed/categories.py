"""Turn categories into table keys: XXH64 of their canonical text.

Saved models depend on both the text and the hash, so neither may change.
"""

import datetime
import decimal
import math
import re
import unicodedata
import uuid

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from outsize.feed.cells import (
    BLANKS,
    Column,
    is_arrow,
    plain_array,
    python_values,
    read_each,
    shown,
)

HASH = "xxh64"

_WHOLE_NUMBER = re.compile(r"(?:\+|(-))?0*([1-9][0-9]*|0)(?:\.0+)?")
_TRUTH = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
# Spreadsheets write a whole number of 12 digits or more in this way, with most of them lost.
_ROUNDED = re.compile(r"-?[1-9](?:[.,][0-9]+)?[eE]\+(?:1[1-9]|[2-9][0-9])")
# Matches every text that `canonical_text` changes or refuses, and few others.
_NOT_CANONICAL = (
    r"^[ \t\r\n+]|[ \t\r\n]$|[^\x00-\x7f]|^(?:-?0[0-9]+|-?[0-9]+\.0+|True|TRUE|False|FALSE)$"
    r"|[eE]\+[0-9][0-9]$"
)
_BULK = 4096  # shorter columns are hashed value by value


def canonical_text(value: object) -> str:
    """The spelling that a value keeps through CSV, Parquet, JSON, pandas and spreadsheets.

    Those turn "007" into 7 or 7.0 at will, so a whole number is its bare digits. A missing value
    is the empty text, which is a category like any other.
    """
    if isinstance(value, str):
        if not value.isascii():
            value = unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ")
        text = value.strip(BLANKS)
        if number := _WHOLE_NUMBER.fullmatch(text):
            return (number[1] or "") + number[2]
        if "+" in text and _ROUNDED.fullmatch(text):
            raise ValueError(
                f"{shown(text)} is an id that was rounded, as spreadsheets and floats do. Write it "
                "with all of its digits, from a column of text or integers."
            )
        return _TRUTH.get(text, text)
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
            return canonical_text(value.decode())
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


def _unsigned_key(value: object) -> int:
    try:
        return xxhash.xxh64_intdigest(canonical_text(value).encode())
    except UnicodeEncodeError:
        raise ValueError(f"{shown(value)} is not valid Unicode.") from None


def read_keys(name: str, column: Column) -> npt.NDArray[np.int64]:
    if is_arrow(column):
        array = plain_array(column)
        if len(array) >= _BULK and (texts := _canonical_texts(array)) is not None:
            return _hash_in_bulk(texts)
        # NumPy's floats keep their width, which decides how large an id they can hold.
        floats = pa.types.is_floating(array.type)
        column = array.to_numpy(zero_copy_only=False) if floats else python_values(name, array)
    return np.array(read_each(_unsigned_key, name, column), np.uint64).view(np.int64)


def _canonical_texts(array: pa.Array) -> pa.Array | None:
    """`canonical_text` of a whole column of integers or text. None leaves it to `read_each`."""
    if pa.types.is_integer(array.type):
        return array.cast(pa.large_string()).fill_null("")
    if not pa.types.is_large_string(array.type):
        return None
    array = array.fill_null("")
    odd = pc.match_substring_regex(array, _NOT_CANONICAL)
    if not odd.true_count:
        return array
    distinct = array.filter(odd).dictionary_encode()
    try:
        texts = pa.array(map(canonical_text, distinct.dictionary.to_pylist()), array.type)
    except ValueError:
        return None
    return pc.replace_with_mask(array, odd, texts.take(distinct.indices))


def _hash_in_bulk(texts: pa.Array) -> npt.NDArray[np.int64]:
    # Imported late: a server that only sees small requests need not wait for the compiler.
    from outsize.kernels.text import hash_texts

    _, offsets, data = texts.buffers()
    return hash_texts(
        np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8),
        np.frombuffer(data or b"", np.uint8),
    )
