"""Decimal commas in delimited text."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from outsize.feed.cells import CellError, shown

_DECIMAL_COMMA = r"^(\s*[+-]?[0-9]*),([0-9]+(?:[eE][+-]?[0-9]+)?\s*)$"


def with_decimal_points(columns: Mapping[str, pa.Array], delimiter: str) -> Mapping[str, pa.Array]:
    """Rewrite "3,5" as "3.5", and refuse a mark that could as well separate thousands.

    Semicolons between cells imply that a comma is decimal, which leaves "1.234" in doubt.
    Under any other delimiter it is "1,234" that is in doubt.
    """
    if not any(_has_comma(column) for column in columns.values()):
        return columns
    mark = "." if delimiter == ";" else ","
    for name, column in columns.items():
        doubtful = pc.match_substring_regex(
            column, rf"^\s*[+-]?[1-9][0-9]?[0-9]?[{mark}]\d{{3}}\s*$"
        )
        if (row := pc.index(doubtful, True).as_py()) >= 0:
            cause = (
                f'in {shown(column[row].as_py())}, "{mark}" may mark decimals or thousands. '
                "Write all numbers with a decimal point and without separators."
            )
            raise CellError(name, row, cause)
    return {
        name: pc.replace_substring_regex(column, _DECIMAL_COMMA, r"\1.\2")
        for name, column in columns.items()
    }


def _has_comma(column: pa.Array) -> bool:
    text = column.buffers()[2]
    return text is not None and b"," in text.to_pybytes()
