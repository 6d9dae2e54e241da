"""Read numeric features. A missing one becomes NaN; what to do about it is up to the model."""

import decimal
import math
import re

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from outsize.feed.cells import (
    BLANKS,
    Column,
    is_arrow,
    plain_array,
    python_values,
    read_each,
    shown,
)

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "#null!", "none", "nil"}
    | {"missing", "\\n", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
)

_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[0-9]{1,3}(?:[,.'\s][0-9]{2,3})*[,.'\s][0-9]{3}(?:[.,][0-9]+)?")
_TRUTH = {"true": 1.0, "false": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


def read_number(value: object) -> float:
    number: float | decimal.Decimal | np.number | np.bool_
    if value is None:
        return math.nan
    if isinstance(value, str):
        text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
        if text in MISSING:
            return math.nan
        if text in _TRUTH:
            return _TRUTH[text]
        if not _NUMBER.fullmatch(text):
            hint = " Write it without thousands separators." if _GROUPED.fullmatch(text) else ""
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
