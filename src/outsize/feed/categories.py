"""Turn categories into table keys: XXH64 of their canonical text.

Saved models depend on both the text and the hash, so neither may change.
"""

import datetime
import decimal
import math
import re
import uuid

import numpy as np
import numpy.typing as npt
import xxhash

from outsize.feed.cells import BLANKS, Column, is_arrow, plain_array, read_each, shown

HASH = "xxh64"

_WHOLE_NUMBER = re.compile(r"(?:\+|(-))?0*([1-9][0-9]*|0)(?:\.0+)?")
_TRUTH = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}


def canonical_text(value: object) -> str:
    """The spelling that a value keeps through CSV, Parquet, JSON, pandas and spreadsheets.

    Those turn "007" into 7 or 7.0 at will, so a whole number is its bare digits. A missing value
    is the empty text, which is a category like any other.
    """
    if isinstance(value, str):
        text = value.strip(BLANKS)
        if number := _WHOLE_NUMBER.fullmatch(text):
            return (number[1] or "") + number[2]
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
        column = plain_array(column).to_pylist()
    return np.array(read_each(_unsigned_key, name, column), np.uint64).view(np.int64)
