"""Write columns as CSV that is safe to open in a spreadsheet."""

import json
from collections.abc import Sequence
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc

from outsize.feed.cells import Column, is_arrow, plain_array

# Where a semicolon or a tab is the usual delimiter, a spreadsheet starts a cell after each of
# them and after a line break, whatever the quotes. Some take full-width signs for plain ones.
_FORMULA = r'(^|[;\t\r\n])([ \x{A0}"]*[=+@\-\x{FF1D}\x{FF0B}\x{FF20}\x{FF0D}])'
_SIGNED_NUMBER = r"^\s*[+-][0-9.,]*(?:[eE][+-]?[0-9]+|%)?\s*$"


def write_rows(out: TextIO, columns: Sequence[Column], *, raw: bool) -> None:
    """Unless `raw`, text that would run as a formula gets an apostrophe in front."""
    cells = [_cells(column, raw) for column in columns]
    lines = pc.binary_join_element_wise(*cells, pa.scalar(",", pa.large_string()))
    out.write("\n".join([*lines.to_pylist(), ""]))


def _cells(column: Column, raw: bool) -> pa.Array:
    if not is_arrow(column):
        return _escaped(_texts(column), raw)
    array = plain_array(column)
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        # Arrow prints the fewest digits that give the same value back.
        return array.cast(pa.large_string()).fill_null("")
    if not pa.types.is_large_string(array.type):
        try:
            array = _texts(array.to_pylist())
        except (OverflowError, ValueError):  # a time too fine or too distant for Python
            array = array.cast(pa.large_string())
    return _escaped(array.fill_null(""), raw)


def _texts(values: Sequence[object]) -> pa.Array:
    texts = [_text(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.large_string())


def _text(value: object) -> str:
    if isinstance(value, bytes):  # Some writers of Parquet do not mark their text as text.
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _escaped(texts: pa.Array, raw: bool) -> pa.Array:
    if not raw and pc.match_substring_regex(texts, _FORMULA).true_count:
        plain = pc.replace_substring_regex(texts, _FORMULA, r"\1'\2")
        texts = pc.if_else(pc.match_substring_regex(texts, _SIGNED_NUMBER), texts, plain)
    special = pc.match_substring_regex(texts, r'[",\r\n]')
    if not special.true_count:
        return texts
    quote, nothing = pa.array(['"', ""], texts.type)
    inner = pc.replace_substring(texts, '"', '""')
    return pc.if_else(special, pc.binary_join_element_wise(quote, inner, quote, nothing), texts)
