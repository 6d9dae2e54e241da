"""Decimal commas in delimited text."""

from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from outsize.errors import DataError
from outsize.feed.cells import CellError, shown

_OTHER = {".": ",", ",": "."}
_DECIMAL = r"^(\s*[+\-\x{2212}]?[0-9]*)[%s]([0-9]+(?:[eE][+-]?[0-9]+)?\s*)$"
_OR_THOUSANDS = r"^\s*[+\-\x{2212}]?[1-9][0-9]?[0-9]?[%s][0-9]{3}\s*$"


class DecimalMarks:
    """What one file's numbers have shown so far, which decides whether "1,234" can be read.

    Its mark is decimal if another number of its column, such as "3,5", proves that. Otherwise no
    column may prove the other mark, and the mark must be proven in some column, or be the usual
    one: a comma between semicolons, and a point elsewhere.
    """

    def __init__(self, delimiter: str) -> None:
        self._usual = "," if delimiter == ";" else "."
        self._proven: dict[str, set[str]] = {".": set(), ",": set()}  # columns, by mark
        self._doubts: dict[tuple[str, str], DataError] = {}  # the first of a column and a mark

    def with_points(
        self, columns: Mapping[str, pa.Array], locate: Callable[[CellError], DataError]
    ) -> dict[str, pa.Array]:
        """Rewrite "3,5" as "3.5". The error may be for a value of an earlier call."""
        rewritten = dict(columns)
        for name, column in columns.items():
            text = bytes(column.buffers()[2] or b"")
            for mark, proven in self._proven.items():
                if name not in proven and mark.encode() in text:
                    self._study(name, column, mark, locate)
            if b"," in text:
                rewritten[name] = pc.replace_substring_regex(column, _DECIMAL % ",", r"\1.\2")
        for (_, mark), doubt in self._doubts.items():
            if self._proven[_OTHER[mark]] or not (self._proven[mark] or mark == self._usual):
                raise doubt
        return rewritten

    def _study(
        self, name: str, column: pa.Array, mark: str, locate: Callable[[CellError], DataError]
    ) -> None:
        doubtful = pc.match_substring_regex(column, _OR_THOUSANDS % mark)
        if pc.match_substring_regex(column, _DECIMAL % mark).true_count > doubtful.true_count:
            self._proven[mark].add(name)
            self._doubts.pop((name, mark), None)
        elif doubtful.true_count and (name, mark) not in self._doubts:
            row = pc.index(doubtful, True).as_py()
            value = column[row].as_py().strip()
            cause = (
                f'in {shown(value)}, "{mark}" may mark decimals or thousands. Write '
                f"{value.replace(mark, '')} for thousands, or {value}0 for decimals."
            )
            self._doubts[name, mark] = locate(CellError(name, row, cause))
